"""Times ortkiln beside ONNX Runtime's CPU provider and other engines on many models, and prints Markdown tables.

Example: python -m benchmarks.run minilm silero --threads 2 --parts speed
"""

from __future__ import annotations

import argparse
import importlib.util
import multiprocessing
import platform
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.cores import model_cores
from benchmarks.peers import Peers, why_no_openvino
from benchmarks.results import EARLIER, Results, Row
from benchmarks.speed import measure_speed
from benchmarks.startup import measure_growth, measure_startup
from benchmarks.tables import fill_page, joined
from benchmarks.workloads import BROAD, WORKLOADS, Workload, workload_name
from ortkiln import Error
from ortkiln.cli.assignments import parse_provider_options
from ortkiln.cores import usable_cores
from ortkiln.engines.engines import DEFAULT_BACKEND, Engines, select_engines
from ortkiln.targets import find_target

README = Path(__file__).parents[1] / "README.md"
PAGE = README.parent / "docs" / "reference" / "performance.md"
RESULTS = Path(__file__).with_name("results.json")
_PARTS = ("startup", "growth", "speed", "cores")  # The cold start comes first, as it fills the cache for the others.

Measure = Callable[[Workload, Engines], Iterable[tuple[str, Row]]]


def describe_machine(threads: int) -> str:
    # A virtual machine may hide the processor's name, but not its numbers.
    facts = dict(map(str.strip, line.partition(":")[::2]) for line in Path("/proc/cpuinfo").read_text().splitlines())
    kind = f"family {facts['cpu family']}, model {facts['model']}, " if "cpu family" in facts else ""
    processor = f"{facts.get('model name', platform.machine())} ({kind}{find_target('host').name})"
    versions = f"ONNX Runtime {version('onnxruntime')}, IREE {version('iree-base-compiler')}"
    openvino = "" if why_no_openvino() else f", OpenVINO {version('openvino')}"
    return f"{processor}, threads: {threads}, {versions}{openvino}."


def stored_results(path: Path, machine: str) -> Results:
    results = Results.read(path) if path.exists() else Results(machine)
    if results.machine != machine:
        raise Error(f"{path} holds figures for another set-up; delete it to drop them: {results.machine}")
    return results


def publish(results: Results) -> None:
    from benchmarks.chart import draw_chart

    for page in (PAGE, README):
        page.write_text(fill_page(page.read_text(), results))
    if speed := results.tables.get("", {}).get("speed"):
        draw_chart(speed, PAGE.with_suffix(".svg"))


def _existing_file(text: str) -> Path:
    if not (path := Path(text).expanduser().absolute()).is_file():
        raise argparse.ArgumentTypeError(f"no such file: {text}")
    return path


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add, keep = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("names", nargs="*", type=workload_name, metavar="WORKLOAD", help=f"default: {' '.join(BROAD)}")
    add("--parts", nargs="+", choices=_PARTS, default=["speed"], help="what to measure; default: speed")
    add("--threads", type=int, help="for each engine; default: all usable cores")
    add("--rounds", type=int, default=5, choices=range(1, 1000), metavar="N", help="of the speed part; default: 5")
    add("--option", action="append", metavar="NAME=VALUE", help="a provider option; may be repeated")
    add("--no-openvino", action="store_true", help="leave OpenVINO out")
    add("--against", type=_existing_file, metavar="PYTHON", help="also measure the ortkiln of this environment")
    add("--llama-bench", type=_existing_file, metavar="FILE", help="also time llama.cpp, with this program of its")
    add("--gguf", type=_existing_file, metavar="FILE", help="SmolLM2-135M in Q4_0, for --llama-bench")
    keep("--write", action="store_true", help="keep the results in the repository, and rebuild its tables and chart")
    keep("--results", type=Path, metavar="FILE", help="keep the results in this file instead")
    add("--resume", action="store_true", help="skip what the kept results have already")
    parsed = parser.parse_args(arguments)
    if bool(parsed.llama_bench) != bool(parsed.gguf):
        parser.error("--llama-bench and --gguf go together")
    if parsed.resume and not (parsed.write or parsed.results):
        parser.error("--resume needs --write or --results")
    if parsed.write and not importlib.util.find_spec("matplotlib"):
        parser.error("--write needs the package matplotlib")
    return parsed


def _rows(measure: Measure, name: str, options: dict[str, object]) -> dict[str, Row]:
    return dict(measure(WORKLOADS[name], select_engines(DEFAULT_BACKEND, options)))


def measure_apart(measure: Measure, name: str, options: dict[str, object]) -> tuple[dict[str, Row], str | None]:
    """The rows, or what went wrong. In a process of its own, so that no crash, memory or thread reaches the next."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            return process.submit(_rows, measure, name, options).result(), None
    except Exception as error:
        return {}, " ".join(str(error).split()) or repr(error)


def benchmark(arguments: argparse.Namespace) -> list[str]:
    """Returns what went wrong."""
    options = {"threads": usable_cores()} | parse_provider_options(arguments.option, arguments.threads)
    label = " ".join(f"{name}={options[name]}" for name in sorted(options.keys() - {"threads", "cache_dir"}))
    shown = Results(describe_machine(select_engines(DEFAULT_BACKEND, options).threads))
    path = RESULTS if arguments.write else arguments.results
    kept = stored_results(path, shown.machine) if path else Results(shown.machine)
    peers = Peers(not arguments.no_openvino, arguments.against, arguments.llama_bench, arguments.gguf)
    measures: dict[str, Measure] = {
        "startup": partial(measure_startup, peers=peers),
        "growth": measure_growth,
        "speed": partial(measure_speed, peers=peers, rounds=arguments.rounds),
        "cores": model_cores,
    }

    wrong = []
    for name in arguments.names or BROAD:
        for part in (part for part in _PARTS if part in arguments.parts):
            rows, failure, start = kept.get(label, part, name), None, time.perf_counter()
            if not (rows and arguments.resume):
                rows, failure = measure_apart(measures[part], name, options)
                print(f"{name}, {part}: {failure or f'{time.perf_counter() - start:.0f} s'}", file=sys.stderr)
            for results in (shown, kept):
                results.put(label, part, name, rows, failure)
            if path:
                kept.write(path)  # at once, so that an interrupted run keeps what it has measured
            for case, row in rows.items():
                wrong += [f"{name} {case}: {engine} is wrong" for engine in row.get("wrong", ()) if engine != EARLIER]
    print(shown.machine, joined(shown.tables.get(label, {})), sep="\n\n")
    if arguments.write:
        publish(kept)
    return [*wrong, *map(": ".join, shown.failures.items())]


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        problems = benchmark(parse_arguments(arguments))
    except Error as error:
        problems = [str(error)]
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))


if __name__ == "__main__":
    main()
