"""What the library's loader reads of a compiled model's code, and the programs that it gives back."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from ortkiln.artifacts.archive import OpenArchive
from ortkiln.backends.cpu.backend import CpuBackend
from ortkiln.backends.cpu.executor import ArchivedPartition
from ortkiln.backends.interface import NativeExecutable, SharedWeights, StoredProgram
from ortkiln.errors import CompileError
from ortkiln.graph import dims
from ortkiln.graph.core import Tensor
from ortkiln.graph.encoding import Encoder, Json
from ortkiln.graph.evaluate import constant_value
from ortkiln.graph.indexing import underlying
from ortkiln.graph.structure import constant_keys
from ortkiln.store.records import encode_variants
from ortkiln.variants.variant import Variant

_FEWEST_PACKED_BYTES = 2**12  # A smaller weight takes less room than the kernel that would make it.


def encode_for_loader(variants: Sequence[Variant], backend: CpuBackend, encoder: Encoder) -> Json:
    """Each variant gains the `sources` of its weights: buffers of the archive, or outputs of the `packer`."""
    records = encode_variants(variants, encoder)
    weights = [code.weights for variant in variants if records and (code := variant.compiled.code)]
    keys = [constant_keys(each) for each in weights]
    distinct = {key: weight for pair in zip(keys, weights, strict=True) for key, weight in zip(*pair, strict=True)}
    packed = {key: weight for key, weight in distinct.items() if _is_packed_at_load(weight)}
    result: Json = {"variants": records}
    sources: dict[Hashable, Json] = {}
    try:
        if packed:
            result["packer"] = _encode_packer(list(packed.values()), backend, encoder)
        sources = {key: ["packed", position] for position, key in enumerate(packed)}
    except CompileError as error:
        backend.warn(f"ortkiln stores a compiled model's weights twice, as it cannot compile their packing: {error}")
    sources |= {key: _store(weight, encoder) for key, weight in distinct.items() if key not in sources}
    for record, own in zip(records, keys, strict=True):
        record["sources"] = [sources[key] for key in own]
    return result


def _is_packed_at_load(weight: Tensor) -> bool:
    return underlying(weight).content is None and _length(weight) >= _FEWEST_PACKED_BYTES


def _length(weight: Tensor) -> int:
    return dims.static(weight.size) * weight.dtype.itemsize


def _store(weight: Tensor, encoder: Encoder) -> Json:
    return ["buffer", encoder.array(constant_value(weight))]


def _encode_packer(weights: Sequence[Tensor], backend: CpuBackend, encoder: Encoder) -> Json:
    from ortkiln.backends.cpu.packer import compile_packer  # Loading needs no kernel generators.

    code, inputs = compile_packer(weights, backend.target, backend.options, backend.warn)
    return {
        "module": encoder.buffer(code.module),
        "sources": [_store(weight, encoder) for weight in code.weights],
        "inputs": [encoder.array(array) for array in inputs],
        "outputs": [_length(weight) for weight in weights],
    }


@dataclass(frozen=True)
class ArchivedProgram:
    """A variant's program that the library loads, with all the others of its partition."""

    code: StoredProgram
    archive: OpenArchive
    target: int
    partition: str
    position: int
    cached: bool = True

    def load(self, shared: SharedWeights) -> NativeExecutable:
        loaded = shared.get(self.archive) or ArchivedPartition(self.archive, self.target, self.partition)
        shared[self.archive] = loaded
        return loaded.program(self.position, self.code, shared)


def through_loader(variants: Sequence[Variant], archive: OpenArchive, target: int, name: str) -> tuple[Variant, ...]:
    return tuple(
        replace(variant, compiled=ArchivedProgram(code, archive, target, name, position))
        for position, variant in enumerate(variants)
        if (code := variant.compiled.code)
    )
