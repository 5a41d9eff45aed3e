"""Runs submodels on both engines."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx

from ortkiln.agreement.comparison import Comparison, Tolerance, compare
from ortkiln.agreement.referee import Ruling, referee
from ortkiln.agreement.submodels import Submodel, Workspace, ancestors, declare, extract, untyped
from ortkiln.engines.engines import Engines
from ortkiln.errors import CompileError, InputError
from ortkiln.models.values import Values


@dataclass(frozen=True)
class Trials:
    engines: Engines
    workspace: Workspace
    tolerance: Tolerance
    exceptions: Mapping[str, Tolerance] = field(default_factory=dict)  # by the name of a value

    def reference(self, part: Submodel) -> Values:
        return self.engines.reference(self.workspace.model(part)).run(part.feeds)

    def ours(self, part: Submodel) -> Values:
        return self.engines.ours(self.workspace.model(part), quiet=True).run(part.feeds)

    def mismatch(self, part: Submodel) -> Comparison | None:
        """The output of a submodel on which the engines disagree most."""
        expected = self.reference(part)
        try:
            return self.worst(self.ours(part), expected)
        except (CompileError, InputError) as error:
            return failure(error)

    def worst(self, actual: Values, expected: Values) -> Comparison | None:
        results = (compare(n, actual[n], expected[n], self.exceptions.get(n, self.tolerance)) for n in expected)
        return max((result for result in results if result.problem), key=lambda result: result.error, default=None)

    def rulings(self, part: Submodel, actual: Values, expected: Values) -> list[Ruling]:
        """Who is right, for each output that differs."""
        differing = {name: actual[name] for name, value in expected.items() if self.worst(actual, {name: value})}
        return referee(self.workspace.detach(part).proto, part.feeds, differing, expected, self.engines, self.tolerance)

    def is_excused(self, part: Submodel) -> bool:
        """Whether the CPU provider is the less exact one, wherever the engines disagree."""
        with suppress(CompileError, InputError):
            rulings = self.rulings(part, self.ours(part), self.reference(part))
            return bool(rulings) and all(ruling.we_are_right for ruling in rulings)
        return False

    def as_inputs(self, whole: Submodel, names: Iterable[str]) -> tuple[list[onnx.ValueInfoProto], Values]:
        """Declarations and the CPU provider's values for those of the named intermediates that are tensors."""
        names = sorted(names)
        if not names:
            return [], {}
        graph = whole.proto.graph
        part = extract(whole.proto, ancestors(graph.node, names), graph.input, untyped(names), whole.feeds)
        runner = self.engines.reference(self.workspace.model(part))
        values = {name: value for name, value in runner.run(part.feeds).items() if isinstance(value, np.ndarray)}
        shapes = {output.name: output.shape for output in runner.session.get_outputs()}
        return [declare(name, value, shapes[name]) for name, value in values.items()], values


def failure(error: Exception) -> Comparison:
    """Only we fail, so there is no output to name."""
    return Comparison("", np.inf, f"it fails: {error}")
