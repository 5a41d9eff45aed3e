"""Nobody can read a model's weights from the cache."""

import numpy as np

from compiled_models import load
from helpers import assert_same, cpu_session, normal, parse
from ortkiln.planner import plan
from ortkiln.store import plan_cache

SIZES = (1, 2, 3, 8, 31, 64, 65, 300, 5000)


def test_no_weight_is_in_the_cache_as_it_is_or_transformed(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(plan_cache, "_FEWEST_NODES", 1)
    weights, lines = {}, []
    for n in SIZES:
        weights |= {f"w{n}": normal(rng, n, 2), f"b{n}": normal(rng, n), f"h{n}": normal(rng, n).astype(np.float16)}
        lines.append(
            f"p{n} = Gemm<transB = 1, alpha = 3.0, beta = 0.5>(x, w{n}, b{n})"
            f"  c{n} = Cast<to = 1>(h{n})  y{n} = Mul(p{n}, c{n})"
        )
    outputs = ", ".join(f"float[N, {n}] y{n}" for n in SIZES)
    model = parse(f"g (float[N, 2] x) => ({outputs}) {{ {'  '.join(lines)} }}", **weights)
    feed = {"x": normal(rng, 3, 2)}

    load(model, cache_dir=tmp_path)
    monkeypatch.setattr(plan_cache, "plan_graph", None)
    monkeypatch.setattr(plan, "compile_partition", None)
    assert_same(load(model, cache_dir=tmp_path).run(None, feed), cpu_session(model).run(None, feed))

    files = [path.read_bytes() for path in tmp_path.glob("*.kiln")]
    assert len(files) == 2  # the plan and the module
    for name, weight in weights.items():
        wide = weight.astype(np.float32)
        for form in (weight, wide, wide.T, 3 * wide, 3 * wide.T, wide / 2, wide.astype(np.float64)):
            # Fewer than four bytes would be found by chance.
            assert form.nbytes < 4 or not any(form.tobytes()[:8] in file for file in files), name
    assert not any(b"Gemm" in file or b"ELF" + bytes([2, 1, 1]) in file for file in files)
