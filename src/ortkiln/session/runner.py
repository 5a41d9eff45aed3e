"""Creates ONNX Runtime sessions, on a back end of ours or on the CPU provider, and runs them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import onnxruntime as ort

from ortkiln.backends.timeline import Timeline
from ortkiln.errors import BackendUnavailable, CompileError, InputError, ModelError
from ortkiln.options import parse_options
from ortkiln.planner.report import Plan, observe
from ortkiln.provider.cores import usable_cores
from ortkiln.provider.registration import get_ep_name, register
from ortkiln.session.model import Model
from ortkiln.session.values import Values, from_ort_value, is_extension_array, is_extension_type, to_ort_value

Progress: TypeAlias = Callable[[str], None]

DEFAULT_BACKEND = "iree-cpu"
_DRIVERS = {DEFAULT_BACKEND: "local-task"}
_WARNING, _FATAL = 2, 4  # ONNX Runtime's log levels


@dataclass(frozen=True)
class Runner:
    """A session whose failures are `InputError`s, and which handles every element type."""

    session: ort.InferenceSession
    plan: Plan = field(default_factory=Plan)

    def run(self, feeds: Values) -> Values:
        outputs = self.session.get_outputs()
        names = [output.name for output in outputs]
        opaque = [output.name for output in outputs if is_extension_type(output.type)]
        plain = [name for name in names if name not in opaque]
        results: Values = {}
        try:
            if plain:
                wrapped = {name: to_ort_value(value) for name, value in feeds.items() if is_extension_array(value)}
                results.update(zip(plain, self.session.run(plain, feeds | wrapped), strict=True))
            if opaque:
                values = self.session.run_with_ort_values(opaque, {k: to_ort_value(v) for k, v in feeds.items()})
                results.update(zip(opaque, map(from_ort_value, values), strict=True))
        except Exception as error:  # ONNX Runtime's exceptions share no base.
            raise InputError(_message(error)) from error
        return {name: results[name] for name in names}

    def bind(self, feeds: Values) -> Callable[[], object]:
        """One run with nothing of ours around it, for timing."""
        types = (value.type for value in (*self.session.get_inputs(), *self.session.get_outputs()))
        if not any(map(is_extension_type, types)):
            return lambda: self.session.run(None, feeds)
        values = {name: to_ort_value(value) for name, value in feeds.items()}
        return lambda: self.session.run_with_ort_values(None, values)


@dataclass(frozen=True)
class Engines:
    """Opens sessions on a back end and on the CPU provider, with the same threads and settings."""

    driver: str
    options: Mapping[str, str]
    threads: int
    config: Mapping[str, str] = field(default_factory=dict)
    progress: Progress = lambda message: None

    def reference(self, model: Model) -> Runner:
        settings = self._settings(_FATAL)
        try:
            return Runner(ort.InferenceSession(model.source, settings, ["CPUExecutionProvider"], enable_fallback=0))
        except Exception as error:
            raise ModelError(f"cannot load {model}: {_message(error)}") from error

    def ours(self, model: Model, *, quiet: bool = False, timeline: Timeline | None = None) -> Runner:
        """Warnings stay on unless `quiet`, since a plan does not tell of a fallback at run time."""
        register()
        devices = [device for device in ort.get_ep_devices() if device.ep_name == get_ep_name()]
        settings = self._settings(_FATAL if quiet else _WARNING)
        settings.add_provider_for_devices(
            [device for device in devices if device.device.metadata["iree.driver"] == self.driver], dict(self.options)
        )
        try:
            with observe(self.progress, timeline) as plan:
                return Runner(ort.InferenceSession(model.source, settings, enable_fallback=0), plan)
        except Exception as error:
            self.reference(model)  # Blames the model, if the CPU provider cannot load it either.
            raise CompileError(f"cannot compile {model}: {_message(error)}") from error

    def _settings(self, log_level: int) -> ort.SessionOptions:
        settings = ort.SessionOptions()
        settings.intra_op_num_threads = self.threads
        settings.log_severity_level = log_level
        for key, value in self.config.items():
            settings.add_session_config_entry(key, value)
        return settings


def select_engines(backend: str, options: Mapping[str, object], progress: Progress = Engines.progress) -> Engines:
    """Validates the back end's name and its options, so that a mistake shows before a model is loaded."""
    if backend not in _DRIVERS:
        raise BackendUnavailable(f"unknown back end {backend!r}; choose from {', '.join(_DRIVERS)}")
    texts = {name: str(value) for name, value in options.items() if value is not None}
    threads = parse_options(texts).threads or usable_cores()
    return Engines(_DRIVERS[backend], texts, threads, progress=progress)


def _message(error: Exception) -> str:
    """ONNX Runtime's message on one line, without its status code, its source location and the model's path."""
    text = " ".join(str(error).split())
    text = re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)? ", "", text)
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed: ?)?", "", text)
