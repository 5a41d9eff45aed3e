"""Tells which back end a compiled model was made for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ortkiln.engines.names import is_library, name_of_provider
from ortkiln.models.wire import Message, context_attributes

OUR_SOURCE = "ortkiln"  # in our provider's EPContext nodes
_KEY = "ortkiln.backend"  # in the model's metadata, since not every provider leaves EPContext nodes


@dataclass(frozen=True)
class Origin:
    backend: str | None  # None if its EPContext nodes do not say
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
    backend = recorded[-1] if recorded else _made_for(contexts[0])
    # A model must never choose a library to load.
    return Origin(backend if backend and not is_library(backend) else None, len(contexts) == len(nodes))


def _made_for(context: dict[str, Message]) -> str:
    source, hardware = (context[key].text("s") if key in context else "" for key in ("source", "hardware_architecture"))
    return hardware.partition(" ")[0] if source == OUR_SOURCE else name_of_provider(source)
