#!/usr/bin/env python3
"""Sets up a development install of ortkiln in .venv, and rebuilds it when its native code or metadata changes.

It needs Python 3.11 or later and a C compiler. Everything else comes from PyPI.
"""

import argparse
import compileall
import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
WINDOWS = sys.platform == "win32"
BIN = VENV / ("Scripts" if WINDOWS else "bin")
PYTHON = BIN / "python"
PIP = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
BUILD_TYPE = "ONNXRUNTIME_EP_IREE_CMAKE_BUILD_TYPE"
COMMANDS = {
    "demo": [BIN / "ortkiln", "bench"],
    "test": [PYTHON, "-m", "pytest", "--numprocesses=auto"],
    "versions": [PYTHON, "scripts/check_versions.py"],
    "asan": [PYTHON, "scripts/check_memory.py"],
    "wheel": [PYTHON, "scripts/build_wheel.py"],
}
ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", **os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ.get('PATH', '')}"}


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "command",
        nargs="?",
        choices=COMMANDS,
        help="after the set-up: run `ortkiln bench`, the tests, the core tests on other versions of Python and ONNX "
        "Runtime, or the native code's under ASan and UBSan, which all get any further arguments; or fill dist/",
    )
    parser.add_argument(
        "--build-type",
        default=os.environ.get(BUILD_TYPE) or "Release",
        help=f"Debug, Release, RelWithDebInfo or MinSizeRel (default: ${BUILD_TYPE}, else Release)",
    )
    parser.add_argument(
        "--clang", metavar="PATH", help="the C compiler (default: $CC, else cc, or on Windows Visual Studio's)"
    )
    arguments, extra = parser.parse_known_args()
    if extra and arguments.command in (None, "wheel"):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    return arguments, extra


def run(*command: object) -> None:
    if status := subprocess.run(list(map(str, command)), cwd=ROOT, env=ENVIRONMENT).returncode:
        sys.exit(status)


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def update(step: str, inputs: str, *commands: list[object]) -> None:
    """Runs the commands, unless they last succeeded with the same inputs."""
    stamp = VENV / f"{step}.stamp"
    if stamp.exists() and stamp.read_text() == inputs:
        return
    print(f"Installing {step}...", file=sys.stderr)
    stamp.unlink(missing_ok=True)
    for command in commands:
        run(*command)
    stamp.write_text(inputs)


def find_compiler(chosen: str | None) -> str | None:
    wanted = chosen or os.environ.get("CC") or (None if WINDOWS else "cc")
    if wanted is None:
        return None  # Visual Studio's is not on PATH, and CMake finds it.
    compiler = shutil.which(str(Path(wanted).expanduser()))
    if compiler is None:
        sys.exit(f"cannot find the C compiler {wanted!r}; install one, or name it with --clang")
    return Path(compiler).absolute().as_posix()


def install(build_type: str, compiler: str | None) -> None:
    if not shutil.which("pip", path=BIN):
        venv.create(VENV, with_pip=True, symlinks=not WINDOWS)
    project = (ROOT / "pyproject.toml").read_bytes()
    # pip 25.1 is the first that reads dependency groups.
    update("tools", fingerprint(project), [*PIP, "pip>=25.1"], [*PIP, "--group", "dev"])

    native = [path.read_bytes() for path in sorted(ROOT.glob("native/**/*.*"))]
    # The editable install finds new modules by itself, but not that a module has become a package.
    packages = sorted(ROOT.glob("src/**/__init__.py"))
    ENVIRONMENT[BUILD_TYPE] = build_type
    settings = [f"-Cbuild-dir=build/shim-{fingerprint(build_type, compiler)[:8]}"]
    if compiler:
        settings.append(f"-Ccmake.define.CMAKE_C_COMPILER={compiler}")
    command = [*PIP, "--no-build-isolation", *settings, "--editable", "."]
    update("ortkiln", fingerprint(project, native, packages, settings), command)
    # As pip does for an ordinary install. Where Python may not write bytecode, every start would compile it again.
    compileall.compile_dir(ROOT / "src", quiet=1)


def main() -> None:
    arguments, extra = parse_arguments()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"ortkiln needs Python 3.11 or later; this is {sys.version.split()[0]}")
    install(arguments.build_type, find_compiler(arguments.clang))
    if arguments.command == "wheel":
        update("release-tools", fingerprint((ROOT / "pyproject.toml").read_bytes()), [*PIP, "--group", "release"])
    if arguments.command:
        run(*COMMANDS[arguments.command], *extra)


if __name__ == "__main__":
    main()
