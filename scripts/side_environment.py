"""Environments under build/ that test the working tree with other versions or another build of the shim."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def find_python(version: str) -> str:
    if version == sysconfig.get_python_version():
        return sys.executable
    command = ["py", f"-{version}"] if sys.platform == "win32" else [f"python{version}"]
    environment = os.environ | {"PYENV_VERSION": version}  # pyenv's launchers run only the selected version
    try:
        return _print_in(command, "sys.executable", environment)
    except (OSError, subprocess.CalledProcessError):
        sys.exit(f"`{' '.join(command)}` does not run; install Python {version}, and put it on PATH")


class SideEnvironment:
    """It installs only what it cannot borrow from the running environment: the compiler alone is 350 MB."""

    def __init__(self, name: str, python_version: str = sysconfig.get_python_version()) -> None:
        self.folder = ROOT / "build" / "environments" / name
        self.python = self.folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        subprocess.run([find_python(python_version), "-m", "venv", "--without-pip", self.folder], check=True)
        is_same_python = python_version == sysconfig.get_python_version()
        borrowed = Path(sysconfig.get_path("platlib")) if is_same_python else self._link_compiler()
        packages = Path(_print_in([str(self.python)], "sysconfig.get_path('platlib')"))
        (packages / "borrowed.pth").write_text(str(borrowed), encoding="locale")

    def install(self, *requirements: str, build_settings: Sequence[str] = ()) -> None:
        """Installs a fresh wheel of the working tree, the test runner, and these."""
        wheels = self.folder / "wheels"
        shutil.rmtree(wheels, ignore_errors=True)
        _pip("wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", wheels, *build_settings, ROOT)
        [wheel] = wheels.iterdir()
        install = ("--python", self.python, "install", "--no-compile", "--no-warn-conflicts")
        _pip(*install, "--no-deps", "--ignore-installed", wheel)
        if requirements:
            _pip(*install, "--upgrade", *requirements)
        _pip(*install, "--group", f"{ROOT / 'pyproject.toml'}:test", *_PROJECT["project"]["dependencies"])

    def test(self, paths: Sequence[str], arguments: Sequence[str], **variables: str) -> bool:
        """Whether pytest passes on the paths, or on those among the arguments if there are any."""
        command = [self.python, "-m", "pytest", f"--override-ini=testpaths={' '.join(paths)}", *arguments]
        # Bytecode is written at first use, which costs less than compiling all that was installed.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", **variables}
        return not subprocess.run(command, cwd=ROOT, env=environment).returncode

    def _link_compiler(self) -> Path:
        """ortkiln runs the compiler as a program, so that of another Python serves."""
        links = self.folder / "borrowed"
        if not links.exists():
            [compiler] = importlib.util.find_spec("iree.compiler").submodule_search_locations
            [metadata] = Path(compiler).parent.parent.glob("iree_base_compiler-*.dist-info")
            (links / "iree").mkdir(parents=True)
            (links / "iree" / "compiler").symlink_to(compiler, target_is_directory=True)
            (links / metadata.name).symlink_to(metadata, target_is_directory=True)
        return links


def _print_in(python: list[str], expression: str, environment: dict[str, str] | None = None) -> str:
    command = [*python, "-c", f"import sys, sysconfig; print({expression})"]
    return subprocess.check_output(command, text=True, env=environment).strip()


def _pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)
