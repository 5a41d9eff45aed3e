"""Times small models, whose cost lies in the call and in threads, beside ONNX Runtime's CPU provider."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier

import numpy as np
import onnx.parser
import onnxruntime as ort

import ortkiln

_SECONDS, _PAUSE = 0.5, 0.2  # of a round, and before it, in which the other engine's spinning workers fall asleep
_OURS, _THEIRS = ["IREE", "CPUExecutionProvider"], ["CPUExecutionProvider"]


@dataclass(frozen=True)
class Situation:
    """Layers of a product, a bias and a Relu."""

    rows: int
    width: int
    layers: int
    splits: bool = False  # whether a node that ortkiln declines follows each layer
    callers: int = 1
    has_busy_thread: bool = False
    pool: int = 0  # the threads of ONNX Runtime's pool, if not `--threads`
    processes: int = 1


SITUATIONS = {
    "a tiny model": Situation(1, 32, 3),
    "a small model": Situation(64, 256, 8),
    "8 calling threads": Situation(64, 256, 8, callers=8),
    "beside a busy Python thread": Situation(64, 256, 8, has_busy_thread=True),
    "8 partitions beside that thread": Situation(64, 256, 8, splits=True, has_busy_thread=True),
    "8 partitions between ORT's nodes": Situation(64, 256, 8, splits=True),
    "a pool of 16 threads": Situation(64, 256, 8, pool=16),
    "two processes": Situation(64, 256, 8, processes=2),
}


def build_model(situation: Situation) -> bytes:
    rng, width, nodes, weights = np.random.default_rng(0), situation.width, [], {}
    for n in range(situation.layers):
        weights[f"w{n}"] = rng.standard_normal((width, width), np.float32) * np.float32((2 / width) ** 0.5)
        weights[f"b{n}"] = rng.standard_normal(width, np.float32) / 10
        nodes.append(f"p{n} = MatMul(x{n}, w{n})  s{n} = Add(p{n}, b{n})")
        if situation.splits:
            nodes.append(f"r{n} = Relu(s{n})  x{n + 1} = ai.onnx.ml.Scaler<offset=[0.0], scale=[1.0]>(r{n})")
        else:
            nodes.append(f"x{n + 1} = Relu(s{n})")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 3]>'
        f"g (float[N, {width}] x0) => (float[N, {width}] x{situation.layers}) {{ {'  '.join(nodes)} }}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    between = (f"x{n}" for n in range(1, situation.layers))  # ONNX Runtime infers no shape for a Scaler's result.
    model.graph.value_info.extend(onnx.helper.make_tensor_value_info(name, 1, ["N", width]) for name in between)
    return model.SerializeToString()


def open_runs(situation: Situation, threads: int) -> list[Callable[[], object]]:
    """ONNX Runtime's and ours, whose outputs agree."""
    ort.set_default_logger_severity(3)
    ortkiln.register()
    options, model = ort.SessionOptions(), build_model(situation)
    options.intra_op_num_threads, options.log_severity_level = situation.pool or threads, 3
    theirs, ours = (ort.InferenceSession(model, options, providers=each) for each in (_THEIRS, _OURS))
    assert len(ortkiln.explain(model, backend="iree-cpu").partitions) == (situation.layers if situation.splits else 1)
    feeds = {"x0": np.random.default_rng(1).standard_normal((situation.rows, situation.width), np.float32)}
    np.testing.assert_allclose(ours.run(None, feeds), theirs.run(None, feeds), rtol=1e-3, atol=1e-4)
    return [lambda: theirs.run(None, feeds), lambda: ours.run(None, feeds)]


@contextmanager
def busy_thread(is_wanted: bool) -> Iterator[None]:
    done = threading.Event()

    def spin() -> None:
        while is_wanted and not done.is_set():
            pass

    with ThreadPoolExecutor(1) as pool:
        pool.submit(spin)
        yield
        done.set()


def measure_rate(run: Callable[[], object], situation: Situation) -> float:
    """Runs in a second, by all callers together."""

    def count_runs(_: int) -> int:
        count = 0
        while time.perf_counter() < start + _SECONDS:
            run()
            count += 1
        return count

    with busy_thread(situation.has_busy_thread), ThreadPoolExecutor(situation.callers) as pool:
        start = time.perf_counter()
        return sum(pool.map(count_runs, range(situation.callers))) / (time.perf_counter() - start)


def measure_rounds(situation: Situation, threads: int, rounds: int, in_step: Barrier) -> list[list[float]]:
    runs = open_runs(situation, threads)

    def one_round(run: Callable[[], object]) -> float:
        time.sleep(_PAUSE)
        in_step.wait()
        return measure_rate(run, situation)

    return [[one_round(run) for run in runs] for _ in range(rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the situations whose names have one of these")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")

    print("| Situation | ORT (µs a run) | ortkiln (µs a run) | Against ORT |\n|---|---|---|---|")
    for name, situation in SITUATIONS.items():
        if arguments.words and not any(word in name for word in arguments.words):
            continue
        with context.Manager() as manager, context.Pool(situation.processes) as pool:
            job = situation, arguments.threads, arguments.rounds, manager.Barrier(situation.processes)
            theirs, ours = np.sum(pool.starmap(measure_rounds, [job] * situation.processes, 1), axis=0).T
        times, ratios = (f"{1e6 / statistics.median(rates):.1f}" for rates in (theirs, ours)), ours / theirs
        print(f"| {name} | {' | '.join(times)} | {np.median(ratios):.2f} ({ratios.min():.2f}-{ratios.max():.2f}) |")


if __name__ == "__main__":
    main()
