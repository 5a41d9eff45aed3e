"""Tells which back end a compiled model was made for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ortkiln.models.wire import Message, context_attributes

OUR_SOURCE = "ortkiln"  # in our provider's EPContext nodes
_KEY = "ortkiln.backend"  # in the model's metadata, since not every provider leaves EPContext nodes


@dataclass(frozen=True)
class Origin:
    backend: str  # empty, unless ortkiln recorded it
    provider: str  # the `source` of its first EPContext node, if that is another's
    whole: bool  # whether every node is an EPContext node


def record_backend(path: Path, backend: str) -> None:
    import onnx

    with path.open("ab") as file:  # Protobuf merges messages that follow one another.
        file.write(onnx.ModelProto(metadata_props=[{"key": _KEY, "value": backend}]).SerializeToString())


def read_origin(model: Message) -> Origin | None:
    """None for a model that is not compiled."""
    nodes = [context_attributes(node) for node in model.all("graph", "node")]
    contexts = [attributes for attributes in nodes if attributes is not None]
    recorded = [entry.text("value") for entry in model.all("metadata_props") if entry.text("key") == _KEY]
    if not (contexts or recorded):
        return None
    first = contexts[0] if contexts else {}
    source, hardware = (first[key].text("s") if key in first else "" for key in ("source", "hardware_architecture"))
    if source == OUR_SOURCE:
        source, recorded = "", recorded or [hardware.partition(" ")[0]]
    return Origin(recorded[-1] if recorded else "", source, len(contexts) == len(nodes))
