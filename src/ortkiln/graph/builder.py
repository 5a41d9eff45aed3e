"""Builds core operators. Each method infers the result's shape and records the checks that keep it in bounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ortkiln.graph import dims, ops
from ortkiln.graph.core import BOOL, F16, I8, I32, I64, U8, DType, Operand, Tensor, require
from ortkiln.graph.dims import Dim, Poly, Shape
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.indexing import underlying
from ortkiln.graph.op import Op, OpKind
from ortkiln.graph.recorder import Recorder

_NEUTRAL = {ops.MUL: 1, ops.DIV: 1, ops.SUB: 0}


def scalar_value(tensor: Tensor) -> float | None:
    """The number that fills a tensor, if that is known."""
    while tensor.op in (ops.BROADCAST, ops.RESHAPE, ops.TRANSPOSE):
        tensor = tensor.args[0]
    return constant_value(tensor).item() if tensor.is_literal else None


class Graph(Recorder):
    """Axes are counted from 0 here; a rule normalizes negative ones first."""

    def tensor(self, value: Operand, dtype: DType) -> Tensor:
        """A Python number or a symbolic size as a scalar of this type. A tensor passes unchanged."""
        if isinstance(value, Tensor):
            return value
        return self.cast(self.from_sizes(value), dtype) if isinstance(value, Poly) else self.constant(value, dtype)

    def full(self, shape: Sequence[Dim], value: Operand, dtype: DType) -> Tensor:
        return self.broadcast(self.tensor(value, dtype), shape)

    def iota(self, size: Dim, axis: int = 0, rank: int = 1) -> Tensor:
        """0, 1, 2... as int64 along one axis of a tensor whose other sizes are 1."""
        self._check_sizes([size])
        return self.reshape(self.node(ops.IOTA, (), [size], I64), [size if a == axis else 1 for a in range(rank)])

    def apply(self, op: Op, *operands: Operand) -> Tensor:
        """An elementwise operator with NumPy's broadcasting. Numbers take the tensors' type; nothing is promoted."""
        typed = operands[1:] if op is ops.SELECT else operands
        dtype = next(operand.dtype for operand in typed if isinstance(operand, Tensor))
        args = [self.tensor(operand, dtype) for operand in operands]
        assert all(arg.dtype == dtype for arg in args[-len(typed) :]), f"{op} of {args}"
        assert op is not ops.SELECT or args[0].dtype == BOOL
        assert op is ops.SELECT or dtype != F16
        assert not op.is_float_only or dtype.kind == "f"
        assert op.kind is not OpKind.BITWISE or dtype.kind != "f"
        assert op.kind is not OpKind.ARITHMETIC or dtype != BOOL
        return self._elementwise(op, args, BOOL if op.is_comparison else dtype)

    def _elementwise(self, op: Op, args: Sequence[Tensor], dtype: DType) -> Tensor:
        shape, args = self.align(args)
        if op in _NEUTRAL and scalar_value(args[1]) == _NEUTRAL[op]:
            return self.broadcast(args[0], shape)
        if op is ops.SELECT and (chosen := scalar_value(args[0])) is not None:
            return self.broadcast(args[1 if chosen else 2], shape)
        # Broadcasting after the arithmetic does it once for each distinct element.
        args = [arg.args[0] if repeats_statically(arg) else arg for arg in args]
        narrow = [
            1 if all(axis < -arg.rank or arg.shape[axis] == 1 for arg in args) else shape[axis]
            for axis in range(-len(shape), 0)
        ]
        return self.broadcast(self.node(op, args, narrow, dtype), shape)

    def where(self, condition: Tensor, a: Operand, b: Operand) -> Tensor:
        return self.apply(ops.SELECT, condition, a, b)

    def equal(self, a: Operand, b: Operand) -> Tensor:
        return self.apply(ops.EQUAL, a, b)

    def minimum(self, a: Operand, b: Operand) -> Tensor:
        return self.apply(ops.MIN, a, b)

    def maximum(self, a: Operand, b: Operand) -> Tensor:
        return self.apply(ops.MAX, a, b)

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        target = np.dtype(dtype)
        if x.op is ops.CAST and _is_lossless(x.args[0].dtype, x.dtype) and x.args[0].dtype == target:
            return x.args[0]
        return x if x.dtype == target else self._elementwise(ops.CAST, [x], target)

    def bitcast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        target = np.dtype(dtype)
        assert target.itemsize == x.dtype.itemsize
        assert BOOL not in (target, x.dtype)
        return x if x.dtype == target else self._elementwise(ops.BITCAST, [x], target)

    def broadcast_shapes(self, *shapes: Sequence[Dim]) -> Shape:
        """NumPy's broadcasting. It assumes that two dynamic sizes are equal, where it may."""
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis in range(-len(shape), 0):
                a, b = result[axis], shape[axis]
                if a == 1 or b in (1, a):
                    result[axis] = b if a == 1 else a
                    continue
                fits = dims.any_of(dims.equal(a, b), dims.equal(a, 1), dims.equal(b, 1))
                message, shown = "shapes {} and {} do not broadcast", (tuple(result), tuple(shape))
                is_equal = self.assume_or_check(dims.equal(a, b), fits, message, *shown)
                result[axis] = self.same_size(a, b) if is_equal else dims.broadcast_size(a, b)
        return tuple(result)

    def align(self, tensors: Sequence[Tensor]) -> tuple[Shape, list[Tensor]]:
        """Their common shape, and the tensors with each size either statically 1 or the common one."""
        shape = self.broadcast_shapes(*(tensor.shape for tensor in tensors))
        aligned = []
        for tensor in tensors:
            common = shape[len(shape) - tensor.rank :]
            wanted = [1 if own == 1 else size for own, size in zip(tensor.shape, common, strict=True)]
            aligned.append(self.broadcast(tensor, wanted))
        return shape, aligned

    def broadcast(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Repeats `x` to exactly this shape."""
        shape = tuple(shape)
        if x.shape == shape:
            return x
        require(x.rank <= len(shape), f"a tensor of rank {x.rank} does not broadcast to rank {len(shape)}")
        self._check_sizes(shape)
        x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        matched = list(x.shape)
        for axis, (own, size) in enumerate(zip(x.shape, shape, strict=True)):
            if own in (1, size):
                continue
            fits = dims.any_of(dims.equal(own, size), dims.equal(own, 1))
            if self.assume_or_check(dims.equal(own, size), fits, "shape {} does not broadcast to {}", x.shape, shape):
                matched[axis] = size
        x = self.with_shape(x, matched)
        if x.shape == shape:
            return x
        return self.node(ops.BROADCAST, [x.args[0] if x.op is ops.BROADCAST else x], shape, x.dtype)

    def with_shape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Checks that `x` has this shape, and returns it with the sizes spelled that way."""
        shape = tuple(shape)
        require(x.rank == len(shape), f"a tensor has rank {x.rank} where rank {len(shape)} is needed")
        if x.shape == shape:
            return x
        for own, size in zip(x.shape, shape, strict=True):
            self.check(dims.equal(own, size), "a tensor has shape {} where {} is needed", x.shape, shape)
            self.same_size(own, size)
        return self.respell(x, shape)

    def respell(self, x: Tensor, shape: Shape) -> Tensor:
        """`with_shape` for sizes that are known to be equal."""
        attrs = ops.SliceAttrs((0,) * x.rank, (1,) * x.rank, whole=True)
        return x if x.shape == shape else self.node(ops.SLICE, [x], shape, x.dtype, attrs)

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        shape = tuple(shape)
        if x.shape == shape:
            return x
        self._check_sizes(shape)
        self.check(dims.equal(x.size, dims.product(shape)), "cannot reshape {} to {}", x.shape, shape)
        source = x.args[0] if x.op is ops.RESHAPE else x
        return source if source.shape == shape else self.node(ops.RESHAPE, [source], shape, x.dtype)

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        require(sorted(perm) == list(range(x.rank)), f"{list(perm)} is no permutation of {x.rank} axes")
        if x.op is ops.TRANSPOSE:
            x, perm = x.args[0], [x.get(ops.TransposeAttrs).perm[axis] for axis in perm]
        if list(perm) == sorted(perm):
            return x
        shape = [x.shape[axis] for axis in perm]
        if x.op is ops.BROADCAST:
            return self.node(ops.BROADCAST, [self.transpose(x.args[0], perm)], shape, x.dtype)
        return self.node(ops.TRANSPOSE, [x], shape, x.dtype, ops.TransposeAttrs(perm=tuple(perm)))

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        perm = list(range(x.rank))
        perm.insert(destination % x.rank, perm.pop(source))
        return self.transpose(x, perm)

    def slice(self, x: Tensor, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Tensor:
        """`size` elements from `start` on. A step may be negative. Nothing is clamped."""
        if (start, size, step) == (0, x.shape[axis], 1):
            return x
        self._check_sizes([size])
        ends = (start, start + (size - 1) * step)
        inside = dims.all_of(*(dims.all_of(dims.at_most(0, end), dims.less(end, x.shape[axis])) for end in ends))
        message = "{} elements from position {} on do not lie in an axis of size {}"
        self.check(dims.any_of(dims.equal(size, 0), inside), message, size, start, x.shape[axis])
        starts, steps = replaced((0,) * x.rank, axis, start), replaced((1,) * x.rank, axis, step)
        return self.node(ops.SLICE, [x], replaced(x.shape, axis, size), x.dtype, ops.SliceAttrs(starts, steps))

    def window(
        self, x: Tensor, axes: Sequence[int], sizes: Sequence[Dim], steps: Sequence[Dim], dilations: Sequence[int]
    ) -> Tensor:
        """Sliding windows, as many as fit: each axis becomes their position, and the windows' own axes come last."""
        shape = list(x.shape)
        for axis, size, step, dilation in zip(axes, sizes, steps, dilations, strict=True):
            positive = dims.all_of(dims.less(0, size), dims.less(0, step), dims.less(0, dilation))
            self.check(positive, "window size {}, step {} and dilation {} must be positive", size, step, dilation)
            shape[axis] = dims.maximum((x.shape[axis] - (size - 1) * dilation - 1) // step + 1, 0)
        attrs = ops.WindowAttrs(tuple(axes), tuple(steps), tuple(dilations))
        return self.node(ops.WINDOW, [x], [*shape, *sizes], x.dtype, attrs)

    def pad(self, x: Tensor, lows: Sequence[Dim], highs: Sequence[Dim], fill: Operand = 0) -> Tensor:
        """Amounts are not negative."""
        if all(amount == 0 for amount in (*lows, *highs)):
            return x
        self._check_sizes([*lows, *highs])
        shape = [low + size + high for low, size, high in zip(lows, x.shape, highs, strict=True)]
        filling = self.reshape(self.tensor(fill, x.dtype), ())
        return self.node(ops.PAD, [x, filling], shape, x.dtype, ops.PadAttrs(tuple(lows)))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        assert len({part.dtype for part in parts}) == 1
        require(len({part.rank for part in parts}) == 1, "it joins tensors of different ranks")
        shape = list(parts[0].shape)
        for part in parts[1:]:
            for other in set(range(len(shape))) - {axis}:
                message = "it joins tensors of sizes {} and {} on another axis"
                shape[other] = self.same_size(shape[other], part.shape[other], message)
        parts = [self.with_shape(part, replaced(shape, axis, part.shape[axis])) for part in parts]
        parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        while len(parts) > _MOST_PARTS:
            parts = [self.concat(parts[at : at + _MOST_PARTS], axis) for at in range(0, len(parts), _MOST_PARTS)]
        if len(parts) == 1:
            return parts[0]
        shape[axis] = dims.total(part.shape[axis] for part in parts)
        return self.node(ops.CONCAT, parts, shape, parts[0].dtype, ops.ConcatAttrs(axis))

    def gather(self, x: Tensor, indices: Sequence[Tensor]) -> Tensor:
        """`x[a, b, ...]` as in NumPy, with an int64 tensor for every axis. Indices are clamped: `verify` them."""
        assert [index.dtype for index in indices] == [I64] * x.rank
        if not indices:
            return x
        shape, aligned = self.align(indices)
        possible = dims.any_of(dims.less(0, x.size), dims.equal(dims.product(shape), 0))
        self.check(possible, "it takes elements from an empty tensor of shape {}", x.shape)
        return self.node(ops.GATHER, [x, *aligned], shape, x.dtype)

    def scatter(self, x: Tensor, indices: Sequence[Tensor], updates: Tensor, kind: Op | None = None) -> Tensor:
        """`x` with `updates` put at `x[a, b, ...]`, or taken in by add, mul, min or max. Bad indices are dropped."""
        assert [index.dtype for index in indices] == [I64] * x.rank
        assert x.dtype == updates.dtype
        require(x.rank > 0, "it scatters into a scalar")
        spread = [self.broadcast(index, updates.shape) for index in indices]
        return self.node(ops.SCATTER, [x, updates, *spread], x.shape, x.dtype, ops.ScatterAttrs(kind=kind))

    def update(self, x: Tensor, kept: Tensor, shape: Shape, indices: Sequence[Tensor], updates: Tensor) -> Tensor:
        """A scatter into `x`, which is first extended to `shape` and zeroed where it is not `kept`.

        If `x` is an input and the caller gives its memory for the result, only the updates need to be written.
        """
        padded = self.pad(x, [0] * x.rank, [size - own for own, size in zip(x.shape, shape, strict=True)])
        result = self.scatter(self.where(kept, padded, 0), indices, updates)
        if underlying(x).op is not ops.INPUT or result.op is not ops.SCATTER:
            return result
        return self.node(ops.SCATTER, result.args, shape, x.dtype, ops.ScatterAttrs(kind=None, update=True))

    def reduce(self, kind: Op, x: Tensor, axes: Sequence[int], *, keepdims: bool = True) -> Tensor:
        """Folds axes with add, mul, min or max."""
        assert x.dtype != F16
        real = tuple(sorted({axis for axis in axes if x.shape[axis] != 1}))
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        result = self.node(ops.REDUCE, [x], shape, x.dtype, ops.ReduceAttrs(kind, real)) if real else x
        return result if keepdims else self.reshape(result, [s for axis, s in enumerate(shape) if axis not in axes])

    def scan(self, kind: Op, x: Tensor, axis: int) -> Tensor:
        """Running add, mul, min or max, each element included."""
        return self.node(ops.SCAN, [x], x.shape, x.dtype, ops.ScanAttrs(kind, axis))

    def argsort(self, x: Tensor, count: Dim, *, descending: bool = False) -> Tensor:
        """The first `count` indices that sort the last axis. Equal elements keep their order."""
        inside = dims.all_of(dims.at_most(0, count), dims.at_most(count, x.shape[-1]))
        self.check(inside, "cannot take {} of {} elements", count, x.shape[-1])
        return self.node(ops.ARGSORT, [x], (*x.shape[:-1], count), I64, ops.SortAttrs(descending=descending))

    def contract(self, a: Tensor, b: Tensor, *, batch: int = 0, depth: int = 1) -> Tensor:
        """`[batch..., rows..., depth...] x [batch..., depth..., n] -> [batch..., rows..., n]`, without broadcasting."""
        dtype = I32 if (a.dtype, b.dtype) == (U8, I8) else a.dtype
        assert a.dtype in (b.dtype, U8)
        assert b.rank == batch + depth + 1
        rows = a.shape[batch : a.rank - depth]
        pairs = zip(a.shape[:batch] + a.shape[a.rank - depth :], b.shape[:-1], strict=True)
        shared = [self.same_size(*pair, "it multiplies along axes of sizes {} and {}") for pair in pairs]
        a = self.with_shape(a, (*shared[:batch], *rows, *shared[batch:]))
        b = self.with_shape(b, (*shared, b.shape[-1]))
        shape = (*shared[:batch], *rows, b.shape[-1])
        return self.node(ops.CONTRACT, [a, b], shape, dtype, ops.ContractAttrs(batch, depth))

    def beneath_views(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """An elementwise function of `x`, applied before the views that `x` is, which may repeat elements."""
        views = []
        while x.op.is_view:
            views.append(x)
            x = x.args[0]
        result = function(x)
        for view in reversed(views):
            result = self.node(view.op, [result], view.shape, result.dtype, view.attrs)
        return result

    def _check_sizes(self, sizes: Sequence[Dim]) -> None:
        for size in sizes:
            assert isinstance(size, int | Poly), f"{size!r} is no Dim"
            self.check(dims.at_most(0, size), "size {} is negative", size)


_MOST_PARTS = 16  # a kernel has a limited number of bindings


def replaced(shape: Sequence[Dim], axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def repeats_statically(x: Tensor) -> bool:
    return x.op is ops.BROADCAST and all(own in (1, size) for own, size in zip(x.args[0].shape, x.shape, strict=True))


def _is_lossless(source: DType, target: DType) -> bool:
    return bool(np.can_cast(source, target)) and (source.kind == "f" or target.kind != "f" or source.itemsize < 8)
