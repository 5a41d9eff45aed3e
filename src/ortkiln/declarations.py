"""How options are declared, read and spelled.

A set of options is an `OptionSet` whose fields are made by `option`. The docstring under a field is its description,
which `scripts/generate_option_docs.py` puts in the manual. A last sentence `Default: ...` stands in for the default.
"""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

from ortkiln.errors import OptionError

_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")
T = TypeVar("T")


class Affects(enum.Enum):
    ANSWERS = enum.auto()  # and so the code too
    CODE = enum.auto()  # A path names files that the code is made from.
    FILES = enum.auto()  # that are written on the side
    NOTHING = enum.auto()  # of these


class Option(NamedTuple):
    default: Any  # or a function that finds it
    parse: Callable[[Any], Any]  # Its ValueError says what the value must be. Its None is the default.
    affects: Affects
    kept: bool = False  # whether a compiled model keeps it
    rounds: Mapping[Any, str] = {}  # by value: the float type whose rounding it may bring into a float32 model
    variables: tuple[str, ...] = ()  # of the environment; the first that is set gives the default
    key: str = ""  # under which a vendor's provider reads it
    takes_text: bool = True  # or else `parse` gets the value as it was given
    spell: Callable[[Any], str] = lambda value: str(int(value) if isinstance(value, bool) else value)

    def read(self, name: str, value: object) -> Any:
        given = as_text(value) if self.takes_text else value
        return None if value is None else parse_named(f"option {name!r}", self.parse, given)

    def find_default(self) -> Any:
        given = from_environment(self.variables, self.parse)
        if given is not None:
            return given
        return self.default() if callable(self.default) else self.default


def option(default: T | Callable[[], T], parse: Callable[[Any], T | None], affects: Affects, **traits: Any) -> T:
    entry = Option(default, parse, affects, **traits)
    varies = entry.variables or callable(default)
    initial: Any = {"default_factory": entry.find_default} if varies else {"default": default}
    return field(metadata={"option": entry}, **initial)  # type: ignore[no-any-return]


@dataclass_transform(frozen_default=True, kw_only_default=True)
class OptionSet:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def parse(cls, given: object, group: str = "", others: Iterable[str] = ()) -> Self:
        """From an instance, or a mapping to text or Python values. Errors name the `group`, and suggest `others`."""
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            raise OptionError(f"option {group!r} must be a {cls.__name__}, not {type(given).__name__}")
        known, values = declared(cls), {}
        for spelling, value in given.items():
            if (name := option_name(spelling)) not in known:
                raise OptionError(
                    f"unknown option {spelling!r}{group and ' of '}{group}; {_hint(name, *known, *others)}"
                )
            values[name] = known[name].read(name, value)
        return cls(**{name: value for name, value in values.items() if value is not None})


def declared(options: Any) -> dict[str, Option]:
    return {each.name: each.metadata["option"] for each in fields(options)}


def spell_options(options: OptionSet, *effects: Affects) -> dict[str, str]:
    """Those that have a value and one of the effects, if any are given. Equal values have the same text."""
    chosen = {name: entry for name, entry in declared(options).items() if entry.affects in (effects or Affects)}
    return {name: entry.spell(value) for name, entry in chosen.items() if (value := vars(options)[name]) is not None}


def find_rounding(options: OptionSet) -> str | None:
    types = (entry.rounds.get(vars(options)[name]) for name, entry in declared(options).items() if entry.rounds)
    return next(filter(None, types), None)


def parse_named(subject: str, parse: Callable[[Any], T], value: object) -> T:
    try:
        return parse(value)
    except ValueError as need:
        raise OptionError(f"{subject} is {value!r}; it must {need}") from None


def from_environment(names: Iterable[str], parse: Callable[[str], T]) -> T | None:
    texts = ((name, as_text(os.environ.get(name, ""))) for name in names)
    return next((parse_named(name, parse, text) for name, text in texts if text), None)


def as_text(value: object) -> str:
    """Without the spaces, byte order mark and quotes that files and shells leave around a value."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    text = (os.fsdecode(value) if isinstance(value, bytes | os.PathLike) else str(value)).replace("\ufeff", "").strip()
    return text[1:-1].strip() if text[:1] + text[1:][-1:] in _QUOTES else text


def option_name(spelling: object) -> str:
    return as_text(spelling).lower().replace("-", "_")


def _hint(name: str, *known: str) -> str:
    from difflib import get_close_matches

    nearest = get_close_matches(name, known, n=1, cutoff=0.4)
    return f"{f'did you mean {nearest[0]!r}? The' if nearest else 'the'} options are {', '.join(known)}"
