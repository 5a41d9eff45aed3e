"""Conversions between element types."""

from __future__ import annotations

import numpy as np

from ortkiln.graph import ops, storage
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import BOOL, I8, I32, U8, Tensor, require
from ortkiln.graph.source import ElementType
from ortkiln.operators.rule import Family, Node

lowers = Family()


@lowers("Cast", versions=(6, 9, 13, 19, 21, 23, 24, 25, 28))
def cast(g: Graph, x: Tensor, *, node: Node, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast_like(g, x, x, node=node, saturate=saturate, round_mode=round_mode)


@lowers("CastLike", versions=(15, 19, 21, 23, 24, 25))
def cast_like(g: Graph, x: Tensor, _: Tensor, *, node: Node, saturate: int = 1, round_mode: str = "up") -> Tensor:
    source, target = _types(node)
    dtype = storage.compute_type(target)
    if source == target:
        return x
    if dtype.kind == "f":
        return storage.rounded(g, x, target, saturate=bool(saturate), round_mode=round_mode)
    if target.per_byte > 1:
        # Only these types round where the others truncate.
        whole = g.cast(_round_half_away(g, x), I32) if x.dtype.kind == "f" else x
        unused = 8 - storage.bit_width(target)
        return g.bitcast(g.cast(whole, U8) << unused, dtype) >> unused
    if x.dtype.kind == "f" and dtype == np.uint64:
        # For these the CPU provider gives 0 on x86 and all ones on Arm, as a cast to int8 does.
        return g.where(x >= 2.0**64, g.cast(g.cast(x, I8), dtype), g.cast(x, dtype))
    return g.cast(x, dtype)


@lowers("BitCast", versions=(26,))
def bit_cast(g: Graph, x: Tensor, *, node: Node, to: int) -> Tensor:
    source, target = _types(node)
    widths = storage.bit_width(source), storage.bit_width(target)
    require(widths[0] == widths[1], f"it reads {widths[0]} bits as {widths[1]}; the widths must be equal")
    stored = storage.narrow(g, x, source)
    convert = g.cast if BOOL in (stored.dtype, target.storage) else g.bitcast
    return storage.widen(g, convert(stored, target.storage), target, x.shape)


def _types(node: Node) -> tuple[ElementType, ElementType]:
    source, target = node.input_types[0], node.output_types[0]
    assert source is not None
    assert target is not None
    return source, target


def _round_half_away(g: Graph, x: Tensor) -> Tensor:
    whole = g.apply(ops.FLOOR, abs(x))
    whole = g.where(abs(x) - whole >= 0.5, whole + 1, whole)
    return g.where(x < 0, -whole, whole)
