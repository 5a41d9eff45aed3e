"""`reader.py SCRIPT PAGE` runs a page's examples as the main module, so that errors give the page's lines."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from unittest.mock import patch


def command(arguments):
    """To be quick, `bench` has short rounds, and `build` works on threads."""
    from ortkiln.cli import main
    from ortkiln.engines import timing

    with (
        patch.multiple(timing, _ROUND_SECONDS=0, _PAUSE_SECONDS=0),
        patch("ortkiln.build.builder.Workers", ThreadPoolExecutor),
    ):
        try:
            main(arguments)
        except SystemExit as stop:
            assert not stop.code, f"exit status {stop.code}"


if __name__ == "__main__":
    script, page = sys.argv[1:]
    del sys.argv[1:]
    module = sys.modules["__main__"] = ModuleType("__main__")
    module._command = command
    exec(compile(Path(script).read_text("utf-8"), page, "exec"), vars(module))
