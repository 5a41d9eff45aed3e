"""The option `dim_specs`: ranges of named sizes for which a model gets programs of their own."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple, NoReturn, TypeAlias

from ortkiln.errors import OptionError

MAX_VARIANTS = 64
_MAX_SIZE = 2**63 - 1

_NAME = re.compile(r"[^(),;]*")
_NUMBER = re.compile(r"[+-]?[0-9]{1,30}")
_SPACE = re.compile(r"\s*")


class SizeRange(NamedTuple):
    """The multiples of `step` from `low` to `high`, inclusive."""

    low: int
    high: int
    step: int = 1

    def admits(self, size: int) -> bool:
        return self.low <= size <= self.high and size % self.step == 0

    @property
    def is_empty(self) -> bool:
        return self.high // self.step * self.step < self.low


DimSpec: TypeAlias = Mapping[str, SizeRange]


def parse_dim_specs(text: str) -> tuple[DimSpec, ...]:
    """Parses `name(min,max)` and `name(min,max,div)`. Commas join the ranges of a variant, and semicolons part them."""
    return _Parser(text.removeprefix("\ufeff")).variants()


def format_dim_specs(specs: tuple[DimSpec, ...]) -> str:
    return "; ".join(", ".join(f"{name}({r.low},{r.high},{r.step})" for name, r in spec.items()) for spec in specs)


def review_dim_specs(specs: tuple[DimSpec, ...], names: Set[str]) -> Iterator[str]:
    """Warnings of what can have no effect on a model whose dynamic axes have these names."""
    if unknown := {name for spec in specs for name in spec} - names:
        yield (
            f"ortkiln ignores {', '.join(map(repr, sorted(unknown)))} in dim_specs: the model's inputs have no such "
            f"dimension. Their named dimensions are: {', '.join(map(repr, sorted(names))) or 'none'}"
        )
    for spec in specs:
        if any(sizes.is_empty for sizes in spec.values()):
            yield f"ortkiln ignores the variant {format_dim_specs((spec,))!r} in dim_specs: no size fits it"


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def variants(self) -> tuple[DimSpec, ...]:
        variants: list[DimSpec] = []
        while self._peek():
            if not self._accept(";"):
                if len(variants) == MAX_VARIANTS:
                    self._fail(f"there are more than {MAX_VARIANTS} variants")
                variants.append(self._variant())
        return tuple(variants)

    def _variant(self) -> DimSpec:
        ranges: dict[str, SizeRange] = {}
        while self._peek() not in ("", ";"):
            start, name = self._at, self._take(_NAME).strip()
            if not name:
                self._fail("expected the name of a dimension")
            if name in ranges:
                self._fail(f"{name!r} is repeated within a variant", start)
            ranges[name] = self._range()
            if not self._accept(",") and self._peek() not in ("", ";"):
                self._fail("expected ',' or ';'")
        return ranges

    def _range(self) -> SizeRange:
        self._expect("(")
        low = self._number("min", 1, _MAX_SIZE)
        self._expect(",")
        high = self._number("max", low, _MAX_SIZE)
        step = self._number("div", 1, high) if self._accept(",") and self._peek() != ")" else 1
        self._expect(")")
        return SizeRange(low, high, step)

    def _number(self, role: str, least: int, most: int) -> int:
        self._peek()
        start, digits = self._at, self._take(_NUMBER)
        if not digits:
            self._fail(f"expected a whole number for {role}")
        if not least <= int(digits) <= most:
            bound = f"at least {least}" if int(digits) < least else f"at most {most}"
            self._fail(f"{role} is {digits}; it must be {bound}", start)
        return int(digits)

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _peek(self) -> str:
        self._take(_SPACE)
        return self._text[self._at : self._at + 1]

    def _accept(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _expect(self, mark: str) -> None:
        if not self._accept(mark):
            self._fail(f"expected {mark!r}")

    def _fail(self, problem: str, at: int | None = None) -> NoReturn:
        at = self._at if at is None else at
        before, after = self._text[max(at - 30, 0) : at], self._text[at : at + 30]
        raise OptionError(f"option 'dim_specs', at position {at + 1}: {problem}, in {before + '<HERE>' + after!r}")
