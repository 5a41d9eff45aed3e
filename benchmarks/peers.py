"""The engines that ortkiln is timed beside, other than ONNX Runtime's CPU provider."""

from __future__ import annotations

import importlib.util
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.feeds import Feeds


class Unavailable(Exception):
    """A peer gives no figure. The message says why."""


@dataclass(frozen=True)
class Peers:
    """Those that the user has asked for."""

    openvino: bool = True
    earlier: Path | None = None  # the Python of another environment that has ortkiln
    llama_bench: Path | None = None
    gguf: Path | None = None  # the language model of the workloads, in llama.cpp's format


def why_no_openvino() -> str | None:
    if importlib.util.find_spec("openvino_telemetry"):
        return "openvino-telemetry is installed, and importing OpenVINO would start it; uninstall that package"
    return None if importlib.util.find_spec("openvino") else "the package openvino is not installed"


class OpenVino:
    def __init__(self, model: Path, threads: int, precision: str) -> None:
        if reason := why_no_openvino():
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


class EarlierOrtkiln:
    """A session in another environment's process, which is kept from round to round."""

    def __init__(self, worker: subprocess.Popen[bytes], folder: Path) -> None:
        self._worker, self._inputs, self._outputs = worker, folder / "inputs.npz", folder / "outputs.npz"

    @classmethod
    @contextmanager
    def open(cls, python: Path, model: Path, options: Mapping[str, str]) -> Iterator[EarlierOrtkiln]:
        script = Path(__file__).with_name("earlier_session.py")
        command = [str(python), "-I", str(script), str(model), json.dumps(dict(options))]
        with (
            tempfile.TemporaryDirectory() as folder,
            subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker,
        ):
            yield cls(worker, Path(folder))

    def run(self, feeds: Feeds) -> Feeds:
        np.savez(self._inputs, allow_pickle=False, **feeds)
        self._ask(self._inputs, self._outputs)
        return dict(np.load(self._outputs))

    def time_round(self) -> float:
        """On the inputs of the last run."""
        return self._ask()

    def _ask(self, *files: Path) -> float:
        assert self._worker.stdin and self._worker.stdout
        try:
            self._worker.stdin.write(json.dumps(list(map(str, files))).encode() + b"\n")
            return float(self._worker.stdout.readline())
        except (BrokenPipeError, ValueError) as error:
            raise Unavailable(f"its process stopped with status {self._worker.wait()}") from error


def time_llama_cpp(peers: Peers, threads: int, arguments: Sequence[str]) -> float:
    """One round's seconds for a whole prompt, or for one generated token."""
    command = [str(peers.llama_bench), "-m", str(peers.gguf), "-t", str(threads), "-r", "3", "-o", "json", *arguments]
    [test] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return float(statistics.median(test["samples_ns"]) / 1e9 / max(test["n_gen"], 1))
