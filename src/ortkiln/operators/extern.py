"""ExternDispatch, which calls a precompiled kernel. `variants/kernel_objects.py` gives a node its last attributes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ortkiln.artifacts.archive import digest
from ortkiln.graph import dims, storage
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import I32, I64, Declined, Tensor, require
from ortkiln.graph.dims import Dim, Shape
from ortkiln.graph.flow import call_extern
from ortkiln.graph.ops import ExternCall
from ortkiln.graph.source import DeclaredShape, SourceNode, TensorData
from ortkiln.operators.rule import Family, Node

lowers = Family()

_DOMAIN, _OPERATOR = "com.iree", "ExternDispatch"
_INT32_MAX = 2**31 - 1
_MOST_TENSORS, _MOST_CONSTANTS = 32, 64  # what a dispatch of IREE's can take


def is_extern(node: SourceNode) -> bool:
    return (node.domain, node.op_type) == (_DOMAIN, _OPERATOR)


@lowers(_OPERATOR, versions=(1,), domain=_DOMAIN)
def extern_dispatch(
    g: Graph,
    *operands: Tensor | None,
    kernel_name: object = "",
    kernel_object: object = "",
    workgroup_size: object = (),
    workgroup_count: object = (),
    push_constants: object = (),
    declared_shapes: Sequence[DeclaredShape | None] = (),
    contents: TensorData | str = "its kernel object has not been read",
    node: Node,
) -> list[Tensor | None]:
    """Calls a precompiled CPU or HIP kernel: see [Your own kernels](../guides/extern-kernels.md)."""
    name, source = str(kernel_name).strip(), node.source
    require(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII), f"kernel_name is {kernel_name!r}; it must name a C function")
    require(kernel_object, "it has no kernel_object")
    tensors = len(source.inputs) + len(source.outputs)
    require(tensors <= _MOST_TENSORS, f"it has {tensors} inputs and outputs; the limit is {_MOST_TENSORS}")
    require(any(source.outputs), "it has no output")
    size = _workgroup_size(workgroup_size)
    scalars = _Scalars(g, operands)
    count, constants = scalars.workgroup_count(workgroup_count), scalars.push_constants(push_constants)
    if isinstance(contents, str):
        raise Declined(contents)

    named = _named_sizes(g, operands, declared_shapes)
    outputs = {
        at: (element, _output_shape(source.outputs[at], declared_shapes[len(source.inputs) + at], named))
        for at, element in enumerate(node.output_types)
        if element
    }
    stored = tuple((storage.stored_shape(element, shape), element.storage) for element, shape in outputs.values())
    buffers = [
        storage.narrow(g, operand, element)
        for at, (operand, element) in enumerate(zip(operands, node.input_types, strict=False))
        if operand is not None and element and at not in scalars.positions
    ]
    code = contents.array.tobytes()
    results = call_extern(g, ExternCall(name, code, digest([code]), stored, constants, count, size), buffers)
    widened = {at: storage.widen(g, result, *outputs[at]) for at, result in zip(outputs, results, strict=True)}
    return [widened.get(at) for at in range(len(source.outputs))]


def _as_list(attribute: str, given: object) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        raise Declined(f"{attribute} is {given!r}; it must be a list")
    return given


def _triple(attribute: str, given: object) -> Sequence[Any]:
    items = _as_list(attribute, given)
    require(len(items) == 3, f"{attribute} has {len(items)} elements; it must have exactly 3")
    return items


def _workgroup_size(given: object) -> tuple[int, ...]:
    sizes = _triple("workgroup_size", given)
    valid = all(isinstance(size, int) and 0 < size <= _INT32_MAX for size in sizes)
    require(valid, f"workgroup_size is {sizes}; its elements must be positive integers within int32")
    return tuple(sizes)


class _Scalars:
    """Reads the numbers that a node spells as literals, or as `$N` for the value of input N."""

    def __init__(self, g: Graph, operands: Sequence[Tensor | None]) -> None:
        self._g, self._operands = g, operands
        self.positions: set[int] = set()  # of the inputs that are passed by value

    def workgroup_count(self, given: object) -> tuple[Dim, Dim, Dim]:
        x, y, z = (self._read("workgroup_count", item, 0) for item in _triple("workgroup_count", given))
        # In two steps, so that the program's 64-bit arithmetic cannot overflow.
        fits = dims.all_of(dims.at_most(x * y, _INT32_MAX), dims.at_most(x * y * z, _INT32_MAX))
        self._g.check(fits, "workgroup_count is {}, which is more than 2^31 - 1 workgroups", (x, y, z))
        return x, y, z

    def push_constants(self, given: object) -> tuple[Dim, ...]:
        items = _as_list("push_constants", given)
        require(len(items) <= _MOST_CONSTANTS, f"it has {len(items)} push_constants; the limit is {_MOST_CONSTANTS}")
        return tuple(self._read("push_constants", item, -_INT32_MAX - 1) for item in items)

    def _read(self, attribute: str, item: object, least: int) -> Dim:
        text = str(item).strip()
        valid = re.fullmatch(r"[$-]?[0-9]{1,19}", text)
        require(valid, f"{item!r} in {attribute} is not a valid integer or reference to an input, such as $1")
        value = self._input(f"{text} in {attribute}", int(text[1:])) if text[0] == "$" else int(text)
        within = dims.all_of(dims.at_most(least, value), dims.at_most(value, _INT32_MAX))
        self._g.check(within, f"{text} in {attribute} must be from {least} to {_INT32_MAX}")
        return value

    def _input(self, subject: str, position: int) -> Dim:
        count = len(self._operands)
        require(position < count, f"{subject} refers to no input: there are only {count} inputs available")
        operand = self._operands[position]
        if operand is None or operand.rank or operand.dtype not in (I32, I64):
            found = "absent" if operand is None else f"{operand.dtype} of rank {operand.rank}"
            raise Declined(f"{subject} refers to an input that is {found}; it must be an int32 or int64 scalar")
        self.positions.add(position)
        return self._g.sizes(operand)[0]


def _named_sizes(
    g: Graph, operands: Sequence[Tensor | None], declared_shapes: Sequence[DeclaredShape | None]
) -> dict[str, Dim]:
    """A kernel relies on the declared shapes to stay inside its buffers, so each run checks them."""
    named: dict[str, Dim] = {}
    for position, (operand, declared) in enumerate(zip(operands, declared_shapes, strict=False)):
        if operand is None or declared is None:
            continue
        require(operand.rank == len(declared), f"input {position} has rank {operand.rank}, not the declared one")
        for axis, (size, wanted) in enumerate(zip(operand.shape, declared, strict=True)):
            if wanted is not None:
                expected = named.setdefault(wanted, size) if isinstance(wanted, str) else wanted
                g.same_size(size, expected, f"axis {axis} of input {position} has size {{}}, but is declared as {{}}")
    return named


def _output_shape(name: str, declared: DeclaredShape | None, named: Mapping[str, Dim]) -> Shape:
    if declared is None:
        raise Declined(f"the model must declare the shape of its output {name!r}")
    shape = []
    for axis, size in enumerate(declared):
        known = isinstance(size, int) or size in named
        require(known, f"axis {axis} of its output {name!r} must be a number, or be named as an axis of its inputs is")
        shape.append(size if isinstance(size, int) else named[str(size)])
    return tuple(shape)
