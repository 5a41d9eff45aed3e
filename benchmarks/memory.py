"""Resident memory beside the CPU provider, for models whose weights are in external data. Linux only.

`python -m benchmarks.memory [NAME...]` measures a 200 MB stack of matrix products, and the named workloads, each in
fresh processes: with an empty cache, with a filled one, and as a compiled model with a side file.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import ortkiln
from benchmarks.feeds import Feeds
from benchmarks.workloads import WORKLOADS, workload_name

_THREADS = 2
_SECONDS = "0.5"


def stack_of_products(layers: int = 50, width: int = 1024) -> tuple[onnx.ModelProto, Feeds]:
    rng, nodes, weights = np.random.default_rng(0), [], []
    for at in range(layers):
        weights.append(numpy_helper.from_array(rng.standard_normal((width, width), np.float32) / width**0.5, f"w{at}"))
        nodes.append(helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"product{at}"]))
        nodes.append(helper.make_node("Tanh", [f"product{at}"], [f"x{at + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{at}", onnx.TensorProto.FLOAT, ["rows", width]) for at in (0, layers))
    graph = helper.make_graph(nodes, "stack", [x], [y], weights)
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return model, {"x0": rng.standard_normal((8, width), np.float32)}


def measure(model: onnx.ModelProto, feeds: Feeds, folder: Path) -> Iterator[tuple[str, float, float]]:
    """Each way to run it, with its steady and its peak memory in MiB. The CPU provider comes first."""
    source, compiled, inputs = folder / "model.onnx", folder / "compiled.onnx", folder / "inputs.npz"
    onnx.save(model, source, save_as_external_data=True, location="model.data")
    np.savez(inputs, allow_pickle=False, **feeds)
    options = json.dumps({"threads": str(_THREADS), "cache_dir": str(folder / "cache")})

    def run(provider: str, path: Path) -> tuple[float, float]:
        script = Path(__file__).with_name("first_session.py")
        command: list[str | Path] = [sys.executable, script, provider, path, options, _SECONDS, inputs]
        [figures] = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["runs"]
        return figures["steady_mib"], figures["peak_mib"]

    yield "CPU provider", *run("cpu", source)
    yield "cold", *run("ortkiln", source)
    yield "warm", *run("ortkiln", source)
    ortkiln.compile(source, compiled, side_file=True, cache_dir=folder / "cache")
    yield "compiled model", *run("ortkiln", compiled)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("names", nargs="*", type=workload_name, metavar="NAME", help=", ".join(WORKLOADS))
    names = parser.parse_args().names
    print("| Model | Session | Steady MiB | Ratio | Peak MiB | Ratio |\n|---|---|---|---|---|---|")
    for name in ("stack", *names):
        if workload := WORKLOADS.get(name):
            model, feeds = onnx.load(workload.source.path()), next(iter(workload.cases.values()))()
        else:
            model, feeds = stack_of_products()
        with tempfile.TemporaryDirectory() as folder:
            rows = list(measure(model, feeds, Path(folder)))
        _, their_steady, their_peak = rows[0]
        for way, steady, peak in rows:
            ratios = steady / their_steady, peak / their_peak
            print(f"| {name} | {way} | {steady:.0f} | {ratios[0]:.2f} | {peak:.0f} | {ratios[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
