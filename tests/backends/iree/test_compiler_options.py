import dataclasses
import os
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import pytest

from helpers import assert_same, cpu_session, normal, parse, planned_session
from ortkiln import OptionError
from ortkiln.backends.cpu.backend import CpuBackend
from ortkiln.backends.cpu.standalone import Standalone
from ortkiln.backends.iree import compiler, toolchain
from ortkiln.backends.iree.extension import iree
from ortkiln.options import COMPILER_LIBRARY, Options, parse_options
from provider.support import session_options

INSTALLED_LIBRARY = Path(sysconfig.get_path("platlib"), "iree", "compiler", "_mlir_libs", COMPILER_LIBRARY)
BIAS = np.arange(100, dtype=np.float32)
SHIFT = parse("g (float[N, 100] x) => (float[N, 100] y) { y = Add(x, bias) }", bias=BIAS)
X = np.ones((2, 100), np.float32)


@pytest.fixture(autouse=True)
def _needs_the_compiler(request):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")


@pytest.fixture(params=["provider option", "session entry"])
def open_session(request):
    """Opens a session without CPU fallback, giving the options in each of the two ways."""

    def open_session(model, **options):
        options = {name: str(value) for name, value in options.items()}
        if request.param == "session entry":
            options = {"entries": {f"ep.iree.{name}": value for name, value in options.items()}}
        return planned_session(model, session_options(**options))

    return open_session


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """The kept files, by suffix."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return lambda: {path.suffix: path for path in folder.glob("iree_ep_*")}


@pytest.mark.parametrize("open_session", ["provider option"], indirect=True)
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_every_level_keeps_our_kernels_the_answers_and_the_checks(open_session, rng, level):
    model = parse(
        """g (float[N, 19] x, int64[K] i, int64[2] shape) => (float[A, B] y) {
            p = MatMul(x, w)  s = Softmax(p)  rows = Gather(s, i)  y = Reshape(rows, shape)
        }""",
        w=normal(rng, 19, 36),
    )
    feed = {"x": normal(rng, 9, 19), "i": np.array([8, 0]), "shape": np.array([8, 9])}

    session = open_session(model, opt_level=level)

    assert_same(session.run(None, feed), cpu_session(model).run(None, feed))
    assert session.plan.partitions[0].fusions == ("Dense", "Softmax")
    for name, value, node in [("i", [9, 0], "Gather"), ("shape", [8, 10], "Reshape")]:
        with pytest.raises(Exception, match=f"{node} node"):
            session.run(None, feed | {name: np.array(value)})


def test_the_level_reaches_the_compiler_of_kept_files_and_the_key(open_session, kept, tmp_path, monkeypatch):
    levels = []

    def run_tool(arguments, *_):
        levels.extend(argument for argument in arguments if argument.startswith("--iree-opt-level"))
        return toolchain.run_tool(arguments, *_)

    monkeypatch.setattr(compiler, "run_tool", run_tool)

    for options in [{}, {"opt_level": "o2"}, {"opt_level": "O0"}]:
        open_session(SHIFT, cache_dir=tmp_path / "cache", save_intermediates=1, **options)

    assert levels == ["--iree-opt-level=O0", "--iree-opt-level=O2"]


@pytest.mark.parametrize(
    ("option", "suffixes"),
    [("save_intermediates", {".mlir", ".vmfb", ".irpa"}), ("enable_ep_context_cache", {".vmfb", ".irpa"})],
)
def test_files_are_kept_and_logged_on_a_cache_hit_too(open_session, kept, capfd, option, suffixes):
    open_session(SHIFT)
    assert not kept()

    session = open_session(SHIFT, **{option: "1"})

    assert session.plan.partitions[0].cached
    assert kept().keys() == suffixes
    log = capfd.readouterr().err
    assert all(str(path) in log and not path.stat().st_mode & 0o077 for path in kept().values())
    (parameters := iree.ParameterIndex()).load(str(kept()[".irpa"]))
    assert [(name, bytes(entry.file_view)) for name, entry in parameters.items()] == [("0", BIAS.tobytes())]


@pytest.mark.parametrize("open_session", ["provider option"], indirect=True)
def test_iree_run_module_runs_the_kept_files(open_session, kept, tmp_path):
    open_session(SHIFT, enable_ep_context_cache=1)
    flags = Standalone.run_flags(kept()[".vmfb"], kept()[".irpa"])
    tool = Path(sys.executable).with_name("iree-run-module")

    subprocess.run([tool, *flags, "--input=2x100xf32=1", f"--output=@{tmp_path}/y.npy"], check=True)

    assert_same([np.load(tmp_path / "y.npy")], [X + BIAS])


def test_a_model_without_weights_keeps_an_empty_archive(open_session, kept):
    open_session(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), save_intermediates=1)

    (parameters := iree.ParameterIndex()).load(str(kept()[".irpa"]))
    assert len(parameters) == 0


def test_the_mlir_is_kept_when_the_compiler_fails(open_session, kept, monkeypatch):
    monkeypatch.setattr(toolchain, "command", lambda *_: ["false"])

    with pytest.raises(Exception, match="CPU EP"):
        open_session(SHIFT, save_intermediates=1, cache=0)

    assert list(kept()) == [".mlir"]
    assert "llvm.func" in kept()[".mlir"].read_text()


def test_a_missing_temporary_folder_costs_only_a_warning(open_session, tmp_path, monkeypatch, capfd):
    open_session(SHIFT)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))

    assert_same(open_session(SHIFT, save_intermediates=1).run(None, {"x": X}), [X + BIAS])
    assert "cannot keep a program's files" in capfd.readouterr().err


@pytest.mark.parametrize(("options", "written_in_place"), [({}, 1), ({"enable_inplace_outputs": "0"}, 0)])
def test_outputs_are_written_in_place_unless_that_is_off(open_session, monkeypatch, options, written_in_place):
    programs, build = [], CpuBackend.build
    monkeypatch.setattr(CpuBackend, "build", lambda self, program: programs.append(program) or build(self, program))

    assert_same(open_session(SHIFT, **options).run(None, {"x": X}), [X + BIAS])
    assert [len(program.guard.in_place) for program in programs] == [written_in_place]


def build_library(path, statement=""):
    """A compiler library that runs a statement of C, and leaves the work of compiler and linker to the real one."""
    source = "#include <dlfcn.h>\n#include <stdio.h>\n"
    for name, first in [
        ("ireeCompilerRunMain", statement),
        ("ireeOptRunMain", statement),
        ("ireeCompilerRunLldMain", ""),
    ]:
        real = f'(int (*)(int, char**))dlsym(dlopen("{INSTALLED_LIBRARY}", RTLD_LAZY), "{name}")'
        source += f"int {name}(int count, char** words) {{ {first}; return ({real})(count, words); }}\n"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True)
    return path


def test_the_chosen_library_compiles_and_is_part_of_the_key(open_session, tmp_path):
    calls = tmp_path / "calls"
    library = build_library(tmp_path / "any name.so", f'fputs("call ", fopen("{calls}", "a"))')
    open_session(SHIFT)

    first, second = (open_session(SHIFT, compiler_lib_path=library) for _ in range(2))

    assert_same(first.run(None, {"x": X}), [X + BIAS])
    assert [session.plan.partitions[0].cached for session in (first, second)] == [False, True]
    assert calls.read_text().split() == ["call"] * 2  # the check, and one compilation
    before = toolchain.compiler_identity(Options(compiler_lib_path=library))
    build_library(library)
    assert toolchain.compiler_identity(Options(compiler_lib_path=library)) != before


@pytest.mark.parametrize("kind", ["text", "another library", "another processor"])
def test_a_wrong_library_is_an_error_even_with_the_module_in_the_cache(open_session, tmp_path, kind):
    library = tmp_path / COMPILER_LIBRARY
    if kind == "text":
        library.write_text("no library")
    elif kind == "another library":
        shutil.copy(iree.__file__, library)
    else:  # the loader skips such a file without a word
        contents = build_library(library).read_bytes()
        library.write_bytes(contents[:18] + bytes([20, 0]) + contents[20:])
    open_session(SHIFT)

    with pytest.raises(Exception, match="does not work as IREE's compiler library"):
        open_session(SHIFT, compiler_lib_path=tmp_path)


def test_the_library_comes_from_the_option_then_the_environment(monkeypatch, tmp_path):
    for name in ("option", "variable", COMPILER_LIBRARY):
        (tmp_path / name).touch()
    assert parse_options({}).compiler_lib_path is None

    monkeypatch.setenv("IREE_EP_COMPILER_LIB_DIR", f"{tmp_path}/")
    assert parse_options({}).compiler_lib_path == tmp_path / COMPILER_LIBRARY
    monkeypatch.setenv("IREE_EP_COMPILER_LIB", str(tmp_path / "variable"))
    assert parse_options({"compiler_lib_path": ""}).compiler_lib_path == tmp_path / "variable"
    assert parse_options({"compiler_lib_path": tmp_path / "option"}).compiler_lib_path == tmp_path / "option"
    with pytest.raises(OptionError, match=r"missing.*Search order"):
        parse_options({"compiler_lib_path": tmp_path / "missing"})


def test_the_manual_lists_every_option():
    page = (Path(__file__).parents[3] / "docs" / "reference" / "options.md").read_text()

    assert [field.name for field in dataclasses.fields(Options) if f"| `{field.name}` |" not in page] == []


# The stand-in for the compiler holds a pipe of the test's open for as long as it lives.
PARENT = """
import signal, subprocess, sys
from ortkiln.backends.iree import toolchain
from ortkiln.options import Options
signal.signal(signal.SIGINT, signal.default_int_handler)
toolchain.command = lambda *_: ["sh", "-c", 'exec sleep 100 > "$0"', sys.argv[1]]
communicate = subprocess.Popen.communicate
subprocess.Popen.communicate = lambda child, **how: print("waiting", flush=True) or communicate(child, **how)
try:
    toolchain.run_tool([], b"", Options(compile_timeout=float(sys.argv[2])))
finally:
    sys.stdin.read()  # so that it is not the end of this process that ends the child
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends the child of a killed parent")
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL, "timeout"])
def test_no_compiler_is_left_behind_nor_its_files(tmp_path, ending):
    os.mkfifo(pipe := tmp_path / "pipe")
    command = [sys.executable, "-c", PARENT, pipe, "2" if ending == "timeout" else "100"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}

    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as parent,
        pipe.open() as child,
    ):
        assert parent.stdout.readline() == b"waiting\n"
        if ending != "timeout":
            parent.send_signal(ending)

        assert select.select([child], [], [], 80)[0] and child.read() == ""

        deadline = time.monotonic() + 80
        while list(tmp_path.glob("ortkiln-*")) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert not list(tmp_path.glob("ortkiln-*"))
