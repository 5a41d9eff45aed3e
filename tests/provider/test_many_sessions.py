"""A server that creates, runs and destroys sessions without end."""

import gc
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest

from helpers import assert_same, cpu_session, normal, our_session, parse


def one_node_models(rng):
    """Pairs of a model and its feed. Operands that `x` does not give are initializers."""
    x = normal(rng, 64, 96)

    def case(node, outputs="float[?, ?] y", **weights):
        inputs = "float[N, 96] x" if "x" in node.partition("(")[2] else ""
        return parse(f"g ({inputs}) => ({outputs}) {{ {node} }}", 24, **weights), {"x": x} if inputs else {}

    return [
        case("y = ReduceSum(x, a)", a=[1]),
        case("y = ReduceMean(x, a)", a=[0]),
        case("y = ArgMax<axis=1>(x)", "int64[?, ?] y"),
        case("y = CumSum(x, a)", a=1),
        case("y = Gather(x, i)", i=[5, -1, 0]),
        case("y = Concat<axis=0>(x, w)", w=normal(rng, 64, 96)),
        case("y = Reshape(x, s)", s=[-1, 32]),
        case("y = Transpose(x)"),
        case("y = Slice(x, s, e)", s=[1, 2], e=[-1, 50]),
        case("y, z = Split<axis=1, num_outputs=2>(x)", "float[?, ?] y, float[?, ?] z"),
        case("y = Tile(x, r)", r=[2, 3]),
        case("y = Pad(x, p)", p=[1, 0, 2, 3]),
        case("y = Expand(x, s)", "float[?, ?, ?] y", s=[2, 1, 1]),
        case("y = Where(c, x, w)", c=normal(rng, 96) > 0, w=normal(rng, 96)),
        case("y = Shape(x)", "int64[2] y"),
        case("y = Range(a, b, d)", "int64[?] y", a=3, b=400, d=7),
        case("y = MatMul(x, w)", w=normal(rng, 96, 256)),
        case("y = Gemm<transB=1>(x, w, b)", w=normal(rng, 256, 96), b=normal(rng, 256)),
    ]


def holdings():
    """What is held of each kind of native object, or of the Python objects that own one."""
    from ortkiln.provider import hooks

    gc.collect()
    mx = sys.modules.get("mlx.core")
    return {
        "providers": len(hooks._providers),
        "kernels": len(hooks._kernels),
        "programs": sum(type(item).__name__ in ("ExecutorProgram", "LoadedProgram") for item in gc.get_objects()),
        "threads": psutil.Process().num_threads(),
        "files": psutil.Process().num_fds(),
        "bytes in MLX": mx and mx.get_active_memory(),
    }


@pytest.mark.parametrize("driver", ["local-task", "mlx"])
def test_500_sessions_are_right_and_leave_nothing_behind(rng, driver):
    if driver == "mlx":
        pytest.importorskip("mlx.core", reason="MLX is not installed: pip install 'ortkiln[mlx]'")
    # In a new process, since this one's resident memory also grows by touching pages that other tests have freed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        (held, *_, still_held), resident = zip(*other.submit(serve_500, rng, driver).result(), strict=True)

    assert all(amount is None or amount <= held[kind] for kind, amount in still_held.items()), (held, still_held)
    # A leak shows in every round, whereas the allocator takes a new arena only now and then.
    assert min(after - before for before, after in itertools.pairwise(resident)) < 100 * 7000, resident


def serve_500(rng, driver):
    """What is held, and the resident bytes, after each hundred sessions but the first."""
    cases = [(model, feed, cpu_session(model).run(None, feed)) for model, feed in one_node_models(rng)]
    turns = itertools.cycle(cases)

    def serve_100():
        for model, feed, expected in itertools.islice(turns, 100):
            assert_same(our_session(model, driver=driver).run(None, feed), expected, (1e-4, 1e-4))
        return holdings(), psutil.Process().memory_info().rss

    return [serve_100() for _ in range(5)][1:]
