"""The kernels of a program for a GPU, and their executables."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from ortkiln.backends.codegen.library import GRID, SAME_GRID, Library, call_of, exports
from ortkiln.backends.gpu.convention import FEWEST_ITERATIONS, MOST_ELEMENTS, TOO_LARGE, TOO_LONG
from ortkiln.backends.gpu.extern import CodeObjects
from ortkiln.backends.gpu.kernels.kernel import GpuKernel
from ortkiln.backends.gpu.prepare import KERNELS
from ortkiln.backends.gpu.targets import MOST_WORKGROUPS, SHARED_BYTES, WORKGROUP_SIZE, GpuTarget
from ortkiln.backends.iree.commands import loader
from ortkiln.graph import dims, ops
from ortkiln.graph.core import Tensor
from ortkiln.steps.calls import KernelCall
from ortkiln.steps.records import MOST_ITERATIONS, Check

# IREE's back end and format, and the version of the language.
_FORMATS = {
    "cuda": ('"cuda", "cuda-nvptx-fb"', "+ptx78"),
    "hip": ('"rocm", "rocm-hsaco-fb"', ""),
    "vulkan": ('"vulkan-spirv", "vulkan-spirv-fb"', "spirv:v1.3,cap:Shader"),
    "metal": ('"metal-spirv", "metal-msl-fb"', "spirv:v1.3,cap:Shader"),
}
_KERNELS_PER_EXECUTABLE = 8  # IREE compiles executables side by side


class GpuLibrary(Library):
    def __init__(self, target: GpuTarget, stored: Container[Tensor]) -> None:
        super().__init__(stored)
        self.target, self.code_objects = target, CodeObjects()
        self._alone: set[str] = set()  # the names of the kernels that need an executable to themselves

    def _generate(self, node: Tensor) -> Iterator[KernelCall]:
        for make in KERNELS[node.op].generators:
            k = GpuKernel(self.target, self._stored)
            make(k, node)
            if k.groups == 0:
                continue
            name = self.add(make.__name__, k)
            # IREE copies a SPIR-V module for each of its kernels. On CUDA it gives each kernel the shared memory of
            # all in its executable together, which would leave most of a GPU idle, or be more than it has.
            if self.target.is_spirv or (self.target.driver == "cuda" and k.shared_bytes):
                self._alone.add(name)
            rows = k.groups // MOST_WORKGROUPS + 1  # as `GpuKernel.launch` expects them
            call = call_of(k, name, (dims.ceil_div(k.groups, rows), rows, 1))
            yield call._replace(limits=[check for check in self._limits(node, k) if check.condition != 1])

    def _limits(self, node: Tensor, k: GpuKernel) -> Iterator[Check]:
        for tensor in (node, *(key for key in k.buffers if isinstance(key, Tensor))):
            yield Check(dims.at_most(tensor.size, self.target.most_elements(tensor.dtype)), TOO_LARGE)
        yield from (Check(dims.at_most(count, MOST_ELEMENTS), TOO_LARGE) for count in (node.size, *k.counts))
        if dims.bounds(k.iterations)[1] > FEWEST_ITERATIONS:
            iterations = dims.select(dims.less(0, k.groups), k.iterations, 0)
            yield Check(dims.at_most(iterations, MOST_ITERATIONS.dim), TOO_LONG)

    def _call_extern(self, node: Tensor) -> KernelCall:
        call = node.get(ops.ExternCall)
        buffers = [*node.args, *range(len(call.outputs))]
        return KernelCall(self.code_objects.add(call, len(node.args)), call.workgroup_count, call.constants, buffers)

    def text(self) -> str:
        parts = [[text] for text, entry in self._entries.items() if entry.name in self._alone]
        others = [text for text, entry in self._entries.items() if entry.name not in self._alone]
        parts += [others[at : at + _KERNELS_PER_EXECUTABLE] for at in range(0, len(others), _KERNELS_PER_EXECUTABLE)]
        own = [line for number, texts in enumerate(parts) for line in self._executable(f"part{number}", texts)]
        return "\n".join([f"#target = {_describe(self.target)}", *self.code_objects.executables(), *own])

    def _executable(self, name: str, texts: Sequence[str]) -> Iterator[str]:
        entries = {text: self._entries[text] for text in texts}
        yield f"hal.executable private @{name} {{ hal.executable.variant public @gpu target(#target) {{"
        yield from exports(entries.values())
        yield "builtin.module {"
        for text, entry in entries.items():
            yield f"func.func @{entry.name}{text}"
            # Without this IREE would lose a workgroup's size and shared memory.
            yield f"iree_codegen.dispatch_config @{entry.name} {{ ^bb0{GRID}: iree_codegen.yield {SAME_GRID} }}"
        yield "} } }"
        yield from loader(name, "gpu", {entry.name: entry.name for entry in entries.values()})


def _describe(target: GpuTarget) -> str:
    """The limits are those that our kernels keep to, so that the compiler holds them to these."""
    backend, features = _FORMATS[target.driver]
    widths = "|".join(["int32", "fp32", *sorted(target.features)])
    storage = "|".join(f"b{bits}" for bits in (8, 16, 32, 64) if str(bits) in widths)
    limits = (
        f"compute = {widths}, storage = {storage}, subgroup = {'shuffle' if target.has_shuffles else 'none'}, "
        f"subgroup_size_choices = [{target.subgroup_size}], "
        f"max_workgroup_sizes = [{WORKGROUP_SIZE}, 1, 1], max_thread_count_per_workgroup = {WORKGROUP_SIZE}, "
        f"max_workgroup_memory_bytes = {SHARED_BYTES}, max_workgroup_counts = {[MOST_WORKGROUPS] * 3}"
    )
    info = f'#iree_gpu.target<arch = "{target.arch}", features = "{features}", wgp = <{limits}>>'
    abi = 'abi = "hip", ' if target.driver == "hip" else ""
    return f"#hal.executable.target<{backend}, {{{abi}iree_codegen.target_info = {info}}}>"
