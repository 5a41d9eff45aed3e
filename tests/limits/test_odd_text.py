"""A model's names and paths are anyone's text. They never change an answer, and are never obeyed."""

import json
import os
import sys

import numpy as np
import pytest

import ortkiln
from compiled_models import compile_to_bytes, load
from helpers import assert_matches_reference, assert_same, cpu_session, normal, our_session, parse
from ortkiln.cli import main
from ortkiln.cli.output import print_table
from ortkiln.engines.timing import Timing
from ortkiln.errors import CompileError
from ortkiln.tools import bench as benchmarking

ODD = "\"'%s%0{0}{\\n[/b]:smile:\x1b[2J\r\n\u202eé名"
# They differ only in characters that a careless spelling would drop, replace or normalize.
TWINS = ["\n", "\t", "\\n", "é", "e\u0301", "_", "\\xff", "\\xfe"]
FEEDS = {"x": np.float32([[1, 2], [3, 5], [8, 13]]), "i": np.int64([2, 0])}


def odd(name):
    return ODD + TWINS["xiwpqrny".index(name)]


def odd_model(*, invalid_inside=False, invalid_outside=False):
    """Protobuf takes only UTF-8, so bytes that are none go into the serialized model."""
    model = parse(
        """g (float[n, 2] x, int64[2] i) => (float[2, 2] y) {
            p = MatMul(x, w)  q = Gather(p, i)  r = Neg(q)  y = Mul(r, q)
        }""",
        w=np.float32([[1, 2], [3, 4]]),
    )
    graph = model.graph
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = odd(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = map(odd, list(node.input)), map(odd, list(node.output))
        node.name = "node" + node.output[0]
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = odd("n")
    data = model.SerializeToString()
    if invalid_inside:
        data = data.replace(odd("q").encode(), ODD.encode() + b"\xff\xfe\xfd")
        data = data.replace(odd("r").encode(), ODD.encode() + b"\xff")
    if invalid_outside:
        data = data.replace(odd("n").encode(), ODD.encode() + b"\xff\xff\xff\xff")
    return data


def odd_feeds(**changes):
    return {odd(name): value for name, value in (FEEDS | changes).items()}


def test_names_change_no_answer_and_stay_text_in_errors(driver):
    model = odd_model(invalid_inside=True, invalid_outside=True)
    assert_matches_reference(model, odd_feeds(), options={"driver": driver})

    with pytest.raises(Exception, match="Gather node") as raised:
        our_session(model, driver=driver).run(None, odd_feeds(i=np.int64([3, 0])))
    assert repr(ODD)[1:-1] in str(raised.value)


@pytest.mark.parametrize("load_compiled", [1, 0])
def test_names_survive_in_a_compiled_model(load_compiled):
    model = odd_model(invalid_inside=True, invalid_outside=True)

    session = load(compile_to_bytes(model), load_compiled=load_compiled)

    assert_same(session.run(None, odd_feeds()), cpu_session(model).run(None, odd_feeds()))


def test_an_invalid_byte_and_its_escape_stay_apart_in_a_nested_session(monkeypatch, rng):
    def refuse(*arguments, **keywords):
        raise CompileError("refused")

    model = parse(
        """g (float[n, n] x, float[n, n] z) => (float[n, n] y) {
            a_ = MatMul(x, x)  b____ = Add(a_, z)  y = Sub(a_, b____)
        }"""
    )
    data = model.SerializeToString().replace(b"a_", b"a\xff").replace(b"b____", rb"a\xff")
    monkeypatch.setattr("ortkiln.runtime.general.build_variant", refuse)

    assert_matches_reference(data, x=normal(rng, 3, 3), z=normal(rng, 1, 3), options={"fallback": True})


def test_no_name_reaches_the_compiler(monkeypatch):
    texts = []

    def record(text, objects, options):
        texts.append(text)
        raise CompileError("recorded")

    monkeypatch.setattr("ortkiln.backends.cpu.module.compile_libraries", record)
    our_session(odd_model(), fallback=True, cache=0)

    [text] = texts
    assert text.isascii() and "smile" not in text


@pytest.mark.parametrize("node", ['Pad<mode="{0}{x">(x, pads)', 'Resize<mode="{0}{x">(x, , scales)'])
def test_an_attribute_is_no_format_string(node):
    model = parse(f"g (float[a, b] x) => (float[?, ?] y) {{ y = {node} }}", pads=[1] * 4, scales=np.float32([2, 2]))

    with pytest.raises(Exception, match="fallback to CPU EP has been explicitly disabled") as raised:
        our_session(model)

    [note] = raised.value.__notes__
    assert note.startswith("declined: [Decline(") and "mode '{0}{x' is" in note


@pytest.fixture
def odd_path(tmp_path):
    """A model with odd names in a file with an odd name."""
    if sys.platform != "linux":
        pytest.skip("other systems refuse such file names")
    (folder := tmp_path / ODD.replace("/", "")).mkdir()
    (path := folder / f"{folder.name}.onnx").write_bytes(odd_model(invalid_inside=True))
    np.savez(folder / "inputs.npz", **odd_feeds())
    return path


@pytest.mark.parametrize("command", ["explain", "check", "run", "profile", "compile", "bench", "build"])
def test_commands_print_names_as_text(odd_path, command, capfd, monkeypatch):
    monkeypatch.setattr(benchmarking, "time_side_by_side", lambda *_: Timing(1.0, 1.0, 1.0, 1.0, 1.0))
    folder = odd_path.parent
    inputs = ["--input", str(folder / "inputs.npz")]
    arguments = {
        "explain": [],
        "bench": ["--dim", odd("n") + "=8"],
        "run": [*inputs, "--backend", "iree-cpu"],
        "profile": [*inputs, "--trace", str(folder / "trace.json")],
        "compile": [*inputs, "-o", str(folder / f"{folder.name}.out.onnx"), "--overwrite", "--side-file"],
        "build": ["-o", str(folder / "built"), "-j", "1"],
    }.get(command, inputs)

    def run(*more):
        with pytest.raises(SystemExit) as stop:
            main([command, str(odd_path), *arguments, *more])
        out, err = capfd.readouterr()
        assert stop.value.code == 0, err
        assert not {"\x1b", "\r", "\u202e", "😄"} & {*out, *err}
        return out

    run()
    assert json.loads(run("--json"))
    if command == "profile":
        assert any("smile" in str(event) for event in json.loads((folder / "trace.json").read_text())["traceEvents"])


def test_a_session_takes_odd_names_and_paths(odd_path):
    session = ortkiln.Session(odd_path, "iree-cpu")

    assert_same([session.run(odd_feeds())[odd("y")]], cpu_session(odd_model()).run(None, odd_feeds()))


@pytest.mark.parametrize("name", "xyn")
@pytest.mark.parametrize("use", [ortkiln.Session, ortkiln.check])
def test_an_interface_that_python_cannot_name_is_refused(use, name):
    spelled = odd(name).encode()
    data = odd_model().replace(spelled, spelled[:-1] + b"\xff")

    with pytest.raises(ortkiln.ModelError, match=r"xff' is not UTF-8"):
        use(data, backend="cpu" if use is ortkiln.Session else "iree-cpu")


def test_the_cpu_provider_s_error_may_quote_an_invalid_name():
    session = ortkiln.Session(odd_model(invalid_inside=True), "cpu")

    with pytest.raises(ortkiln.InputError, match=r"xff.*out of data bounds"):
        session.run(odd_feeds(i=np.int64([3, 0])))


def test_a_path_that_onnx_runtime_cannot_take_is_refused(odd_path):
    invalid = odd_path.with_name(os.fsdecode(b"\xff.onnx"))

    with pytest.raises(ortkiln.ArtifactError, match="only paths that are UTF-8"):
        ortkiln.compile(odd_path, invalid)
    with pytest.raises(ortkiln.ModelError, match="only paths that are UTF-8"):
        ortkiln.Session(odd_path.rename(invalid))


def test_a_piped_table_keeps_each_row_on_one_line(capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    print_table(["Node", "ms"], [["layer/" * 50, "1.5"]])

    assert ["layer/" * 50, "1.5"] in [line.split() for line in capfd.readouterr().out.splitlines()]
