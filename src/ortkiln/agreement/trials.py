"""Runs submodels on both engines."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from ortkiln.agreement.comparison import Comparison, Tolerance, compare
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

    def mismatch(self, part: Submodel) -> Comparison | None:
        """The first output of a submodel on which the engines disagree. If only we fail, its name is empty."""
        model = self.workspace.model(part)
        expected = self.engines.reference(model).run(part.feeds)
        try:
            actual = self.engines.ours(model, quiet=True).run(part.feeds)
        except (CompileError, InputError) as error:
            return Comparison("", np.inf, f"it fails: {error}")
        results = (compare(n, actual[n], expected[n], self.exceptions.get(n, self.tolerance)) for n in expected)
        return next((result for result in results if result.problem), None)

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
