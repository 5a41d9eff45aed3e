"""What a host without Python needs to know of a partition beside its code. native/standalone reads it."""

from __future__ import annotations

from contextlib import suppress

from ortkiln.errors import ModelError
from ortkiln.graph.encoding import Encoder, Json
from ortkiln.graph.refusals import is_final
from ortkiln.variants.kernel_objects import calls_extern
from ortkiln.variants.partition import Partition


def describe_partition(partition: Partition, encoder: Encoder) -> Json:
    from ortkiln.graph.export import detach_weights, exported_name, to_model  # It imports onnx, which loading need not.

    graph = partition.graph
    record: Json = {
        "input_types": [graph.values[name].type for name in graph.inputs],
        "output_types": [graph.values[name].type for name in graph.outputs],
        "constants": list(dict(graph.all_constants())),
    }
    guards = (variant.guard for variant in partition.variants)
    if any(is_final(guard.failures[check.failure]) for guard in guards for check in guard.checks):
        record["is_unguarded"] = True  # A program does not tell which of its guard's conditions has failed.
    if not any(map(calls_extern, graph.nodes)):
        with suppress(ModelError):  # An attribute cannot be written.
            detached, weights = detach_weights(graph)
            record |= {
                "model": encoder.buffer(to_model(detached, weights).SerializeToString()),
                "names": [exported_name(name) for name in (*graph.inputs, *graph.outputs, *weights)],
                "weights": [encoder.tensor(tensor) for tensor in weights.values()],
            }
    return record
