"""Times ortkiln beside ONNX Runtime's CPU provider on pretrained models, and prints a Markdown table.

Example: python -m benchmarks.run minilm --threads 2
"""

from __future__ import annotations

import argparse
import statistics
import sys
from importlib.metadata import version

import archspec.cpu

from benchmarks.startup import measure_startup
from benchmarks.workloads import TIMED, WORKLOADS, workload_name
from ortkiln import Error
from ortkiln.cli.output import percent
from ortkiln.session.benchmarking import measure
from ortkiln.session.checking import check_model
from ortkiln.session.comparison import largest_error
from ortkiln.session.model import Model
from ortkiln.session.runner import DEFAULT_BACKEND, Engines, select_engines
from ortkiln.session.timing import ROUNDS


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_speed(names: list[str], engines: Engines, rounds: int) -> bool:
    """Returns whether every output was right."""
    print_header("Workload", "CPU provider (ms)", "ortkiln (ms)", "Speedup", "Spread", "Error", "Nodes taken")
    ratios, all_right = [], True
    for name in names:
        workload = WORKLOADS[name]
        model = Model(workload.source.path())
        reference, ours = engines.reference(model), engines.ours(model)
        for case, make_feeds in workload.cases.items():
            feeds = make_feeds()
            result = measure(model, reference, ours, feeds, rounds)
            error = f"{result.error:.1e}"
            if workload.unquantized:
                exact = engines.reference(Model(workload.unquantized.path())).run(feeds)
                our_distance, distance = (largest_error(runner.run(feeds), exact) for runner in (ours, reference))
                error = f"{our_distance:.3f} from float32 (CPU provider: {distance:.3f})"
            if not result.agrees and not check_model(model, feeds, {}, engines):
                error, all_right = f"{error} **wrong**", False
            timing = result.timing
            ratios.append(timing.ratio)
            times = (f"{seconds * 1e3:.2f}" for seconds in (timing.reference_seconds, timing.seconds))
            spread = f"{timing.lowest_ratio:.2f}-{timing.highest_ratio:.2f}"
            print_row(f"{name} {case}", *times, f"{timing.ratio:.2f}", spread, error, percent(ours.plan.share))
    print_row("Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}", "", "", "")
    return all_right


def print_startup(names: list[str], threads: int) -> None:
    print_header("Workload", "Start", "Session (s)", "Whole process (s)", "Peak memory (MiB)")
    for name in names:
        workload = WORKLOADS[name]
        case, make_feeds = next(iter(workload.cases.items()))
        for kind, (session, process, peak) in measure_startup(workload.source.path(), make_feeds(), threads):
            print_row(f"{name} {case}", kind, f"{session:.2f}", f"{process:.2f}", f"{peak:.0f}")


def describe_machine(threads: int) -> str:
    processor = f"{archspec.cpu.brand_string()} ({archspec.cpu.host().name})"
    return (
        f"{processor}, threads: {threads}, ONNX Runtime {version('onnxruntime')}, IREE {version('iree-base-runtime')}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("names", nargs="*", type=workload_name, metavar="WORKLOAD", help=f"default: {' '.join(TIMED)}")
    parser.add_argument("--threads", type=int, help="for each engine; default: all usable cores")
    parser.add_argument("--rounds", type=int, default=ROUNDS, choices=range(1, 1000), metavar="N")
    parser.add_argument("--startup", action="store_true", help="measure start-up and memory instead of speed")
    arguments = parser.parse_args()
    names = arguments.names or list(TIMED)
    try:
        engines = select_engines(DEFAULT_BACKEND, {"threads": arguments.threads})
        print(describe_machine(engines.threads), end="\n\n")
        if arguments.startup:
            print_startup(names, engines.threads)
        elif not print_speed(names, engines, arguments.rounds):
            sys.exit("Some outputs are wrong; `ortkiln check` finds the node.")
    except Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
