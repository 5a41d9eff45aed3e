import json
from importlib.metadata import version

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from ortkiln.cli import main
from ortkiln.engines.engines import Engines
from ortkiln.engines.runner import SessionRunner
from ortkiln.engines.timing import Timing
from ortkiln.tools import bench as benchmarking


@pytest.fixture
def ortkiln(capfd, monkeypatch, tmp_path):
    """Runs a command in a folder that holds dense.onnx, and returns its status, output and error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    save(
        "dense.onnx", "g (float[batch, 2] x) => (float[batch, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"
    )

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return stop.value.code, *capfd.readouterr()

    return run


def save(path, text, node_name=""):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')
    model.graph.node[0].name = node_name
    onnx.save(model, path)


def test_explain_tells_what_runs_where(ortkiln):
    status, out, err = ortkiln("explain", "dense.onnx")

    assert (status, err) == (0, "")
    assert "runs 1 of 1 node (100%) in 1 partition" in out


def test_explain_prints_a_node_name_as_text(ortkiln):
    name = "[/bold]:smile:\x1b[2J\nnext"
    save("text.onnx", "g (string[2] s) => (string[2] y) { y = StringConcat(s, s) }", name)

    assert r"[/bold]:smile:\x1b[2J\nnext" in ortkiln("explain", "text.onnx")[1]
    assert json.loads(ortkiln("explain", "text.onnx", "--json")[1])["declined"][0]["node"] == name


@pytest.mark.parametrize("dim", [["batch=3"], [" batch = 3"], ["batch", "=", "3"], ["batch=", "3"], ["batch", "=3"]])
def test_bench_runs_at_the_given_size(ortkiln, monkeypatch, dim):
    def run_once(reference, ours, rounds):
        np.testing.assert_allclose(ours(), reference(), rtol=1e-5)
        return Timing(2.0, 1.0, 2.0, 1.5, 2.5)

    monkeypatch.setattr(benchmarking, "time_side_by_side", run_once)

    result = json.loads(ortkiln("bench", "--dim", *dim, "dense.onnx", "--threads", "1", "--json")[1])

    assert (result["inputs"], result["threads"], result["share"], result["agrees"]) == ({"x": [3, 2]}, 1, 1, True)


def test_bench_prints_a_table(ortkiln, monkeypatch):
    monkeypatch.setattr(benchmarking, "time_side_by_side", lambda *_: Timing(0.003, 0.002, 1.5, 1.4, 1.6))

    status, out, _ = ortkiln("bench", "dense.onnx")

    assert status == 0
    assert "3.000 ms 2.000 ms 1.50x" in " ".join(out.split())


@pytest.mark.parametrize("source", ["x=x.npy", "x = x.pb", "inputs.npz"])
def test_check_reads_each_kind_of_input_file(ortkiln, monkeypatch, source):
    x = np.array([[5, 6]], np.float32)
    np.save("x.npy", x)
    np.savez("inputs.npz", x=x)
    onnx.save_tensor(onnx.numpy_helper.from_array(x), "x.pb")
    seen, run = [], SessionRunner.run
    monkeypatch.setattr(
        SessionRunner, "run", lambda runner, feeds: seen.append(feeds["x"].tolist()) or run(runner, feeds)
    )

    status, out, _ = ortkiln("check", "dense.onnx", "--input", source)

    assert (status, seen) == (0, [[[5, 6]]] * 2)
    assert "OK: the outputs agree" in out


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["rate=16000", "k=2", "--input", "on=true"], [32000, 32000]),
        (["rate = 8e3", "k=1,-0.5", "--input", "on=1"], [8000, -4000]),
        (["rate=+3", "k=[1,", "2]", "--input", "on=FALSE"], [0, 0]),
    ],
)
def test_inputs_may_be_numbers(ortkiln, given, expected):
    save(
        "gain.onnx",
        "g (int64 rate, float[2] k, bool[1] on) => (float[2] y)"
        "{ r = Cast<to=1>(rate)  f = Cast<to=1>(on)  p = Mul(r, k)  y = Mul(p, f) }",
    )
    inputs = ["--input", given[0], "--input", *given[1:]]

    result = json.loads(ortkiln("run", "gain.onnx", "--backend", "cpu", "--json", *inputs)[1])

    assert result["outputs"][0]["values"] == expected


def test_a_number_that_the_input_cannot_hold_is_refused(ortkiln):
    save("rate.onnx", "g (int64 rate) => (int64 y) { y = Neg(rate) }")

    status, _, err = ortkiln("bench", "rate.onnx", "--input", "rate=0.5")

    assert status == 2
    assert "'rate' is not a tensor of int64" in err


def test_check_shows_the_inputs_and_does_not_pass_on_vacuous_ones(ortkiln):
    save("dead.onnx", "g (float[N, 8] x, float k) => (float[N, 8] y) { a = Sub(x, k)  y = Relu(a) }")

    status, out, _ = ortkiln("check", "dead.onnx", "--input", "k=100")

    assert status == 1
    assert "k float32 [] 100 given x float32 [1, 8] -0.536 to 1.3 generated" in " ".join(out.split())
    assert "INCONCLUSIVE" in out


def test_the_version_is_shown(ortkiln):
    assert ortkiln("--version")[:2] == (0, f"ortkiln {version('ortkiln')} (ONNX Runtime {ort.__version__})\n")


def test_check_exits_with_1_and_saves_a_reproducer_on_a_mismatch(ortkiln, monkeypatch):
    def negating(engines, model, **_):
        runner = engines.reference(model)
        run = runner.session.run
        runner.session.run = lambda *arguments: [-output for output in run(*arguments)]
        return runner

    monkeypatch.setattr(Engines, "ours", negating)

    status, out, _ = ortkiln("check", "dense.onnx", "--save-reproducer", "fault")
    assert status == 1
    assert "The first node to diverge is y (MatMul)" in out

    status, out, _ = ortkiln("check", "fault/model.onnx", "--input", "fault/inputs.npz", "--json")
    assert (status, json.loads(out)["divergence"]["node"]) == (1, "y")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain absent.onnx", "no such file"),
        ("explain corrupt.onnx", "cannot load corrupt.onnx"),
        ("explain dense.onnx --backend tpu", "choose from iree-cpu"),
        ("explain dense.onnx --option thread=2", "did you mean 'threads'"),
        ("explain dense.onnx --option threads", "NAME=VALUE"),
        ("bench dense.onnx --threads -1", "option 'threads'"),
        ("bench dense.onnx --dim rows=2", "its names are 'batch'"),
        ("bench dense.onnx --dim batch=-2", "NAME=SIZE"),
        ("bench dense.onnx --dim batch=99999999999999999999", "cannot generate input 'x'"),
        ("check corrupt.onnx", "cannot load corrupt.onnx"),
        ("profile dense.onnx --dim rows=2", "its names are 'batch'"),
        ("check dense.onnx --input x=absent.npy", "cannot read absent.npy"),
        ("check dense.onnx --input x.npy", "NAME=FILE"),
        ("run dense.onnx", "missing input 'x' (float32 [batch, 2])"),
        ("run dense.onnx --input x=wide.npy", "has shape [1, 3], but must have [batch, 2]"),
        ("run dense.onnx --input x=wide.npy -o dense.onnx", "takes an .npz file"),
        ("run dense.onnx --backend cuda", "CUDAExecutionProvider is not installed"),
        ("run dense.onnx --option tensorrt.fp16=maybe", "option 'fp16' is 'maybe'"),
        ("run dense.onnx --option backend=cpu", "cannot be set with --option"),
        ("compile dense.onnx -o corrupt.onnx", "give --overwrite"),
        ("compile corrupt.onnx -o out.onnx", "cannot load corrupt.onnx"),
        ("compile dense.onnx -o dense.onnx/out.onnx", "cannot write"),
        ("compile dense.onnx -o out.onnx --target-cpu z80", "option 'target_cpu'"),
    ],
)
def test_a_mistake_is_one_line(ortkiln, tmp_path, command, message):
    (tmp_path / "corrupt.onnx").write_bytes((tmp_path / "dense.onnx").read_bytes()[:30])
    np.save("wide.npy", np.ones((1, 3), np.float32))

    status, out, err = ortkiln(*command.split())

    [line] = err.splitlines()
    assert (status, out) == (2, "")
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.parametrize("command", ["run", "compile", "explain", "bench", "check", "profile"])
def test_help_has_an_example(ortkiln, command):
    assert f"Example: ortkiln {command} model.onnx" in ortkiln(command, "--help")[1]


def test_profile_ties_each_kernel_to_its_node(ortkiln):
    status, out, _ = ortkiln("profile", "dense.onnx", "--dim", "batch=5")

    assert status == 0
    assert "MatMul node 'y' Dense 5x2 by 2 1 " in " ".join(out.split())


def test_profile_writes_json_and_a_trace(ortkiln, tmp_path):
    np.save("x.npy", np.ones((7, 2), np.float32))

    result = json.loads(ortkiln("profile", "dense.onnx", "--input", "x=x.npy", "--json", "--trace", "trace.json")[1])

    [kernel], [kind] = result["kernels"], result["kinds"]
    assert (kernel["shape"], kernel["operations"], kind["kind"]) == ([7, 2], 2 * 7 * 2 * 2, "Dense")
    run, partition, dense = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert run["ts"] <= partition["ts"] <= dense["ts"] <= run["ts"] + run["dur"]
    assert dense["args"]["node"] == "MatMul node 'y'"


def test_profile_accepts_a_model_without_kernels(ortkiln):
    save("text.onnx", "g (string[2] s) => (string[2] y) { y = StringConcat(s, s) }")

    status, out, _ = ortkiln("profile", "text.onnx")

    assert status == 0
    assert "0.000 ms in kernels" in out


def test_profile_times_the_nodes_of_another_provider(ortkiln):
    result = json.loads(ortkiln("profile", "dense.onnx", "--backend", "cuda,cpu", "--dim", "batch=5", "--json")[1])

    [kernel] = result["kernels"]
    assert (result["backend"], kernel["kind"], kernel["shape"], kernel["calls"]) == ("cpu", "MatMul", [5, 2], 1)


@pytest.mark.parametrize("source", ["x=x.NPY", "x=x.pb", "inputs.npz", "x=inputs.npz", "x=unnamed.npz"])
def test_run_prints_the_outputs_for_each_kind_of_input_file(ortkiln, tmp_path, source):
    x = np.array([[5, 6]], np.float32)
    with (tmp_path / "x.NPY").open("wb") as file:
        np.save(file, x)
    np.savez("inputs.npz", x=x)
    np.savez("unnamed.npz", x)
    onnx.save_tensor(onnx.numpy_helper.from_array(x), "x.pb")

    result = json.loads(ortkiln("run", "dense.onnx", "--input", source, "--json")[1])

    assert result["backend"] == "iree-cpu"
    assert result["outputs"] == [{"name": "y", "type": "float32", "shape": [1, 2], "values": [[23, 34]]}]


def test_run_saves_outputs_of_any_name_and_tells_of_fallbacks(ortkiln):
    save("named.onnx", "g (float[2] x) => (float[2] file) { file = Neg(x) }")
    np.save("x.npy", np.array([1, 2], np.float32))

    status, out, _ = ortkiln("run", "named.onnx", "--input", "x=x.npy", "--backend", "cuda, cpu", "-o", "out/y.npz")

    assert status == 0
    assert "Passed over cuda" in out
    assert "-1.0 -2.0" in out
    with np.load("out/y.npz") as saved:
        assert saved["file"].tolist() == [-1, -2]


def test_compile_writes_a_model_that_run_takes(ortkiln):
    np.save("x.npy", np.array([[5, 6]], np.float32))

    report = json.loads(ortkiln("compile", "dense.onnx", "-o", "out.onnx", "--json")[1])
    result = json.loads(ortkiln("run", "out.onnx", "--input", "x=x.npy", "--json")[1])

    assert (report["backend"], report["checked"], report["share"]) == ("iree-cpu", True, 1)
    assert result["outputs"][0]["values"] == [[23, 34]]


def test_compile_says_when_it_could_not_check(ortkiln):
    status, out, _ = ortkiln("compile", "dense.onnx", "-o", "out.onnx", "--target-cpu", "riscv64")

    assert status == 0
    assert "Not checked: this processor cannot run code for riscv64." in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "dense.onnx"], "Missing option '--output' / '-o'. (see `ortkiln compile --help`)"),
        (["run", "dense.onnx", "--threads", "many"], "--threads"),
        (["explain", "dense.onnx", "--jsn"], "--json"),
        (["biuld"], "No such command 'biuld'"),
        (["cache"], "(see `ortkiln cache --help`)"),
    ],
)
def test_a_usage_error_is_one_line(ortkiln, arguments, message):
    status, out, err = ortkiln(*arguments)

    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("error: ") and message in err


def test_without_arguments_it_shows_the_help(ortkiln):
    assert ortkiln() == ortkiln("--help")


def test_explain_leads_with_the_root_cause_and_what_it_drags_along(ortkiln):
    save(
        "odd.onnx",
        """g (float[N, 64] x, int64[?] shape, bool c) => (float[?] y) <int64[1] flat = {-1}> {
            r = Reshape(x, shape)  a = Neg(r)  b = Exp(a)
            f = If(c) <then_branch = t () => (float[] p) { p = Relu(b) },
                       else_branch = e () => (float[] q) { q = Abs(b) }>
            y = Reshape(f, flat)
        }""",
    )

    lines = ortkiln("explain", "odd.onnx")[1].splitlines()
    declined = json.loads(ortkiln("explain", "odd.onnx", "--json")[1])["declined"]

    assert lines[2] == "On the CPU provider: 7 nodes, from 1 cause"
    assert lines[3].startswith("  Reshape r: ")
    assert lines[4].startswith("    Drags along 6 nodes: ")
    assert {each["node"]: each["cause"] for each in declined} == {"r": None} | dict.fromkeys("abfpqy", "r")
