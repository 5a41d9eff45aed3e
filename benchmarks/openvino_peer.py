"""Runs a model on OpenVINO, through its own Python API."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from pathlib import Path

from benchmarks.feeds import Feeds


class Unavailable(Exception):
    """OpenVINO gives no figure. The message says why."""


def why_unavailable() -> str | None:
    if importlib.util.find_spec("openvino_telemetry"):
        return "openvino-telemetry is installed, and importing OpenVINO would start it; uninstall that package"
    return None if importlib.util.find_spec("openvino") else "the package openvino is not installed"


class OpenVino:
    def __init__(self, model: Path, threads: int, precision: str) -> None:
        if reason := why_unavailable():
            raise Unavailable(reason)
        import openvino

        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": precision,
            # Or two threads on the two halves of one core would become one.
            "ENABLE_HYPER_THREADING": True,
        }
        try:
            self._model = openvino.Core().compile_model(str(model), "CPU", settings)
            self._request = self._model.create_infer_request()
        except Exception as error:  # OpenVINO's exceptions share no base.
            raise Unavailable(f"it cannot load the model: {_summary(error)}") from error

    def run(self, feeds: Feeds) -> Feeds:
        try:
            results = self._request.infer(feeds, share_inputs=True)  # a shared input cannot be copied into later
        except Exception as error:
            raise Unavailable(f"it cannot run the model: {_summary(error)}") from error
        return {name: results[output] for output in self._model.outputs for name in output.names}

    def bind(self, feeds: Feeds) -> Callable[[], object]:
        return lambda: self._request.infer(feeds, share_inputs=True, share_outputs=True)


def _summary(error: Exception) -> str:
    """The message's first sentence, without the places in OpenVINO's source that it passed through."""
    lines = (line for line in str(error).splitlines() if not line.startswith(("Exception from", "Check '")))
    return " ".join(" ".join(lines).split()).partition(". ")[0] + "."
