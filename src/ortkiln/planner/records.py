"""A partition's programs as stored data, which runs without being traced or compiled again."""

from __future__ import annotations

from ortkiln.backends.interface import Backend, Code
from ortkiln.dim_specs import SizeRange
from ortkiln.graph import dims
from ortkiln.graph.core import Check, Failure
from ortkiln.graph.encoding import Decoder, Encoder, Json
from ortkiln.planner.contract import Contract
from ortkiln.planner.partition import Partition
from ortkiln.planner.variant import Variant


def encode_partition(partition: Partition, encoder: Encoder) -> Json:
    """Its variants are null if their back end stores no code."""
    graph, variants = encoder.graph(partition.graph), []
    for variant in partition.variants:
        if (code := variant.compiled.code) is None:
            return {"graph": graph, "variants": None}
        variants.append(
            {
                "contract": _encode_contract(variant.contract, encoder),
                "module": encoder.buffer(code.module),
                "weights": encoder.constants(code.weights),
                "layout": code.layout,
                "fusions": variant.fusions,
            }
        )
    return {"graph": graph, "variants": variants}


def decode_partition(record: Json, decoder: Decoder, backend: Backend) -> Partition:
    def decode(variant: Json) -> Variant:
        module, weights = bytes(decoder.buffers[variant["module"]]), decoder.constants(variant["weights"])
        compiled = backend.restore(Code(module, weights, variant["layout"]))
        return Variant(_decode_contract(variant["contract"], decoder), compiled, tuple(variant["fusions"]))

    return Partition(decoder.graph(record["graph"]), tuple(map(decode, record["variants"])))


def _encode_contract(contract: Contract, encoder: Encoder) -> Json:
    def encode_failure(failure: Failure) -> Json:
        values = [{"shape": encoder.shape(v)} if isinstance(v, tuple) else encoder.dim(v) for v in failure.values]
        return [failure.origin, failure.message, values, failure.assumed]

    return {
        "symbols": encoder.shape(atom.dim for atom in contract.symbols),
        "input_shapes": [encoder.shape(shape) for shape in contract.input_shapes],
        "ranges": [[*place, *sizes] for place, sizes in contract.ranges.items()],
        "checks": [[encoder.dim(check.condition), check.failure] for check in contract.checks],
        "failures": [encode_failure(failure) for failure in contract.failures],
        "may_be_wrong": contract.may_be_wrong,
        "in_place": [[position, encoder.shape(shape)] for position, shape in contract.in_place.items()],
    }


def _decode_contract(record: Json, decoder: Decoder) -> Contract:
    def decode_failure(origin: str, message: str, values: Json, assumed: bool) -> Failure:
        sizes = tuple(decoder.shape(v["shape"]) if isinstance(v, dict) else decoder.dim(v) for v in values)
        return Failure(origin, message, sizes, assumed)

    return Contract(
        symbols=[atom for size in decoder.shape(record["symbols"]) for atom in dims.atoms_of(size)],
        input_shapes=[decoder.shape(shape) for shape in record["input_shapes"]],
        ranges={(value, axis): SizeRange(*sizes) for value, axis, *sizes in record["ranges"]},
        checks=[Check(decoder.dim(condition), failure) for condition, failure in record["checks"]],
        failures=[decode_failure(*failure) for failure in record["failures"]],
        may_be_wrong=record["may_be_wrong"],
        in_place={position: decoder.shape(shape) for position, shape in record["in_place"]},
    )
