from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pytest

from helpers import parse
from ortkiln import build


@pytest.fixture
def out(tmp_path):
    return tmp_path / "résultat 模型"


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as executor:
        yield executor


@pytest.fixture
def run(out, threads):
    """Builds in threads, which start at once."""
    return partial(build.run, output_dir=out, executor=threads)


@pytest.fixture
def save_model():
    """Writes `y = x * w`. Every weight gives the same code, so the cache saves all compilations but one."""

    def save(path, weight=2.0, data=None):
        model = parse("g (float[512] x) => (float[512] y) { y = Mul(x, w) }", w=np.arange(512, dtype="f4") * weight)
        path.parent.mkdir(parents=True, exist_ok=True)
        if data:
            (path.parent / data).unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=bool(data), location=data)
        return path

    return save
