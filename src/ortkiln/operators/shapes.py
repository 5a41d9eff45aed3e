"""Operators that tell a tensor's shape, or rearrange it without choosing among its elements."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.graph import dims
from ortkiln.graph.builder import Graph, replaced
from ortkiln.graph.core import Tensor, require
from ortkiln.graph.dims import Dim
from ortkiln.operators import common
from ortkiln.operators.arguments import axes_of, expect, expect_nonnegative, vector_of
from ortkiln.operators.rule import Family

lowers = Family()


@lowers("Shape", versions=(1, 13, 15, 19, 21, 23, 24, 25))
def shape_of(g: Graph, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return g.from_sizes(x.shape[start:end])


@lowers("Size", versions=(1, 13, 19, 21, 23, 24, 25))
def size_of(g: Graph, x: Tensor) -> Tensor:
    return g.from_sizes(x.size)


@lowers("Reshape", versions=(5, 13, 14, 19, 21, 23, 24, 25))
def reshape(g: Graph, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    asked = tuple(vector_of(g, shape, "the shape"))
    known: list[Dim] = []  # with 1 for the size to infer
    inferred: list[Dim] = []
    for axis, size in enumerate(asked):
        g.check(dims.at_most(-1, size), "cannot reshape {} to {}", x.shape, asked)
        inferred.append(0 if expect_nonnegative(g, size) else dims.less(size, 0))
        known.append(dims.select(inferred[-1], 1, size if allowzero else _copy_zero(g, x, axis, size)))
    count = dims.total(inferred)
    g.check(dims.at_most(count, 1), "shape {} has more than one -1", asked)
    if count == 0:
        return g.reshape(x, known)
    if not g.is_early(*known):
        g.check(dims.fits(known), "cannot reshape {} to {}", x.shape, asked)
    others = dims.product(known)
    if allowzero and not expect(g, dims.less(0, others)):
        # The CPU provider lets the empty axes of both shapes cancel.
        rest = dims.select(dims.equal(others, 0), _nonempty_size(x.shape) // _nonempty_size(known), x.size // others)
        divides = dims.equal(_nonempty_size(x.shape), rest * _nonempty_size(known))
    else:
        rest, divides = x.size // others, 0
    g.check(dims.any_of(dims.less(0, others), divides, 1 - count), "cannot reshape {} to {}", x.shape, asked)
    return g.reshape(x, [dims.select(flag, rest, size) for flag, size in zip(inferred, known, strict=True)])


def _nonempty_size(shape: Sequence[Dim]) -> Dim:
    return dims.product(dims.maximum(size, 1) for size in shape)


def _copy_zero(g: Graph, x: Tensor, axis: int, size: Dim) -> Dim:
    """A requested size, of which 0 stands for the input's."""
    is_zero = dims.equal(size, 0)
    if axis >= x.rank:
        g.check(1 - is_zero, "it copies the size of axis {} from shape {}", axis, x.shape)
        return size
    own = x.shape[axis]
    # An empty axis is no exception if the input's is empty too, as with an empty batch.
    if size == own or (size != 0 and expect(g, dims.any_of(1 - is_zero, dims.equal(own, 0)))):
        return size
    return dims.select(is_zero, own, size)


@lowers("Flatten", versions=(1, 9, 11, 13, 21, 23, 24, 25))
def flatten(g: Graph, x: Tensor, *, axis: int = 1) -> Tensor:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
    return g.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@lowers("Unsqueeze", versions=(1, 11, 13, 21, 23, 24, 25))
def unsqueeze(g: Graph, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    return common.unsqueeze(g, x, *axes_of(given, axes))


@lowers("Squeeze", versions=(1, 11, 13, 21, 23, 24, 25))
def squeeze(g: Graph, x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    dropped = {common.normalize_axis(axis, x.rank) for axis in axes_of(given, axes)}
    if not dropped:
        for axis, size in enumerate(x.shape):
            decided = isinstance(dims.equal(size, 1), int)
            require(decided, f"it has no axes, so its rank depends on the size of axis {axis}; that must be static")
        dropped = {axis for axis, size in enumerate(x.shape) if size == 1}
    for axis in dropped:
        g.check(dims.equal(x.shape[axis], 1), "cannot squeeze axis {} of shape {}", axis, x.shape)
    x = g.with_shape(x, [1 if axis in dropped else size for axis, size in enumerate(x.shape)])
    return g.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@lowers("Transpose", versions=(1, 13, 21, 23, 24, 25))
def transpose(g: Graph, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return g.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@lowers("Concat", versions=(4, 11, 13))
def concat(g: Graph, *parts: Tensor, axis: int) -> Tensor:
    axis = common.normalize_axis(axis, parts[0].rank)
    require(len({part.rank for part in parts}) == 1, "it joins tensors of different ranks")
    others = [replaced(part.shape, axis, 1) for part in parts]
    agree = [dims.all_of(*map(dims.equal, others[0], shape)) for shape in others]
    for part, agrees in zip(parts, agree, strict=True):
        if not g.checks_early(agrees):  # as `assume_or_check` does
            fits = dims.any_of(agrees, dims.equal(part.size, 0), dims.equal(parts[0].size, 0))
            g.check(fits, "it joins tensors of shapes {} and {}", parts[0].shape, part.shape)
    if g.assume(dims.all_of(*agree)):
        return g.concat(parts, axis)
    # The CPU provider overlooks the other sizes of an empty part, such as the batch size of an empty cache.
    shape = others[0]
    for part, own in reversed(list(zip(parts, others, strict=True))):
        shape = tuple(dims.select(dims.less(0, part.size), *pair) for pair in zip(own, shape, strict=True))
    fitted = []
    for part, own in zip(parts, others, strict=True):
        fits = dims.any_of(dims.equal(part.size, 0), dims.all_of(*map(dims.equal, own, shape)))
        wanted = replaced(shape, axis, part.shape[axis])
        g.check(fits, "it joins a tensor of shape {} where {} is needed", part.shape, wanted)
        fitted.append(g.reshape(part, wanted))
    return g.concat(fitted, axis)


@lowers("Expand", versions=(8, 13))
def expand(g: Graph, x: Tensor, shape: Tensor) -> Tensor:
    wanted = [_without_placeholder(g, size) for size in vector_of(g, shape, "the shape")]
    for axis in range(-min(x.rank, len(wanted)), 0):
        own, size = x.shape[axis], wanted[axis]
        if isinstance(own, int) and own != 1 and not g.is_early(size):
            matches = dims.any_of(dims.equal(size, own), dims.equal(size, 1))
            g.check(matches, "shape {} does not broadcast to {}", x.shape, tuple(wanted))
            wanted[axis] = own
    return g.broadcast(x, g.broadcast_shapes(x.shape, wanted))


def _without_placeholder(g: Graph, size: Dim) -> Dim:
    """PyTorch writes `1 if size == -1 else size`, which stays in a size such as `n - 1` that may look negative."""
    atom = dims.as_atom(size)
    if atom and atom.kind == "select":
        condition, placeholder, plain = atom.args
        if placeholder == 1 and condition == dims.equal(plain, -1) and expect(g, 1 - condition):
            return plain
    return size


@lowers("Tile", versions=(6, 13))
def tile(g: Graph, x: Tensor, repeats: Tensor) -> Tensor:
    counts = vector_of(g, repeats, "the repeats")
    require(len(counts) == x.rank, f"it has {len(counts)} repeats for rank {x.rank}")
    for axis, count in enumerate(counts):
        if x.shape[axis] == 1:
            x = g.broadcast(x, replaced(x.shape, axis, count))
        elif count != 1:
            copies = g.broadcast(common.unsqueeze(g, x, axis), (*x.shape[:axis], count, *x.shape[axis:]))
            x = g.reshape(copies, replaced(x.shape, axis, count * x.shape[axis]))
    return x


@lowers("DepthToSpace", versions=(1, 11, 13, 28))
def depth_to_space(g: Graph, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _require_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    g.check(dims.equal(channels % blocksize**2, 0), "{} channels make no blocks of size {}", channels, blocksize)
    if mode == "DCR":
        blocks = g.transpose(g.reshape(x, [batch, blocksize, blocksize, depth, height, width]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = g.transpose(g.reshape(x, [batch, depth, blocksize, blocksize, height, width]), [0, 1, 4, 2, 5, 3])
    return g.reshape(blocks, [batch, depth, height * blocksize, width * blocksize])


@lowers("SpaceToDepth", versions=(1, 13, 28))
def space_to_depth(g: Graph, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _require_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    for size in (height, width):
        g.check(dims.equal(size % blocksize, 0), "size {} is no multiple of the block size {}", size, blocksize)
    rows, columns = height // blocksize, width // blocksize
    blocks = g.reshape(x, [batch, channels, rows, blocksize, columns, blocksize])
    blocks = g.transpose(blocks, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return g.reshape(blocks, [batch, channels * blocksize**2, rows, columns])


def _require_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    require(x.rank == 4, f"its input has rank {x.rank}; it must be 4")
    require(blocksize > 0, f"the block size is {blocksize}; it must be positive")
    require(mode in ("DCR", "CRD"), f"the mode is {mode!r}; it must be DCR or CRD")
