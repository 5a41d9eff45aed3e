"""Compares ortkiln with the CPU provider on random models. With `--count 1` it also prints the model.

A graph is disputed if ortkiln differs from the CPU provider, but agrees with `onnx.reference`.
The run fails if a graph is wrong, gives an error or crashes.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np
import onnx.printer

from graph_draft import F16, F32, F64
from graph_recipes import generate
from helpers import cpu_session, our_session
from ortkiln.planner.fallback import CpuRunner
from workers import isolated_map, use_interpreter

OUTCOMES = ("whole", "partial", "disputed", "wrong", "error", "crash")
# By the coarsest type on the way to an output, and relative to its largest element or to 1.
TOLERANCES = {F16: 1e-2, F32: 2e-5, F64: 1e-10}


def difference(value, actual, expected):
    """How an output differs from what is expected, if it does."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{value} is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if value.exact:
        return None if np.array_equal(actual, expected) else f"{value} differs in {np.sum(actual != expected)} places"
    error = np.abs(actual.astype(F64) - expected).max(initial=0) / np.abs(expected).max(initial=1)
    return None if error <= TOLERANCES[value.precision] else f"{value} is off by {error:.2g}"


def second_opinion(model, feed):
    from onnx.reference import ReferenceEvaluator

    try:
        with warnings.catch_warnings(action="ignore"):
            return [np.asarray(output) for output in ReferenceEvaluator(model).run(None, feed)]
    except Exception:
        return None


def judge(seed, driver):
    """The outcome, and why it is not `whole`."""
    model, feeds, outputs = generate(seed)
    reference, dispute, stage = cpu_session(model), None, "at creation"
    try:
        # With fallback on, a wholly supported model still runs whole.
        session = our_session(model, fallback=True, optimize=seed % 2 == 1, driver=driver)
        causes = [f"{d.op_type}: {d.reason}" for d in session.plan.declined]
        for number, feed in enumerate(feeds):
            stage = f"feed {number} on the CPU provider"
            expected = reference.run(None, feed)
            stage = f"feed {number}"
            with mock.patch.object(CpuRunner, "run", autospec=True, side_effect=CpuRunner.run) as last_resort:
                actual = session.run(None, feed)
            causes += [f"a nested CPU session ran {stage}"] * last_resort.called
            for position, value in enumerate(outputs):
                if problem := difference(value, actual[position], expected[position]):
                    other = second_opinion(model, feed)
                    if other is None or difference(value, actual[position], other[position]):
                        return "wrong", f"{stage}: {problem}"
                    dispute = f"{stage}: {problem}"
    except Exception as error:
        return "error", f"{stage}: {' '.join(str(error).split())[-500:]}"
    if dispute:
        return "disputed", dispute
    details = dict.fromkeys(cause for cause in causes if "too small" not in cause)
    return ("partial", "; ".join(details)) if causes else ("whole", "")


def describe(seed):
    model, feeds, _ = generate(seed)
    for tensor in [tensor for tensor in model.graph.initializer if np.prod(tensor.dims) > 8]:  # Shown by shape only.
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        model.graph.initializer.remove(tensor)
    shapes = [{name: array.shape for name, array in feed.items()} for feed in feeds]
    return "\n".join([onnx.printer.to_text(model), *(f"feed {number}: {feed}" for number, feed in enumerate(shapes))])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="how many graphs")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first graph; the others follow it")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run at once")
    parser.add_argument("--interpret", action="store_true", help="run core graphs in NumPy instead of compiling them")
    parser.add_argument("--driver", default="local-task", help="such as vulkan or mlx")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    if arguments.interpret:
        use_interpreter()
    if arguments.count == 1:
        print(*dict(isolated_map(describe, seeds, jobs=1, crashed=str)).values(), flush=True)

    totals, failed, trial = Counter(), [], partial(judge, driver=arguments.driver)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("ORTKILN_CACHE_DIR", scratch)
        for seed, (outcome, why) in isolated_map(trial, seeds, jobs=arguments.jobs, crashed=lambda why: ("crash", why)):
            totals[outcome] += 1
            failed += [seed] * (outcome in ("wrong", "error", "crash"))
            if outcome != "whole":
                print(f"{outcome:8} seed {seed}: {why}", flush=True)
    if failed:
        print("Failing seeds:", *sorted(failed))
    summary = ", ".join(f"{totals[outcome]} {outcome}" for outcome in OUTCOMES)
    print(f"{len(seeds)} graphs: {summary} ({totals['whole'] / max(len(seeds), 1):.1%} whole)")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
