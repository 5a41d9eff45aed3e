"""Opens sessions of ONNX Runtime on any back end. Everything that takes a `backend` goes through here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import onnxruntime as ort

from ortkiln.backends.selection import DRIVERS, open_backend
from ortkiln.backends.timeline import Timeline
from ortkiln.declarations import Affects, OptionSet, as_text, declared, find_rounding, option, option_name, parse_named
from ortkiln.engines.capture import device_work
from ortkiln.engines.defaults import default_backends
from ortkiln.engines.failures import ExplainedFailure, UnsupportedModel, failure_to_load
from ortkiln.engines.names import CPU, NAMES, BackendLike, Selection, compiled_for, is_library, parse_backend
from ortkiln.engines.placement import RECORD_PLACEMENT, describe_declined, read_placement, stranded_nodes
from ortkiln.engines.providers import identify, other_provider, own_provider
from ortkiln.engines.runner import FATAL, WARNING, FallbackEvent, SessionRunner, one_line
from ortkiln.engines.vendor_caches import cache_folder
from ortkiln.engines.vendors import PLUGIN_KEYS, SIZES_ON_CPU, VENDORS, VendorOptions
from ortkiln.errors import ArtifactError, BackendUnavailable, CompileError, Error, ModelError, OptionError
from ortkiln.models.embedded import detach_archives
from ortkiln.models.model import Model
from ortkiln.options import MAX_THREADS, parse_options
from ortkiln.parsers import between, parse_switch
from ortkiln.plans import Plan
from ortkiln.provider.request import Request

Progress: TypeAlias = Callable[[str], None]
T = TypeVar("T")

DEFAULT_BACKEND = "iree-cpu"
_NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"


def _parse_mapping(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise ValueError("be a mapping")
    return {str(key): str(value) for key, value in given.items()}


def _parse_dims(given: object) -> dict[str, int]:
    sizes = sorted(_parse_mapping(given).items())
    return {name: parse_named(f"dimension {name!r}", between(0, 2**63 - 1), as_text(size)) for name, size in sizes}


class EngineOptions(OptionSet):
    """Those that hold for any back end."""

    dims: dict[str, int] = option(dict[str, int], _parse_dims, Affects.CODE, takes_text=False)
    """Fixes dynamic sizes by name, as in `{"batch": 1}`."""
    parallel_execution: bool = option(False, parse_switch, Affects.NOTHING)
    """Lets ORT run independent nodes side by side."""
    inter_threads: int = option(0, between(0, MAX_THREADS), Affects.NOTHING)
    """The threads for `parallel_execution`. 0 leaves their number to ORT."""
    provider_options: dict[str, str] = option(dict[str, str], _parse_mapping, Affects.ANSWERS, takes_text=False)
    """A mapping, passed unchecked to a provider that is given by name or path."""


@dataclass(frozen=True)
class Engines:
    """Opens sessions on the selected back ends and on the CPU provider, with the same threads and settings."""

    selection: Selection
    options: Mapping[str, str]  # of our provider
    threads: int  # 0 leaves their number to ONNX Runtime
    common: EngineOptions = field(default_factory=EngineOptions)
    vendors: Mapping[str, VendorOptions] = field(default_factory=dict)
    sample_inputs: Mapping[str, Any] = field(default_factory=dict)  # on which `fastest` compares
    config: Mapping[str, str] = field(default_factory=dict)
    export_keys: Mapping[str, str] = field(default_factory=dict)  # with which a vendor's provider writes a model
    optimizes: bool = True  # whether ONNX Runtime rewrites the graph
    serves: bool = False  # whether runs are for their answers; others time or check our code, so they wait for it
    profile_prefix: Path | None = None  # if given, ONNX Runtime's profiler writes there
    progress: Progress = lambda message: None

    def only(self, backend: str) -> Engines:
        return replace(self, selection=Selection((backend,), required=True))

    def vendor(self, backend: str) -> Any:
        return self.vendors.get(backend) or VENDORS[backend][1]()

    def rounding(self, backend: str) -> str | None:
        """The float type whose rounding the options let this back end bring into a float32 model."""
        if backend in DRIVERS:
            return find_rounding(parse_options(self.options))
        return find_rounding(self.vendor(backend)) if backend in VENDORS else None

    def reference(self, model: Model) -> SessionRunner:
        return self._open_cpu(model, self._settings(FATAL))

    def ours(
        self, model: Model, *, quiet: bool = False, timeline: Timeline | None = None, enforce: bool = False
    ) -> SessionRunner:
        """A session on the first back end that loads the model. The CPU provider takes the nodes that it declines.

        To `enforce` the selection, a required back end must take every node, and any other at least one.
        Warnings stay on unless `quiet`, since a plan does not tell of a fallback at run time.
        """
        engines, origin = self, model.origin
        if made_for := compiled_for(model):
            engines = self._for_compiled(model, made_for)
        # What a compiled model leaves to the CPU provider was settled when it was made.
        strict = enforce and self.selection.required and (not origin or origin.whole)

        def attempt(backend: str, later: Sequence[str]) -> SessionRunner:
            try:
                runner = engines._open(model, backend, later, strict, FATAL if quiet else WARNING, timeline)
            except UnsupportedModel:
                raise
            except CompileError as error:
                raise ArtifactError(f"cannot load {model}: {error}") if origin else error from error.__cause__
            if (later or enforce) and not origin and runner.plan.declined and not runner.plan.partitions:
                raise BackendUnavailable(f"it takes no node: {describe_declined(runner.plan)}")
            return runner

        runner, events = engines.first_that_works(model, attempt)
        return replace(runner, fallback_events=events)

    def first_that_works(
        self, model: Model, attempt: Callable[[str, Sequence[str]], T]
    ) -> tuple[T, tuple[FallbackEvent, ...]]:
        """Calls `attempt` with each back end and those after it, until it returns."""
        names, events = self.selection.names or default_backends(), list(self.selection.passed_over)
        errors: list[Error] = []
        for position, backend in enumerate(names):
            try:
                return attempt(backend, names[position + 1 :]), tuple(events)
            except (BackendUnavailable, CompileError, ModelError, OptionError) as error:
                errors.append(error)
                events.append(FallbackEvent(backend, str(error)))
        # The CPU provider loads no model with ExternDispatch, for one, so its complaint would hide the true cause.
        if not any(isinstance(error, ExplainedFailure) for error in errors):
            if isinstance(errors[-1], ModelError):
                raise errors[-1]
            if any(isinstance(error, CompileError) for error in errors):
                self.reference(model)  # Blames the model, if the CPU provider cannot load it either.
        if len(errors) == 1:
            raise type(errors[0])(f"back end {names[0]}: {errors[0]}") from errors[0]
        reasons = " ".join(f"[{event.backend}] {event.error.rstrip('.')}." for event in events)
        raise BackendUnavailable(f"no back end can run {model}. {reasons}") from errors[-1]

    def settings_for(
        self, backend: str, later: Sequence[str], log_level: int, model: Model | None = None
    ) -> tuple[ort.SessionOptions, str]:
        """Session options that hold the back end's provider, and the name under which to report it.

        A vendor's provider gets its cache only for a given `model`.
        """
        settings = self._settings(log_level)
        if self.profile_prefix:
            settings.enable_profiling, settings.profile_file_prefix = True, str(self.profile_prefix)
        return settings, self._add_provider(settings, backend, later, model)

    def require_runnable(self, backend: str) -> None:
        """Raises unless this machine has a device for one of our back ends, which runs code for its target."""
        own_provider(backend)
        options = parse_options(self.options)  # The session that follows gives the warnings.
        if obstacle := open_backend(DRIVERS[backend], options, self.threads, lambda warning: None).obstacle:
            raise BackendUnavailable(obstacle)

    def _for_compiled(self, model: Model, made_for: str) -> Engines:
        names = self.selection.names
        for name in names or (made_for,):
            if identify(name) == identify(made_for):
                return self.only(name)
        raise BackendUnavailable(f"{model} was compiled for the back end {made_for}, not for {' or '.join(names)}")

    def _open(
        self, model: Model, backend: str, later: Sequence[str], strict: bool, log_level: int, timeline: Timeline | None
    ) -> SessionRunner:
        if backend in DRIVERS:
            self.require_runnable(backend)
        settings, name = self.settings_for(backend, () if strict else later, log_level, model)
        settings.add_session_config_entry(RECORD_PLACEMENT, "1")
        if backend == CPU:
            runner = self._open_cpu(model, settings)
            return replace(runner, plan=read_placement(runner.session, CPU))
        spares_sizes = backend in SIZES_ON_CPU
        if strict and not spares_sizes:
            settings.add_session_config_entry(_NO_CPU_FALLBACK, "1")
        source, archives = detach_archives(model) if backend in DRIVERS else (model.source, {})
        try:
            with device_work(backend), Request(self.progress, timeline, archives=archives).attach(settings) as report:
                session = ort.InferenceSession(source, settings, enable_fallback=0)
        except Exception as error:  # ONNX Runtime's exceptions share no base.
            if strict and "fallback to CPU EP has been explicitly disabled" in str(error):
                # ONNX Runtime names no node, and tells where another's provider left them only in a live session.
                plan = report.plan if report.plan.declined else self._open(model, backend, (), False, FATAL, None).plan
                raise _not_whole(backend, plan) from error
            raise failure_to_load(error, report) from error
        # Our plan is empty if the provider is another's, or if ONNX Runtime could not offer it the graph.
        plan = report.plan if report.plan != Plan() else read_placement(session, name)
        if strict and spares_sizes and plan.declined and (stranded := stranded_nodes(plan, model)):
            raise _not_whole(backend, Plan(declined=stranded))
        return SessionRunner(session, plan, name)

    def _add_provider(
        self, settings: ort.SessionOptions, backend: str, later: Sequence[str], model: Model | None
    ) -> str:
        if backend in DRIVERS:
            waiting = {} if self.serves else {"background_compile": "0"}
            own_provider(backend).add_to(settings, {**self.options, **waiting})
        elif backend in VENDORS:
            options = self.vendor(backend)
            keys, device = options._provider_options(), getattr(options, "device_id", 0)
            provider = other_provider(backend)
            if self.export_keys:
                keys |= self.export_keys
            elif model and (cache := getattr(options, "cache_dir", None)):
                keys |= options._cache_options(cache_folder(cache, model, {"dims": self.common.dims, "options": keys}))
            provider.add_to(settings, {PLUGIN_KEYS.get(k, k) if provider.devices else k: keys[k] for k in keys}, device)
            if backend == "directml":  # It supports neither.
                settings.enable_mem_pattern = False
                settings.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
            if backend == "tensorrt" and "cuda" in later and self.vendor("cuda").device_id == device:
                with suppress(BackendUnavailable):  # The CPU provider then takes those nodes.
                    self._add_provider(settings, "cuda", (), model)
        elif backend != CPU:
            provider = other_provider(backend)
            provider.add_to(settings, dict(self.common.provider_options))
            return provider.name if is_library(backend) else backend
        return backend

    @staticmethod
    def _open_cpu(model: Model, settings: ort.SessionOptions) -> SessionRunner:
        try:
            session = ort.InferenceSession(model.source, settings, ["CPUExecutionProvider"], enable_fallback=0)
        except Exception as error:
            raise ModelError(f"cannot load {model}: {one_line(error)}") from error
        return SessionRunner(session)

    def _settings(self, log_level: int) -> ort.SessionOptions:
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = self.threads
        settings.log_severity_level = log_level
        if not self.optimizes:
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.common.parallel_execution:
            settings.execution_mode = ort.ExecutionMode.ORT_PARALLEL
            settings.inter_op_num_threads = self.common.inter_threads
        for name, size in self.common.dims.items():
            settings.add_free_dimension_override_by_name(name, size)
        for key, value in self.config.items():
            settings.add_session_config_entry(key, value)
        return settings


def _not_whole(backend: str, plan: Plan) -> BackendUnavailable:
    return BackendUnavailable(
        f"it declines {describe_declined(plan)}. To let the CPU provider run those, give a list of "
        f"back ends, such as {[backend, CPU]}"
    )


def select_engines(
    backend: BackendLike | None, options: Mapping[str, object], progress: Progress = Engines.progress
) -> Engines:
    """Validates the back ends' names and the options, so that a mistake shows before a model is loaded."""
    selection = parse_backend(backend)
    given = {option_name(name): value for name, value in options.items() if value is not None}
    vendors = {name: kind.parse(given.pop(name), name) for name, (_, kind) in VENDORS.items() if name in given}
    common = EngineOptions.parse({name: given.pop(name, None) for name in declared(EngineOptions)})
    threads = parse_options(given, others=(*declared(EngineOptions), *VENDORS)).threads
    texts = {name: as_text(value) for name, value in given.items()}
    if selection.required and selection.names[0] not in NAMES:
        other_provider(selection.names[0])
    return Engines(selection, texts, threads, common, vendors, progress=progress)
