"""Normalization layers."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import dims, fused, ops, storage
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import I32, I64, Tensor, require
from ortkiln.graph.means import shifted_mean
from ortkiln.operators import common
from ortkiln.operators.rule import MICROSOFT, Family, Node

lowers = Family()


def _normalized(g: Graph, x: Tensor, axis: int, epsilon: float, *, center: bool = True) -> Tensor:
    """Over all axes from `axis` on."""
    rows = g.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    return g.reshape(fused.normalize(g, rows, epsilon, center=center), x.shape)


def _affine(g: Graph, x: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
    y = g.cast(x, gain.dtype) * g.broadcast(gain, x.shape)
    return y if bias is None else y + g.broadcast(bias, x.shape)


def _moments(g: Graph, x: Tensor, axes: Sequence[int], *, center: bool = True) -> tuple[Tensor, Tensor]:
    """The mean, which is 0 unless `center`, and the variance around it."""
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    mean = shifted_mean(g, x, axes) if center else g.full(kept, 0, x.dtype)
    return mean, common.mean(g, (x - mean) * (x - mean), axes)


def _layer(
    g: Graph, x: Tensor, gain: Tensor, bias: Tensor | None, axis: int, epsilon: float, node: Node, *, center: bool
) -> list[Tensor | None]:
    """The result, the mean and the inverse of the standard deviation."""
    axis = common.normalize_axis(axis, x.rank)
    y = _affine(g, _normalized(g, x, axis, epsilon, center=center), gain, bias)
    wanted = [element for element in node.output_types[1:3] if element]
    if not wanted:
        return [y, None, None]
    mean, variance = _moments(g, x, range(axis, x.rank), center=center)
    dtype = storage.compute_type(wanted[0])
    return [y, g.cast(mean, dtype), g.cast(1 / g.apply(ops.SQRT, variance + epsilon), dtype)]


# `stash_type` asks for a least precision of the statistics. They are never computed in less than float32.
@lowers("LayerNormalization", versions=(1, 17))
def layer_normalization(
    g: Graph,
    x: Tensor,
    gain: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> list[Tensor | None]:
    return _layer(g, x, gain, bias, axis, epsilon, node, center=True)


@lowers("RMSNormalization", versions=(23,))
@lowers("SimplifiedLayerNormalization", versions=(1,))
def rms_normalization(
    g: Graph, x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, node: Node
) -> list[Tensor | None]:
    y, _, inverse_deviation = _layer(g, x, gain, None, axis, epsilon, node, center=False)
    return [y, inverse_deviation]


def _with_skip(g: Graph, x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    require(x.rank in (2, 3) and skip.rank in (2, 3), f"its inputs have ranks {x.rank} and {skip.rank}, not 2 or 3")
    total = x + g.broadcast(g.with_shape(skip, skip.shape[:-2] + x.shape[-2:]), x.shape)
    return total if bias is None else total + g.with_shape(bias, x.shape[-1:])


@lowers("SkipLayerNormalization", versions=(1,), domain=MICROSOFT)
def skip_layer_normalization(
    g: Graph,
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Tensor | None]:
    total = _with_skip(g, x, skip, bias)
    return [*_layer(g, total, gain, shift, -1, epsilon, node, center=True), total]


@lowers("SkipSimplifiedLayerNormalization", versions=(1,), domain=MICROSOFT)
def skip_rms_normalization(
    g: Graph, x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12, node: Node
) -> list[Tensor | None]:
    total = _with_skip(g, x, skip, bias)
    return [*_layer(g, total, gain, None, -1, epsilon, node, center=False), total]


@lowers("EmbedLayerNormalization", versions=(1,), domain=MICROSOFT)
def embed_layer_normalization(
    g: Graph,
    word_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gain: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    require(word_ids.rank == words.rank == 2, "its ids and its embeddings must have rank 2")
    require((segment_ids is None) == (segments is None), "it needs segment ids and their embeddings, or neither")
    batch, length = word_ids.shape

    def embedded(table: Tensor, ids: Tensor) -> Tensor:
        table, ids = g.with_shape(table, table.shape[:1] + words.shape[1:]), g.cast(ids, I64)
        g.verify((ids < 0) | (ids >= table.shape[0]), "an id is out of range")
        return common.take(g, table, ids, 0)

    if position_ids is None:
        placed = g.slice(g.with_shape(positions, positions.shape[:1] + words.shape[1:]), 0, 0, length)
    else:
        placed = embedded(positions, g.with_shape(position_ids, (*position_ids.shape[:1], length)))
    total = embedded(words, word_ids) + g.broadcast(placed, (batch, length, words.shape[1]))
    if segments is not None and segment_ids is not None:
        total = total + embedded(segments, g.with_shape(segment_ids, word_ids.shape))
    lengths = g.full([batch], 0, I32)
    if mask is not None:
        lengths = g.reduce(ops.ADD, g.cast(g.equal(g.with_shape(mask, word_ids.shape), 1), I32), [1], keepdims=False)
    return [_affine(g, _normalized(g, total, 2, epsilon), gain, bias), lengths, total]


def _per_channel(g: Graph, vector: Tensor, x: Tensor) -> Tensor:
    return common.along(g, g.with_shape(g.cast(vector, x.dtype), x.shape[1:2] or [1]), min(1, x.rank - 1), x.rank)


@lowers("BatchNormalization", versions=(7, 9, 14, 15))
def batch_normalization(
    g: Graph,
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: Node,
) -> list[Tensor]:
    require(x.rank > 0, "its input is a scalar")
    gain, bias, mean, variance = (
        _per_channel(g, parameter, x) if spatial else g.with_shape(g.cast(parameter, x.dtype), x.shape[1:])
        for parameter in (gain, bias, running_mean, running_variance)
    )
    statistics: list[Tensor] = []
    if training_mode or (node.version < 14 and len(node.output_types) > 1):
        require(spatial, "it trains with spatial=0")
        earlier = mean, variance
        mean, variance = _moments(g, x, [axis for axis in range(x.rank) if axis != 1])
        statistics = [old * momentum + new * (1 - momentum) for old, new in zip(earlier, (mean, variance), strict=True)]
        # As its saved variance, the CPU provider gives the inverse of the standard deviation.
        statistics += [mean, 1 / g.apply(ops.SQRT, variance + epsilon)]
    factor = gain / g.apply(ops.SQRT, variance + epsilon)
    # The shorter form is the CPU provider's, but a constant channel's own statistics make its terms huge.
    y = (x - mean) * factor + bias if statistics else x * factor + (bias - mean * factor)
    return [y, *(g.cast(g.reshape(values, [values.size]), running_mean.dtype) for values in statistics)]


@lowers("InstanceNormalization", versions=(6, 22))
def instance_normalization(g: Graph, x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    require(x.rank >= 3, f"its input has rank {x.rank}; it must be at least 3")
    return _normalized(g, x, 2, epsilon) * _per_channel(g, gain, x) + _per_channel(g, bias, x)


@lowers("GroupNormalization", versions=(18, 21))
def group_normalization(
    g: Graph,
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> Tensor:
    require(x.rank >= 2, f"its input has rank {x.rank}; it must be at least 2")
    require(num_groups > 0, f"it has {num_groups} groups")
    batch, channels, *rest = x.shape
    g.check(dims.equal(channels % num_groups, 0), "{} channels do not divide into {} groups", channels, num_groups)
    y = _normalized(g, g.reshape(x, (batch, num_groups, channels // num_groups, *rest)), 2, epsilon)
    if node.version >= 21:  # before, the gain and the bias had one value for each group
        y = g.reshape(y, x.shape)
    return g.reshape(y * _per_channel(g, gain, y) + _per_channel(g, bias, y), x.shape)


@lowers("LpNormalization", versions=(1, 22))
def lp_normalization(g: Graph, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require(p in (1, 2), f"p is {p}; it must be 1 or 2")
    axes = [common.normalize_axis(axis, x.rank)]
    norm = g.reduce(ops.ADD, abs(x), axes) if p == 1 else g.apply(ops.SQRT, g.reduce(ops.ADD, x * x, axes))
    return g.where(g.equal(norm, 0), 0, x / norm)


@lowers("MeanVarianceNormalization", versions=(1, 9, 13))
def mean_variance_normalization(
    g: Graph, x: Tensor, *, axes: Sequence[int] | None = None, across_channels: int = 0, normalize_variance: int = 1
) -> Tensor:
    if axes is None:
        axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    require(len(axes) > 0, "its list of axes is empty")
    mean, variance = _moments(g, x, [common.normalize_axis(axis, x.rank) for axis in axes])
    # The CPU provider leaves out the epsilon of ONNX's definition. Only constant data cannot do without it.
    deviation = g.where(g.equal(variance, 0), 1e-9, g.apply(ops.SQRT, variance))
    return (x - mean) / deviation if normalize_variance else x - mean
