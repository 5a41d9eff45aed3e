"""Puts into each ExternDispatch node what its rule needs from outside it, so that a partition stands alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from ortkiln.artifacts.files import find_inside
from ortkiln.graph.core import Declined, require
from ortkiln.graph.source import ElementType, SourceGraph, SourceNode, TensorData
from ortkiln.operators.extern import is_extern
from ortkiln.targets import find_target
from ortkiln.variants.settings import Settings

_MOST_BYTES = 2**26
_RELOCATABLE, _SHARED = 1, 3
# The type and the machine in an ELF header.
_ELF = {"x86_64": (_RELOCATABLE, 62), "aarch64": (_RELOCATABLE, 183), "riscv64": (_RELOCATABLE, 243)}
_AMD_ELF = (_SHARED, 224)
_AMD_BUNDLES = (b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")  # what hipcc writes, plain and compressed


def attach_objects(graph: SourceGraph, settings: Settings, *, trusted: bool = False) -> SourceGraph:
    """A node gains `declared_shapes`, and `contents`: its object's bytes, or why there are none.

    The graph of a compiled model has both already. Its objects serve only if it is `trusted`, and there are no others.
    """
    options = settings.options
    keep = trusted and not options.extern_kernel_path
    # Nodes that name one object share its memory, which a compiled model then stores once.
    read = cache(partial(_read_object, options.extern_kernel_path))

    def attach_all(graph: SourceGraph) -> SourceGraph:
        return replace(graph, nodes=tuple(attach(graph, node) if calls_extern(node) else node for node in graph.nodes))

    def attach(graph: SourceGraph, node: SourceNode) -> SourceNode:
        attributes = dict(node.map_bodies(attach_all).attributes)
        if is_extern(node):
            # A partition renames sizes, so the shapes are noted before the graph is cut.
            shapes = [graph.values[name].shape if name else None for name in (*node.inputs, *node.outputs)]
            attributes.setdefault("declared_shapes", shapes)
            try:
                attributes["contents"] = _find_object(
                    node, settings, node.attributes["contents"] if keep else None, read
                )
            except Declined as problem:
                attributes["contents"] = str(problem)
        return replace(node, attributes=attributes)

    return attach_all(graph)


def calls_extern(node: SourceNode) -> bool:
    """Whether it is an ExternDispatch node, or has one in its bodies."""
    return any(map(is_extern, node.walk()))


def _find_object(
    node: SourceNode, settings: Settings, carried: TensorData | None, read: Callable[[str], bytes]
) -> TensorData:
    backend, target = (settings.backend.identity[key] for key in ("backend", "target"))
    require(backend in ("iree-cpu", "iree-hip"), f"{backend} cannot run kernel objects; iree-cpu and iree-hip can")
    architecture = find_target(target).architecture if backend == "iree-cpu" else target
    name = str(node.attributes.get("kernel_object", "")).strip().replace("{arch}", architecture)
    code = carried.array.tobytes() if carried else read(name)

    kind = tuple(int.from_bytes(code[at : at + 2], "little") for at in (16, 18)) if code[:5] == b"\x7fELF\2" else None
    if backend == "iree-cpu":
        fits, wanted = kind == _ELF[architecture], f"an ELF object for {architecture}, as `cc -c` writes"
    else:
        fits, wanted = kind == _AMD_ELF or code.startswith(_AMD_BUNDLES), "a HIP code object"
    subject = "the object that the compiled model holds" if carried else f"its kernel_object {name!r}"
    require(fits, f"{subject} is not {wanted}")
    return carried or TensorData(ElementType.UINT8, (len(code),), np.frombuffer(code, np.uint8))


def _read_object(folder: Path | None, name: str) -> bytes:
    if folder is None:
        raise Declined(f"the option extern_kernel_path must name the folder of its kernel_object {name!r}")
    try:
        path = find_inside(folder, name, "extern_kernel_path")
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"is larger than {_MOST_BYTES // 2**20} MiB")
        return path.read_bytes()
    except ValueError as problem:
        raise Declined(f"its kernel_object {name!r} {problem}") from None
    except OSError as error:
        raise Declined(f"its kernel_object {name!r} cannot be read: {error}") from None
