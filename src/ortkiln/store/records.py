"""A partition's programs as stored data, which runs without being traced or compiled again."""

from __future__ import annotations

from collections.abc import Sequence

from ortkiln.backends.interface import Backend, StoredProgram
from ortkiln.dim_specs import SizeRange
from ortkiln.graph import dims
from ortkiln.graph.core import Failure
from ortkiln.graph.encoding import Decoder, Encoder, Json
from ortkiln.graph.ops import SizeCheck
from ortkiln.steps.guard import Guard
from ortkiln.variants.variant import Variant


def encode_variants(variants: Sequence[Variant], encoder: Encoder) -> list[Json]:
    """Empty if their back end stores no code."""
    records = []
    for variant in variants:
        if (code := variant.compiled.code) is None:
            return []
        records.append(
            {
                "guard": _encode_guard(variant.guard, encoder),
                "module": encoder.buffer(code.module),
                "weights": encoder.constants(code.weights),
                "layout": code.layout,
                "fusions": variant.fusions,
            }
        )
    return records


def decode_variants(records: Sequence[Json], decoder: Decoder, backend: Backend) -> tuple[Variant, ...]:
    def decode(record: Json) -> Variant:
        module, weights = bytes(decoder.buffers[record["module"]]), decoder.constants(record["weights"])
        compiled = backend.restore(StoredProgram(module, weights, record["layout"]))
        return Variant(_decode_guard(record["guard"], decoder), compiled, tuple(record["fusions"]))

    return tuple(map(decode, records))


def _encode_guard(guard: Guard, encoder: Encoder) -> Json:
    def encode_failure(failure: Failure) -> Json:
        values = [{"shape": encoder.shape(v)} if isinstance(v, tuple) else encoder.dim(v) for v in failure.values]
        return [failure.origin, failure.message, values, failure.assumed]

    return {
        "symbols": encoder.shape(atom.dim for atom in guard.symbols),
        "input_shapes": [encoder.shape(shape) for shape in guard.input_shapes],
        "ranges": [[*place, *sizes] for place, sizes in guard.ranges.items()],
        "checks": [[encoder.dim(check.condition), check.failure] for check in guard.checks],
        "failures": [encode_failure(failure) for failure in guard.failures],
        "may_be_wrong": guard.may_be_wrong,
        "in_place": [[position, encoder.shape(shape)] for position, shape in guard.in_place.items()],
    }


def _decode_guard(record: Json, decoder: Decoder) -> Guard:
    def decode_failure(origin: str, message: str, values: Json, assumed: bool) -> Failure:
        sizes = tuple(decoder.shape(v["shape"]) if isinstance(v, dict) else decoder.dim(v) for v in values)
        return Failure(origin, message, sizes, assumed)

    return Guard(
        symbols=[atom for size in decoder.shape(record["symbols"]) for atom in dims.atoms_of(size)],
        input_shapes=[decoder.shape(shape) for shape in record["input_shapes"]],
        ranges={(value, axis): SizeRange(*sizes) for value, axis, *sizes in record["ranges"]},
        checks=[SizeCheck(decoder.dim(condition), failure) for condition, failure in record["checks"]],
        failures=[decode_failure(*failure) for failure in record["failures"]],
        may_be_wrong=record["may_be_wrong"],
        in_place={position: decoder.shape(shape) for position, shape in record["in_place"]},
    )
