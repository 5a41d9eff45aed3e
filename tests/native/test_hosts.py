"""The provider in programs that are not Python."""

import os
import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import ortkiln
from helpers import cpu_session, parse
from processes import ROOT, cmake_build, run

LIBRARY = Path(ortkiln.get_library_path())
ROW, ANSWER = "0,1,2,3", "y: 0 2 6 12\n"
TOKENS = "101,7592,2088,102"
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
    result = run(example, LIBRARY, model, ROW, PATH="")

    assert (result.stdout, result.stderr) == (ANSWER, "")


def test_a_venv_with_an_odd_name_is_found_through_a_link(example, model, tmp_path):
    prefix = tmp_path / "my 'vénv' 100%s"
    venv.create(prefix, symlinks=True)
    packages = prefix / "lib" / VERSIONED_PYTHON / "site-packages"
    (packages / "dependencies.pth").write_text("\n".join(dependency_folders()))
    (tmp_path / "link.so").symlink_to(install_copy(packages))
    (tmp_path / "signal.py").write_text("raise SystemExit('imported from the working folder')")

    assert run(example, tmp_path / "link.so", model, ROW, cwd=tmp_path, PATH="", LC_ALL="C").stdout == ANSWER


def test_a_user_install_takes_its_version_of_python_from_the_path(example, model, tmp_path):
    library = install_copy(tmp_path / ".local" / "lib" / VERSIONED_PYTHON / "site-packages")
    (tmp_path / VERSIONED_PYTHON).symlink_to(Path(sys.executable).resolve())

    result = run(example, library, model, ROW, PATH=tmp_path, PYTHONPATH=os.pathsep.join(dependency_folders()))

    assert result.stdout == ANSWER


def test_a_plain_cmake_build_hands_over_to_the_chosen_environment(example, model, tmp_path):
    cmake_build(ROOT / "native", tmp_path / "build")
    library, prefix = tmp_path / "build" / LIBRARY.name, Path(sys.prefix)

    assert "Set ORTKILN_PYTHON" in run(example, library, model, ROW, status=1, PATH=tmp_path).stderr
    assert library.stat().st_size < 1e6
    assert run(example, library, model, ROW, ORTKILN_PYTHON=sys.executable).stdout == ANSWER
    assert run(example, library, model, ROW, HOME=prefix.parent, ORTKILN_PYTHON=f" ~/{prefix.name}/ ").stdout == ANSWER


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
    error = run(example, LIBRARY, model, ROW, status=1, **variables).stderr

    assert re.search(message, error, re.DOTALL), error


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    """For three targets, of which one runs here, with the start of its answer for `TOKENS`."""
    source, folder = (
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
        tmp_path_factory.mktemp("bare"),
    )
    compiled = ortkiln.compile(source, folder / "minilm.onnx", target_cpu="aarch64-dot,x86-64-v3,x86-64-v4").output
    assert compiled.stat().st_size <= 1.05 * source.stat().st_size
    tokens = np.int64([TOKENS.split(",")])
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    return compiled, cpu_session(str(source)).run(None, feed)[0][0, 0, :8]


def assert_embeds_without_python(program, minilm, *rows):
    compiled, expected = minilm
    result = run(program, shutil.copy(LIBRARY, compiled.parent), compiled, *rows, PATH="/nowhere", LD_DEBUG="files")

    np.testing.assert_allclose(np.float32(result.stdout.split()[1:]), expected, atol=1e-4)
    assert "libpython" not in result.stderr


def test_the_c_example_runs_a_compiled_minilm_where_there_is_no_python(example, minilm):
    assert_embeds_without_python(example, minilm, TOKENS, "1,1,1,1", "0,0,0,0")


@pytest.mark.xfail(not shutil.which("rustc"), reason="it needs rustc, which CI need not have", run=False)
def test_the_rust_example_does_too(ort_library, minilm, tmp_path):
    (tmp_path / "libonnxruntime.so").symlink_to(ort_library)
    flags = ("--edition=2021", "-Dwarnings", f"-L{tmp_path}", f"-Clink-arg=-Wl,-rpath,{ort_library.parent}")
    run("rustc", *flags, ROOT / "examples" / "rust" / "embed.rs", "-o", tmp_path / "embed")

    assert_embeds_without_python(tmp_path / "embed", minilm, TOKENS)


def test_threads_and_new_environments_need_no_python_for_a_compiled_model(host, adder, tmp_path):
    compiled = ortkiln.compile(adder, tmp_path / "compiled.onnx").output

    result = run(host, LIBRARY, compiled, ORTKILN_PYTHON="none")

    assert result.stdout == "ok\n"
    assert all("the CPU provider runs it for them" in line for line in result.stderr.splitlines() or [""])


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
