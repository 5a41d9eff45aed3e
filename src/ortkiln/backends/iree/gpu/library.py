"""A GPU program's distinct kernels, and the IREE executables that hold them."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import NamedTuple

from ortkiln.backends.iree.gpu.extern import CodeObjects
from ortkiln.backends.iree.gpu.kernels import loops, products, scattering, tiles
from ortkiln.backends.iree.gpu.kernels.kernel import Kernel
from ortkiln.backends.iree.gpu.targets import MOST_WORKGROUPS, SHARED_BYTES, WORKGROUP_SIZE, GpuTarget
from ortkiln.backends.iree.lower.library import Dispatch, Library
from ortkiln.graph.core import FUSIBLE, Tensor
from ortkiln.graph.dims import Dim

_GENERATORS: Mapping[str, Sequence[Callable[[Kernel, Tensor], None]]] = {
    **{op: [loops.materialize] for op in FUSIBLE},
    **{op: [products.thin_product, tiles.tiled_product] for op in ("product", "block_dense")},
    "verify": [loops.verify],
    "reduce": [loops.reduce],
    "scan": [loops.scan],
    "scatter": [scattering.start, scattering.scatter],
    "argsort": [loops.argsort],
    "softmax": [loops.softmax],
    "normalize": [loops.normalize],
}
# IREE's back end and format, and the version of the language.
_FORMATS = {
    "cuda": ('"cuda", "cuda-nvptx-fb"', "+ptx78"),
    "hip": ('"rocm", "rocm-hsaco-fb"', ""),
    "vulkan": ('"vulkan-spirv", "vulkan-spirv-fb"', "spirv:v1.3,cap:Shader"),
    "metal": ('"metal-spirv", "metal-msl-fb"', "spirv:v1.3,cap:Shader"),
}
# IREE compiles executables side by side. It copies a SPIR-V module for each of its kernels, so those hold only one.
_KERNELS_PER_EXECUTABLE = 8
# The host gives the counts. Without these two IREE would lose the workgroup's size, or take the counts for 1.
_GRID, _SAME = "(%device: !hal.device, %x: index, %y: index, %z: index)", "%x, %y, %z : index, index, index"
_COUNT = f"count{_GRID} -> (index, index, index) {{ hal.return {_SAME} }}"
_CONFIGURATION = f"{{ ^bb0{_GRID}: iree_codegen.yield {_SAME} }}"


class Demand(NamedTuple):
    """What a kernel asks of the device, if it runs at all."""

    groups: Dim
    counts: Sequence[Dim]
    iterations: Dim


class GpuLibrary(Library):
    def __init__(self, target: GpuTarget, stored: Container[Tensor]) -> None:
        self._target, self._stored = target, stored
        self._kernels: dict[str, tuple[str, str]] = {}  # a name and a layout, by the kernel's text
        self._made: dict[Hashable, tuple[list[Tensor], list[tuple[Dispatch, Demand]]]] = {}
        self.demands: dict[Tensor, list[Demand]] = {}
        self.code_objects = CodeObjects()

    def dispatches(self, node: Tensor) -> list[Dispatch]:
        signature, operands = self._signature(node)
        if signature not in self._made:
            made = (self._make(node, generate) for generate in _GENERATORS[node.op])
            self._made[signature] = operands, [pair for pair in made if pair]
        first, pairs = self._made[signature]
        self.demands[node] = [demand for _, demand in pairs]
        mine: dict[Tensor | str, Tensor] = dict(zip(first, operands, strict=True))
        return [call._replace(buffers=[mine.get(key, key) for key in call.buffers]) for call, _ in pairs]

    def _make(self, node: Tensor, generate: Callable[[Kernel, Tensor], None]) -> tuple[Dispatch, Demand] | None:
        k = Kernel(self._target, self._stored)
        generate(k, node)
        if k.groups == 0:
            return None
        name, _ = self._kernels.setdefault(k.text(), (f"{generate.__name__}_{len(self._kernels)}", k.layout))
        demand = Demand(k.groups, [node.size, *k.counts], k.iterations)
        return Dispatch(name, k.groups, list(k.arguments), list(k.buffers)), demand

    def text(self) -> str:
        texts, step = list(self._kernels), 1 if self._target.is_spirv else _KERNELS_PER_EXECUTABLE
        parts = {f"part{at}": texts[at : at + step] for at in range(0, len(texts), step)}
        lines = [f"#target = {_describe(self._target)}", *self.code_objects.executables()]
        exports = self.code_objects.exports()
        loading = [
            "%zero = arith.constant 0 : index",
            "%any = arith.constant -1 : i64",
            "%device = hal.devices.get %zero : !hal.device",
        ]
        for part, members in parts.items():
            lines += [f"hal.executable private @{part} {{ hal.executable.variant public @gpu target(#target) {{"]
            for ordinal, (name, layout) in enumerate(map(self._kernels.__getitem__, members)):
                lines.append(f"hal.executable.export public @{name} ordinal({ordinal}) layout({layout}) {_COUNT}")
            lines.append("builtin.module {")
            for text in members:
                name = self._kernels[text][0]
                lines += [f"func.func @{name}{text}", f"iree_codegen.dispatch_config @{name} {_CONFIGURATION}"]
            lines.append("} } }")
            exports[part] = {name: name for name, _ in map(self._kernels.__getitem__, members)}
        for part, symbols in exports.items():
            loading.append(
                f"%{part} = hal.executable.create device(%device : !hal.device) affinity(%any) target(@{part}::@gpu) "
                ": !hal.executable"
            )
            for name, symbol in symbols.items():
                lines += [
                    f"util.global private @{name}_executable : !hal.executable",
                    f"util.global private @{name}_function : i64",
                ]
                loading += [
                    f"%{name}_found = hal.executable.lookup.function target(%{part} : !hal.executable) "
                    f"function(@{part}::@gpu::@{symbol}) : i64",
                    f"util.global.store %{part}, @{name}_executable : !hal.executable",
                    f"util.global.store %{name}_found, @{name}_function : i64",
                ]
        return "\n".join([*lines, "util.initializer {", *loading, "util.return }"])


def _describe(target: GpuTarget) -> str:
    """The limits are those that our kernels keep to, so that the compiler holds them to these."""
    backend, features = _FORMATS[target.driver]
    widths = "|".join(["int32", "fp32", *sorted(target.features)])
    storage = "|".join(f"b{bits}" for bits in (8, 16, 32, 64) if str(bits) in widths)
    limits = (
        f"compute = {widths}, storage = {storage}, subgroup = none, subgroup_size_choices = [{target.subgroup_size}], "
        f"max_workgroup_sizes = [{WORKGROUP_SIZE}, 1, 1], max_thread_count_per_workgroup = {WORKGROUP_SIZE}, "
        f"max_workgroup_memory_bytes = {SHARED_BYTES}, max_workgroup_counts = {[MOST_WORKGROUPS] * 3}"
    )
    info = f'#iree_gpu.target<arch = "{target.arch}", features = "{features}", wgp = <{limits}>>'
    abi = 'abi = "hip", ' if target.driver == "hip" else ""
    return f"#hal.executable.target<{backend}, {{{abi}iree_codegen.target_info = {info}}}>"
