"""Weights in a mapped file leave memory once they are packed."""

import mmap
import sys

import numpy as np
import onnx
import psutil
import pytest

from compiled_models import compile_to_file
from helpers import assert_same, cpu_session, normal, our_session, parse
from ortkiln.pages import read_once, release_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages are a file's own")
LAYERS, WIDTH = 4, 1024


def resident_bytes(folder):
    return sum(each.rss for each in psutil.Process().memory_maps() if each.path.startswith(str(folder)))


@pytest.mark.parametrize("compiled", [False, True])
def test_packed_weights_are_resident_once(rng, tmp_path, compiled):
    steps = " ".join(f"x{at + 1} = MatMul(x{at}, w{at})" for at in range(LAYERS))
    weights = {f"w{at}": normal(rng, WIDTH, WIDTH) / 32 for at in range(LAYERS)}
    model = parse(f"g (float[N, {WIDTH}] x0) => (float[N, {WIDTH}] x{LAYERS}) {{ {steps} }}", **weights)
    feed = {"x0": normal(rng, 3, WIDTH)}
    expected = cpu_session(model).run(None, feed)
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    session = our_session(path := compile_to_file(path, tmp_path / "out" / "m.onnx") if compiled else path)

    assert_same(session.run(None, feed), expected)
    assert resident_bytes(path.parent) < weights["w0"].nbytes / 4


def test_only_the_pages_that_a_file_can_give_back_are_released(rng, tmp_path):
    anonymous = rng.integers(1, 255, 2**20, np.uint8)
    expected = anonymous.copy()
    anonymous.tofile(path := tmp_path / "weights")
    with path.open("rb") as file:
        private = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    private[[5, 2**19]] = 0
    assert private.sum() > 0
    assert resident_bytes(tmp_path) == private.nbytes

    release_pages([anonymous, private])

    assert resident_bytes(tmp_path) == 2 * mmap.PAGESIZE
    assert b"".join(read_once(anonymous.data)) == expected.tobytes()
    expected[[5, 2**19]] = 0
    np.testing.assert_array_equal(private, expected)
