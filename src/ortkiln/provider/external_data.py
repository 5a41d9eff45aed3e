"""Maps the external weights that a body reads from an outer graph, which ONNX Runtime fails to load for it."""

from __future__ import annotations

import math
import mmap
import os
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from ortkiln.artifacts.files import find_inside
from ortkiln.graph.source import TensorData, ValueInfo
from ortkiln.native import Pointer
from ortkiln.provider.api import api, decode_path, get

# Each mapping holds a file descriptor, and weights at one address are packed once.
_mappings: WeakValueDictionary[tuple[int, ...], mmap.mmap] = WeakValueDictionary()


def map_external(value: Pointer, declared: ValueInfo, model: Path) -> TensorData | None:
    """The contents of an OrtValueInfo. None unless they lie, as declared, in a file within the model's folder."""
    if not (info := get("void*", api.ValueInfo_GetExternalInitializerInfo, value)):
        return None
    name = decode_path(api.ExternalInitializerInfo_GetFilePath(info))
    offset, length = api.ExternalInitializerInfo_GetFileOffset(info), api.ExternalInitializerInfo_GetByteSize(info)
    api.ReleaseExternalInitializerInfo(info)

    type, shape = declared.type, tuple(size for size in declared.shape or () if isinstance(size, int))
    if type is None or type.storage.hasobject or shape != declared.shape:
        return None
    stored = type.stored_shape(shape)
    if length not in (0, math.prod(stored) * type.storage.itemsize):  # The length is optional.
        return None
    try:
        # A Hugging Face cache links the model and its data into one store.
        path = find_inside(model.absolute().parent, name, "the model's folder", model.resolve().parent)
        array = np.frombuffer(_map_file(path), type.storage, math.prod(stored), offset)
    except (ValueError, OSError):
        return None
    return TensorData(type, shape, array.reshape(stored))


def _map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        if (mapping := _mappings.get(key)) is None:
            mapping = _mappings[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return mapping
