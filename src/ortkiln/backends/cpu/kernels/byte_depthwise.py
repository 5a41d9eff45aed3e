"""Depthwise convolution of bytes.

A vector of channels slides along a row of the result, with its weights in registers. Each step loads the pixels that
are new to the window, joins them into words, and adds their products to the sums of every window that holds them.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.dots import accumulate_dot
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph import dims, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.convolution import as_convolution
from ortkiln.graph.core import F32, I8, I32, U8, Tensor
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.indexing import ravel, underlying, unravel
from ortkiln.graph.op import Op, OpKind
from ortkiln.steps.calls import RESULT
from ortkiln.targets import Dot, InstructionSet

_MOST_TAPS = 81  # they are spelled out; and a float32 holds a sum of up to 258 exactly


class SlideAttrs(NamedTuple):
    """For each spatial axis."""

    taps: tuple[int, ...]
    steps: tuple[int, ...]
    dilations: tuple[int, ...]
    lows: Shape  # of padding
    dot: Dot

    @property
    def words(self) -> list[list[tuple[int, ...]]]:
        """The pixels that one step loads, as taps of the newest window."""
        *outer, last = self.taps
        new = min(self.steps[-1], last) if self.dilations[-1] == 1 else last
        pixels = [(*line, tap) for tap in range(new) for line in itertools.product(*map(range, outer))]
        return [pixels[at : at + self.dot.group] for at in range(0, len(pixels), self.dot.group)]

    @property
    def windows(self) -> int:
        """How many are under way at each step."""
        return -(-self.taps[-1] // self.steps[-1]) if self.dilations[-1] == 1 else 1

    @property
    def products(self) -> list[tuple[int, int]]:
        """Each window's age in steps, with each word that it holds some of."""
        pairs = itertools.product(range(self.windows), enumerate(self.words))
        return [(age, at) for age, (at, word) in pairs if word[0][-1] + age * self.steps[-1] < self.taps[-1]]


def _products(node: Tensor) -> tuple[Dim, Dim]:
    taps = dims.product(node.get(SlideAttrs).taps)
    return taps, 2 * taps * node.size


# Its operands are the image, the weights as `[product, channel, word]`, and the padding's value.
BYTE_DEPTHWISE = Op("byte_depthwise", OpKind.FUSED, SlideAttrs, main_operands=3, products=_products)


def accepts(node: Tensor, isa: InstructionSet | None) -> bool:
    taps, weights = node.args
    convolution, channels = as_convolution(taps), dims.static(weights.shape[-1])
    if isa is None or convolution is None or not convolution.is_standard(grouped=False) or node.size == 0:
        return False
    return channels >= isa.lanes and dims.static(weights.size) <= _MOST_TAPS * channels


def pack(g: Graph, node: Tensor, isa: InstructionSet) -> Tensor:
    taps, weights = node.args
    convolution, values = as_convolution(taps), constant_value(weights)
    assert convolution
    image, fill = convolution.image, g.constant(0, U8)
    lows: Shape = (0,) * weights.rank
    if image.op is ops.PAD and _pads_only_pixels(image):
        (image, fill), lows = image.args, image.get(ops.PadAttrs).lows[1:]
    dots = (Dot.UINT8_INT8, Dot.INT16) if (values.astype(I8) == values).all() else (Dot.INT16,)
    dot = next((dot for dot in dots if dot in isa.dots), Dot.FLOAT)
    steps = tuple(map(dims.static, convolution.attrs.steps))
    attrs = SlideAttrs(values.shape[:-1], steps, convolution.attrs.dilations, lows[:-1], dot)

    count = values.size // values.shape[-1]
    chosen = np.full((len(attrs.products), 1, dot.group), count)  # a row of zeros
    for product, (age, word) in enumerate(attrs.products):
        for place, (*line, tap) in enumerate(attrs.words[word]):
            if (tap := tap + age * steps[-1]) < attrs.taps[-1]:
                chosen[product, 0, place] = ravel((*line, tap), attrs.taps)
    rows = g.pad(g.reshape(g.cast(weights, dot.right), (count, weights.shape[-1])), [0, 0], [1, 0])
    packed = g.gather(rows, [g.constant(chosen), g.iota(weights.shape[-1], 1, 3)])
    return g.node(BYTE_DEPTHWISE, [image, packed, fill], node.shape, node.dtype, attrs)


def _pads_only_pixels(padded: Tensor) -> bool:
    source = padded.args[0]
    return source.size != 0 and (padded.shape[0], padded.shape[-1]) == (source.shape[0], source.shape[-1])


def stores(node: Tensor) -> list[Tensor]:
    return [underlying(node.args[0]), node.args[1]]


class _Slide:
    def __init__(self, k: CpuKernel, node: Tensor) -> None:
        self.k, self.node, self.attrs = k, node, node.get(SlideAttrs)
        self.row, self.step, self.channel = k.symbol(), k.symbol(), k.symbol()
        self.channels, self.length = dims.static(node.shape[-1]), node.shape[-2]
        self.lines = unravel(self.row.dim, node.shape[:-2])

    def emit(self) -> None:
        k, code, attrs = self.k, self.k.code, self.attrs
        vectors = -(-self.channels // k.lanes)
        cost = self.length * (len(attrs.products) + len(self.node.epilogue.steps) + 8)
        first, last = k.share(dims.product(self.node.shape[:-2]) * vectors, cost)

        def one_vector(vector: Value) -> None:
            # The last overlaps the one before, as AVX2 has no masks for bytes.
            with k.bound({self.channel: code.apply(ops.MIN, vector * k.lanes, self.channels - k.lanes)}):
                self._slide()

        def one_row() -> None:
            for line in self.lines:
                k.size(line)
            before = k.size(self.row.dim) * vectors
            start, stop = code.apply(ops.MAX, first - before, 0), code.apply(ops.MIN, last - before, vectors)
            code.loop(start, stop, 1, one_vector)

        k.loop(self.row, k.pinned(first / vectors), (last + vectors - 1) / vectors, one_row)

    def _slide(self) -> None:
        k, code, attrs, node = self.k, self.k.code, self.attrs, self.node
        packed, dot, lag = k.buffer(node.args[1], node.args[1].dtype), attrs.dot, attrs.windows - 1
        starts = (self.channel.dim + product * self.channels for product in range(len(attrs.products)))
        weights = [packed.load_words(k.size(start * dot.group), dot, k.lanes) for start in starts]
        index = (*self.lines, self.step.dim - lag, self.channel.dim + k.lane.dim)
        extras = [k.expressions.operand(extra, index) for extra in node.extras]
        for extra in extras:
            k.hoist(extra, self.step)
        zero = code.constant(0, F32 if dot is Dot.FLOAT else I32, k.lanes)
        isa = k.target.isa
        assert isa

        def finish(total: Value) -> None:
            value = k.finish(node.epilogue, code.convert("fptosi", total, I32), extras)
            k.store(k.buffer(RESULT, node.dtype), ravel(index, node.shape), value)

        def advance(*carried: Value) -> list[Value]:
            sums, words = [zero, *carried], self._load_words()
            for (age, word), weight in zip(attrs.products, weights, strict=True):
                sums[age] = accumulate_dot(code, isa, dot, sums[age], words[word], weight)
            code.branch(k.size(self.step.dim) >= lag, lambda: finish(sums[-1]))
            return sums[:-1]

        k.loop(self.step, 0, k.size(self.length + lag), advance, [zero] * lag)

    def _load_words(self) -> list[Value]:
        k, code, attrs, (image, _, fill) = self.k, self.k.code, self.attrs, self.node.args[:3]
        memory = k.buffer(k.expressions.element(image, (0,) * image.rank).payload, U8)
        (batch, *lines), sizes = self.lines, image.shape[1:-1]
        axes = list(zip([*lines, self.step.dim], attrs.steps, attrs.dilations, attrs.lows, strict=True))

        def place(taps: Sequence[int]) -> list[Dim]:
            return [at * step + tap * gap - low for tap, (at, step, gap, low) in zip(taps, axes, strict=True)]

        def is_inside(taps: Sequence[int]) -> Value:
            tests = (
                code.bitcast(k.size(at), "u8") < code.bitcast(k.size(size), "u8")
                for at, size in zip(place(taps), sizes, strict=True)
            )
            return reduce(operator.and_, tests)

        def load(taps: Sequence[int]) -> Value:
            offset = k.size(ravel((batch, *place(taps), self.channel.dim), image.shape))
            return code.cast(memory.load(offset, k.lanes), I32)

        def padding() -> list[Value]:
            return [code.spread(code.cast(k.value(k.expressions.element(fill, ())), I32), k.lanes)]

        def load_or_pad(taps: Sequence[int]) -> Value:
            return code.branch(is_inside(taps), lambda: [load(taps)], padding)[0]

        def join(pixels: Sequence[Value]) -> Value:
            if attrs.dot is Dot.FLOAT:
                return code.cast(pixels[0], F32)
            return reduce(operator.or_, (pixel << at * 32 // attrs.dot.group for at, pixel in enumerate(pixels)))

        return code.branch(
            is_inside(attrs.words[0][0]) & is_inside(attrs.words[-1][-1]),
            lambda: [join([load(taps) for taps in word]) for word in attrs.words],
            lambda: [join([load_or_pad(taps) for taps in word]) for word in attrs.words],
        )


def byte_depthwise(k: CpuKernel, node: Tensor) -> None:
    _Slide(k, node).emit()
