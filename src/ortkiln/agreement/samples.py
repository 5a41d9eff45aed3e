"""Finds inputs that the CPU provider accepts, and on which a comparison tells something."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from ortkiln.agreement.comparison import Tolerance, compare
from ortkiln.agreement.submodels import ancestors, reads
from ortkiln.engines.engines import Engines
from ortkiln.engines.runner import SessionRunner
from ortkiln.errors import InputError, ModelError
from ortkiln.models.inputs import USUAL, Guess, complete_inputs
from ortkiln.models.model import Model, is_random, subgraphs
from ortkiln.models.values import Values, describe_shapes, listed

_SIZES = (
    USUAL,
    Guess(inner=1),
    *(Guess(length, inner=1) for length in (512, 1, 16, 1024, 16000)),
    *(Guess(side=side) for side in (256, 640, 48, 32)),
)
_REDRAWS = 3  # An output with few states, such as a label, may stay the same by chance.
_MOST_IN_A_SETTING = 4  # elements. So small an input is a setting, such as a speed, and not the model's data.
_SHAPE_READERS = {"Shape", "Size", "RandomNormalLike", "RandomUniformLike", "EyeLike"}
_SHOWN_VALUES = 4


@dataclass(frozen=True)
class InputSummary:
    name: str
    type: str
    shape: tuple[int, ...] | None
    values: str  # a few, or their range
    is_generated: bool


@dataclass(frozen=True)
class Sample:
    feeds: Values
    generated: tuple[str, ...]
    expected: Values  # from a session's first run, in which random operators draw the same in every session
    vacuity: str | None = None  # why these inputs cannot show a fault

    def summarize(self) -> tuple[InputSummary, ...]:
        return tuple(_summarize(name, value, name in self.generated) for name, value in self.feeds.items())


def find_sample(
    model: Model, given: Mapping[str, Any], dims: Mapping[str, int], engines: Engines, reference: SessionRunner
) -> Sample:
    """Generates the inputs that are not given, with one guess after another."""
    dims = {**engines.common.dims, **dims}

    def run(feeds: Values) -> Values:
        return (engines.reference(model) if is_random(model.proto) else reference).run(feeds)

    def draw(guess: Guess) -> Values:
        return complete_inputs(model.proto, given, dims, guess)

    sample, guess = _first_accepted(model.proto.graph, given, draw, run)
    if not (ignored := _find_ignored(model.proto.graph, sample, guess, draw, run)):
        return sample
    with suppress(InputError):
        feeds = draw(guess := replace(guess, positive=True))
        positive = Sample(feeds, sample.generated, run(feeds))
        if not _find_ignored(model.proto.graph, positive, guess, draw, run):
            return positive
    vacuity = f"Other values of {_quoted(ignored)} give the same outputs, which therefore cannot show a fault"
    return replace(sample, vacuity=f"{vacuity}. {_ask_for(sample.generated)}.")


def find_inputs(model: Model, given: Mapping[str, Any], dims: Mapping[str, int], engines: Engines) -> Values:
    """For a tool that compares nothing, and so also takes a model that the CPU provider cannot load."""
    try:
        return find_sample(model, given, dims, engines, engines.reference(model)).feeds
    except ModelError:
        return complete_inputs(model.proto, given, {**engines.common.dims, **dims})


def _first_accepted(
    graph: onnx.GraphProto, given: Collection[str], draw: Callable[[Guess], Values], run: Callable[[Values], Values]
) -> tuple[Sample, Guess]:
    refusals: dict[str, InputError] = {}
    for guess in _SIZES:
        feeds = draw(guess)
        generated = tuple(name for name in feeds if name not in given)
        if (shapes := str([getattr(value, "shape", None) for value in feeds.values()])) not in refusals:
            try:
                return Sample(feeds, generated, run(feeds)), guess
            except InputError as error:
                refusals[shapes] = error
    first = next(iter(refusals.values()))
    complaint = f"the CPU provider rejects the inputs ({describe_shapes(draw(USUAL))}): {first}"
    suspects = [name for name in _blamed(graph, str(first)) if name in generated]
    raise InputError(f"{complaint.rstrip('.')}. {_ask_for(suspects)}" if suspects else complaint) from first


def _blamed(graph: onnx.GraphProto, complaint: str) -> list[str]:
    """The inputs of the nodes that ONNX Runtime's message names, or all if it names none."""
    inputs = [value.name for value in graph.input]
    if named := [name for name in inputs if f"input: {name} " in complaint]:
        return named
    failed = [node for node in graph.node if any(f"Name:'{name}'" in complaint for name in _names_within(node))]
    sources = set[str]().union(*map(reads, ancestors(graph.node, (name for node in failed for name in node.output))))
    return [name for name in inputs if name in sources] or inputs


def _names_within(node: onnx.NodeProto) -> Iterator[str]:
    return filter(None, [node.name, *(inner.name for graph in subgraphs(node) for inner in graph.node)])


def _find_ignored(
    graph: onnx.GraphProto,
    sample: Sample,
    guess: Guess,
    draw: Callable[[Guess], Values],
    run: Callable[[Values], Values],
) -> list[str]:
    """The model's data, if it is generated and other values for it give the same outputs."""
    readers = ancestors([node for node in graph.node if node.op_type not in _SHAPE_READERS], sample.expected)
    read = set[str]().union(*map(reads, readers))
    sizes = {name: value.size for name, value in sample.feeds.items() if name in read and isinstance(value, np.ndarray)}
    data = [name for name, size in sizes.items() if size > _MOST_IN_A_SETTING] or list(sizes)
    if not set(data) <= set(sample.generated):
        return []
    varied: dict[str, None] = {}
    for seed in range(1, _REDRAWS + 1):
        drawn = draw(replace(guess, seed=seed))
        if changed := {name: drawn[name] for name in data if not np.array_equal(drawn[name], sample.feeds[name])}:
            varied |= dict.fromkeys(changed)
            with suppress(InputError):
                if _differ(run(sample.feeds | changed), sample.expected):
                    return []
    return list(varied)


def _differ(outputs: Values, others: Values) -> bool:
    return any(compare(name, outputs[name], value, Tolerance()).error for name, value in others.items())


def _ask_for(names: Collection[str]) -> str:
    return f"Give {_quoted(names)} yourself, as in --input {next(iter(names))}=FILE.npy"


def _quoted(names: Collection[str]) -> str:
    return listed(list(map(repr, names)))


def _summarize(name: str, value: Any, is_generated: bool) -> InputSummary:
    if not isinstance(value, np.ndarray):
        return InputSummary(name, type(value).__name__, None, "", is_generated)
    if value.dtype.kind in "OUS":
        return InputSummary(name, "string", value.shape, listed(list(map(str, value.flat))), is_generated)
    few = value.size <= _SHOWN_VALUES
    numbers = np.ravel(value if few else [value.min(), value.max()]).astype(float)
    spelled = [f"{number:.0f}" if number.is_integer() and abs(number) < 1e9 else f"{number:.3g}" for number in numbers]
    values = ", ".join(spelled) if few else f"all {spelled[0]}" if spelled[0] == spelled[1] else " to ".join(spelled)
    return InputSummary(name, value.dtype.name, value.shape, values, is_generated)
