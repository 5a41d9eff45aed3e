import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortkiln
from helpers import parse
from ortkiln import Session

TYPES = [
    *("bool", "float16", "float", "double", "bfloat16"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)),
    *(f"float8{layout}" for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
]


def test_inputs_and_outputs_are_described():
    model = parse(
        """g (float[batch, ?, 2] x, int64 k, bfloat16[] any, seq(float[2]) list) => (float[batch, ?, 2] y) {
            y = Neg(x)
        }"""
    )

    session = Session(model, "cpu")

    assert [(spec.name, spec.dtype, spec.shape) for spec in session.inputs] == [
        ("x", np.float32, ("batch", None, 2)),
        ("k", np.int64, ()),
        ("any", ml_dtypes.bfloat16, None),
        ("list", None, None),
    ]
    assert str(session.outputs[0]) == "'y' (float32 [batch, ?, 2])"


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"missing input 'x' \(float32 \[batch, 4\]\)"),
        ({"X": np.ones((1, 4), "f4")}, r"no input 'X'; its inputs are 'x' \(float32 \[batch, 4\]\)"),
        ({"x": np.ones((1, 4))}, "'x' is float64, but must be float32"),
        ({"x": np.ones((1, 5), "f4")}, r"'x' has shape \[1, 5\], but must have \[batch, 4\]"),
        ({"x": np.ones(4, "f4")}, r"'x' has shape \[4\], but must have \[batch, 4\]"),
        ({"x": [[1, 2], [3]]}, "'x' is not a tensor of float32"),
        ({"x": [["1", "2", "3", "4"]]}, "'x' is not a tensor of float32"),
        ({"x": [[1, 2, 3, None]]}, "None is not a value"),
        ([np.ones((1, 4), "f4")], "a mapping by name, not list"),
    ],
)
def test_a_wrong_input_is_reported_with_what_was_expected(dense, inputs, message):
    with pytest.raises(ortkiln.InputError, match=message):
        Session(dense, "iree-cpu").run(inputs)


def test_lists_and_any_layout_of_an_array_give_the_same_result(dense, x):
    session = Session(dense, "iree-cpu")

    for given in (
        x.tolist(),
        x.astype(">f4"),
        np.asfortranarray(x),
        np.broadcast_to(x, x.shape),
        np.repeat(x, 2, 1)[:, ::2],
    ):
        np.testing.assert_array_equal(session.run({"x": given})["y"], 2 * x)


def test_the_items_of_a_sequence_are_held_to_its_type():
    session = Session(parse("g (seq(float[1]) s) => (float[n] y) { y = ConcatFromSequence<axis=0>(s) }"), "cpu")

    assert session.run({"s": ([1], np.float32([2]))})["y"].tolist() == [1, 2]
    with pytest.raises(ortkiln.InputError, match=r"'s\[0\]' is float64, but must be float32"):
        session.run({"s": [np.ones(1)]})


def test_samples_must_have_names(dense, x, tmp_path):
    for call in (
        lambda: Session(dense, "fastest", sample_inputs=x),
        lambda: ortkiln.check(dense, [x]),
        lambda: ortkiln.compile(dense, tmp_path / "out.onnx", sample_inputs=x),
    ):
        with pytest.raises(ortkiln.InputError, match="a mapping by name"):
            call()


def test_a_list_is_never_rounded_to_integers():
    session = Session(parse("g (int64[1] k) => (int64[1] y) { y = Neg(k) }"), "cpu")

    assert session.run({"k": [2.0]})["y"].tolist() == [-2]
    with pytest.raises(ortkiln.InputError, match="would change"):
        session.run({"k": [2.5]})


@pytest.mark.parametrize("name", TYPES)
def test_each_type_goes_in_and_comes_out(name):
    code = onnx.TensorProto.DataType.Value(name.upper())
    model = parse(f"g ({name}[3] x) => ({name}[3] y, float[3] z) {{ z = Cast<to=1>(x) y = Cast<to={code}>(z) }}")
    x = np.array([1, 0, 1 if name == "bool" else 6]).astype(onnx.helper.tensor_dtype_to_np_dtype(code))

    y, z = Session(model, "cpu").run({"x": x}).values()

    assert (y.dtype, y.tolist(), z.tolist()) == (x.dtype, x.tolist(), x.astype("f4").tolist())


def test_bfloat16_runs_on_our_back_end():
    session = Session(parse("g (bfloat16[2] x) => (bfloat16[2] y) { y = Add(x, x) }"), "iree-cpu")
    prepared = session.prepare({"x": [1.5, -3]})

    for y in session.run({"x": [1.5, -3]})["y"], prepared.run()["y"]:
        assert (y.dtype, y.tolist()) == (ml_dtypes.bfloat16, [3, -6])


@pytest.mark.parametrize("text", [["é"], np.array(["é"]), np.array(["é"], object), np.array(["é".encode()])])
def test_strings_and_chosen_outputs(mixed, x, text):
    session = Session(mixed, "cpu")

    assert session.run({"x": x, "s": text}, ["t"]) == {"t": ["éé"]}
    with pytest.raises(ortkiln.InputError, match="no output 'z'; its outputs are 'y', 't'"):
        session.run({"x": x, "s": text}, ["z"])


def test_an_initializer_that_is_an_input_can_be_overridden():
    session = Session(parse("g (float[1] x, float[1] b) => (float[1] y) { y = Add(x, b) }", b=np.ones(1, "f4")), "cpu")

    assert [spec.name for spec in session.inputs] == ["x"]
    assert (session.run({"x": [1]})["y"], session.run({"x": [1], "b": [5]})["y"]) == (2, 6)


def test_dims_fix_a_size(dense, x):
    session = Session(dense, "cpu", dims={"batch": 2})

    assert session.inputs[0].shape == session.outputs[0].shape == (2, 4)
    with pytest.raises(ortkiln.InputError, match=r"must have \[2, 4\]"):
        session.run({"x": x})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"rows": 2}}, "no dynamic dimension 'rows'; its names are 'batch'"),
        ({"dims": {"batch": -1}}, "dimension 'batch' is '-1'"),
        ({"dims": {"batch": 1.5}}, "dimension 'batch' is '1.5'"),
        ({"threads": -1}, "option 'threads'"),
        ({"inter_threads": "many"}, "option 'inter_threads'"),
        ({"parallel_execution": 2}, "option 'parallel_execution'"),
        ({"profiling": 3}, "option 'profiling'"),
        ({"precison": "bf16"}, "did you mean 'precision'"),
        ({"paralel_execution": True}, "did you mean 'parallel_execution'"),
        ({"provider_options": "a=1"}, "must be a mapping"),
    ],
)
def test_a_bad_option_is_refused(dense, options, message):
    with pytest.raises(ortkiln.OptionError, match=message):
        Session(dense, **options)


def test_a_switch_for_profiling_is_not_taken_for_a_path(dense, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    assert Session(dense, "cpu", profiling="True\r").end_profiling().name.startswith("ortkiln_profile")
    with pytest.raises(ortkiln.Error, match="not being profiled"):
        Session(dense, "cpu", profiling="false").end_profiling()


def test_threads_and_parallel_execution_reach_onnx_runtime(dense, x):
    session = Session(dense, "iree-cpu", threads=1, parallel_execution=True, inter_threads=2)

    settings = session._runner.session.get_session_options()
    assert (settings.intra_op_num_threads, settings.inter_op_num_threads) == (1, 2)
    assert settings.execution_mode == ort.ExecutionMode.ORT_PARALLEL
    assert settings.get_session_config_entry("ep.iree.threads") == "1"
    np.testing.assert_array_equal(session.run({"x": x})["y"], 2 * x)


def test_without_threads_onnx_runtime_keeps_its_own_threading(dense):
    settings = Session(dense, "iree-cpu")._runner.session.get_session_options()

    assert settings.intra_op_num_threads == 0
    for key in ("ep.iree.threads", "session.intra_op.allow_spinning"):
        with pytest.raises(RuntimeError, match="does not have"):
            settings.get_session_config_entry(key)


def test_threads_share_a_session(dense):
    session = Session(dense, "iree-cpu")

    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda rows: session.run({"x": np.ones((rows, 4), "f4")})["y"].sum(), range(40))

    assert list(sums) == [8 * rows for rows in range(40)]


def test_profiling_leaves_one_trace(tmp_path):
    model = parse("g (string[1] s) => (string[1] t) { t = StringConcat(s, s) }")
    session = Session(model, ["iree-cpu", "cpu"], profiling=tmp_path / "traces" / "app")
    session.run({"s": ["a"]})

    trace = session.end_profiling()

    assert list(tmp_path.glob("traces/app*")) == [trace]
    assert any(event["args"].get("op_name") == "StringConcat" for event in json.loads(trace.read_text()))
    with pytest.raises(ortkiln.Error, match="not being profiled"):
        session.end_profiling()


def test_a_session_does_not_import_onnx(dense, tmp_path):
    dense.graph.input.append(onnx.helper.make_tensor_value_info("scalar", onnx.TensorProto.FLOAT, []))
    onnx.save(dense, tmp_path / "model.onnx")
    program = (
        "import sys, ortkiln; session = ortkiln.Session('model.onnx', dims={'batch': 1});"
        "print(session.backend, session.run({'x': [[1, 2, 3, 4]], 'scalar': 0})['y'].sum(), 'onnx' in sys.modules)"
    )

    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)

    assert (result.stdout, result.stderr) == ("iree-cpu 20.0 False\n", "")
