"""Runs a session of ONNX Runtime."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnxruntime as ort

from ortkiln.engines.capture import device_work
from ortkiln.errors import BackendUnavailable, InputError
from ortkiln.forks import ProcessBound, cached_property
from ortkiln.models.values import Values, from_ort_value, is_extension_array, is_extension_type, to_ort_value
from ortkiln.plans import Plan

WARNING, FATAL = 2, 4  # ONNX Runtime's log levels
_QUIET = ort.RunOptions()  # A failed run is raised, and need not be logged too.
_QUIET.log_severity_level = FATAL


@dataclass(frozen=True)
class FallbackEvent:
    """A back end that was passed over, and why."""

    backend: str
    error: str


@dataclass(frozen=True)
class SessionRunner(ProcessBound):
    """A session whose failures are `InputError`s, and which handles every element type."""

    session: ort.InferenceSession
    plan: Plan = field(default_factory=Plan)
    backend: str = "cpu"
    fallback_events: tuple[FallbackEvent, ...] = ()
    process: int = field(default_factory=os.getpid)

    def run(self, feeds: Values, names: Sequence[str] | None = None) -> Values:
        """The named outputs, or all."""
        self.check_process()
        names = names or self._output_names
        try:
            with device_work(self.backend):
                if self._has_extension_types:
                    return self._run_with_extension_types(feeds, names)
                return dict(zip(names, self.session.run(names, feeds, _QUIET), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions share no base.
            raise InputError(one_line(error)) from error

    def check_process(self) -> None:
        """A parallel run in a forked process would wait for ever for the parent's threads."""
        if os.getpid() == self.process:
            return
        if self.session.get_session_options().execution_mode == ort.ExecutionMode.ORT_PARALLEL:
            raise BackendUnavailable("a session with parallel_execution cannot run after a fork; create it afterwards")

    def bind(self, feeds: Values) -> Callable[[], object]:
        """One run with nothing of ours around it, for timing."""
        if not self._has_extension_types:
            return lambda: self.session.run(None, feeds)
        values = {name: to_ort_value(value) for name, value in feeds.items()}
        return lambda: self.session.run_with_ort_values(None, values)

    @cached_property
    def _output_names(self) -> list[str]:
        return [output.name for output in self.session.get_outputs()]

    @cached_property
    def _has_extension_types(self) -> bool:
        values = (*self.session.get_inputs(), *self.session.get_overridable_initializers(), *self.session.get_outputs())
        return any(is_extension_type(value.type) for value in values)

    def _run_with_extension_types(self, feeds: Values, names: Sequence[str]) -> Values:
        """Only `run_with_ort_values` returns those types, and only `run` returns sequences and maps."""
        types = {output.name: output.type for output in self.session.get_outputs()}
        results: Values = {}
        if any(is_extension_type(types[name]) for name in names):
            tensors = [name for name in names if types[name].startswith("tensor")]
            values = self.session.run_with_ort_values(tensors, {k: to_ort_value(v) for k, v in feeds.items()}, _QUIET)
            for name, value in zip(tensors, values, strict=True):
                results[name] = from_ort_value(value) if is_extension_type(types[name]) else value.numpy().copy()
        if rest := [name for name in names if name not in results]:
            wrapped = {name: to_ort_value(value) for name, value in feeds.items() if is_extension_array(value)}
            results.update(zip(rest, self.session.run(rest, feeds | wrapped, _QUIET), strict=True))
        return {name: results[name] for name in names}


def one_line(error: Exception) -> str:
    """ONNX Runtime's message on one line, without its status code, its source location and the model's path."""
    # A message that quotes a name which is not UTF-8 arrives as the failure to decode it.
    text = error.object.decode(errors="backslashreplace") if isinstance(error, UnicodeDecodeError) else str(error)
    text = " ".join(text.split())
    text = re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)? ", "", text)
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed: ?)?", "", text)
