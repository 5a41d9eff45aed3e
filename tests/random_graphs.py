"""Compares ortkiln with the CPU provider on random models. With `--count 1` it also prints the model.

Each is compiled once, and run on Gaussian data of several shapes and on each kind of `everyday_data.py`.
The run fails if a graph is wrong, gives an error or crashes.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import sys
import tempfile
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import onnx.printer

from graph_recipes import MOST_NODES, generate
from helpers import our_session
from judgement import BY_POSITION, ILL_CONDITIONED, Judge, Mismatch
from ortkiln.runtime.fallback import CpuRunner
from workers import isolated_map, use_interpreter

OUTCOMES = ("whole", "partial", "wrong", "error", "crash")


def try_graph(seed, driver, most_nodes=MOST_NODES):
    """The outcome, why it is not `whole`, and the judge's counts."""
    (model, feeds), optimize, stage = generate(seed, most_nodes), seed % 2 == 1, "at creation"
    try:
        judge = Judge(model, optimize=optimize)
        # With fallback on, a wholly supported model still runs whole.
        session = our_session(model, fallback=True, optimize=optimize, driver=driver)
        causes = [f"{d.op_type}: {d.reason}" for d in session.plan.declined]
        for stage, feed in feeds.items():
            with mock.patch.object(CpuRunner, "run", autospec=True, side_effect=CpuRunner.run) as last_resort:
                outputs = session.run(None, feed)
            causes += [f"a nested CPU session ran {stage}"] * last_resort.called
            judge.check(feed, outputs)
    except Mismatch as mismatch:
        return "wrong", f"{stage}: {mismatch}", {}
    except Exception as error:
        return "error", f"{stage}: {' '.join(str(error).split())[-500:]}", {}
    details = dict.fromkeys(cause for cause in causes if "too small" not in cause)
    return "partial" if causes else "whole", "; ".join(details), judge.counts


def describe(seed, most_nodes):
    model, feeds = generate(seed, most_nodes)
    for tensor in [tensor for tensor in model.graph.initializer if np.prod(tensor.dims) > 8]:  # Shown by shape only.
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        model.graph.initializer.remove(tensor)
    shapes = {kind: {name: array.shape for name, array in feed.items()} for kind, feed in feeds.items()}
    return "\n".join([onnx.printer.to_text(model), *(f"{kind}: {feed}" for kind, feed in shapes.items())])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many graphs")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first graph; the others follow it")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run at once")
    parser.add_argument("--interpret", action="store_true", help="run core graphs in NumPy instead of compiling them")
    parser.add_argument("--driver", default="local-task", help="such as vulkan or mlx")
    parser.add_argument("--most-nodes", type=int, default=MOST_NODES, help="5 or more; small graphs compile sooner")
    arguments = parser.parse_args()
    if arguments.most_nodes < 5:
        parser.error("--most-nodes must be 5 or more")
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    if arguments.interpret:
        use_interpreter()
    if arguments.count == 1:
        show = partial(describe, most_nodes=arguments.most_nodes)
        print(*dict(isolated_map(show, seeds, jobs=1, crashed=str)).values(), flush=True)

    totals, failed = Counter(), []
    trial = partial(try_graph, driver=arguments.driver, most_nodes=arguments.most_nodes)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("ORTKILN_CACHE_DIR", scratch)
        trials = isolated_map(trial, seeds, jobs=arguments.jobs, crashed=lambda why: ("crash", why, {}))
        for seed, (outcome, why, counts) in trials:
            totals.update({outcome: 1, **counts})
            failed += [seed] * (outcome in ("wrong", "error", "crash"))
            if outcome != "whole":
                print(f"{outcome:8} seed {seed}: {why}", flush=True)
    if failed:
        print("Failing seeds:", *sorted(failed))
    excused = ", ".join(f"{totals[cause]:,} as {cause}" for cause in (ILL_CONDITIONED, BY_POSITION))
    print(f"{totals['results']:,} results. Excused: {excused}")
    summary = ", ".join(f"{totals[outcome]} {outcome}" for outcome in OUTCOMES)
    print(f"{len(seeds)} graphs: {summary} ({totals['whole'] / max(len(seeds), 1):.1%} whole)")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
