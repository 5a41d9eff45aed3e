"""Times the workloads on this ortkiln and on the one of another environment, such as an earlier release, in turns."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import numpy as np

from benchmarks.workloads import TIMED, UNTUNED, WORKLOADS, workload_name

# It uses only what every release has. For a line with an archive of inputs, it prints a round's median time.
_WORKER = """
import statistics, sys, time
import numpy as np, ortkiln

session = ortkiln.Session(sys.argv[1], ["iree-cpu", "cpu"], threads=int(sys.argv[2]))
for line in sys.stdin:
    feeds, times = dict(np.load(line.strip())), []
    time.sleep(0.1)
    session.run(feeds)
    end = time.perf_counter() + 0.15
    while (start := time.perf_counter()) < end or len(times) < 2:
        session.run(feeds)
        times.append(time.perf_counter() - start)
    print(statistics.median(times), flush=True)
"""


def time_round(worker: subprocess.Popen[str], feeds: Path) -> float:
    assert worker.stdin and worker.stdout
    print(feeds, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare(name: str, pythons: list[str], threads: int, rounds: int) -> None:
    workload = WORKLOADS[name]
    command = ["-I", "-c", _WORKER, str(workload.source.path()), str(threads)]
    with ExitStack() as stack:
        feeds = Path(stack.enter_context(tempfile.TemporaryDirectory()), "feeds.npz")
        workers = [
            stack.enter_context(subprocess.Popen([python, *command], stdin=PIPE, stdout=PIPE, text=True))
            for python in pythons
        ]
        for case, make_feeds in workload.cases.items():
            np.savez(feeds, **make_feeds())
            # The first round is left out, as the other process may still be compiling.
            theirs, ours = np.array([[time_round(each, feeds) for each in workers] for _ in range(rounds + 1)])[1:].T
            times = " | ".join(f"{1e3 * statistics.median(seconds):.2f}" for seconds in (theirs, ours))
            low, ratio, high = np.percentile(theirs / ours, [25, 50, 75])
            print(f"| {name} {case} | {times} | {ratio:.2f} ({low:.2f}-{high:.2f}) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the other environment's interpreter")
    parser.add_argument("names", nargs="*", type=workload_name, metavar="WORKLOAD")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    print("| Workload | The other (ms) | This (ms) | Speedup (quartiles) |\n|---|---|---|---|")
    for name in arguments.names or TIMED | UNTUNED:
        compare(name, [arguments.python, sys.executable], arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
