"""Prints the manual's table of the hot GPU kernels, and fails if one spills. It needs CUDA's `ptxas`, and no GPU.

python scripts/gpu_kernel_report.py
"""

from __future__ import annotations

import argparse
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import onnx
import onnx.parser

import ortkiln
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.gpu import library
from ortkiln.backends.gpu.kernels.kernel import DeviceMemref, GpuKernel
from ortkiln.backends.gpu.targets import WORKGROUP_SIZE
from ortkiln.graph import dims

ARCHITECTURES = ("sm_80", "sm_90")
PRECISIONS = ("exact", "tf32", "fp16")


class HotKernel(NamedTuple):
    title: str
    stem: str  # of its name
    nodes: str  # in ONNX's text syntax
    inputs: Mapping[str, Sequence[int]]
    operations: int  # the multiplications and additions of its products
    precision: str = "exact"
    weights: Mapping[str, np.ndarray[Any, Any]] = {}


def hot_kernels() -> Iterator[HotKernel]:
    def product(title: str, stem: str, m: int, k: int, n: int, precision: str = "exact") -> HotKernel:
        inputs = {"a": (m, k), "b": (k, n)}
        return HotKernel(f"{title}, {m} x {k} x {n}", stem, "y = MatMul(a, b)", inputs, 2 * m * k * n, precision)

    def int4(stem: str, m: int, k: int, n: int) -> HotKernel:
        node = f"y = com.microsoft.MatMulNBits<K = {k}, N = {n}, bits = 4, block_size = 32>(a, steps, scales)"
        rng = np.random.default_rng(0)
        weights = {"steps": rng.integers(0, 256, (n, k // 32, 16), np.uint8), "scales": rng.random(n * k // 32, "f4")}
        return HotKernel(f"int4 product, {m} x {k} x {n}", stem, node, {"a": (m, k)}, 2 * m * k * n, weights=weights)

    def attention(head: int, precision: str = "exact") -> HotKernel:
        inputs, operations = dict.fromkeys("qkv", (1, 16, 2048, head)), 4 * 16 * 2048**2 * head
        title = f"Causal attention, 2048 tokens, heads of {head}"
        return HotKernel(
            title, "tiled_attention", "y = Attention<is_causal = 1>(q, k, v)", inputs, operations, precision
        )

    yield product("Product", "tiled_product", 128, 768, 768)
    yield from (product("Product", "tiled_product", 2048, 2048, 2048, precision) for precision in PRECISIONS)
    yield product("Product", "thin_product", 1, 2048, 2048)
    yield HotKernel(
        "3x3 convolution, 16 x 56 x 56 x 64",
        "tiled_product",
        "t = Transpose<perm = [0, 3, 1, 2]>(x)  y = Conv<pads = [1, 1, 1, 1]>(t, w)",
        {"x": (16, 56, 56, 64)},
        2 * 16 * 56**2 * 64**2 * 9,
        weights={"w": np.random.default_rng(0).random((64, 64, 3, 3), "f4")},
    )
    yield int4("thin_block_product", 1, 2048, 4096)
    yield int4("tiled_block_product", 1024, 2048, 4096)
    yield from (attention(64), *(attention(128, precision) for precision in PRECISIONS))
    yield HotKernel("Softmax, 2048 x 1024", "softmax", "y = Softmax(x)", {"x": (2048, 1024)}, 0)


class CountingKernel(GpuKernel):
    loaded_bytes: dims.Dim = 0  # by a thread, from global memory

    def count(self, memory: DeviceMemref, lanes: int) -> None:
        if memory.length is None:
            self.loaded_bytes += self._repeats * memory.dtype.itemsize * max(lanes, 1)


def compile_kernel(hot: HotKernel, arch: str, folder: Path) -> tuple[CountingKernel, str]:
    """The kernel as it was generated, and its PTX."""
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in hot.inputs.items())
    head = '<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{head} g ({inputs}) => (float[] y) {{ {hot.nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in hot.weights.items())
    made: list[CountingKernel] = []
    named: dict[str, CountingKernel] = {}
    load, add = DeviceMemref.load, library.GpuLibrary.add

    def new_kernel(*arguments: Any) -> CountingKernel:
        made.append(CountingKernel(*arguments))
        return made[-1]

    def counted_load(memory: DeviceMemref, offset: Value | int, lanes: int = 0) -> Value:
        made[-1].count(memory, lanes)
        return load(memory, offset, lanes)

    def noted_add(self: library.GpuLibrary, stem: str, kernel: CountingKernel) -> str:
        named[stem] = kernel
        return add(self, stem, kernel)

    with (
        patch.object(library, "GpuKernel", new_kernel),
        patch.object(DeviceMemref, "load", counted_load),
        patch.object(library.GpuLibrary, "add", noted_add),
    ):
        target = folder / f"{arch}.onnx"
        ortkiln.compile(model, target, "iree-cuda", target_arch=arch, precision=hot.precision, cache=False)
    [node] = onnx.load(target).graph.node
    [code] = [attribute.s for attribute in node.attribute if attribute.name == "ep_cache_context"]
    modules = (module.decode() for module in re.findall(rb"\.version \d[^\0]*", code))
    return named[hot.stem], next(module for module in modules if f".entry {hot.stem}_" in module)


def assemble(ptx: str, stem: str, arch: str, folder: Path) -> tuple[int, int]:
    """A thread's registers, and the bytes that it spills."""
    (source := folder / "kernel.ptx").write_text(ptx)
    [entry] = re.findall(rf"\.entry ({stem}_\d+)", ptx)
    command = ["ptxas", "-v", f"-arch={arch}", f"--entry={entry}", str(source), "-o", str(folder / "kernel.cubin")]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    [registers] = re.findall(r"Used (\d+) registers", report)
    return int(registers), sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="SUBSTRING", help="only kernels with this in their row's title")
    wanted, spills = parser.parse_args().k, []
    print(f"| Kernel | `precision` | Registers, {' / '.join(ARCHITECTURES)} | Shared bytes | Operations per byte |")
    print("|---|---|---|---|---|")
    for hot in (hot for hot in hot_kernels() if wanted in hot.title):
        registers = []
        for arch in ARCHITECTURES:
            with tempfile.TemporaryDirectory() as folder:
                kernel, ptx = compile_kernel(hot, arch, Path(folder))
                used, spilled = assemble(ptx, hot.stem, arch, Path(folder))
            registers.append(str(used))
            spills += [f"{hot.title} ({hot.precision}) spills {spilled} bytes on {arch}"] * bool(spilled)
        loaded = math.prod(map(dims.static, (kernel.loaded_bytes, kernel.groups, WORKGROUP_SIZE)))
        ratio = f"{hot.operations / loaded:.1f}" if hot.operations else ""
        print(f"| {hot.title} | `{hot.precision}` | {' / '.join(registers)} | {kernel.shared_bytes:,} | {ratio} |")
    print("\n".join(spills) or "No kernel spills.", file=sys.stderr)
    return bool(spills)


if __name__ == "__main__":
    sys.exit(main())
