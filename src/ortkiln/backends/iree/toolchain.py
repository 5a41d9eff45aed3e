"""Finds the compiler's tools and their library, and runs them."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Self

from ortkiln.backends.iree.children import start_child, temporary_folder
from ortkiln.background import checkpoint
from ortkiln.errors import CompileError, CompileTimeout, OptionError
from ortkiln.options import COMPILER_LIBRARY, Options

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
    with Workshop(options) as workshop:
        [output] = workshop.run("iree-compile", [arguments], source)
    if not output:
        raise CompileError("the compiler stopped without a result")
    return output


class Workshop:
    """A temporary folder in which tools run. Their own temporary files go there too, so a killed one leaves none."""

    def __init__(self, options: Options) -> None:
        self._options, self._stack = options, ExitStack()

    def __enter__(self) -> Self:
        try:
            self.folder = self._stack.enter_context(temporary_folder())
        except OSError as error:
            raise CompileError(f"the compiler cannot be started: {error}") from error
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stack.close()
        if isinstance(error, OSError):
            raise CompileError(f"the compiler cannot be run: {error}") from error

    def run(self, tool: str, calls: Sequence[Sequence[str]], source: bytes = b"") -> list[bytes]:
        """What the tool prints for each list of arguments. They run side by side."""
        options, folder = self._options, self.folder
        environment = os.environ | {"TMPDIR": str(folder), "TMP": str(folder)}
        if options.compiler_lib_path:  # these would be searched before the tool's own folder
            for name in ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"):
                environment[name] = os.pathsep.join(filter(None, [str(folder), environment.get(name)]))
        # Not a pipe: in a C host, writing to a compiler that has ended would kill the process with SIGPIPE.
        (source_file := folder / "source").write_bytes(source)
        start = command(options, folder, tool)
        with ExitStack() as stack:
            children = [
                stack.enter_context(start_child([*start, *arguments], source_file, environment, folder))
                for arguments in calls
            ]
            return [self._finish(child) for child in children]

    def _finish(self, child: subprocess.Popen[bytes]) -> bytes:
        timeout = self._options.compile_timeout
        try:
            output, diagnostics = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise CompileTimeout(f"the compiler did not finish within compile_timeout ({timeout:g} s)") from None
        checkpoint()
        # A host that ignores SIGCHLD sees every status as 0.
        if child.returncode or (b"error" in diagnostics and not output):
            raise CompileError(_describe_failure(child.returncode, diagnostics.decode(errors="replace")))
        return output


def command(options: Options, folder: Path, tool: str) -> list[str]:
    """A tool is a few kilobytes that load the library beside them, so a copy in `folder` loads the chosen one.

    A search path alone would not do: Windows looks beside the tool first, and the others go on to look there if the
    library is for another processor.
    """
    installed, tool = _package() / "_mlir_libs", f"{tool}.exe" if sys.platform == "win32" else tool
    if not options.compiler_lib_path:
        return [str(installed / tool)]
    if not (library := folder / COMPILER_LIBRARY).is_symlink():
        library.symlink_to(options.compiler_lib_path.absolute())
        for companion in installed.glob("iree*"):  # the other tools, and the GPUs' libraries
            if companion.is_dir():
                (folder / companion.name).symlink_to(companion)
            elif companion.name != COMPILER_LIBRARY:
                shutil.copy(companion, folder)
    return [str(folder / tool)]


def _describe_failure(status: int, diagnostics: str) -> str:
    """The first line stands alone as the reason for declining nodes, so it has the first error."""
    first = next((line for line in diagnostics.splitlines() if "error" in line), "")[:300]
    summary = f"the compiler stopped with status {status}{': ' if first else ''}{first}"
    return f"{summary}\n{diagnostics.replace(first, '', 1).strip()[:2000]}".strip()
