"""The pretrained models that ortkiln is timed and checked on, with their inputs.

`python -m benchmarks.workloads [NAME...]` fetches or exports them into the user's cache folder, and prints for each
case its name, its model and an .npz file of its inputs, ready for `ortkiln check MODEL --input FILE`.
"""

from __future__ import annotations

import argparse
import importlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download

from benchmarks import feeds
from benchmarks.feeds import Feeds
from ortkiln.models.model import Model

CACHE = platformdirs.user_cache_path("ortkiln-workloads")


@dataclass(frozen=True)
class Published:
    """An ONNX file on the Hugging Face Hub."""

    repo: str
    file: str

    def path(self) -> Path:
        return Path(hf_hub_download(self.repo, self.file))


@dataclass(frozen=True)
class Exported:
    """A PyTorch model on the Hugging Face Hub, or one that the exporter makes up, exported on first use."""

    repo: str
    exporter: str  # a function of benchmarks.export, by name because importing that module needs PyTorch
    example: Callable[[], Feeds] = dict

    def path(self) -> Path:
        folder = CACHE / self.repo.replace("/", "--")
        if not folder.exists():
            export = getattr(importlib.import_module("benchmarks.export"), self.exporter)
            CACHE.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                staged = Path(scratch, "model")
                staged.mkdir()
                export(self.repo, self.example(), staged / "model.onnx")
                staged.rename(folder)
        return folder / "model.onnx"


@dataclass(frozen=True)
class Growth:
    """An axis to make ten times as long."""

    feeds: Callable[[int], Feeds]
    size: int
    arithmetic: float = 10  # how many times as many multiplications that takes


@dataclass(frozen=True)
class Workload:
    source: Published | Exported
    cases: Mapping[str, Callable[[], Feeds]]  # the first stands for the workload in means and at start-up
    # Rounding activations is chaotic, so errors are measured from the model that this gives.
    unquantized: Callable[[Model], Model] | None = None
    growth: Mapping[str, Growth] = field(default_factory=dict)
    bf16: bool = False  # whether it is also timed at that precision

    @property
    def main_case(self) -> str:
        return next(iter(self.cases))


def _vision(repo: str, exporter: str, size: int = 224) -> Workload:
    source = Exported(repo, exporter, partial(feeds.images, 2, size))
    return Workload(source, {f"1x3x{size}x{size}": partial(feeds.images, 1, size)})


def _decoder(source: Exported, step: Callable[[int, int, int], Feeds], length: int) -> Workload:
    prefill, decode = partial(step, 1, length, 0), partial(feeds.after_prefill, source.path, step, length)
    return Workload(source, {f"prefill-{length}": prefill, f"decode-after-{length}": decode})


def _sequence(make_feeds: Callable[[int], Feeds], size: int, per_token: int, per_pair: int) -> Growth:
    """For a transformer with so many multiplications for each token, and in attention for each pair of tokens."""
    return Growth(make_feeds, size, 10 * (per_token + 10 * size * per_pair) / (per_token + size * per_pair))


def _with_float_activations(model: Model) -> Model:
    """The same 4-bit weights, multiplied in float32."""
    proto = model.with_weights()
    for attribute in (attribute for node in proto.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return Model(proto.SerializeToString())


_MINILM = Published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
_smollm_step = partial(feeds.decoder_step, layers=30, heads=3, positions=False)
_gpt2_step = partial(feeds.decoder_step, layers=6, heads=12, positions=True)
_untyped_sentences = partial(feeds.sentences, token_types=False)
_MORE_SENTENCES = {"batch": Growth(partial(feeds.sentences, length=128), 1)}
_MORE_IMAGES = {"batch": Growth(feeds.images, 1)}

TIMED = {
    "minilm": Workload(
        _MINILM,
        {f"{b}x{n}": partial(feeds.sentences, b, n) for b, n in [(1, 128), (1, 16), (1, 512), (8, 37)]},
        growth=_MORE_SENTENCES | {"sequence": _sequence(partial(feeds.sentences, 1), 50, 12 * 384**2, 2 * 384)},
        bf16=True,
    ),
    "minilm-int8": Workload(
        Published(_MINILM.repo, "onnx/model_quantized.onnx"),
        {"1x128": partial(feeds.sentences, 1, 128)},
        unquantized=lambda _: Model(_MINILM.path()),
        growth=_MORE_SENTENCES,
    ),
    "resnet50": replace(_vision("microsoft/resnet-50", "image_classifier"), growth=_MORE_IMAGES, bf16=True),
    "dinov2": replace(_vision("facebook/dinov2-small", "image_encoder"), growth=_MORE_IMAGES, bf16=True),
    "whisper-encoder": Workload(
        Exported("openai/whisper-tiny", "whisper_encoder", partial(feeds.spectrograms, 2)),
        {"1x80x3000": partial(feeds.spectrograms, 1)},
        growth={"batch": Growth(feeds.spectrograms, 1)},
        bf16=True,
    ),
    "piper": Workload(
        Published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        {"100-phonemes": partial(feeds.phonemes, 100)},
        growth={"phonemes": Growth(feeds.phonemes, 50)},
    ),
    "smollm-int4": replace(
        _decoder(Exported("HuggingFaceTB/SmolLM2-135M-Instruct", "int4_decoder"), _smollm_step, 128),
        unquantized=_with_float_activations,
        growth={"prefill": _sequence(partial(_smollm_step, 1, past=0), 32, 135_000_000, 30 * 576)},
    ),
}
FLOAT32 = [name for name, workload in TIMED.items() if not workload.unquantized]

# They show whether the gains carry over, so no kernel may be tuned on them.
UNTUNED = {
    "resnet18": _vision("microsoft/resnet-18", "image_classifier"),
    "vit-base": _vision("google/vit-base-patch16-224", "image_classifier"),
    "distilbert": Workload(
        Exported("distilbert/distilbert-base-uncased", "text_encoder", partial(_untyped_sentences, 2, 9)),
        {"4x45": partial(_untyped_sentences, 4, 45)},
    ),
    "mobilenet-v2": _vision("random/mobilenet-v2", "random_mobilenet"),
}

# Other families, for `ortkiln check`.
CHECKED = {
    "distilgpt2": _decoder(
        Exported("distilbert/distilgpt2", "cached_decoder", partial(_gpt2_step, 2, 3, 5)), _gpt2_step, 32
    ),
    "t5-small": Workload(
        Exported("google-t5/t5-small", "encoder_decoder", partial(feeds.translation, 2, 9, 5)),
        {"2x24-to-11": partial(feeds.translation, 2, 24, 11)},
    ),
    "detr": _vision("facebook/detr-resnet-50", "detector", 480),
    "wav2vec2": Workload(
        Exported("facebook/wav2vec2-base-960h", "speech_recognizer", partial(feeds.waveforms, 2, 1)),
        {"3-seconds": partial(feeds.waveforms, 1, 3)},
    ),
}

WORKLOADS = TIMED | UNTUNED | CHECKED


def workload_name(text: str) -> str:
    """An argparse type, since `choices` rejects an empty list of positional arguments before Python 3.12."""
    if text not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"unknown workload {text!r}; choose from {', '.join(WORKLOADS)}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workloads", description=__doc__)
    parser.add_argument("names", nargs="*", type=workload_name, metavar="NAME", help=", ".join(WORKLOADS))
    CACHE.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().names or WORKLOADS:
        model = WORKLOADS[name].source.path()
        for case, make_feeds in WORKLOADS[name].cases.items():
            inputs = CACHE / f"{name}-{case}.npz"
            np.savez(inputs, allow_pickle=False, **make_feeds())
            print(f"{name}/{case}", model, inputs, flush=True)


if __name__ == "__main__":
    main()
