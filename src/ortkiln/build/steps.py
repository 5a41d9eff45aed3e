"""What a rule declares: one output, and how it follows from inputs."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from ortkiln.errors import Error, OptionError
from ortkiln.models.paths import expand_user

STATE = ".ortkiln"  # the folder, among a build's outputs, for its stamps and its unfinished work


class PermanentFailure(Error):
    """A failure that follows from a step's inputs alone, so the step is not tried again until they change."""


@dataclass(frozen=True, eq=False)
class Step:
    """The call `action(output, *args, **keywords)`. An argument that is a `Path` or a `Step` is an input."""

    name: str  # the output's path in the build's folder, with forward slashes
    action: Callable[..., object] = field(repr=False)
    args: tuple[Any, ...] = field(default=(), repr=False)
    keywords: Mapping[str, Any] = field(default_factory=dict, repr=False)
    facts: object = field(default=None, repr=False)  # whatever else the output depends on

    def _arguments(self, kind: type) -> list[Any]:
        return [value for value in (*self.args, *self.keywords.values()) if isinstance(value, kind)]

    def _with(self, kind: type, convert: Callable[[Any], object]) -> Step:
        """A copy whose arguments of this kind are converted."""

        def converted(value: object) -> object:
            return convert(value) if isinstance(value, kind) else value

        keywords = {key: converted(value) for key, value in self.keywords.items()}
        return replace(self, args=tuple(map(converted, self.args)), keywords=keywords)


def output_name(name: str | os.PathLike[str]) -> str:
    """Read by Windows' rules on every system, so that a pipeline means the same everywhere."""
    path = PureWindowsPath(name)
    if path.anchor or not path.parts or ".." in path.parts or path.parts[0].lower() == STATE:
        raise OptionError(f"an output's name is a relative path inside the build's folder, not {os.fspath(name)!r}")
    return path.as_posix()


def folded(name: str) -> str:
    """Names that fold alike are one file on Windows or macOS."""
    return unicodedata.normalize("NFC", name).casefold()


def absolute(path: str | os.PathLike[str]) -> Path:
    """Links are kept, since a model's external data lies beside the link."""
    return Path(os.path.abspath(expand_user(path)))  # noqa: PTH100


def with_inputs(targets: Iterable[Step]) -> list[Step]:
    """The steps and all that they read, each after its inputs. Raises if two would write to one place."""
    ordered: dict[Step, None] = {}
    stack = list(targets)[::-1]
    while stack:
        if missing := [source for source in stack[-1]._arguments(Step) if source not in ordered]:
            stack += reversed(missing)
        else:
            ordered[stack.pop()] = None
    owners: dict[str, Step] = {}
    for step in ordered:
        if (other := owners.setdefault(folded(step.name), step)) is not step:
            raise OptionError(f"two steps write to one place: {other.name!r} and {step.name!r}")
    for name, step in owners.items():
        for parent in owners.keys() & map(str, PurePosixPath(name).parents):
            raise OptionError(f"the output {step.name!r} lies inside the output {owners[parent].name!r}")
    return list(ordered)
