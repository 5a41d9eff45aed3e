"""Times a workload on every engine in the same rounds, and checks their outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.feeds import Feeds
from benchmarks.peers import EarlierOrtkiln, OpenVino, Peers, Unavailable, time_llama_cpp
from benchmarks.results import EARLIER, LLAMA_CPP, OPENVINO, OPENVINO_BF16, ORT, OURS, OURS_BF16, Row
from benchmarks.workloads import Workload
from ortkiln.agreement.comparison import TOLERANCES, Tolerance, compare
from ortkiln.engines.engines import Engines
from ortkiln.engines.runner import SessionRunner
from ortkiln.engines.timing import time_rounds
from ortkiln.models.model import Model
from ortkiln.models.values import Values
from ortkiln.targets import Dot, find_target

Runner: TypeAlias = SessionRunner | OpenVino | EarlierOrtkiln

_MOST_EXTRA_DISTANCE = 1.5  # of a quantized model from the unquantized computation, over the CPU provider's own
_MOST_SPECTRAL_ERROR = 0.04  # For scale: turning the CPU provider's optimizations off moves Kokoro's spectrum by 0.01.


def measure_speed(workload: Workload, engines: Engines, peers: Peers, rounds: int) -> Iterator[tuple[str, Row]]:
    """For each case, every engine's seconds in each round and its error, or the reason why it has none."""
    path = workload.source.path()
    model = Model(path)
    reference, ours = engines.reference(model), engines.ours(model)
    exact = engines.reference(workload.unquantized(model)) if workload.unquantized else reference
    runners: dict[str, Runner] = {ORT: reference, OURS: ours}
    isa = find_target(engines.options.get("target_cpu", "host")).isa
    bf16 = bool(workload.bf16 and isa and Dot.BFLOAT16 in isa.dots)
    if bf16:
        runners[OURS_BF16] = replace(engines, options={**engines.options, "precision": "bf16"}).ours(model)
    unloaded = {}
    for engine, precision in [(OPENVINO, "f32"), (OPENVINO_BF16, "bf16")][: 1 + bf16] if peers.openvino else ():
        try:
            runners[engine] = OpenVino(path, engines.threads, precision)
        except Unavailable as reason:
            unloaded[engine] = str(reason)

    with ExitStack() as stack:
        if peers.earlier:
            runners[EARLIER] = stack.enter_context(EarlierOrtkiln.open(peers.earlier, path, engines.options))
        for case, make_feeds in workload.cases.items():
            feeds, missing, outputs = make_feeds(), dict(unloaded), {}
            for engine, runner in runners.items():
                try:
                    if case == workload.main_case or engine not in (OURS_BF16, OPENVINO_BF16):
                        outputs[engine] = runner.run(feeds)
                except Unavailable as reason:
                    missing[engine] = str(reason)
            row = _judge(outputs, exact.run(feeds), workload, engines)
            timers = {engine: _timer(runners[engine], feeds) for engine in outputs}
            if peers.llama_bench and workload.llama_bench:
                timers[LLAMA_CPP] = partial(time_llama_cpp, peers, engines.threads, workload.llama_bench)
            yield case, row | {"seconds": take_turns(timers, rounds), "missing": missing, "share": ours.plan.share}


def take_turns(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    each_round = [{engine: time_round() for engine, time_round in timers.items()} for _ in range(rounds)]
    return {engine: [times[engine] for times in each_round] for engine in timers}


def _timer(runner: Runner, feeds: Feeds) -> Callable[[], float]:
    if isinstance(runner, EarlierOrtkiln):
        return runner.time_round
    run = runner.bind(feeds)
    return lambda: time_rounds([run], 1)[0][0]


def _judge(outputs: Mapping[str, Values], expected: Values, workload: Workload, engines: Engines) -> Row:
    if workload.has_noisy_phase:
        outputs, expected = {engine: _spectra(each) for engine, each in outputs.items()}, _spectra(expected)
    errors = {engine: _largest_error(actual, expected) for engine, actual in outputs.items()}
    tolerance = Tolerance(TOLERANCES["bfloat16"] if engines.options.get("precision") == "bf16" else 0)

    def is_wrong(engine: str) -> bool:
        if engine == OURS_BF16:
            return errors[engine] > max(TOLERANCES["bfloat16"], errors.get(OPENVINO_BF16, 0))
        if workload.has_noisy_phase:
            return errors[engine] > _MOST_SPECTRAL_ERROR
        if workload.unquantized:
            return errors[engine] > _MOST_EXTRA_DISTANCE * errors[ORT]
        return any(compare(name, outputs[engine][name], value, tolerance).problem for name, value in expected.items())

    row = {"errors": errors, "wrong": [e for e in (OURS, OURS_BF16, EARLIER) if e in outputs and is_wrong(e)]}
    return row | ({"change": _largest_error(outputs[OURS], outputs[EARLIER])} if EARLIER in outputs else {})


def _spectra(waveforms: Values, window: int = 256) -> Values:
    frames = {name: sliding_window_view(wave.ravel(), window)[:: window // 4] for name, wave in waveforms.items()}
    return {name: abs(np.fft.rfft(each * np.hanning(window))) for name, each in frames.items()}


def _largest_error(ours: Values, reference: Values) -> float:
    return max((compare(name, ours[name], value, Tolerance()).error for name, value in reference.items()), default=0.0)
