"""Runs in another environment's Python, so it uses only what every release of ortkiln has.

A line of input that lists two .npz files asks for a run from the first to the second. An empty list asks for a round
on the same inputs. The answer is a line with the median time of a round, or with 0 for a run.
"""

import json
import statistics
import sys
import time

import numpy as np

import ortkiln

_PAUSE_SECONDS = _ROUND_SECONDS = 0.2  # as for the engines in the benchmark's own process


def main(model: str, options: str) -> None:
    session, feeds = ortkiln.Session(model, ["iree-cpu", "cpu"], **json.loads(options)), {}
    for line in sys.stdin:
        samples = [0.0]
        if files := json.loads(line):
            feeds = dict(np.load(files[0]))
            np.savez(files[1], allow_pickle=False, **session.run(feeds))
        else:
            time.sleep(_PAUSE_SECONDS)
            session.run(feeds)
            samples, deadline = [], time.perf_counter() + _ROUND_SECONDS
            while (start := time.perf_counter()) < deadline or len(samples) < 2:
                session.run(feeds)
                samples.append(time.perf_counter() - start)
        print(statistics.median(samples), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
