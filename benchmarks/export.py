"""Exports PyTorch models to ONNX. Needs the `export` dependency group."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.feeds import Feeds
from benchmarks.networks import NETWORKS

OPSET = 18

Forward = Callable[..., dict[str, Any]]
Axes = Mapping[str, Mapping[int, str]]

BATCH = {0: "batch"}
TOKENS = {0: "batch", 1: "sequence"}


class _Named(torch.nn.Module):
    """Presents a model as a function from a list of named tensors to a tuple of them."""

    def __init__(self, model: Any, forward: Forward, names: list[str]) -> None:
        super().__init__()
        self.model, self.function, self.names = model, forward, names

    def outputs(self, tensors: list[Any]) -> dict[str, Any]:
        return self.function(self.model, **dict(zip(self.names, tensors, strict=True)))

    def forward(self, tensors: list[Any]) -> tuple[Any, ...]:
        return tuple(self.outputs(tensors).values())


def export(model: Any, forward: Forward, example: Feeds, axes: Axes, path: Path, **settings: Any) -> None:
    """Writes `forward(model, **example)` to `path`. A dynamic axis must be longer than 1 in the example."""
    module = _Named(model, forward, list(example)).eval()
    tensors = [torch.from_numpy(array) for array in example.values()]
    with torch.no_grad():
        torch.onnx.export(
            module,
            (tensors,),
            path,
            input_names=list(example),
            output_names=list(module.outputs(tensors)),
            dynamic_shapes=([dict(axes.get(name, {})) for name in example],) if axes else None,
            external_data=False,
            **{"opset_version": OPSET, **settings},
        )


def returning(*names: str) -> Forward:
    def forward(model: Any, **inputs: Any) -> dict[str, Any]:
        outputs = model(**inputs)
        return {name: outputs[name] for name in names}

    return forward


def image_classifier(repo: str, example: Feeds, path: Path) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained(repo)
    export(model, returning("logits"), example, {"pixel_values": BATCH}, path)


def seeded(network: str, example: Feeds, path: Path) -> None:
    """Through TorchScript at opset 17, as most deployed files were. The other exporter makes the pretrained ones."""
    torch.manual_seed(0)
    model, tensors = NETWORKS[network](), tuple(torch.from_numpy(array) for array in example.values())
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
        if isinstance(module, torch.nn.BatchNorm2d | torch.nn.InstanceNorm2d | torch.nn.GroupNorm | torch.nn.LayerNorm):
            # Training leaves no scale at 1 and no bias at 0, and an engine could skip those.
            torch.nn.init.normal_(module.weight, 1, 0.1)
            torch.nn.init.normal_(module.bias, 0, 0.1)
    axes = dict.fromkeys(example, BATCH) | ({"frames": TOKENS} if "frames" in example else {})
    with torch.no_grad():
        model.train()(*tensors)  # measures the batch statistics, or activations would fade to nothing
        torch.onnx.export(
            model.eval(),
            tensors,
            str(path),
            input_names=list(example),
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


def image_encoder(repo: str, example: Feeds, path: Path) -> None:
    model = transformers.AutoModel.from_pretrained(repo)
    export(model, returning("last_hidden_state"), example, {"pixel_values": BATCH}, path)


def detector(repo: str, example: Feeds, path: Path) -> None:
    model = transformers.AutoModelForObjectDetection.from_pretrained(repo)
    export(model, returning("logits", "pred_boxes"), example, {"pixel_values": BATCH}, path)


def whisper_encoder(repo: str, example: Feeds, path: Path) -> None:
    model = transformers.WhisperModel.from_pretrained(repo).encoder
    export(model, returning("last_hidden_state"), example, {"input_features": BATCH}, path)


def speech_recognizer(repo: str, example: Feeds, path: Path) -> None:
    model = transformers.AutoModelForCTC.from_pretrained(repo)
    export(model, returning("logits"), example, {"input_values": {0: "batch", 1: "samples"}}, path)


def text_encoder(repo: str, example: Feeds, path: Path) -> None:
    model = transformers.AutoModel.from_pretrained(repo)
    export(model, returning("last_hidden_state"), example, dict.fromkeys(example, TOKENS), path)


def encoder_decoder(repo: str, example: Feeds, path: Path) -> None:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(repo, use_cache=False)
    axes = {"input_ids": TOKENS, "attention_mask": TOKENS, "decoder_input_ids": {0: "batch", 1: "decoded"}}
    export(model, returning("logits"), example, axes, path)


def cached_decoder(repo: str, example: Feeds, path: Path) -> None:
    def forward(model: Any, input_ids: Any, attention_mask: Any, position_ids: Any, **past: Any) -> dict[str, Any]:
        cache = transformers.DynamicCache()
        for index in range(len(past) // 2):
            cache.update(past[f"past_key_values.{index}.key"], past[f"past_key_values.{index}.value"], index)
        result = model(input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache)
        outputs = {"logits": result.logits}
        for index, layer in enumerate(cache.layers):
            outputs |= {f"present.{index}.key": layer.keys, f"present.{index}.value": layer.values}
        return outputs

    axes = {name: {0: "batch", 2: "past_sequence"} for name in example}
    axes |= {"input_ids": TOKENS, "position_ids": TOKENS, "attention_mask": {0: "batch", 1: "total_sequence"}}
    export(transformers.AutoModelForCausalLM.from_pretrained(repo), forward, example, axes, path)


def int4_decoder(repo: str, example: Feeds, path: Path) -> None:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", repo, "-p", "int4", "-e", "cpu"]
    with tempfile.TemporaryDirectory() as downloads:
        command = [*builder, "-o", str(path.parent), "-c", downloads, "--extra_options", "hf_token=false"]
        subprocess.run(command, check=True)
