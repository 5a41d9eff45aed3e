"""Integer arithmetic on sizes wraps as it does on data, and stays symbolic."""

import numpy as np
import pytest

from helpers import assert_matches_reference, our_session, parse
from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import I32, I64


def sized(*lengths):
    """Feeds whose tensors are empty, so any length is cheap."""
    return [{"x": np.zeros((length, 0), np.float32)} for length in lengths]


@pytest.mark.parametrize(("to", "dtype", "factor"), [(6, "int32", 1000003), (7, "int64", 2**50 + 2**49)])
def test_a_product_of_a_size_wraps_only_for_large_sizes(to, dtype, factor):
    model = parse(
        f"""g (float[N, 0] x) => ({dtype}[1] hash, {dtype}[1] third, bool[1] negative, int64[1] wide, int32[1] low) {{
            size = Shape<end = 1>(x)  n = Cast<to = {to}>(size)  product = Mul(n, factor)
            hash = Mod(product, prime)  third = Div(product, three)  negative = Less(product, zero)
            wide = Cast<to = 7>(product)  low = Cast<to = 6>(size)
        }}""",
        **{name: np.array(n, dtype) for name, n in {"factor": factor, "prime": 97, "three": 3, "zero": 0}.items()},
    )

    assert_matches_reference(model, *sized(5, 128, 5000, 2**14, 77777, 2**31, 2**33 + 9, 6))


def test_a_hash_that_always_wraps_can_be_a_size():
    model = parse(
        """g (float[N, 0] x) => (float[M] y, int64[1] square) {
            n = Shape<end = 1>(x)  mixed = Mul(n, factor)  square = Mul(mixed, mixed)
            length = Mod(square, prime)  y = ConstantOfShape(length)
        }""",
        factor=np.array(6364136223846793005),
        prime=np.array(97),
    )

    assert_matches_reference(model, *sized(0, 1, 2, 129, 10**6))


def test_sizes_from_data_and_in_bodies_wrap():
    model = parse(
        """g (float[N, 0] x, int64[2] shape, bool taken) => (bool[1] early, bool[1] late) {
            made = ConstantOfShape(shape)  m = Shape<end = 1>(made)  scaled = Mul(m, factor)  late = Less(scaled, zero)
            early = If(taken) <
                then_branch = a () => (bool[1] s) { n = Shape<end = 1>(x)  p = Mul(n, factor)  s = Less(p, zero) },
                else_branch = b () => (bool[1] same) { same = Identity(late) }>
        }""",
        factor=np.array(2**50),
        zero=np.array(0),
    )

    for lengths in ([(5, 5), (9000, 5)], [(5, 9000)]):  # a session keeps the general program once it has needed it
        feeds = [{**sized(n)[0], "shape": np.array([m, 0]), "taken": np.array(True)} for n, m in lengths]
        assert_matches_reference(model, *feeds)


@pytest.mark.parametrize("dtype", [I32, I64])
def test_ordinary_arithmetic_on_sizes_stays_a_polynomial(dtype):
    g = Graph()
    batch, length = g.input_size(), g.input_size()

    count = g.cast(g.tensor(batch, dtype) * g.tensor(length, dtype) * 12 + 1, I64)

    assert g.sizes(count) == [12 * batch * length + 1]


def test_without_assumptions_it_stays_symbolic():
    g = Graph(optimistic=False)
    length = g.input_size()

    [square] = g.sizes(g.tensor(length, I32) * g.tensor(length, I32))

    evaluate = dims.evaluator(g.input_symbols, [square])
    assert g.is_early(square)
    assert [evaluate(n)[0] for n in (3, 46341, 2**16)] == [9, 46341**2 - 2**32, 0]


def folded_sizes(factor):
    return parse(
        """g (float[N, M, 0] x) => (int32[1] sum, int32[1] product) {
            sizes = Shape<end = 2>(x)  narrow = Cast<to = 6>(sizes)  scaled = Mul(narrow, factor)
            sum = ReduceSum(scaled)  product = ReduceProd(scaled)
        }""",
        factor=np.int32(factor),
    )


def test_a_reduction_of_sizes_that_typically_overflows_saturates_like_one_of_data():
    session = our_session(folded_sizes(10**7))

    results = session.run(None, {"x": np.zeros((200, 201, 0), np.float32)})

    assert [result.item() for result in results] == [2**31 - 1] * 2


def test_a_rare_overflow_in_a_reduction_of_sizes_is_refused_rather_than_wrapped():
    session = our_session(folded_sizes(3))

    assert [result.item() for result in session.run(None, {"x": np.zeros((2, 5, 0), np.float32)})] == [21, 90]
    with pytest.raises(Exception, match=r"ReduceProd.*its result overflows"):
        session.run(None, {"x": np.zeros((20_000, 20_001, 0), np.float32)})
