"""Measures how fast this machine's threads can multiply and read."""

from __future__ import annotations

import timeit
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ortkiln.options import Options
from ortkiln.targets import Dot

_TRIES = 5  # The best counts, as any disturbance only slows.
_TASKS_PER_THREAD, _REPEATS = 4, 2**20  # tens of milliseconds, so that waking the threads takes no share
_SMALLEST, _LARGEST = 16, 28  # powers of two, of the bytes that all threads read together
_BYTES_PER_TRY = 2**27  # for each thread, so that its start takes no share of the time
_SMALLEST_PART = 2**15  # bytes; NumPy's own work between shorter rows would show


@dataclass(frozen=True)
class Peaks:
    """Of all threads together."""

    arithmetic: Mapping[str, float]  # multiplications and additions in a second, by the kind of instruction
    bandwidth: Mapping[int, float]  # bytes read in a second, by the bytes that are read over and over; it never rises

    def bandwidth_for(self, length: int) -> float:
        return min((rate for size, rate in self.bandwidth.items() if size <= length), default=self._fastest)

    @property
    def _fastest(self) -> float:
        return max(self.bandwidth.values())


def measure_peaks(options: Options, threads: int, kinds: Iterable[str]) -> Peaks:
    bandwidth = _measure_bandwidth(threads)
    return Peaks({kind: _measure_arithmetic(options, threads, Dot[kind.upper()]) for kind in sorted(kinds)}, bandwidth)


def _best_seconds(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, repeat=_TRIES, number=1))


def _measure_arithmetic(options: Options, threads: int, dot: Dot) -> float:
    # `--help` imports this module, and should not pay for these.
    from ortkiln.backends.cpu.backend import CpuBackend
    from ortkiln.backends.cpu.kernels.peak import MULTIPLY, MultiplyAttrs, products_per_lane
    from ortkiln.backends.interface import NativeExecutable, Program
    from ortkiln.graph.builder import Graph
    from ortkiln.graph.core import F32, I32
    from ortkiln.steps.guard import Guard

    backend = CpuBackend(options, threads, lambda warning: None)
    backend.uses_executor = False  # which runs only inside a session
    target = backend.target
    sums = (target.isa.registers if target.isa else 16) * 3 // 4  # enough to hide the instruction's latency
    g, shape = Graph(), (threads * _TASKS_PER_THREAD, sums, target.lanes)
    zeros = np.zeros(shape, F32 if dot in (Dot.FLOAT, Dot.BFLOAT16) else I32)
    g.main.results = [g.node(MULTIPLY, [g.input(shape, zeros.dtype)], shape, zeros.dtype, MultiplyAttrs(dot, _REPEATS))]
    guard = Guard([], [shape], {}, [], [], may_be_wrong=False, in_place={})
    program = backend.build(Program(g, (shape,), guard)).load({})
    assert not isinstance(program, NativeExecutable)
    seconds = _best_seconds(lambda: program.run([zeros], [], [], lambda position, shape: np.empty_like(zeros)))
    return 2 * products_per_lane(target.isa, dot) * zeros.size * _REPEATS / seconds


def _measure_bandwidth(threads: int) -> dict[int, float]:
    """NumPy's maximum is a plain loop of vector loads, which runs without the GIL."""
    memory, rates, fastest = np.ones(2**_LARGEST // 4, np.int32), {}, 0.0
    with ThreadPoolExecutor(threads) as pool:

        def measure(size: int) -> float:
            length = max(size // threads, _SMALLEST_PART) // 64 * 16
            parts = memory[: threads * length].reshape(threads, 1, length)
            views = np.broadcast_to(parts, (threads, max(_BYTES_PER_TRY // parts[0].nbytes, 1), length))
            return views.nbytes / _best_seconds(lambda: list(pool.map(lambda view: view.max(axis=1), views)))

        for power in range(_LARGEST, _SMALLEST - 1, -1):
            rates[2**power] = fastest = max(fastest, measure(2**power))
    return dict(sorted(rates.items()))
