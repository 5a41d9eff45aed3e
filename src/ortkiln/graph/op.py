"""The record that declares an operator. `ops.py` has the core operators, and `fused.py` the fused ones."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortkiln.graph.builder import Graph
    from ortkiln.graph.core import Tensor
    from ortkiln.graph.dims import Dim


class OpKind(Enum):
    LEAF = auto()  # it has no operands, and is given or stored
    # The elementwise kinds. Operands broadcast where a size is statically 1, aligned at their last axes.
    ARITHMETIC = auto()  # on integers and floats
    ORDER = auto()  # on these and bools
    COMPARISON = auto()  # gives bools
    BITWISE = auto()  # on integers and bools
    FLOAT = auto()
    TRANSCENDENTAL = auto()  # on floats; generated code has a polynomial for it
    MOVE = auto()  # on any type, also float16, which is only stored, moved and cast
    # The others.
    VIEW = auto()  # each element is one of its operand's, found by arithmetic on indices
    INDEXED = auto()  # an element can be computed by itself, wherever it is needed
    KERNEL = auto()  # it needs a kernel of its own
    FUSED = auto()  # so does this, and reports list it as a fusion
    EFFECT = auto()  # it runs even if nothing uses it


_FLOAT_ONLY = {OpKind.FLOAT, OpKind.TRANSCENDENTAL}
_ELEMENTWISE = {OpKind.ARITHMETIC, OpKind.ORDER, OpKind.COMPARISON, OpKind.BITWISE, OpKind.MOVE, *_FLOAT_ONLY}
_COSTS = {OpKind.VIEW: 0, OpKind.TRANSCENDENTAL: 12, OpKind.INDEXED: 4}


class Op:
    """An operator. There is one object for each, so compare them with `is`.

    `attrs` is the type of its nodes' attributes, a hashable record.
    `meaning` is what it computes, in NumPy. An elementwise operator's takes the operands. Any other's takes the
    result's shape, the operands and the `keywords` of the attributes.
    `portable` builds a node again from core operators, for back ends that have no kernel for it.
    `main_operands` is set if its nodes have an epilogue, whose extra operands follow that many.
    `cost` is that of an element in simple operations, and `products` is what `cost.products` returns.
    """

    def __init__(
        self,
        name: str,
        kind: OpKind,
        attrs: type | None = None,
        *,
        meaning: Callable[..., Any] | None = None,
        portable: Callable[[Graph, Tensor], Tensor] | None = None,
        main_operands: int | None = None,
        cost: int | None = None,
        products: Callable[[Tensor], tuple[Dim, Dim]] | None = None,
    ) -> None:
        self.name, self.kind, self.attrs = name, kind, attrs or type(None)
        self.meaning, self.portable, self.main_operands = meaning, portable, main_operands
        self.cost, self.products = _COSTS.get(kind, 1) if cost is None else cost, products
        self.is_elementwise, self.is_float_only = kind in _ELEMENTWISE, kind in _FLOAT_ONLY
        self.is_comparison, self.is_transcendental = kind is OpKind.COMPARISON, kind is OpKind.TRANSCENDENTAL
        self.is_view, self.is_effect = kind is OpKind.VIEW, kind is OpKind.EFFECT
        self.is_fusible = self.is_elementwise or self.is_view or kind is OpKind.INDEXED

    def __repr__(self) -> str:
        return self.name


def keywords(attrs: Any) -> dict[str, Any]:
    """The fields of a named tuple of attributes that are not at their defaults."""
    if attrs is None:
        return {}
    defaults = attrs._field_defaults
    pairs = zip(attrs._fields, attrs, strict=True)
    return {name: value for name, value in pairs if name not in defaults or value != defaults[name]}
