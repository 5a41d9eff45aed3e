"""The register tile that dense layers, convolutions and attention share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from ortkiln.backends.codegen.expressions import LOAD, Expression
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.backends.cpu.kernels.dots import accumulate_dot, spread_word
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph import dims
from ortkiln.graph.core import I32
from ortkiln.graph.dims import Atom, Dim
from ortkiln.targets import Dot

_CHAINS = 8  # independent sums that keep the multipliers busy
_LONG = 32  # steps of depth


class Axis(NamedTuple):
    """An axis that is summed over."""

    symbol: Atom
    size: Dim


def scalar_readers(
    k: CpuKernel,
    element: Expression,
    row: Atom,
    rows: Sequence[Dim],
    depth: Sequence[Axis],
    dot: Dot = Dot.FLOAT,
    words: int = 0,
) -> list[Callable[[], Value]]:
    """For each of a tile's rows, a function that loads `element` once the depth's symbols have values.

    The part of each address that stays fixed is computed here, outside the loops. `words` asks for a vector.
    """
    if element.kind is not LOAD:  # a tensor that is filled with one number
        return [lambda: k.code.spread(_as_word(k, k.value(element), dot), words)] * len(rows)
    memory, moving = k.buffer(element.payload, element.dtype), {axis.symbol for axis in depth}

    def reader(place: Dim) -> Callable[[], Value]:
        terms = dims.terms_of(dims.substitute(element.dim, {row: place}))
        rest = dims.from_terms({m: c for m, c in terms.items() if any(not moving.isdisjoint(a.symbols) for a in m)})
        base = k.size(dims.from_terms(terms) - rest)
        return lambda: memory.load_words(base + k.size(rest), dot, words)

    return [reader(place) for place in rows]


def _as_word(k: CpuKernel, value: Value, dot: Dot) -> Value:
    if value.dtype.itemsize == 4:
        return value
    field = k.code.cast(k.code.bitcast(value, f"u{value.dtype.itemsize}"), I32)
    return field * sum(1 << at for at in range(0, 32, 32 // dot.group))


def free_registers(k: CpuKernel) -> None:
    """Empties the vector registers. LLVM would keep an epilogue's constants there, and spill the sums instead."""
    assert k.target.isa
    name = "xmm" if k.target.architecture == "x86_64" else "q"
    clobbered = ",".join(f"~{{{name}{number}}}" for number in range(k.target.isa.registers))
    k.code.emit(f'llvm.inline_asm has_side_effects "", "{clobbered}" : () -> ()')


def settled(code: Code, x: Value) -> Value:
    """The same vector of x86, in a register, and computed here. LLVM would regroup sums of integers, and then spill."""
    text = f'llvm.inline_asm has_side_effects "", "=v,0" {x} : ({x.type}) -> {x.type}'
    return code.effect(text, x.dtype, x.lanes)


def accumulate(
    k: CpuKernel,
    depth: Sequence[Axis],
    scalars: Sequence[Callable[[], Value]],
    vectors: Callable[[], Sequence[Value]],
    totals: Sequence[Value],
    each_pass: Callable[[], None] | None = None,
    dot: Dot = Dot.FLOAT,
) -> list[Value]:
    """`totals[i, j] += scalars[i] * vectors[j]` over the depth. `each_pass` runs once in each unrolled iteration."""
    code, isa, (symbol, size) = k.code, k.target.isa, depth[0]
    assert isa
    if len(depth) > 1:
        return k.loop(
            symbol,
            0,
            k.size(size),
            lambda *inner: accumulate(k, depth[1:], scalars, vectors, inner, each_pass, dot),
            totals,
        )

    def steps(count: int) -> Callable[..., list[Value]]:
        def body(start: Value, *carried: Value) -> list[Value]:
            sums = list(carried)
            for step in range(count):
                with k.bound({symbol: start + step}):
                    if each_pass and step == 0:
                        each_pass()
                    columns = vectors()
                    for i, scalar in enumerate(scalars):
                        spread = spread_word(code, isa, dot, scalar())
                        for j, column in enumerate(columns):
                            at = step % sets * len(totals) + i * len(columns) + j
                            # Of `sdot`'s operands, only the last can be one lane.
                            pair = (column, spread) if dot is Dot.INT8 else (spread, column)
                            sums[at] = accumulate_dot(code, isa, dot, sums[at], *pair)
                            if dot is Dot.INT16 and dot in isa.dots:
                                sums[at] = settled(code, sums[at])
            return sums

        return body

    # Few sums would wait for each other. Several sets of them then take turns along the depth.
    sets = min(max(_CHAINS // len(totals), 1), 4) if dims.bounds(size)[0] >= _LONG else 1
    unroll = sets if sets > 1 else unrolling(size)
    whole, zero = size // unroll * unroll, code.constant(0, totals[0].dtype, totals[0].lanes)
    sums = code.loop(0, k.size(whole), unroll, steps(unroll), [*totals, *[zero] * ((sets - 1) * len(totals))])
    sums = [reduce(Value.__add__, sums[at :: len(totals)]) for at in range(len(totals))]
    return sums if whole == size else code.loop(k.size(whole), k.size(size), 1, steps(1), sums)


def unrolling(size: Dim) -> int:
    """A static size gets a factor of itself where it has a small one, which saves the code for the rest."""
    if isinstance(size, int):
        return next((factor for factor in (2, 3) if size % factor == 0), 1)
    return 2
