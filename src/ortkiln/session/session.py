"""One session over every back end."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ortkiln.declarations import Affects, OptionSet, as_text, option
from ortkiln.engines.engines import select_engines
from ortkiln.engines.names import FASTEST, BackendLike
from ortkiln.engines.runner import FallbackEvent
from ortkiln.errors import Error, InputError, OptionError
from ortkiln.models.model import ModelLike, load_model
from ortkiln.models.paths import names_folder
from ortkiln.models.values import Values, named_inputs
from ortkiln.parsers import SWITCH, parse_path
from ortkiln.plans import Plan
from ortkiln.session.buffers import Buffers, Prepared, allocate, bind
from ortkiln.session.cuda_graph import CudaGraph, check_cuda_graph
from ortkiln.session.specs import Signature, TensorSpec, describe, fixed_shape

_PROFILE_NAME = "ortkiln_profile"


def _parse_profiling(given: object) -> Path | None:
    text = as_text(given)
    if text.lower() in SWITCH and not isinstance(given, os.PathLike):
        text = _PROFILE_NAME if SWITCH[text.lower()] else ""
    elif not isinstance(given, str | os.PathLike):
        raise ValueError("be True or the start of a path")
    return parse_path(text) / (_PROFILE_NAME if names_folder(text) else "") if text else None


class ProfilingOptions(OptionSet):
    profiling: Path | None = option(None, _parse_profiling, Affects.FILES, takes_text=False)
    """`True`, a folder or the start of a path. `session.end_profiling()` writes ORT's trace there and returns its path.
    Default: `False`."""


class Session:
    """Runs a model on one back end. Several threads may call `run` at once.

    One name for `backend` is a requirement, which holds for every node. A list is tried in order, and the CPU provider
    takes the nodes that the chosen back end declines. "fastest" measures on `sample_inputs`. `dims` fixes dynamic sizes
    by name. `profiling` is True or the start of a path, for `end_profiling`. The other options are our provider's,
    `parallel_execution`, `inter_threads`, a vendor's, as in `cuda=CudaOptions(...)`, and `provider_options`.
    """

    def __init__(
        self,
        model: ModelLike,
        backend: BackendLike | None = None,
        *,
        threads: int | None = None,
        dims: Mapping[str, int] | None = None,
        sample_inputs: Mapping[str, Any] | None = None,
        profiling: bool | str | os.PathLike[str] | None = None,
        **options: object,
    ) -> None:
        engines = select_engines(backend, options | {"threads": threads, "dims": dims})
        engines = replace(engines, sample_inputs=named_inputs(sample_inputs))
        self._profile_prefix = ProfilingOptions.parse({"profiling": profiling}).profiling
        loaded = load_model(model)
        loaded.require_dims(engines.common.dims)
        check_cuda_graph(loaded, engines)
        if self._profile_prefix:
            # Each back end that is tried starts a file, and only the one that runs should be left.
            folder = tempfile.mkdtemp(prefix="ortkiln-")
            weakref.finalize(self, _remove_folder, folder, os.getpid())
            engines = replace(engines, profile_prefix=Path(folder, self._profile_prefix.name))
        if FASTEST in engines.selection.names:
            from ortkiln.tools.fastest import resolve_fastest  # which other sessions should not pay for

            engines = resolve_fastest(engines, loaded)

        self._runner = runner = replace(engines, serves=True).ours(loaded, enforce=True)
        self._signature = Signature(runner.session, loaded)
        self._outputs = describe(runner.session.get_outputs(), loaded)
        self._graph: CudaGraph | None = None
        if getattr(vendor := engines.vendors.get(runner.backend), "cuda_graph", False):
            for spec in self._outputs:
                if fixed_shape(spec) is None:
                    raise OptionError(f"cuda_graph needs fixed shapes, but the model has the output {spec}")
            self._graph = CudaGraph(runner, self._allocate({}), "cuda", getattr(vendor, "device_id", 0))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<ortkiln.Session on {self.backend}: {inputs} -> {outputs}>"

    @property
    def backend(self) -> str:
        """The name of the back end that runs the model."""
        return self._runner.backend

    @property
    def fallback_events(self) -> list[FallbackEvent]:
        """Why each back end before it was passed over."""
        return list(self._runner.fallback_events)

    @property
    def plan(self) -> Plan:
        """Which nodes the back end runs, and which the CPU provider does."""
        return self._runner.plan

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._outputs

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None) -> Values:
        """The outputs by name: all, or those named. Arrays must have the declared type; lists are converted to it."""
        feeds = self._signature.conform(inputs)
        names = None if outputs is None else self._check_names(outputs)
        if self._graph:
            results = self.prepare(feeds).run()
            return {name: results[name] for name in names or results}
        try:
            return self._runner.run(feeds, names)
        except InputError:
            self._signature.check_shapes(feeds)
            raise

    def prepare(self, inputs: Mapping[str, Any] | None = None) -> Prepared:
        """Buffers for runs of one shape. `inputs` give their shapes and first contents, which are otherwise zeros."""
        first = {} if inputs is None else self._signature.conform(inputs)
        self._signature.check_shapes(first)
        for name in first.keys() - {spec.name for spec in self.inputs}:
            raise InputError(f"cannot prepare {name!r}, which overrides an initializer; use run()")
        buffers = self._allocate(first)
        return Prepared(buffers, partial(self._graph.run, buffers) if self._graph else bind(self._runner, buffers))

    def end_profiling(self) -> Path:
        """Writes ONNX Runtime's trace of the runs so far, and returns its path."""
        if self._profile_prefix is None:
            raise Error("this session is not being profiled; create one with profiling=True")
        self._profile_prefix.parent.mkdir(parents=True, exist_ok=True)
        trace, folder = Path(self._runner.session.end_profiling()), self._profile_prefix.parent
        self._profile_prefix = None
        return Path(shutil.move(trace, folder / trace.name))

    def _allocate(self, first: Values) -> Buffers:
        return allocate(self._runner, self.inputs, self.outputs, first)

    def _check_names(self, outputs: Sequence[str]) -> list[str]:
        names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else [outputs]
        known = [spec.name for spec in self.outputs]
        for name in names:
            if name not in known:
                raise InputError(f"the model has no output {name!r}; its outputs are {', '.join(map(repr, known))}")
        return names


def _remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked process leaves it to its parent.
        shutil.rmtree(folder, ignore_errors=True)
