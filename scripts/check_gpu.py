#!/usr/bin/env python3
"""Checks and times compiled models on this machine's GPU. It needs no compiler.

Each is compared with its source on ONNX Runtime's CPU provider, and timed beside a GPU baseline: ONNX Runtime's CUDA
provider, or else PyTorch. Every engine takes its inputs from host memory and returns its outputs there. The exit status
is 1 if a compiled model is wrong or cannot run.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

import onnxruntime as ort

import ortkiln
from ortkiln.agreement.comparison import Tolerance, compare, model_tolerance
from ortkiln.engines.engines import select_engines
from ortkiln.engines.names import compiled_for
from ortkiln.engines.timing import ROUNDS, time_rounds
from ortkiln.models.input_files import read_archive
from ortkiln.models.inputs import complete_inputs
from ortkiln.models.model import Model, load_model
from ortkiln.models.values import Values

Run = Callable[[], Values]


@dataclass
class Row:
    engine: str
    error: float | None = None  # the largest over the outputs
    milliseconds: float | None = None
    speedup: float | None = None  # over the baseline, or else the CPU provider
    problem: str | None = None


def open_compiled(path: str, feeds: Values, options: dict[str, object]) -> Run:
    model = load_model(path)
    if not (backend := compiled_for(model)):
        raise ortkiln.ModelError(f"{path} is not a compiled model; make one with `ortkiln compile`")
    runner = select_engines(backend, options).ours(model)
    return lambda: runner.run(feeds)


def open_pytorch(path: Path, feeds: Values, outputs: list[str], device: str) -> Run:
    """The program takes the model's inputs, and gives its outputs, in their order."""
    import torch
    from torch.export.passes import move_to_device_pass
    from torch.utils._pytree import tree_leaves

    program = move_to_device_pass(torch.export.load(path), device)
    module, signature = program.module(), program.call_spec.in_spec

    @torch.inference_mode()
    def run() -> Values:
        arguments, keywords = signature.unflatten([torch.from_numpy(array).to(device) for array in feeds.values()])
        results = tree_leaves(module(*arguments, **keywords))
        return {name: result.cpu().numpy() for name, result in zip(outputs, results, strict=True)}

    return run


def open_baseline(source: Model, program: Path, feeds: Values, outputs: list[str], index: int) -> tuple[str, Run]:
    if "CUDAExecutionProvider" in ort.get_available_providers():
        try:
            runner = select_engines("cuda", {"cuda": {"device_id": index}}).ours(source)
            return "CUDA provider", lambda: runner.run(feeds)
        except ortkiln.Error as error:
            print(f"Passed over the CUDA provider: {error}", file=sys.stderr)
    if not find_spec("torch"):
        raise ortkiln.BackendUnavailable("neither ONNX Runtime's CUDA provider nor PyTorch is usable")
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        raise ortkiln.BackendUnavailable("PyTorch finds no GPU")
    if not program.is_file():
        raise ortkiln.BackendUnavailable(f"PyTorch needs the model as {program}, saved by torch.export.save")
    return "PyTorch", open_pytorch(program, feeds, outputs, f"{accelerator.type}:{index}")


def check(engine: str, run: Run, expected: Values, tolerance: Tolerance) -> Row:
    actual = run()
    if missing := expected.keys() - actual.keys():
        raise ortkiln.ModelError(f"it lacks the source's outputs {sorted(missing)}")
    results = [compare(name, actual[name], value, tolerance) for name, value in expected.items()]
    problem = next((f"output {result.name!r}: {result.problem}" for result in results if result.problem), None)
    return Row(engine, max(result.error for result in results), problem=problem)


def measure(arguments: argparse.Namespace) -> tuple[list[Row], list[Row]]:
    """The rows of the baselines, and those of the compiled models."""
    source = load_model(arguments.source)
    given = complete_inputs(source.proto, read_archive(arguments.input) if arguments.input else {}, dict(arguments.dim))
    feeds = {value.name: given[value.name] for value in source.proto.graph.input if value.name in given}
    options = {"device_id": arguments.device_id, "precision": arguments.precision}
    engines = select_engines("iree-cpu", options)
    reference, tolerance = engines.reference(source), model_tolerance(source.proto, engines.rounding("iree-cpu"))
    expected = reference.run(feeds)

    baselines, ours = [Row("CPU provider", 0.0)], []
    timed: list[tuple[Row, Run]] = [(baselines[0], lambda: reference.run(feeds))]
    try:
        program = arguments.torch or Path(arguments.source).with_suffix(".pt2")
        name, run = open_baseline(source, program.expanduser(), feeds, list(expected), arguments.device_id)
        baselines.append(check(name, run, expected, tolerance))
        timed.append((baselines[-1], run))
    except Exception as error:  # Other projects' code must not cost us our own figures.
        print(f"There is no GPU baseline: {error}", file=sys.stderr)
    for path in arguments.compiled:
        try:
            run = open_compiled(path, feeds, options)
            ours.append(check(path, run, expected, tolerance))
            timed.append((ours[-1], run))
        except ortkiln.Error as error:
            ours.append(Row(path, problem=str(error)))

    rounds = time_rounds([run for _, run in timed], arguments.rounds)
    for (row, _), seconds in zip(timed, rounds, strict=True):
        row.milliseconds = 1000 * statistics.median(seconds)
        row.speedup = statistics.median(a / b for a, b in zip(rounds[len(baselines) - 1], seconds, strict=True))
    return baselines, ours


def describe(row: Row) -> str:
    if row.milliseconds is None:
        return f"{row.engine}: cannot run: {row.problem}"
    figures = f"{row.engine}: {row.milliseconds:.3f} ms, {row.speedup:.3g} times as fast, error {row.error:.1e}"
    return f"{figures}; WRONG, {row.problem}" if row.problem else figures


def dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    return name.strip(), int(size)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="the ONNX model")
    parser.add_argument("compiled", nargs="+", help="what `ortkiln compile` made of it")
    parser.add_argument("--input", type=Path, metavar="FILE.npz", help="inputs by name; the others are generated")
    parser.add_argument("--dim", type=dimension, action="append", default=[], metavar="NAME=SIZE")
    parser.add_argument("--device-id", type=int, default=0, help="as `ortkiln devices` shows it")
    parser.add_argument("--precision", help="what the models were compiled with, which widens the tolerance")
    parser.add_argument("--torch", type=Path, metavar="FILE.pt2", help="for PyTorch; by default beside the source")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=ROUNDS, metavar="N")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    try:
        baselines, ours = measure(arguments)
    except ortkiln.Error as error:
        parser.exit(2, f"error: {error}\n")
    rows = baselines + ours
    print(json.dumps(list(map(asdict, rows)), indent=2) if arguments.json else "\n".join(map(describe, rows)))
    return any(row.problem for row in ours)


if __name__ == "__main__":
    sys.exit(main())
