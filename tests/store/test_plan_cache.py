import numpy as np
import pytest

from compiled_models import load
from helpers import assert_same, cpu_session, parse
from ortkiln.errors import CompileError
from ortkiln.planner import plan
from ortkiln.store import plan_cache

X = {"x": np.float32([[1, 2, 3], [4, 5, 6]])}
W = np.arange(3 * 200, dtype=np.float32).reshape(3, 200)


@pytest.fixture
def is_planned(monkeypatch, tmp_path):
    """Runs a model, checks its answers, and tells whether it was planned rather than found in the cache."""
    calls = []
    monkeypatch.setattr(plan_cache, "_FEWEST_NODES", 1)
    monkeypatch.setattr(plan_cache, "plan_graph", lambda *arguments: calls.append(1) or plan.plan_graph(*arguments))

    def run(model, **options):
        calls.clear()
        assert_same(load(model, cache_dir=tmp_path, **options).run(None, X), cpu_session(model).run(None, X))
        return bool(calls)

    return run


def layer(w=W, alpha=0.5, rows="N"):
    return parse(
        f"g (float[{rows}, 3] x) => (float[?, ?] y) {{ p = MatMul(x, w)  y = LeakyRelu<alpha = {alpha}>(p) }}", w=w
    )


def test_a_plan_serves_only_the_same_graph_weights_and_options(is_planned):
    assert is_planned(layer())
    assert not is_planned(layer(), threads=3)
    assert is_planned(layer(w=-W))
    assert is_planned(layer(w=-W, alpha=0.25))
    assert is_planned(layer(rows=2))
    assert is_planned(layer(), dim_specs="N(2,2)")
    assert is_planned(layer(), fallback=True)
    assert is_planned(layer(), cache=0)
    assert not is_planned(layer(w=-W))


def test_a_stored_plan_does_not_grow_with_the_weights(is_planned, tmp_path):
    is_planned(layer(w=(w := np.arange(3 * 100_000, dtype=np.float32).reshape(3, -1))))

    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < w.nbytes / 4


def test_a_plan_that_a_failure_shaped_is_not_kept(is_planned, monkeypatch):
    def fail(*arguments):
        raise CompileError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(plan, "compile_partition", fail)
        assert is_planned(layer(), fallback=True)

    assert is_planned(layer(), fallback=True)


def test_a_cache_that_cannot_be_written_warns_once(tmp_path, capfd):
    (tmp_path / "file").touch()

    load(layer(), dim_specs="N(2,2)", cache_dir=tmp_path / "file" / "cache")

    assert capfd.readouterr().err.count("cannot write to its cache") == 1
