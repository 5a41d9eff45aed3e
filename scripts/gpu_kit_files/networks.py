"""The kit's architectures. As a program, it exports one: `networks.py NAME FILE`.

Each large weight repeats one random block, so models compress to almost nothing, and PyTorch can make the same weights
on the other machine. The block's length is prime, so that a matrix's rows differ.
"""

import sys
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_PERIOD = 4093


class Network(NamedTuple):
    architecture: str  # a class of transformers
    config: dict[str, Any]
    output: str
    shapes: tuple[tuple[int, ...], ...]  # of the input, the smallest first: two axes for tokens, four for images


def _transformer(width: int, inner: int, heads: int, layers: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
    return sizes | {"num_hidden_layers": layers, **others}


_IMAGES = (1, 3, 224, 224), (32, 3, 224, 224)
NETWORKS = {
    "minilm": Network("BertModel", _transformer(384, 1536, 12, 6), "last_hidden_state", ((1, 128), (64, 128))),
    # 8 of the 30 layers of SmolLM2-135M, reading a prompt.
    "llama": Network(
        "LlamaModel",
        _transformer(576, 1536, 9, 8, num_key_value_heads=3, vocab_size=49152, use_cache=False),
        "last_hidden_state",
        ((1, 64), (4, 1024)),
    ),
    "vit-small": Network(
        "ViTForImageClassification", _transformer(384, 1536, 6, 12, num_labels=1000), "logits", _IMAGES
    ),
    "resnet50": Network("ResNetForImageClassification", {"num_labels": 1000}, "logits", _IMAGES),
    "mobilenet-v2": Network(
        "MobileNetV2ForImageClassification", {"num_labels": 1000, "tf_padding": False}, "logits", _IMAGES
    ),
}


def make_inputs(shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    if len(shape) == 2:
        return {"input_ids": rng.integers(1, 30000, shape)}
    return {"pixel_values": rng.standard_normal(shape, np.float32)}


def seeded_weight(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Scaled so that activations neither fade nor overflow float16."""
    block = np.roll(np.random.RandomState(0).standard_normal(_PERIOD), zlib.crc32(name.encode()))
    if len(shape) == 1:
        block = name.endswith("weight") + block / 10
    else:
        block = block * np.sqrt((2 if len(shape) == 4 else 1) / np.prod(shape[1:]))
    return np.resize(block.astype(np.float32), shape)


def make_module(name: str) -> Any:
    import torch
    import transformers

    architecture = getattr(transformers, NETWORKS[name].architecture)
    module = architecture(architecture.config_class(**NETWORKS[name].config)).eval().requires_grad_(False)
    for key, parameter in module.named_parameters():
        parameter.copy_(torch.from_numpy(seeded_weight(key, tuple(parameter.shape))))
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # It is folded into a filter, which must stay periodic.
            layer.weight.fill_(0.9)
    return module


def export_network(name: str, path: Path) -> None:
    from benchmarks.export import BATCH, TOKENS, export, returning

    example = make_inputs((2, *NETWORKS[name].shapes[0][1:]))
    axes = {key: TOKENS if array.ndim == 2 else BATCH for key, array in example.items()}
    export(make_module(name), returning(NETWORKS[name].output), example, axes, path)


if __name__ == "__main__":
    export_network(sys.argv[1], Path(sys.argv[2]))
