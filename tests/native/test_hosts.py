"""The provider in programs that are not Python."""

import os
import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import onnx
import pytest

import ortkiln
from helpers import parse
from processes import ROOT, cmake_build, run

LIBRARY = Path(ortkiln.get_library_path())
ANSWER = "y: 0 2 6 12\n"
VERSIONED_PYTHON = f"python{sysconfig.get_python_version()}"


@pytest.fixture
def model(tmp_path):
    onnx.save(parse("g (float[N, 4] x) => (float[N, 4] y) { s = Mul(x, x)  y = Add(s, x) }"), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def adder(tmp_path):
    onnx.save(parse("g (float[N] x, float[M] y) => (float[K] sum) { sum = Add(x, y) }"), tmp_path / "adder.onnx")
    return tmp_path / "adder.onnx"


def install_copy(folder):
    """Lays the package out in a folder as a wheel does, and returns its library."""
    for source in {Path(ortkiln.__file__).parent, LIBRARY.parent}:  # An editable install has two.
        shutil.copytree(source, folder / "ortkiln", dirs_exist_ok=True)
    return folder / "ortkiln" / LIBRARY.name


def dependency_folders():
    return [folder for folder in sys.path if any(Path(folder).glob("*.dist-info"))]


def test_the_example_finds_its_environment_with_no_python_on_the_path(example, model):
    result = run(example, LIBRARY, model, PATH="")

    assert (result.stdout, result.stderr) == (ANSWER, "")


def test_a_venv_with_an_odd_name_is_found_through_a_link(example, model, tmp_path):
    prefix = tmp_path / "my 'vénv' 100%s"
    venv.create(prefix, symlinks=True)
    packages = prefix / "lib" / VERSIONED_PYTHON / "site-packages"
    (packages / "dependencies.pth").write_text("\n".join(dependency_folders()))
    (tmp_path / "link.so").symlink_to(install_copy(packages))
    (tmp_path / "signal.py").write_text("raise SystemExit('imported from the working folder')")

    assert run(example, tmp_path / "link.so", model, cwd=tmp_path, PATH="", LC_ALL="C").stdout == ANSWER


def test_a_user_install_takes_its_version_of_python_from_the_path(example, model, tmp_path):
    library = install_copy(tmp_path / ".local" / "lib" / VERSIONED_PYTHON / "site-packages")
    (tmp_path / VERSIONED_PYTHON).symlink_to(Path(sys.executable).resolve())

    result = run(example, library, model, PATH=tmp_path, PYTHONPATH=os.pathsep.join(dependency_folders()))

    assert result.stdout == ANSWER


def test_a_plain_cmake_build_hands_over_to_the_chosen_environment(example, model, tmp_path):
    cmake_build(ROOT / "native", tmp_path / "build")
    library, prefix = tmp_path / "build" / LIBRARY.name, Path(sys.prefix)

    assert "Set ORTKILN_PYTHON" in run(example, library, model, status=1, PATH=tmp_path).stderr
    assert run(example, library, model, ORTKILN_PYTHON=sys.executable).stdout == ANSWER
    assert run(example, library, model, HOME=prefix.parent, ORTKILN_PYTHON=f" ~/{prefix.name}/ ").stdout == ANSWER


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (
            {"ORTKILN_PYTHON": "/missing/python"},
            "Set ORTKILN_PYTHON .*No such file or directory",
        ),
        (
            {"ORTKILN_PYTHON": Path(sys.executable).resolve(), "PYTHONHOME": "/missing"},
            "ORTKILN_PYTHON .*encodings",
        ),
        ({"ORTKILN_LIBPYTHON": "/missing/libpython.so"}, "cannot load '/missing/libpython.so'"),
        ({"ORTKILN_LIBPYTHON": LIBRARY}, f"{LIBRARY.name}' is not Python's library"),
    ],
)
def test_a_broken_environment_is_an_error_and_no_crash(example, model, variables, message):
    error = run(example, LIBRARY, model, status=1, **variables).stderr

    assert re.search(message, error, re.DOTALL), error


def test_threads_and_new_environments_leave_the_hosts_signals_and_locale_alone(host, adder):
    result = run(host, LIBRARY, adder, "session.disable_cpu_ep_fallback", "1", LC_ALL="C.UTF-8")

    assert (result.stdout, result.stderr) == ("ok\n", "")


def test_the_last_resort_runs_in_pythons_onnx_runtime_beside_the_hosts(host, adder, tmp_path):
    # Only the first program is in the cache, and there is no time to compile the one that broadcasts.
    fill_cache = "import sys; from helpers import our_session; our_session(sys.argv[1], optimize=True)"
    run(sys.executable, "-c", fill_cache, adder, cwd=ROOT / "tests", ORTKILN_CACHE_DIR=tmp_path)
    entries = ["ep.iree.compile_timeout", "0.001", "ep.iree.background_compile", "0"]

    result = run(host, LIBRARY, adder, *entries, ORTKILN_CACHE_DIR=tmp_path)

    assert result.stdout == "ok\n"
    assert "the CPU provider runs it for them" in result.stderr


def test_a_host_may_release_its_sessions_and_exit_while_they_compile_in_the_background(host, adder, tmp_path):
    result = run(host, LIBRARY, adder, ORTKILN_CACHE_DIR=tmp_path)

    assert (result.stdout, result.stderr) == ("ok\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has neither signal")
def test_a_failing_compiler_is_an_error_under_a_c_programs_signals():
    script = """if True:
        import signal
        from ortkiln.backends.iree.toolchain import run_tool
        from ortkiln.options import Options

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Writing to a child that has ended kills the process.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Every child seems to succeed.
        run_tool(["--no-such-flag", "-"], b" " * 2**20, Options())
    """
    assert "CompileError: the compiler stopped" in run(sys.executable, "-c", script, status=1).stderr
