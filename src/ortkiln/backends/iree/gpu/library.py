"""The kernels of a program for a GPU, and their executables."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from ortkiln.backends.iree.gpu.extern import CodeObjects
from ortkiln.backends.iree.gpu.kernels import loops, products, scattering, sorting, tiles
from ortkiln.backends.iree.gpu.kernels.kernel import Kernel
from ortkiln.backends.iree.gpu.targets import MOST_WORKGROUPS, SHARED_BYTES, WORKGROUP_SIZE, GpuTarget
from ortkiln.backends.iree.lower.library import Dispatch, Library, loader
from ortkiln.graph.core import FUSIBLE, Tensor

_GENERATORS: Mapping[str, Sequence[Callable[[Kernel, Tensor], None]]] = {
    **{op: [loops.materialize] for op in FUSIBLE},
    **{op: [products.thin_product, tiles.tiled_product] for op in ("product", "block_dense")},
    "verify": [loops.verify],
    "reduce": [loops.reduce],
    "scan": [loops.scan],
    "scatter": [scattering.start, scattering.scatter],
    "argsort": [sorting.argsort],
    "merge": [sorting.merge],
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
_KERNELS_PER_EXECUTABLE = 8  # IREE compiles executables side by side
# The host gives the counts. Without these two IREE would lose the workgroup's size, or take the counts for 1.
_GRID, _SAME = "(%device: !hal.device, %x: index, %y: index, %z: index)", "%x, %y, %z : index, index, index"
_COUNT = f"count{_GRID} -> (index, index, index) {{ hal.return {_SAME} }}"
_CONFIGURATION = f"{{ ^bb0{_GRID}: iree_codegen.yield {_SAME} }}"


class GpuLibrary(Library):
    def __init__(self, target: GpuTarget, stored: Container[Tensor]) -> None:
        super().__init__(stored)
        self.target, self.code_objects = target, CodeObjects()
        self._alone: set[str] = set()  # the names of the kernels that need an executable to themselves

    def _generate(self, node: Tensor) -> Iterator[Dispatch]:
        for make in _GENERATORS[node.op]:
            k = Kernel(self.target, self._stored)
            make(k, node)
            if k.groups == 0:
                continue
            name = self.add(make.__name__, k)
            # IREE copies a SPIR-V module for each of its kernels. On CUDA it gives each kernel the shared memory of
            # all in its executable together, which would leave most of a GPU idle, or be more than it has.
            if self.target.is_spirv or (self.target.driver == "cuda" and k.shared_bytes):
                self._alone.add(name)
            yield Dispatch(name, k.groups, list(k.arguments), list(k.buffers), [node.size, *k.counts], k.iterations)

    def text(self) -> str:
        parts = [[text] for text, entry in self._entries.items() if entry.name in self._alone]
        others = [text for text, entry in self._entries.items() if entry.name not in self._alone]
        parts += [others[at : at + _KERNELS_PER_EXECUTABLE] for at in range(0, len(others), _KERNELS_PER_EXECUTABLE)]
        own = [line for number, texts in enumerate(parts) for line in self._executable(f"part{number}", texts)]
        return "\n".join([f"#target = {_describe(self.target)}", *self.code_objects.executables(), *own])

    def _executable(self, name: str, texts: Sequence[str]) -> Iterator[str]:
        entries = [self._entries[text] for text in texts]
        yield f"hal.executable private @{name} {{ hal.executable.variant public @gpu target(#target) {{"
        for ordinal, entry in enumerate(entries):
            yield f"hal.executable.export public @{entry.name} ordinal({ordinal}) layout({entry.layout}) {_COUNT}"
        yield "builtin.module {"
        for entry, text in zip(entries, texts, strict=True):
            yield f"func.func @{entry.name}{text}"
            yield f"iree_codegen.dispatch_config @{entry.name} {_CONFIGURATION}"
        yield "} } }"
        yield from loader(name, "gpu", {entry.name: entry.name for entry in entries})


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
