"""Writes a compiled model."""

from __future__ import annotations

import os
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ortkiln.agreement.checking import Checker, CheckReport, RandomOutputs, describe_mismatch
from ortkiln.artifacts.files import PARTIAL_PREFIX
from ortkiln.backends.selection import DRIVERS
from ortkiln.engines.engines import DEFAULT_BACKEND, Engines, select_engines
from ortkiln.engines.failures import UnsupportedModel, declining, failure_to_load
from ortkiln.engines.names import CPU, BackendLike
from ortkiln.engines.runner import FATAL, FallbackEvent
from ortkiln.engines.vendor_exports import TENSORRT, compiles_only_at_load, export_with_tensorrt
from ortkiln.errors import ArtifactError, BackendUnavailable, CompileError, InputError, ModelError, TooLarge
from ortkiln.models.fixups import restore_ir_version, restore_overridable_inputs, with_external_weights
from ortkiln.models.model import Model, ModelLike, load_model
from ortkiln.models.origin import record_backend
from ortkiln.models.publishing import data_name, parse_output, publish, require_free, staged_name
from ortkiln.models.values import named_inputs
from ortkiln.models.wire import open_model
from ortkiln.plans import Plan
from ortkiln.provider.request import Request
from ortkiln.tools.fastest import resolve_fastest

# What ONNX Runtime says of a model past protobuf's 2 GB.
_TOO_LARGE = re.compile("larger than 2GB|Protobuf serialization failed")
# What it says of a body's tensor that it holds in memory, and so cannot write.
_HELD_IN_MEMORY = "in-memory address"


@dataclass(frozen=True)
class CompileReport:
    """What `compile` wrote, and how far it was checked."""

    output: Path
    side_files: tuple[Path, ...]  # which must stay beside `output`
    backend: str
    plan: Plan
    check: CheckReport | None  # None if it could not be checked here
    note: str | None  # why it could not
    seconds: float
    fallback_events: tuple[FallbackEvent, ...] = ()

    @property
    def checked(self) -> bool:
        """Whether the written model was run, and agreed with the CPU provider."""
        return self.check is not None


def compile(
    model: ModelLike,
    output: str | os.PathLike[str],
    backend: BackendLike = DEFAULT_BACKEND,
    *,
    sample_inputs: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    side_file: bool = False,
    **options: object,
) -> CompileReport:
    """Writes a compiled model to `output`, or raises and writes nothing.

    If it can run here, it is first compared with the CPU provider on `sample_inputs`; missing ones are generated.
    It is one file, unless it passes protobuf's 2 GB or `side_file` is set.
    """
    engines = replace(select_engines(backend, options), sample_inputs=named_inputs(sample_inputs))
    return compile_model(load_model(model), output, engines, overwrite=overwrite, side_file=side_file)


def compile_model(
    model: Model, path: str | os.PathLike[str], engines: Engines, *, overwrite: bool, side_file: bool
) -> CompileReport:
    started, output = time.perf_counter(), parse_output(path)
    require_free(output, model, overwrite)
    model.require_dims(engines.common.dims)
    if model.origin:
        raise ModelError(f"cannot compile {model}: it is compiled already; compile its source")

    def attempt(backend: str, later: Sequence[str]) -> CompileReport:
        # On the output's file system, so that its files can be renamed into place.
        nearest = next(folder for folder in output.parents if folder.exists())
        with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=nearest) as stage:
            staged = Path(stage, staged_name(output))
            if backend in DRIVERS and later:  # A list asks for what this machine can run.
                engines.require_runnable(backend)
            name, plan = _export(model, staged, engines, backend, side_file)
            restore_overridable_inputs(model, staged)
            restore_ir_version(model, staged)
            record_backend(staged, name)
            _require_some_node(plan)
            try:
                check, note = _verify(model, Model(staged), engines.only(backend), backend)
            except UnsupportedModel as error:  # Only the plan of the export knows why the nodes were left.
                raise declining(plan, "the CPU provider cannot run all that is left to it:") from error
            if backend not in DRIVERS and check:  # Another's provider tells where its nodes are only in a session.
                _require_some_node(plan := check.plan)
            side_files = publish(staged, output, model, overwrite)
        return CompileReport(output, side_files, name, plan, check, note, time.perf_counter() - started)

    try:
        report, events = resolve_fastest(engines, model).first_that_works(model, attempt)
    except OSError as error:
        raise ArtifactError(f"cannot write {output}: {error.strerror or error}") from error
    return replace(report, fallback_events=events)


def _require_some_node(plan: Plan) -> None:
    if plan.declined and not plan.partitions:
        raise declining(plan, "nothing would be compiled, as it takes no node:")


def _export(
    model: Model,
    staged: Path,
    engines: Engines,
    backend: str,
    side_file: bool,
    folds: bool = True,
    is_copy: bool = False,
) -> tuple[str, Plan]:
    if backend == TENSORRT:
        return backend, export_with_tensorrt(model, staged, engines, side_file=side_file)
    # Our back ends all compile from the CPU device, since their own may be absent.
    driver = DRIVERS.get(backend)
    writer = DEFAULT_BACKEND if driver else CPU if compiles_only_at_load(backend) else backend
    settings, name = engines.settings_for(writer, (), FATAL)
    levels = ort.GraphOptimizationLevel
    try:
        with Request(engines.progress, driver=driver).attach(settings) as report:
            ort.ModelCompiler(
                settings,
                model.source,
                embed_compiled_data_into_model=not side_file,
                external_initializers_file_path=data_name(staged.name) if side_file else None,
                # What a provider sees in any session. Higher levels would tie the CPU's nodes to this processor.
                graph_optimization_level=levels.ORT_ENABLE_BASIC if folds else levels.ORT_DISABLE_ALL,
            ).compile_to_file(str(staged))
    except Exception as error:  # ONNX Runtime's exceptions share no base.
        for partial in staged.parent.iterdir():
            partial.unlink()
        if not side_file and (isinstance(report.error, TooLarge) or _TOO_LARGE.search(str(error))):
            side_file = True
        elif folds and _leaves_a_body(model, report.plan):
            folds = False  # ONNX Runtime writes the nodes of a body as they were, with its constants as they are now.
        elif not is_copy and _HELD_IN_MEMORY in str(error):
            with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=staged.parent.parent) as folder:
                copy = with_external_weights(model, Path(folder))
                return _export(copy, staged, engines, backend, side_file, folds, is_copy=True)
        else:
            raise failure_to_load(error, report) from error
        return _export(model, staged, engines, backend, side_file, folds, is_copy)
    return name if writer == backend else backend, report.plan


def _leaves_a_body(model: Model, plan: Plan) -> bool:
    """Whether a node with a body may be written as it is. Another's provider gives no plan."""
    with suppress(ValueError):
        message = open_model(model.source)
        nodes = (*message.all("graph", "node"), *message.all("functions", "node"))
        return any(any(node.all("attribute", "g")) for node in nodes) and bool(plan.declined or not plan.partitions)
    return False


def _verify(model: Model, compiled: Model, engines: Engines, backend: str) -> tuple[CheckReport | None, str | None]:
    """The check that passed, or why none could be made."""
    engines.progress("Checking the compiled model")
    try:
        if backend in DRIVERS:
            engines.require_runnable(backend)
        checker = Checker(model, engines.sample_inputs, {}, engines)
    except BackendUnavailable as error:
        return None, str(error)
    except (InputError, ModelError) as error:
        return None, _try_alone(model, compiled, engines, error)
    try:
        report = checker.check(checker.engines.ours(compiled, quiet=True), locate=False)
    except RandomOutputs as error:
        return None, str(error)
    if report.is_vacuous:
        return None, report.note
    if not report.ok:
        advice = f". {report.note}" if report.note else "; `ortkiln check` finds the node"
        raise CompileError(describe_mismatch(report) + advice)
    return report, None


def _try_alone(model: Model, compiled: Model, engines: Engines, complaint: InputError | ModelError) -> str:
    """What the CPU provider cannot run must still load, and run on the caller's inputs. Returns the report's note."""
    from ortkiln.models.inputs import complete_inputs  # imports onnx, which --help should not pay for

    ours = engines.ours(compiled, quiet=True)
    if engines.sample_inputs:
        try:
            ours.run(complete_inputs(model.proto, engines.sample_inputs, engines.common.dims))
        except InputError as error:
            raise complaint if isinstance(complaint, InputError) else error from None
    if isinstance(complaint, ModelError):
        return f"the CPU provider {complaint}"
    return str(complaint)
