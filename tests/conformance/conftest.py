import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def run_script(request):
    """Runs a script of the repository, which must succeed, and returns its last line.

    It gets a process of its own because it forks, which is not safe once sessions have started threads.
    """

    def run(path, *arguments):
        command = [sys.executable, Path(request.config.rootpath, path), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        lines = [line for line in done.stdout.splitlines() if not line.startswith("partial")]
        assert done.returncode == 0, "\n".join([*lines, done.stderr])
        return lines[-1]

    return run


@pytest.fixture
def back_end_flags(request):
    return ["--interpret"] * request.config.getoption("--interpret")
