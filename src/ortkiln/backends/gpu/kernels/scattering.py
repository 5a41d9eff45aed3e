"""Kernels for `scatter`. Updates that may meet in one element are applied in order by one thread, or atomically."""

from __future__ import annotations

from ortkiln.backends.gpu.kernels.kernel import GpuKernel
from ortkiln.backends.gpu.kernels.loops import split_index
from ortkiln.backends.gpu.targets import GpuTarget
from ortkiln.graph import dims, ops
from ortkiln.graph.core import F32, I32, I64, Tensor
from ortkiln.graph.dims import Dim
from ortkiln.graph.indexing import ravel, unravel
from ortkiln.steps.calls import RESULT

_FEW = 64  # updates that one thread may well apply


def colliding_axes(node: Tensor) -> tuple[int, ...]:
    """The axes along which two updates may go to the same element."""
    _, updates, *indices = node.args
    colliding = {axis for axis, size in enumerate(updates.shape) if size != 1}
    for index in indices:
        while index.op is ops.BROADCAST:
            index = index.args[0]
        # An offset does no harm if it is the same for all the updates that could still meet.
        terms = index.args if index.op is ops.ADD else (index,)
        varying = [term for term in terms if colliding & _varying_axes(term, updates.rank)]
        if len(varying) == 1 and _is_counter(varying[0], updates):
            colliding -= _varying_axes(varying[0], updates.rank)
    return tuple(sorted(colliding))


def _varying_axes(x: Tensor, rank: int) -> set[int]:
    return {axis for axis, size in enumerate(x.shape, rank - x.rank) if size != 1}


def _is_counter(x: Tensor, updates: Tensor) -> bool:
    source = x.args[0] if x.op is ops.RESHAPE else x
    return source.op is ops.IOTA and [updates.shape[axis] for axis in _varying_axes(x, updates.rank)] == [x.size]


def collides_often(node: Tensor) -> bool:
    return dims.bounds(dims.product(node.args[1].shape[axis] for axis in colliding_axes(node)))[1] > _FEW


def _atomic_operation(node: Tensor, target: GpuTarget) -> str | None:
    kind = node.get(ops.ScatterAttrs).kind
    if not collides_often(node):
        return None
    if node.dtype == I32 or (node.dtype == I64 and not target.is_spirv):
        return {ops.ADD: "addi", ops.MIN: "mins", ops.MAX: "maxs"}.get(kind) if kind else None
    return "addf" if (node.dtype, kind) == (F32, ops.ADD) and not target.is_spirv else None


def start(k: GpuKernel, node: Tensor) -> None:
    k.for_each(node.size, lambda at: k.store(k.element(node.args[0], unravel(at, node.shape)), at))


def scatter(k: GpuKernel, node: Tensor) -> None:
    code, kind, (_, updates, *indices) = k.code, node.get(ops.ScatterAttrs).kind, node.args
    result, atomic = k.buffer(RESULT, node.dtype), _atomic_operation(node, k.target)
    serial = () if atomic else colliding_axes(node)

    def update(thread: Dim, turn: Dim) -> None:
        index = split_index(updates.shape, serial, thread, turn)
        places = [k.expressions.position(part, index, size) for part, size in zip(indices, node.shape, strict=True)]

        def write() -> None:
            value, offset = k.element(updates, index), k.size(ravel([place for place, _ in places], node.shape))
            if atomic:
                operands = f"{value}, {result.name}[{code.index(offset)}]"
                code.effect(f"memref.atomic_rmw {atomic} {operands} : ({value.type}, {result.type}) -> {value.type}")
            else:
                result.store(code.apply(kind, result.load(offset), value) if kind else value, offset)

        inside = code.constant(True, bool)
        for place, raw in places:
            if raw:
                inside = inside & code.equal(k.value(raw), code.cast(k.size(place), I64))
        code.branch(inside, write)

    def one_thread(thread: Dim) -> None:
        k.loop(0, dims.product(updates.shape[axis] for axis in serial), 1, lambda turn: update(thread, turn))

    threads = dims.product(size for axis, size in enumerate(updates.shape) if axis not in serial)
    k.for_each(threads * dims.minimum(node.size, 1), one_thread)
