"""Runs trials in child processes, so that a crash or a hang costs one trial and not the run."""

import multiprocessing
import os
import time
from collections import deque
from multiprocessing.connection import wait

_FORK = multiprocessing.get_context("fork")


class _Worker:
    def __init__(self, function):
        self.pipe, theirs = _FORK.Pipe()
        self.process = _FORK.Process(target=self._serve, args=(function, theirs))
        self.process.start()
        theirs.close()

    def _serve(self, function, pipe):
        self.pipe.close()
        try:
            while True:
                pipe.send(function(pipe.recv()))
        except EOFError:
            os._exit(0)

    def give(self, item, seconds):
        self.item, self.deadline = item, time.monotonic() + seconds
        self.pipe.send(item)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def isolated_map(function, items, *, jobs, crashed, seconds=300):
    """Yields `(item, function(item))` as each finishes, or `(item, crashed(why))`.

    The workers are forked, so the caller must not have created a session.
    """
    pending, idle, busy = deque(items), [], []
    try:
        while pending or busy:
            while pending and len(busy) < jobs:
                busy.append(idle.pop() if idle else _Worker(function))
                busy[-1].give(pending.popleft(), seconds)
            ready = wait([worker.pipe for worker in busy], timeout=1)
            for worker in [w for w in busy if w.pipe in ready or time.monotonic() > w.deadline]:
                busy.remove(worker)
                try:
                    if worker.pipe not in ready:
                        raise TimeoutError
                    result = worker.pipe.recv()
                    idle.append(worker)
                except TimeoutError:
                    worker.stop()
                    result = crashed(f"no answer after {seconds} s")
                except (EOFError, ConnectionError):
                    worker.stop()
                    result = crashed(f"the process ended with status {worker.process.exitcode}")
                yield worker.item, result
    finally:
        for worker in idle + busy:
            worker.stop()


def use_interpreter():
    """Makes this process and its workers run core graphs in NumPy."""
    from interpreter import Interpreter
    from ortkiln.backends.cpu import backend as cpu

    cpu.CpuBackend.build = lambda backend, program: Interpreter(program)
