"""Register tiles for float32 layers whose pixels lie at fixed distances, and the layout of their filters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ortkiln.backends.codegen.expressions import Expression
from ortkiln.backends.codegen.memory import Memref
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Shape
from ortkiln.graph.epilogue import Epilogue
from ortkiln.graph.evaluate import constant_value
from ortkiln.targets import InstructionSet

_CHEAP_EXTRA = 6  # operations
_LEAST_SUMS = 8  # that hide the latency of a multiplication and addition


class Tile(NamedTuple):
    """With `depth` above 1, a vector holds that many neighbouring channels of each filter, so few filters fill it."""

    pixels: int
    vectors: int = 1
    depth: int = 1

    def width(self, lanes: int) -> int:
        """In filters."""
        return self.vectors * lanes // self.depth


class SummedAxis(NamedTuple):
    """An axis that is summed over, and how far a step on it moves in the pixels' memory."""

    length: int
    stride: int


def is_finite(filters: Tensor) -> bool:
    """Only then may a kernel skip the taps that lie in the padding."""
    return bool(np.isfinite(constant_value(filters)).all())


def choose_tile(
    isa: InstructionSet,
    taps: int,
    channels: int,
    filters: int,
    heights: Sequence[int],
    pixels: int | None = None,
    depths: Sequence[int] = (1, 2, 4, 8, 16),
) -> Tile:
    """The quickest with one of these numbers of pixels, for a line of `pixels` if that is known."""

    def time(tile: Tile) -> float:
        sums = tile.pixels * tile.vectors
        step = max(sums, _LEAST_SUMS, 1.3 * (tile.pixels + tile.vectors)) * (1 + 1 / tile.pixels + 0.15 / tile.vectors)
        ending = sums * (2 if tile.depth == 1 else 7) + 20
        count = -(-pixels // tile.pixels) if pixels else 1 / tile.pixels
        return count * -(-filters // tile.width(isa.lanes)) * (taps * channels / tile.depth * step + ending)

    tiles = (
        Tile(height, vectors, depth)
        for depth in depths
        for vectors in range(1, 5)
        for height in heights
        if channels % depth == 0 and depth <= isa.lanes and (height + 1) * vectors < isa.registers
    )
    return min(tiles, key=time)


def pack_filters(g: Graph, filters: Tensor, tile: Tile, lanes: int) -> Tensor:
    """`[taps, channels, filters]` as `[panel, taps, channels / depth, filters, depth]`.

    The last panel overlaps the one before, so that it is full. A single one is filled with zeros.
    """
    (taps, channels, count), width = map(dims.static, filters.shape), tile.width(lanes)
    if count < width:
        filters = g.pad(filters, [0, 0, 0], [0, 0, width - count])
    elif count % width:
        filters = g.concat(
            [g.slice(filters, 2, 0, count // width * width), g.slice(filters, 2, count - width, width)], 2
        )
    panels = g.reshape(filters, (taps, channels // tile.depth, tile.depth, -(-count // width), width))
    return g.transpose(panels, (3, 0, 1, 4, 2))


def add_products(
    k: CpuKernel,
    tile: Tile,
    axes: Sequence[SummedAxis],
    pixels: tuple[Memref, Value, int],
    weights: tuple[Memref, Value],
    totals: Sequence[Value],
) -> list[Value]:
    """`pixels` and `weights` are a memory and a start in it, and for the pixels their distance.

    The weights follow each other in the order of the axes.
    """
    code, lanes = k.code, k.lanes
    (image, first, distance), (filters, start), (axis, *inner) = pixels, weights, axes
    length = tile.vectors * lanes * dims.static(dims.product(each.length for each in inner))
    unroll = 1 if inner else next(factor for factor in (2, 3, 1) if axis.length % factor == 0)

    def read(at: Value) -> Value:
        if tile.depth == 1:
            return code.spread(image.load(at), lanes)
        channels = image.load(at, tile.depth)
        return code.shuffle(channels, channels, [lane % tile.depth for lane in range(lanes)])

    def one_pass(counter: Value, *carried: Value) -> list[Value]:
        at, position, sums = first + counter * axis.stride, start + counter * length, list(carried)
        if inner:
            return add_products(k, tile, inner, (image, at, distance), (filters, position), sums)
        for step in range(unroll):
            columns = [filters.load(position + (step * length + j * lanes), lanes) for j in range(tile.vectors)]
            for i in range(tile.pixels):
                x = read(at + (step * axis.stride + i * distance))
                for j, column in enumerate(columns, i * tile.vectors):
                    sums[j] = code.multiply_add(x, column, sums[j])
        return sums

    return code.loop(0, axis.length, unroll, one_pass, totals)


def sums_by_filter(code: Code, tile: Tile, totals: Sequence[Value]) -> Callable[[int, int, int], Value]:
    """Adds up each filter's lanes. The result gives a vector for a pixel, a first filter and a number of lanes."""
    lanes, flat = totals[0].lanes, list(totals)
    for _ in range(tile.depth.bit_length() - 1):
        pairs = zip(flat[::2], [*flat[1::2], flat[-1]], strict=False)
        flat = [
            code.shuffle(a, b, range(0, 2 * lanes, 2)) + code.shuffle(a, b, range(1, 2 * lanes, 2)) for a, b in pairs
        ]

    def take(pixel: int, first: int, count: int) -> Value:
        vector, lane = divmod(pixel * tile.width(lanes) + first, lanes)
        if (lane, count) == (0, lanes):
            return flat[vector]
        return code.shuffle(flat[vector], flat[vector + (lane + count > lanes)], range(lane, lane + count))

    return take


def is_stored_first(extra: Tensor, shape: Shape) -> bool:
    """For `rereads`. An epilogue is spelled out for each vector of a tile, and with it what its extras compute."""
    pending, cost = [extra], 0
    while pending and cost <= _CHEAP_EXTRA:
        if (x := pending.pop()).op.is_fusible and not x.is_constant:
            cost += x.op.cost
            pending += x.args[:1] if x.op is ops.GATHER else x.args
    return extra.shape != shape or cost > _CHEAP_EXTRA


def finish_all(
    k: CpuKernel, epilogue: Epilogue, sums: Sequence[Value], extras: Sequence[Sequence[Expression]]
) -> Iterator[Value]:
    """The epilogue of each vector. A long one works on several as one, so that their instructions alternate."""
    code, lanes = k.code, sums[0].lanes
    most = k.target.lanes // 2 if any(op.is_transcendental for op, _, _ in epilogue.steps) else 1

    def joined(values: Sequence[Value]) -> Value:
        if len(values) == 1:
            return code.spread(values[0], lanes)
        return code.shuffle(
            joined(values[: len(values) // 2]), joined(values[len(values) // 2 :]), range(len(values) * lanes)
        )

    def operand(parts: Sequence[Expression]) -> Value:
        values = [k.value(part) for part in parts]
        return values[0] if len(set(values)) == 1 and not values[0].lanes else joined(values)

    done = 0
    while done < len(sums):
        count = min(most, 1 << ((len(sums) - done).bit_length() - 1))
        operands = [operand(parts) for parts in zip(*extras[done : done + count], strict=True)]
        wide = code.spread(epilogue.run(joined(sums[done : done + count]), operands, k.apply), count * lanes)
        for at in range(0, count * lanes, lanes):
            yield wide if count == 1 else code.shuffle(wide, wide, range(at, at + lanes))
        done += count
