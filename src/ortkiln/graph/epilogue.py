"""The elementwise steps that a kernel applies to its result before it stores it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ortkiln.graph import ops
from ortkiln.graph.op import Op

if TYPE_CHECKING:
    from ortkiln.graph.core import DType, Tensor

T = TypeVar("T")


class Epilogue(NamedTuple):
    """Operands count the main value as 0, then the extras, then the results of earlier steps."""

    steps: tuple[tuple[Op, DType, tuple[int, ...]], ...] = ()

    @classmethod
    def of(cls, operands: Sequence[Tensor], steps: Sequence[Tensor]) -> Epilogue:
        """These elementwise nodes, in order. `operands` are the main value and the extras."""
        values = [*operands, *steps]
        return cls(tuple((step.op, step.dtype, tuple(map(values.index, step.args))) for step in steps))

    def run(self, main: T, extras: Sequence[T], step: Callable[[Op, DType, Sequence[T]], T]) -> T:
        values = [main, *extras]
        for op, dtype, operands in self.steps:
            values.append(step(op, dtype, [values[position] for position in operands]))
        return values[-1] if self.steps else main

    def then(self, later: Epilogue, extras: int, later_extras: int) -> Epilogue:
        """`later` applied to this epilogue's result. Its extras follow this one's."""
        first_step, count = 1 + extras + later_extras, len(self.steps)
        own = [*range(1 + extras), *range(first_step, first_step + count)]
        others = [own[-1] if count else 0, *range(1 + extras, first_step)]
        others += range(first_step + count, first_step + count + len(later.steps))
        parts = ((self, own), (later, others))
        return Epilogue(tuple((op, to, tuple(at[i] for i in args)) for e, at in parts for op, to, args in e.steps))

    def after_adding(self, extras: int, dtype: DType) -> Epilogue:
        """This epilogue of `extras` extras, applied to the sum of the main value and a new first extra."""
        return Epilogue(((ops.ADD, dtype, (0, 1)),)).then(self, 1, extras)


NO_EPILOGUE = Epilogue()
