"""Times ortkiln beside ONNX Runtime's CPU provider and OpenVINO on pretrained models, and prints Markdown tables.

Example: python -m benchmarks.run minilm --threads 2 --parts speed
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
import time
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

import archspec.cpu

from benchmarks.openvino_peer import why_unavailable
from benchmarks.results import Results
from benchmarks.speed import measure_speed
from benchmarks.startup import measure_growth, measure_startup
from benchmarks.tables import fill_page, joined
from benchmarks.workloads import TIMED, UNTUNED, WORKLOADS, workload_name
from ortkiln import Error
from ortkiln.cli.assignments import parse_provider_options
from ortkiln.cores import usable_cores
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "performance.md"
RESULTS = Path(__file__).with_name("results.json")
_PARTS = ("startup", "growth", "speed")  # the cold start comes first, as it fills the cache for the others


def describe_machine(threads: int) -> str:
    processor = f"{archspec.cpu.brand_string()} ({archspec.cpu.host().name})"
    versions = f"ONNX Runtime {version('onnxruntime')}, IREE {version('iree-base-runtime')}"
    openvino = "" if why_unavailable() else f", OpenVINO {version('openvino')}"
    return f"{processor}, threads: {threads}, {versions}{openvino}."


def earlier_results(machine: str) -> Results:
    if not importlib.util.find_spec("matplotlib"):
        raise Error("--write needs the package matplotlib")
    results = Results.read(RESULTS) if RESULTS.exists() else Results(machine)
    if results.machine != machine:
        raise Error(f"the page holds figures for another set-up; delete {RESULTS} to drop them: {results.machine}")
    return results


def publish(results: Results) -> None:
    from benchmarks.chart import draw_chart

    PAGE.write_text(fill_page(PAGE.read_text(), results))
    if speed := results.tables.get("", {}).get("speed"):
        draw_chart(speed, PAGE.with_suffix(".svg"))


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", type=workload_name, metavar="WORKLOAD", help=f"default: {' '.join(TIMED | UNTUNED)}")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="what to measure; default: all")
    add("--threads", type=int, help="for each engine; default: all usable cores")
    add("--rounds", type=int, default=5, choices=range(1, 1000), metavar="N", help="of the speed part; default: 5")
    add("--option", action="append", metavar="NAME=VALUE", help="a provider option; may be repeated")
    add("--no-openvino", action="store_true", help="compare with the CPU provider only")
    add("--write", action="store_true", help="replace these workloads' rows on the performance page, and its chart")
    return parser.parse_args(arguments)


def benchmark(arguments: argparse.Namespace) -> list[str]:
    """Returns what went wrong. A workload that fails does not stop the others."""
    options = {"threads": usable_cores()} | parse_provider_options(arguments.option, arguments.threads)
    engines = select_engines(DEFAULT_BACKEND, options)
    label = " ".join(f"{name}={options[name]}" for name in sorted(options.keys() - {"threads", "cache_dir"}))
    results = Results(describe_machine(engines.threads))
    kept = earlier_results(results.machine) if arguments.write else None
    speed = partial(measure_speed, rounds=arguments.rounds, openvino=not arguments.no_openvino)
    measures = {"startup": measure_startup, "growth": measure_growth, "speed": speed}

    problems = []
    for name in arguments.names or TIMED | UNTUNED:
        for part in (part for part in _PARTS if part in arguments.parts):
            if part == "startup" and name not in (arguments.names or TIMED):
                continue
            start = time.perf_counter()
            try:
                rows = dict(measures[part](WORKLOADS[name], engines))
            except Error as error:
                problems.append(f"{name}, {part}: {error}")
                rows = {}  # An earlier figure must not stand in for a failure.
            print(f"{name}, {part}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
            problems += [f"{name} {case}: {e} is wrong" for case, row in rows.items() for e in row.get("wrong", ())]
            results.put(label, part, name, rows)
            if kept:
                kept.put(label, part, name, rows)
                kept.write(RESULTS)  # at once, so that an interrupted run keeps what it has measured
    print(results.machine, joined(results.tables.get(label, {})), sep="\n\n")
    if kept:
        publish(kept)
    return problems


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        problems = benchmark(parse_arguments(arguments))
    except Error as error:
        problems = [str(error)]
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))


if __name__ == "__main__":
    main()
