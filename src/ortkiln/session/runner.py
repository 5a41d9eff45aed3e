"""Runs a session of ONNX Runtime."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import onnxruntime as ort

from ortkiln.errors import InputError
from ortkiln.planner.report import Plan
from ortkiln.session.values import Values, from_ort_value, is_extension_array, is_extension_type, to_ort_value

WARNING, FATAL = 2, 4  # ONNX Runtime's log levels


@dataclass(frozen=True)
class FallbackEvent:
    """A back end that was passed over, and why."""

    backend: str
    error: str


@dataclass(frozen=True)
class Runner:
    """A session whose failures are `InputError`s, and which handles every element type."""

    session: ort.InferenceSession
    plan: Plan = field(default_factory=Plan)
    backend: str = "cpu"
    fallback_events: tuple[FallbackEvent, ...] = ()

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
            raise InputError(one_line(error)) from error
        return {name: results[name] for name in names}

    def bind(self, feeds: Values) -> Callable[[], object]:
        """One run with nothing of ours around it, for timing."""
        types = (value.type for value in (*self.session.get_inputs(), *self.session.get_outputs()))
        if not any(map(is_extension_type, types)):
            return lambda: self.session.run(None, feeds)
        values = {name: to_ort_value(value) for name, value in feeds.items()}
        return lambda: self.session.run_with_ort_values(None, values)


def one_line(error: Exception) -> str:
    """ONNX Runtime's message on one line, without its status code, its source location and the model's path."""
    text = " ".join(str(error).split())
    text = re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)? ", "", text)
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed: ?)?", "", text)
