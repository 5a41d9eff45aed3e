"""Finds `iree-compile` and its library, and runs it."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ortkiln.backends.iree.children import start_child
from ortkiln.errors import CompileError, OptionError
from ortkiln.options import COMPILER_LIBRARY, Options

_TOOL = "iree-compile.exe" if sys.platform == "win32" else "iree-compile"
_working_libraries: set[str] = set()


@cache
def _package() -> Path:
    """Found without importing the package, which would load the compiler into this process."""
    spec = importlib.util.find_spec("iree.compiler")
    if spec is None or spec.origin is None:
        raise CompileError("the package iree-base-compiler is not installed")
    return Path(spec.origin).parent


def compiler_identity(options: Options) -> str:
    """A chosen library is told by its size and time: it is too large to read at each start."""
    identity = (_package() / "version.py").read_text()
    if library := options.compiler_lib_path:
        status = library.stat()
        identity += repr((str(library), status.st_size, status.st_mtime_ns))
    return identity


def check_library(options: Options) -> None:
    """Makes a wrong `compiler_lib_path` an error of the session, where later it would only be a reason to decline."""
    if not options.compiler_lib_path or not importlib.util.find_spec("iree.compiler"):
        return
    if (identity := compiler_identity(options)) not in _working_libraries:
        try:
            run_tool(["--version"], b"", options)
        except CompileError as error:
            raise OptionError(
                f"compiler_lib_path is {str(options.compiler_lib_path)!r}, which does not work as IREE's compiler "
                f"library: {error}"
            ) from None
        _working_libraries.add(identity)


def run_tool(arguments: Sequence[str], source: bytes, options: Options) -> bytes:
    """What `iree-compile` prints."""
    timeout = options.compile_timeout
    try:
        # The compiler's own temporary files go in a folder of ours, so that a killed compiler leaves none behind.
        with _temporary_folder() as folder:
            environment = os.environ | {"TMPDIR": folder, "TMP": folder}
            if options.compiler_lib_path:  # these would be searched before the tool's own folder
                for name in ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"):
                    environment[name] = os.pathsep.join(filter(None, [folder, environment.get(name)]))
            # Not a pipe: in a C host, writing to a compiler that has ended would kill the process with SIGPIPE.
            (source_file := Path(folder, "source")).write_bytes(source)
            with start_child([*command(options, Path(folder)), *arguments], source_file, environment) as child:
                output, diagnostics = child.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise CompileError(f"the compiler did not finish within compile_timeout ({timeout:g} s)") from None
    except OSError as error:
        raise CompileError(f"the compiler cannot be started: {error}") from error
    if child.returncode or (diagnostics and not output):  # A host that ignores SIGCHLD sees every status as 0.
        raise CompileError(_describe_failure(child.returncode, diagnostics.decode(errors="replace")))
    return output


def command(options: Options, folder: Path) -> list[str]:
    """The tool is a few kilobytes that load the library beside them, so a copy in `folder` loads the chosen one.

    A search path alone would not do: Windows looks beside the tool first, and the others go on to look there if the
    library is for another processor.
    """
    installed = _package() / "_mlir_libs"
    if not options.compiler_lib_path:
        return [str(installed / _TOOL)]
    shutil.copy(installed / _TOOL, folder)
    (folder / COMPILER_LIBRARY).symlink_to(options.compiler_lib_path)
    for companion in installed.glob("iree*"):  # the linker, and the GPUs' libraries
        if companion.name != _TOOL and companion.name != COMPILER_LIBRARY:
            (folder / companion.name).symlink_to(companion)
    return [str(folder / _TOOL)]


@contextmanager
def _temporary_folder() -> Iterator[str]:
    """A process that is forked meanwhile would remove a `TemporaryDirectory` when it exits."""
    folder = tempfile.mkdtemp(prefix="ortkiln-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _describe_failure(status: int, diagnostics: str) -> str:
    """The first line stands alone as the reason for declining nodes, so it has the first error."""
    first = next((line for line in diagnostics.splitlines() if "error" in line), "")[:300]
    summary = f"the compiler stopped with status {status}{': ' if first else ''}{first}"
    return f"{summary}\n{diagnostics.replace(first, '', 1).strip()[:2000]}".strip()
