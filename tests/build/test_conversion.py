import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from helpers import cpu_session, normal, parse
from ortkiln import build


@pytest.fixture
def convert(run, tmp_path):
    def convert(model, *feeds, outputs=None):
        (case := tmp_path / "a casé").mkdir(exist_ok=True)
        onnx.save(model, case / "model.onnx")
        for number, feed in enumerate(feeds):
            (folder := case / f"test_data_set_{number}").mkdir(exist_ok=True)
            for kind, arrays in (("input", feed.values()), ("output", outputs or cpu_session(model).run(None, feed))):
                for position, array in enumerate(arrays):
                    onnx.save_tensor(numpy_helper.from_array(array), folder / f"{kind}_{position}.pb")
        [result] = run(build.convert_test_case("case", case)).results
        return result

    return convert


def run_module(result, flags):
    assert result.ok, result.error
    command = [Path(sys.executable).with_name("iree-run-module"), f"--flagfile={flags}"]
    return subprocess.run(command, cwd=result.path, capture_output=True, text=True)


def passes(result, flags="run.flags"):
    finished = run_module(result, flags)
    assert ("[SUCCESS]" if finished.returncode == 0 else "[FAILED]") in finished.stdout, finished.stderr
    return finished.returncode == 0


def test_each_data_set_passes_and_a_wrong_value_fails(convert, rng):
    model = parse(
        "g (float[N, 19] x, float[37] b) => (float[N, 37] y) { p = MatMul(x, w)  y = Add(p, b) }",
        w=rng.random((19, 37), np.float32),
        b=rng.random(37, np.float32),
    )

    result = convert(model, *({"x": rng.random((rows, 19), np.float32)} for rows in (3, 3, 8)))

    assert all(passes(result, f"{prefix}run.flags") for prefix in ("", "test_data_set_1.", "test_data_set_2."))
    assert len(list(result.path.glob("*.vmfb"))) == 2
    (np.fromfile(file := result.path / "output_0.bin", np.float32) * 1.01).tofile(file)
    assert not passes(result)


def test_scalars_empty_tensors_and_sizes_from_data(convert):
    model = parse("""g (int32[4] x, float[0, 2] e, double s) => (int64[1, N] i, bool[4] b, float[0, 2] f, double t) {
        i = NonZero(x)  b = Cast<to = 9>(x)  f = Neg(e)  t = Sqrt(s)
    }""")

    assert passes(convert(model, {"x": np.int32([0, -1, 0, 3]), "e": np.zeros((0, 2), "f4"), "s": np.array(-1.0)}))


def test_types_that_numpy_lacks(convert):
    model = parse(
        "g (int4[3] x, bfloat16[3] h) => (bfloat16[3] y, int4[3] z) { y = Cast<to=16>(x) z = Cast<to=22>(h) }"
    )
    x, h = (np.array([1, -2, 7], helper.tensor_dtype_to_np_dtype(t)) for t in (TensorProto.INT4, TensorProto.BFLOAT16))

    assert passes(convert(model, {"x": x, "h": h}, outputs=[h, x]))


def test_an_axis_that_is_an_input_joins_the_program(convert, rng):
    model = parse("g (float[2, 3] x, int64 k) => (float[2, 3] y) { y = CumSum(x, k) }")

    assert passes(convert(model, {"x": np.abs(normal(rng, 2, 3)), "k": np.array(1)}))


@pytest.mark.parametrize(
    ("text", "feed", "reason"),
    [
        ("g (float[2] x) => (float[2] y) { y = RandomUniformLike(x) }", {"x": np.ones(2, "f4")}, "RandomUniformLike"),
        ("g (string[1] x) => (string[1] y) { y = Identity(x) }", {"x": np.array(["a"], object)}, "STRING"),
        ("g (float[2] x) => (float[2] y) { y = Neg(x) }", {"x": np.ones(2)}, "is DOUBLE, and the model needs FLOAT"),
        ("g (float[2] x) => (float[2] y) { y = Neg(x) }", {}, "0 input files"),
    ],
)
def test_a_case_that_cannot_be_converted_says_why(convert, text, feed, reason):
    result = convert(parse(text), feed, outputs=[np.ones(2, "f4")])

    assert reason in result.error and not result.path.exists()


def test_input_files_may_name_their_tensors_in_another_order(convert, run, tmp_path):
    model = parse("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
    feed, case = {"a": np.float32([5, 7]), "b": np.float32([1, 2])}, tmp_path / "a casé"
    convert(model, feed)
    for position, name in enumerate("ba"):
        onnx.save_tensor(numpy_helper.from_array(feed[name], name), case / f"test_data_set_0/input_{position}.pb")

    assert passes(*run(build.convert_test_case("case", case)).built)


def test_a_dynamic_model_is_converted_with_the_checks_of_a_session(convert):
    model = parse("g (float[N] a, float[M] b) => (float[K] y) { y = Add(a, b) }")
    one, two, three = (np.ones(size, "f4") for size in (1, 2, 3))

    assert not convert(model, {"a": three, "b": two}, outputs=[three]).ok
    result = convert(model, {"a": three, "b": one})
    assert passes(result)
    flags = (result.path / "run.flags").read_text().replace("1xf32=@input_1.bin", "2xf32=1")
    (result.path / "other.flags").write_text(flags)
    assert "shape dimension 0 mismatch" in run_module(result, "other.flags").stderr
