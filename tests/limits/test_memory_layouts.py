"""Weights and inputs lie wherever the file or the caller put them."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortkiln
from helpers import assert_matches_reference, assert_same, cpu_session, normal, our_session, parse

TEXT = """g (float[n, 40] x, int64[n] i) => (float[n, 40] y, double[n, 40] z) {
    p = MatMul(x, w)  y = Add(p, x)  z = Gather(table, i)
}"""


def model_and_feeds(rng):
    model = parse(TEXT, w=normal(rng, 40, 40), table=normal(rng, 9, 40, dtype=np.float64))
    return model, {"x": normal(rng, 5, 40), "i": rng.integers(0, 9, 5)}


def at_offset(array, offset):
    memory = np.zeros(array.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    moved = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def layouts(array):
    yield np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)  # read-only
    yield np.repeat(array, 2, -1)[..., ::2]
    yield array[::-1].copy()[::-1]
    yield np.asfortranarray(array)
    yield np.broadcast_to(array[:1], array.shape)
    yield from (at_offset(array, offset) for offset in (1, 2, 4, 8, 36))


@pytest.mark.parametrize("offset", [1, 4, 8])
def test_external_weights_may_start_at_any_byte(driver, rng, tmp_path, offset):
    model, feeds = model_and_feeds(rng)
    expected = cpu_session(model).run(None, feeds)
    with (tmp_path / "weights").open("wb") as file:
        file.write(bytes(offset))
        for tensor in model.graph.initializer:
            onnx.external_data_helper.set_external_data(tensor, "weights", file.tell(), len(tensor.raw_data))
            file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    assert_same(our_session(tmp_path / "model.onnx", driver=driver).run(None, feeds), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_large_weights_go_with_their_session(rng, tmp_path, monkeypatch):
    ortkiln.register()
    monkeypatch.setattr("ortkiln.provider.hooks._WORTH_COLLECTING", 1)
    onnx.save(model_and_feeds(rng)[0], tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    session, maps = our_session(tmp_path / "model.onnx"), Path("/proc/self/maps")
    assert str(tmp_path) in maps.read_text()

    del session

    assert str(tmp_path) not in maps.read_text()


def test_inputs_may_be_read_only_strided_or_misaligned(driver, rng):
    model, feeds = model_and_feeds(rng)
    cases = [{"x": x, "i": i} for x, i in zip(layouts(feeds["x"]), layouts(feeds["i"]), strict=True)]

    assert_matches_reference(model, *cases, options={"driver": driver})


def test_a_session_from_bytes_takes_such_inputs_too(rng):
    model, feeds = model_and_feeds(rng)
    session, reference = ortkiln.Session(model.SerializeToString(), "iree-cpu"), cpu_session(model)

    for x, i in zip(layouts(feeds["x"]), layouts(feeds["i"]), strict=True):
        results = session.run({"x": x, "i": i})
        assert_same([results["y"], results["z"]], reference.run(None, {"x": x.copy(), "i": i.copy()}))
