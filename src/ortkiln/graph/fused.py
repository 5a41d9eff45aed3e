"""The fused operators, and their portable forms in core operators. The extras of an epilogue follow the operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, I8, I32, U8, DType, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.means import shifted_mean
from ortkiln.graph.op import Op, OpKind
from ortkiln.targets import Dot


class NormalizeAttrs(NamedTuple):
    """`epilogue((x - mean) / sqrt(variance + epsilon))` on the last axis."""

    epsilon: float
    center: bool  # otherwise the mean is 0


class GroupAttrs(NamedTuple):
    """`(x - mean) / sqrt(variance + epsilon)` of `[n, pixels..., channels]`, for each `n` and group of channels."""

    groups: int
    epsilon: float


class BlockDenseAttrs(NamedTuple):
    """`epilogue(a @ weights^T)` of a, steps, scales and zeros; see `block_dense`."""

    bits: int
    rounds: bool
    dot: Dot = Dot.FLOAT  # These two are as in `ContractAttrs`.
    precision: str = "exact"


class AttentionAttrs(NamedTuple):
    """`softmax(epilogue(q @ k^T)) @ v`"""

    zero_nan: bool  # whether weights that are NaN become 0
    order: tuple[int, ...]  # of the result's axes
    dot: Dot = Dot.FLOAT


class RotaryAttrs(NamedTuple):
    """Turns feature pair `i` of `x[b, h, t]` by `(starts[b] + t) / periods[i]` radians."""

    interleaved: bool


def has_fused_type(node: Tensor) -> bool:
    """Whether a fused operator, or a contraction, works on float32 or multiplies bytes. Only those have kernels."""
    types = tuple(arg.dtype for arg in node.args[:2])
    return types[0] == F32 or types == (U8, I8)


def softmax(g: Graph, x: Tensor) -> Tensor:
    """Over the last axis."""
    return g.node(SOFTMAX, [x], x.shape, x.dtype)


def normalize(g: Graph, x: Tensor, epsilon: float, *, center: bool) -> Tensor:
    """Layer normalization of the last axis, or without `center`, RMS normalization. No gain or bias."""
    return g.node(NORMALIZE, [x], x.shape, x.dtype, NormalizeAttrs(float(epsilon), center))


def block_dense(
    g: Graph, a: Tensor, steps: Tensor, scales: Tensor, zeros: Tensor, *, bits: int, rounds: bool
) -> Tensor:
    """`a` times constant weights of 4 or 8 bits. With `rounds`, a back end may round each block of `a` to int8.

    `steps` is `[columns, blocks, bytes]`, lowest bits first. `scales` and the uint8 `zeros` are `[columns, blocks]`.
    """
    shape = (*a.shape[:-1], steps.shape[0])
    return g.node(BLOCK_DENSE, [a, steps, scales, zeros], shape, F32, BlockDenseAttrs(bits, rounds))


def integer_depthwise(g: Graph, taps: Tensor, weights: Tensor) -> Tensor:
    """The int32 sums of uint8 `[..., taps..., channel]` times constant int16 `[taps..., channel]`."""
    return g.node(INTEGER_DEPTHWISE, [taps, weights], (*taps.shape[: -weights.rank], taps.shape[-1]), I32)


def span(g: Graph, x: Tensor) -> Tensor:
    """How far a float32 vector reaches below 0 and above it, as `[[below, above]]`. NaN counts as 0."""
    return g.node(SPAN, [x], (1, 2), F32)


def softmax_along(g: Graph, x: Tensor, axis: int) -> Tensor:
    weights = g.apply(ops.EXP, x - g.reduce(ops.MAX, x, [axis]))
    return weights / g.reduce(ops.ADD, weights, [axis])


def finish(g: Graph, node: Tensor, main: Tensor) -> Tensor:
    """Applies a fused node's epilogue to `main`, in core operators."""

    def step(op: Op, dtype: DType, args: Sequence[Tensor]) -> Tensor:
        convert = {ops.CAST: g.cast, ops.BITCAST: g.bitcast}.get(op)
        return convert(args[0], dtype) if convert else g.apply(op, *args)

    return node.epilogue.run(main, node.extras, step)


def _portable_normalize(g: Graph, node: Tensor) -> Tensor:
    x = node.args[0]
    if node.get(NormalizeAttrs).center:
        x = x - shifted_mean(g, x, [x.rank - 1])
    variance = g.reduce(ops.ADD, x * x, [x.rank - 1]) / x.shape[-1]
    return finish(g, node, x / g.apply(ops.SQRT, variance + node.get(NormalizeAttrs).epsilon))


def _portable_group_normalize(g: Graph, node: Tensor) -> Tensor:
    [x], (groups, epsilon) = node.args, node.get(GroupAttrs)
    x = g.reshape(x, (x.shape[0], dims.product(x.shape[1:-1]), groups, x.shape[-1] // groups))
    x = x - shifted_mean(g, x, [1, 3])
    variance = g.reduce(ops.ADD, x * x, [1, 3]) / (x.shape[1] * x.shape[3])
    return g.reshape(x / g.apply(ops.SQRT, variance + epsilon), node.shape)


def _portable_dense(g: Graph, node: Tensor) -> Tensor:
    attrs = node.get(ops.ContractAttrs)
    return finish(g, node, g.contract(*node.args[:2], batch=attrs.batch, depth=attrs.depth))


def _portable_block_dense(g: Graph, node: Tensor) -> Tensor:
    (a, steps, *parameters), bits = node.args[:4], node.get(BlockDenseAttrs).bits
    columns, blocks, length = steps.shape
    steps = g.reshape(steps, (*steps.shape, 1)) >> g.constant(range(0, 8, bits), U8) & 2**bits - 1
    scales, zeros = (g.reshape(g.cast(x, F32), (columns, blocks, 1, 1)) for x in parameters)
    weights = g.reshape((g.cast(steps, F32) - zeros) * scales, (columns, blocks * length * 8 // bits))
    return finish(g, node, g.contract(a, g.transpose(g.slice(weights, 1, 0, a.shape[-1]), [1, 0])))


def _portable_attention(g: Graph, node: Tensor) -> Tensor:
    q, k, v = node.args[:3]
    batch = q.rank - 2
    scores = g.contract(q, g.transpose(k, [*range(batch), batch + 1, batch]), batch=batch)
    weights = softmax_along(g, finish(g, node, scores), batch + 1)
    if node.get(AttentionAttrs).zero_nan:
        weights = g.where(g.equal(weights, weights), weights, 0)
    return g.transpose(g.contract(weights, v, batch=batch), node.get(AttentionAttrs).order)


def _portable_integer_depthwise(g: Graph, node: Tensor) -> Tensor:
    taps, weights = (g.cast(x, I32) for x in node.args)
    return g.reduce(ops.ADD, taps * weights, range(node.rank - 1, taps.rank - 1), keepdims=False)


def _portable_span(g: Graph, node: Tensor) -> Tensor:
    ends = [g.reduce(ops.MAX, g.where(side > 0, side, 0), [0]) for side in (-node.args[0], node.args[0])]
    return g.reshape(g.maximum(g.concat(ends, 0), 0), node.shape)


def _attention_products(node: Tensor) -> tuple[Dim, Dim]:
    query, key, value = node.args[:3]
    keys = key.shape[-2]
    return keys, 2 * dims.product(query.shape[:-1]) * keys * (query.shape[-1] + value.shape[-1])


def _block_products(node: Tensor) -> tuple[Dim, Dim]:
    depth = node.args[1].shape[1] * (32 // node.get(BlockDenseAttrs).bits)  # as a CPU packs them, in words
    return depth, 2 * node.size * depth


SOFTMAX = Op("softmax", OpKind.FUSED, portable=lambda g, node: softmax_along(g, node.args[0], node.rank - 1))
NORMALIZE = Op("normalize", OpKind.FUSED, NormalizeAttrs, portable=_portable_normalize, main_operands=1)
GROUP_NORMALIZE = Op("group_normalize", OpKind.FUSED, GroupAttrs, portable=_portable_group_normalize)
DENSE = Op(
    "dense",
    OpKind.FUSED,
    ops.ContractAttrs,
    portable=_portable_dense,
    main_operands=2,
    products=ops.contraction_products,
)
BLOCK_DENSE = Op(
    "block_dense",
    OpKind.FUSED,
    BlockDenseAttrs,
    portable=_portable_block_dense,
    main_operands=4,
    products=_block_products,
)
ATTENTION = Op(
    "attention",
    OpKind.FUSED,
    AttentionAttrs,
    portable=_portable_attention,
    main_operands=3,
    products=_attention_products,
)
INTEGER_DEPTHWISE = Op("integer_depthwise", OpKind.FUSED, portable=_portable_integer_depthwise)
SPAN = Op("span", OpKind.KERNEL, portable=_portable_span)
# It is made only for back ends that ask for it, so its portable form is the graph that it replaces.
ROTARY = Op("rotary", OpKind.FUSED, RotaryAttrs)
