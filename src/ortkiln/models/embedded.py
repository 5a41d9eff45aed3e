"""Hands the archive inside a compiled model straight to our provider.

ONNX Runtime would parse it and copy it several times over, which takes longer than all the rest of a start.
"""

from __future__ import annotations

import mmap
from contextlib import suppress
from pathlib import Path

from ortkiln.models.model import Model
from ortkiln.models.origin import OUR_SOURCE
from ortkiln.models.wire import Message, context_attributes, open_model


def detach_archives(model: Model) -> tuple[Path | bytes, dict[str, memoryview]]:
    """What ONNX Runtime is to load, and the archives that were taken out of it, by their nodes' `notes`."""
    if model.origin and not model.named_files:  # Those are found from the model's path, which bytes lack.
        with suppress(OSError, ValueError):  # ONNX Runtime then says what is wrong.
            message = open_model(model.source)
            archives = dict(filter(None, map(_archive, message.all("graph", "node"))))
            if 2 * sum(map(len, archives.values())) > len(message.data):  # Otherwise the rest costs more to copy.
                rest = message.replacing("graph", lambda graph: graph.replacing("node", _without_archive))
                return rest, {notes: _aligned(archive) for notes, archive in archives.items()}
    return model.source, {}


def _archive(node: Message) -> tuple[str, memoryview] | None:
    attributes = context_attributes(node) or {}
    if {"source", "notes", "ep_cache_context"} <= attributes.keys() and attributes["source"].text("s") == OUR_SOURCE:
        for content in attributes["ep_cache_context"].all("s"):
            return (attributes["notes"].text("s"), content.data) if content.data else None
    return None


def _without_archive(node: Message) -> bytes | memoryview:
    def emptied(attribute: Message) -> bytes | memoryview:
        is_archive = attribute.text("name") == "ep_cache_context"
        return attribute.replacing("s", lambda content: b"") if is_archive else attribute.data

    return node.replacing("attribute", emptied) if _archive(node) else node.data


def _aligned(content: memoryview) -> memoryview:
    """Kernels read some weights where they lie."""
    pages = memoryview(mmap.mmap(-1, len(content), access=mmap.ACCESS_COPY))
    pages[:] = content
    return pages
