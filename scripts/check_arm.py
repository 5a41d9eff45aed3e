"""Runs ortkiln on AArch64 under QEMU, with Arm builds of Python, ONNX Runtime and the plugin library.

It sets those up in build/arm, and then runs the tests that tests/arm/plugin.py lists. Arguments go to pytest.
It needs micromamba, and Debian's qemu-user-static, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
"""

import compileall
import importlib.metadata
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build" / "arm"
SYSTEM = FOLDER / "system"
QEMU, COMPILER = "qemu-aarch64-static", "aarch64-linux-gnu-gcc"
PACKAGES = ("cffi", "filelock", "lazy-loader", "numpy", "onnx", "onnxruntime", "platformdirs", "rich", "xxhash")
PLATFORMS = ("manylinux_2_28_aarch64", "manylinux2014_aarch64")
# A Cortex-A72, whose name promises no feature beyond those that QEMU reports.
CORE = """processor: {}
CPU implementer: 0x41
CPU architecture: 8
CPU variant: 0x0
CPU part: 0xd08
CPU revision: 0

"""


def run(*command, **variables):
    subprocess.run(list(map(str, command)), env=os.environ | variables, stdout=subprocess.DEVNULL, check=True)


def install_python():
    """The versions are this environment's, so that both sides read the same pickles and bytecode."""
    wanted = [f"python={sysconfig.get_python_version()}"]
    wanted += [f"{name}=={importlib.metadata.version(name)}" for name in PACKAGES]
    stamp = FOLDER / "installed.txt"
    if stamp.exists() and stamp.read_text().split() == wanted:
        return
    shutil.rmtree(FOLDER, ignore_errors=True)
    conda = ["--prefix", FOLDER / "conda", "--platform", "linux-aarch64", "--channel", "conda-forge"]
    run("micromamba", "create", "--yes", "--no-pyc", *conda, wanted[0], CONDA_OVERRIDE_GLIBC="2.28")
    wheels = ["--target", FOLDER / "packages", "--only-binary=:all:", *(f"--platform={name}" for name in PLATFORMS)]
    run(sys.executable, "-m", "pip", "install", *wheels, *wanted[1:])
    stamp.write_text("\n".join(wanted))


def install_ortkiln():
    """A program that QEMU's guest starts runs natively, so this machine's compiler serves there too."""
    package, build = FOLDER / "product" / "ortkiln", FOLDER / "native"
    cross = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_C_COMPILER={COMPILER}"]
    run("cmake", "-S", ROOT / "native", "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", *cross)
    run("cmake", "--build", build)
    shutil.rmtree(package.parent, ignore_errors=True)
    compileall.compile_dir(ROOT / "src", quiet=1)  # which is slow under emulation
    shutil.copytree(ROOT / "src" / "ortkiln", package)
    shutil.copy(build / "_shim.so", package)
    shutil.copy(importlib.util.find_spec("ortkiln._bindings").origin, package)
    (package.parent / "iree").mkdir()
    (package.parent / "iree" / "compiler").symlink_to(Path(importlib.util.find_spec("iree.compiler").origin).parent)


def write_system():
    """Files that QEMU shows in place of this machine's. ONNX Runtime crashes on the description of an x86 processor."""
    shutil.rmtree(SYSTEM, ignore_errors=True)
    (SYSTEM / "proc").mkdir(parents=True)
    (SYSTEM / "proc" / "cpuinfo").write_text("".join(map(CORE.format, range(os.cpu_count()))))
    (SYSTEM / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")


def write_launcher():
    """Python takes it for its own executable, so child processes need no binfmt entry."""
    launcher = FOLDER / "python"
    paths = os.pathsep.join(map(str, [FOLDER / "product", FOLDER / "packages", ROOT / "tests"]))
    variables = shlex.join([f"PYTHONHOME={FOLDER / 'conda'}", f"PYTHONPATH={paths}", f"QEMU_LD_PREFIX={SYSTEM}"])
    python = shlex.quote(str(FOLDER / "conda" / "bin" / "python"))
    launcher.write_text(f'#!/bin/sh\nexec env {variables} {QEMU} -0 "$0" {python} "$@"\n')
    launcher.chmod(0o755)


def main():
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    if missing := [tool for tool in ("micromamba", QEMU, COMPILER) if not shutil.which(tool)]:
        sys.exit(f"cannot find {', '.join(missing)}\n\n{__doc__}")
    install_python()
    install_ortkiln()
    write_system()
    write_launcher()
    command = [sys.executable, "-m", "pytest", "-p", "arm.plugin", *sys.argv[1:]]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "ORT_DISABLE_TELEMETRY": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
