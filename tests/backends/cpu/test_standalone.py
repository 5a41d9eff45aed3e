import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import assert_same, cpu_session, normal, our_session, parse
from ortkiln.backends.cpu.standalone import Standalone


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A session's own program, with dynamic sizes, and a way to run it in `iree-run-module`."""
    model = parse(
        """g (float[N, 19] x, int64[K] i) => (float[K, 37] y, int64[2, M] z) {
            p = MatMul(x, w)  y = Gather(p, i)  z = NonZero(x)
        }""",
        w=normal(np.random.default_rng(0), 19, 37),
    )
    folder = tmp_path_factory.mktemp("standalone")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(folder))
        our_session(model, enable_ep_context_cache=1)
    flags = Standalone.run_flags(*(next(folder.glob(f"*.{suffix}")).name for suffix in ("vmfb", "irpa")))

    def run(x, i):
        np.save(folder / "x.npy", x)
        np.save(folder / "i.npy", i)
        files = ["--input=@x.npy", "--input=@i.npy", "--output=@0.npy", "--output=@1.npy"]
        command = [Path(sys.executable).with_name("iree-run-module"), *flags, *files]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    return model, folder, run


@pytest.mark.parametrize("rows", [3, 33])
def test_sizes_come_from_the_inputs(saved, rng, rows):
    model, folder, run = saved
    feed = {"x": np.maximum(normal(rng, rows, 19), 0), "i": np.array([2, 0])}

    finished = run(**feed)

    assert finished.returncode == 0, finished.stderr
    y, z = cpu_session(model).run(None, feed)
    outputs = {array.dtype: array for array in map(np.load, [folder / "0.npy", folder / "1.npy"])}  # in any order
    assert_same([outputs[y.dtype], outputs[z.dtype]], [y, z])


@pytest.mark.parametrize(("columns", "index", "message"), [(18, 0, "input 0"), (19, 3, "failed|not valid")])
def test_bad_inputs_fail(saved, rng, columns, index, message):
    finished = saved[2](normal(rng, 3, columns), np.array([index]))

    assert finished.returncode == 1
    assert any(part in finished.stderr for part in message.split("|")), finished.stderr
