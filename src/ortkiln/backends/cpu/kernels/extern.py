"""Calls a user's C function once for each of its workgroups. See docs/guides/extern-kernels.md."""

from __future__ import annotations

from typing import NamedTuple

from ortkiln.backends.codegen.memory import Memref
from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.cpu.kernels.subnormals import subnormal_mode
from ortkiln.graph import dims
from ortkiln.graph.core import I32, U8
from ortkiln.graph.dims import Dim
from ortkiln.graph.ops import ExternCall

_COST = 2**20  # It is unknown, so two workgroups count as enough for two workers.


class Import(NamedTuple):
    """What an executable needs to call a function of an object file."""

    declaration: str
    code: bytes


def call_function(k: CpuKernel, call: ExternCall, buffers: int) -> Import:
    """Every argument is an int64: the 64-bit ABIs pass pointers and sign-extended int32 values as they do those."""
    code = k.code

    def number(dim: Dim) -> Value:
        return code.constant(dim) if isinstance(dim, int) else k.argument(dim)

    def address(memory: Memref) -> Value:
        return code.pure(f"llvm.ptrtoint {memory.pointer} : {memory.pointer.type} to i64")

    workgroup = Memref.on_stack(code, I32, 9)
    pointers = [address(k.buffer(position, U8)) for position in range(buffers)]
    arguments = [*pointers, *map(number, call.constants), address(workgroup)]
    signature = f"({', '.join(argument.type for argument in arguments)}) -> ()"
    x, y, z = map(number, call.workgroup_count)
    total = dims.product(call.workgroup_count)
    code.known[total] = number(total)

    def run(index: Value) -> None:
        row = index / x
        fields = [index - row * x, row - row / y * y, row / y, x, y, z, *map(code.constant, call.workgroup_size)]
        for position, field in enumerate(fields):
            workgroup.store(field, position)
        code.emit(f"llvm.call @{call.name}({', '.join(map(str, arguments))}) : {signature}")

    with subnormal_mode(code, k.target.architecture, flush=False):
        code.loop(*k.share(total, _COST), 1, run)
    return Import(f"llvm.func @{call.name}{signature} attributes {{hal.import.static}}", call.code)
