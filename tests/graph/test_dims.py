import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from ortkiln.graph import dims
from ortkiln.graph.indexing import ravel, reshape_groups, unravel

A, B, C = dims.symbol("a"), dims.symbol("b"), dims.symbol("c", -50, 50)
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.less, lambda x, y: int(x < y)),
    (dims.equal, lambda x, y: int(x == y)),
    (dims.floor_div, lambda x, y: x // y if y else None),
    (dims.truncating_div, lambda x, y: abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) if y else None),
]
trees = st.recursive(
    st.sampled_from([A, B, C]) | st.integers(-9, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=10,
)


def build(tree, values):
    """The tree as a simplified `Dim`, and its plain value, which is None after a division by zero."""
    if isinstance(tree, tuple):
        (symbolic, plain), (left, x), (right, y) = tree[0], build(tree[1], values), build(tree[2], values)
        return symbolic(left, right), None if None in (x, y) else plain(x, y)
    return (tree, tree) if isinstance(tree, int) else (tree.dim, values[tree])


@settings(max_examples=1500)
@given(trees, st.integers(0, 20), st.integers(0, 20), st.integers(-20, 20))
def test_simplification_keeps_the_value(tree, a, b, c):
    values = {A: a, B: b, C: c}
    dim, expected = build(tree, values)
    if expected is not None:
        low, high = dims.bounds(dim)
        assert dims.substitute(dim, values) == expected
        assert dims.evaluator([A, B, C], [dim])(a, b, c) == (expected,)
        assert low <= expected <= high


def test_sizes_cancel_as_in_exported_reshapes():
    a, b = A.dim, B.dim
    assert (a * b * 384) // (a * 12) == b * 32
    assert (a * b + a) // (b + 1) == a
    assert dims.minimum(dims.minimum(b, 512), b) == dims.minimum(b, 512)
    assert ((a + 1) // 2 + 1) // 2 == (a + 3) // 4


def test_unraveling_and_raveling_leave_no_division():
    shape = (A.dim, 1, B.dim, 7)
    flat = dims.symbol("i").dim
    assert ravel(unravel(flat, shape), shape) == flat


def test_a_reshape_touches_only_the_axes_that_it_splits():
    groups = reshape_groups((A.dim, B.dim, 384), (A.dim, B.dim, 12, 32))
    assert groups == [(range(1), range(1)), (range(1, 2), range(1, 2)), (range(2, 3), range(2, 4))]
