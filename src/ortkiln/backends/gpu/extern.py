"""Executables that are users' HIP code objects. IREE stores them as they are, and the driver loads them."""

from __future__ import annotations

from collections.abc import Iterator

from ortkiln.backends.codegen.mlir import object_attribute
from ortkiln.backends.iree.commands import loader
from ortkiln.graph.ops import ExternCall


class CodeObjects:
    def __init__(self) -> None:
        self._names: dict[tuple[bytes, str, str], str] = {}  # by the object, the kernel and how it is launched

    def add(self, call: ExternCall, inputs: int) -> str:
        """The name by which the host loads the kernel."""
        bindings = ["#hal.pipeline.binding<storage_buffer, ReadOnly>"] * inputs
        bindings += ["#hal.pipeline.binding<storage_buffer>"] * len(call.outputs)
        launch = (
            f"layout(#hal.pipeline.layout<constants = {len(call.constants)}, bindings = [{', '.join(bindings)}]>) "
            f"<workgroup_size = [{', '.join(f'{size} : index' for size in call.workgroup_size)}]>"
        )
        return self._names.setdefault((call.code, call.name, launch), f"extern{len(self._names)}")

    def executables(self) -> Iterator[str]:
        for (code, kernel, launch), name in self._names.items():
            yield f"hal.executable private @{name} {{"
            yield f"hal.executable.variant public @gpu target(#target) objects([{object_attribute(code, '.co')}]) {{"
            yield f"hal.executable.export public @{kernel} ordinal(0) {launch} }} }}"
            yield from loader(name, "gpu", {name: kernel})
