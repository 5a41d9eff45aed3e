"""Python's part in starting an interpreter inside a host that has none. `native/environment.c` is the other."""

import os
import signal
import sys
import sysconfig
from importlib import import_module
from pathlib import Path

_ANSWER_MARK = "ortkiln-environment"


def describe() -> None:
    """Tells the shim, which runs this in a child process, what it needs to start this same interpreter."""
    import_module("ortkiln._bindings")  # It fails if the packages were installed for another version of Python.
    version = f"{sys.version_info.major}.{sys.version_info.minor}."
    lines = [_ANSWER_MARK, version, sys.executable, str(_find_libpython()), ""]
    sys.stdout.buffer.write(os.fsencode("\n".join(lines)))


def return_signals() -> None:
    """Importing `signal` takes Ctrl-C from a host that left it at the default. This gives it back, for good."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _find_libpython() -> Path:
    if chosen := os.environ.get("ORTKILN_LIBPYTHON", "").strip():
        return Path(chosen).expanduser().absolute()
    prefix, setting = Path(sys.base_prefix), sysconfig.get_config_var
    if sys.platform == "win32":
        candidates = [prefix / f"python{setting('py_version_nodot')}.dll"]
    else:
        # Not the setting LDLIBRARY: a statically linked interpreter names its archive there, even beside a library.
        name = f"libpython{setting('LDVERSION')}{'.dylib' if sys.platform == 'darwin' else '.so.1.0'}"
        # An installation that was moved has a stale LIBDIR.
        candidates = [prefix / "lib" / name, Path(setting("LIBDIR"), name)]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    sys.exit(
        f"this Python has no shared library at {' or '.join(map(str, dict.fromkeys(candidates)))}. Install it "
        f"(on Debian and Ubuntu, libpython{sysconfig.get_python_version()}), or set ORTKILN_LIBPYTHON to its path"
    )
