"""The pretrained models that ortkiln is timed and checked on, with their inputs.

`python -m benchmarks.workloads [NAME...]` fetches or exports them into the user's cache folder, and prints for each
case its name, its model and an .npz file of its inputs, ready for `ortkiln check MODEL --input FILE`.
"""

from __future__ import annotations

import argparse
import importlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download

from benchmarks import feeds
from benchmarks.feeds import Feeds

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
    """A PyTorch model on the Hugging Face Hub, exported on first use."""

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
class Workload:
    source: Published | Exported
    cases: Mapping[str, Callable[[], Feeds]]
    unquantized: Published | None = None  # dynamic quantization is chaotic, so errors are measured from this model


def _vision(repo: str, exporter: str, size: int = 224) -> Workload:
    source = Exported(repo, exporter, partial(feeds.images, 2, size))
    return Workload(source, {f"1x3x{size}x{size}": partial(feeds.images, 1, size)})


def _decoder(source: Exported, step: Callable[[int, int, int], Feeds], length: int) -> Workload:
    prefill, decode = partial(step, 1, length, 0), partial(feeds.after_prefill, source.path, step, length)
    return Workload(source, {f"prefill-{length}": prefill, f"decode-after-{length}": decode})


_MINILM = Published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
_smollm_step = partial(feeds.decoder_step, layers=30, heads=3, positions=False)
_gpt2_step = partial(feeds.decoder_step, layers=6, heads=12, positions=True)
_untyped_sentences = partial(feeds.sentences, token_types=False)

TIMED = {
    "minilm": Workload(
        _MINILM, {f"{b}x{n}": partial(feeds.sentences, b, n) for b, n in [(1, 16), (1, 128), (1, 512), (8, 37)]}
    ),
    "minilm-int8": Workload(
        Published(_MINILM.repo, "onnx/model_quantized.onnx"), {"1x128": partial(feeds.sentences, 1, 128)}, _MINILM
    ),
    "resnet50": _vision("microsoft/resnet-50", "image_classifier"),
    "dinov2": _vision("facebook/dinov2-small", "image_encoder"),
    "whisper-encoder": Workload(
        Exported("openai/whisper-tiny", "whisper_encoder", partial(feeds.spectrograms, 2)),
        {"1x80x3000": partial(feeds.spectrograms, 1)},
    ),
    "piper": Workload(
        Published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        {"100-phonemes": partial(feeds.phonemes, 100)},
    ),
    "smollm-int4": _decoder(Exported("HuggingFaceTB/SmolLM2-135M-Instruct", "int4_decoder"), _smollm_step, 128),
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
    "distilbert": Workload(
        Exported("distilbert/distilbert-base-uncased", "text_encoder", partial(_untyped_sentences, 2, 9)),
        {"4x45": partial(_untyped_sentences, 4, 45)},
    ),
    "resnet18": _vision("microsoft/resnet-18", "image_classifier"),
    "vit-base": _vision("google/vit-base-patch16-224", "image_classifier"),
}

WORKLOADS = TIMED | CHECKED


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
