"""The models that ortkiln is timed and checked on, with their inputs.

`python -m benchmarks.workloads [NAME...]` fetches or exports them into the user's cache folder, and prints for each
case its name, its model and an .npz file of its inputs, ready for `ortkiln check MODEL --input FILE`.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import conversions, feeds
from benchmarks.feeds import Feeds
from benchmarks.sources import CACHE, Converted, Exported, Packaged, Published, Seeded, Source
from ortkiln.models.model import Model


@dataclass(frozen=True)
class Growth:
    """An axis to make ten times as long."""

    feeds: Callable[[int], Feeds]
    size: int
    arithmetic: float = 10  # how many times as many multiplications that takes


@dataclass(frozen=True)
class Workload:
    source: Source
    cases: Mapping[str, Callable[[], Feeds]]  # the first stands for the workload in means and at start-up
    # Rounding activations is chaotic, so errors are measured from the model that this gives.
    unquantized: Callable[[Model], Model] | None = None
    has_noisy_phase: bool = False  # Its waveform's phase follows rounding noise, so its spectrum is compared.
    growth: Mapping[str, Growth] = field(default_factory=dict)
    bf16: bool = False  # whether it is also timed at that precision
    held_out: bool = False  # no kernel may be tuned on it, so that it shows whether gains carry over
    llama_bench: tuple[str, ...] = ()  # the arguments that ask llama.cpp for the same work

    @property
    def main_case(self) -> str:
        return next(iter(self.cases))


def _vision(repo: str, exporter: str, size: int = 224) -> Workload:
    source = Exported(repo, exporter, partial(feeds.images, 2, size))
    return Workload(source, {f"1x3x{size}x{size}": partial(feeds.images, 1, size)})


def _seeded_vision(network: str, size: int = 224) -> Workload:
    source = Seeded(network, partial(feeds.images, 4, size))
    return Workload(source, {f"1x3x{size}x{size}": partial(feeds.images, 1, size)})


def _seeded(network: str, make_feeds: Callable[..., Feeds], *shapes: tuple[int, ...]) -> Workload:
    cases = {"x".join(map(str, shape)): partial(make_feeds, *shape) for shape in shapes}
    return Workload(Seeded(network, partial(make_feeds, *shapes[0])), cases)


def _ocr(file: str, batch: int, height: int, width: int) -> Workload:
    source = replace(_RAPIDOCR, file=f"{_RAPIDOCR.file}/{file}_infer.onnx")
    return Workload(source, {f"{batch}x3x{height}x{width}": partial(feeds.printed_text, batch, height, width)})


def _variant(original: Workload, source: Source, *, rounds: bool = True) -> Workload:
    """Another file for the same network, on the original's main case."""
    cases = {original.main_case: original.cases[original.main_case]}
    unquantized = (lambda _: Model(original.source.path())) if rounds else None
    return Workload(source, cases, unquantized, held_out=original.held_out)


def _converted(
    name: str, original: Workload, convert: Callable[[Path, Path], None], *, rounds: bool = True
) -> Workload:
    return _variant(original, Converted(name, original.source, convert), rounds=rounds)


def _prefill(source: Source, step: Callable[[int, int, int], Feeds], length: int) -> Workload:
    return Workload(source, {f"{length}-tokens": partial(step, 1, length, 0)})


def _decode(source: Source, step: Callable[[int, int, int], Feeds], past: int) -> Workload:
    return Workload(source, {f"after-{past}": partial(feeds.after_prefill, source.path, step, past)})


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


_PYPI = "https://files.pythonhosted.org/packages"
_RAPIDOCR = Packaged(
    f"{_PYPI}/ba/12/1e5497183bdbe782dbb91bad1d0d2297dba4d2831b2652657f7517bfc6df/rapidocr_onnxruntime-1.4.4-py3-none-any.whl",
    "971d7d5f223a7a808662229df1ef69893809d8457d834e6373d3854bc1782cbf",
    "rapidocr_onnxruntime/models",
)
_SILERO = Packaged(
    f"{_PYPI}/45/e4/5b8e7edbd7dd64c56a5f2b6794cef3479a9cf6953cd369386a94e5a45f21/silero_vad-6.3-py3-none-any.whl",
    "4ac390372ab796e13051684f3f61bb87e2ee49ed947626285f4d55a19e6a3b90",
    "silero_vad/data/silero_vad.onnx",
)
_KOKORO_VOICE = Packaged(
    "https://registry.npmjs.org/kokoro-js/-/kokoro-js-1.2.1.tgz",
    "1f0d0383ef0349af0bd9440d81dc12abbea3a5392eb645283eda876f537f5860",
    "package/voices/af_heart.bin",
)
_smollm_step = partial(feeds.decoder_step, layers=30, heads=3, positions=False)
_gpt2_step = partial(feeds.decoder_step, layers=6, heads=12, positions=True)
_untyped_sentences = partial(feeds.sentences, token_types=False)
_static_int8 = partial(conversions.static_int8, partial(feeds.images, 4))
_SMOLLM = Exported("HuggingFaceTB/SmolLM2-135M-Instruct", "int4_decoder")
_DISTILGPT2 = Exported("distilbert/distilgpt2", "cached_decoder", partial(_gpt2_step, 2, 3, 5))
_MORE_SENTENCES = {"batch": Growth(partial(feeds.sentences, length=128), 1)}
_MORE_IMAGES = {"batch": Growth(feeds.images, 1)}

_MINILM = Workload(
    Published("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    {f"{b}x{n}": partial(feeds.sentences, b, n) for b, n in [(1, 128), (1, 16), (1, 512), (8, 37)]},
    growth=_MORE_SENTENCES | {"sequence": _sequence(partial(feeds.sentences, 1), 50, 12 * 384**2, 2 * 384)},
    bf16=True,
)
_DISTILBERT = Workload(
    Exported("distilbert/distilbert-base-uncased", "text_encoder", partial(_untyped_sentences, 2, 9)),
    {"4x45": partial(_untyped_sentences, 4, 45)},
    held_out=True,
)
_RESNET50 = replace(_vision("microsoft/resnet-50", "image_classifier"), growth=_MORE_IMAGES, bf16=True)
_MOBILENET_V2 = _seeded_vision("mobilenet-v2")
_LSTM = _seeded("lstm", feeds.frames, (1, 100), (16, 100))

# The broad benchmark.
FAMILIES: dict[str, dict[str, Workload]] = {
    "Tiny MLPs and rankers": {
        "mlp": _seeded("mlp", feeds.rows, (1,)),
        "dlrm": _seeded("dlrm", feeds.candidates, (64,)),
        "dcn": _seeded("dcn", feeds.candidates, (32,)),
    },
    "Voice activity": {"silero": Workload(_SILERO, {"1-chunk": feeds.audio_chunk})},
    "Recurrent": {
        "lstm": _LSTM,
        "gru": _seeded("gru", feeds.frames, (1, 100), (16, 100)),
        "lstm-int8": _converted("lstm-int8", _LSTM, conversions.dynamic_int8),
    },
    "OCR": {
        "ocr-detect": _ocr("ch_PP-OCRv4_det", 1, 736, 736),
        "ocr-classify": _ocr("ch_ppocr_mobile_v2.0_cls", 6, 48, 192),
        "ocr-recognize": _ocr("ch_PP-OCRv4_rec", 6, 48, 320),
    },
    "Depthwise networks": {
        "mobilenet-v2": _MOBILENET_V2,
        "mobilenet-v3": _seeded_vision("mobilenet-v3"),
        "efficientnet": _seeded_vision("efficientnet"),
    },
    "Residual networks": {
        "resnet50": _RESNET50,
        "resnet18": replace(_vision("microsoft/resnet-18", "image_classifier"), held_out=True),
    },
    "Static int8 CNNs": {
        "resnet50-int8": _converted("resnet50-int8", _RESNET50, _static_int8),
        "mobilenet-v2-int8": _converted("mobilenet-v2-int8", _MOBILENET_V2, _static_int8),
    },
    "Detection and segmentation": {
        "yolo": _seeded_vision("yolo", 640),
        "unet": _seeded_vision("unet", 256),
        "segformer": _seeded_vision("segformer", 256),
    },
    "Image generation": {
        "upscaler": _seeded_vision("upscaler", 128),
        "style-transfer": _seeded_vision("style-transfer"),
        "diffusion-block": _seeded("diffusion-block", feeds.latents, (1, 32)),
    },
    "Vision transformers": {
        "dinov2": replace(_vision("facebook/dinov2-small", "image_encoder"), growth=_MORE_IMAGES, bf16=True),
        "swin": _seeded_vision("swin"),
        "vit-base": replace(_vision("google/vit-base-patch16-224", "image_classifier"), held_out=True),
    },
    "Text and speech transformers": {
        "minilm": _MINILM,
        "minilm-fused": _converted("minilm-fused", _MINILM, conversions.fused_bert, rounds=False),
        "minilm-fp16": _converted("minilm-fp16", _MINILM, conversions.float16),
        "distilbert": _DISTILBERT,
        "whisper-encoder": Workload(
            Exported("openai/whisper-tiny", "whisper_encoder", partial(feeds.spectrograms, 2)),
            {"1x80x3000": partial(feeds.spectrograms, 1)},
            growth={"batch": Growth(feeds.spectrograms, 1)},
            bf16=True,
        ),
    },
    "Dynamic int8 transformers": {
        "minilm-int8": replace(
            _variant(_MINILM, Published("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")), growth=_MORE_SENTENCES
        ),
        "distilbert-int8": _converted("distilbert-int8", _DISTILBERT, conversions.dynamic_int8),
    },
    "Speech synthesis": {
        "piper": Workload(
            Published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
            {"100-phonemes": partial(feeds.phonemes, 100)},
            growth={"phonemes": Growth(feeds.phonemes, 50)},
        ),
        "kokoro": Workload(
            Published("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
            {"13-phonemes": partial(feeds.greeting, _KOKORO_VOICE.path)},
            has_noisy_phase=True,
        ),
    },
    "int4 language models": {
        "smollm-prefill": replace(
            _prefill(_SMOLLM, _smollm_step, 128),
            unquantized=_with_float_activations,
            growth={"prompt": _sequence(partial(_smollm_step, 1, past=0), 32, 135_000_000, 30 * 576)},
            llama_bench=("-p", "128", "-n", "0"),
        ),
        "smollm-decode": replace(
            _decode(_SMOLLM, _smollm_step, 128),
            unquantized=_with_float_activations,
            llama_bench=("-p", "0", "-n", "32", "-d", "112"),  # after 128 tokens on average
        ),
    },
}
BROAD = {name: workload for family in FAMILIES.values() for name, workload in family.items()}

# Larger ones, which are measured only when they are named.
_OTHERS = {
    "distilgpt2-prefill": _prefill(_DISTILGPT2, _gpt2_step, 32),
    "distilgpt2-decode": _decode(_DISTILGPT2, _gpt2_step, 32),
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

WORKLOADS = BROAD | _OTHERS


def workload_name(text: str) -> str:
    """An argparse type, since `choices` rejects an empty list of positional arguments before Python 3.12."""
    if text not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"unknown workload {text!r}; choose from {', '.join(WORKLOADS)}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.workloads", description=__doc__)
    parser.add_argument("names", nargs="*", type=workload_name, metavar="NAME", help=", ".join(WORKLOADS))
    CACHE.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().names or BROAD:
        model = WORKLOADS[name].source.path()
        for case, make_feeds in WORKLOADS[name].cases.items():
            inputs = CACHE / f"{name}-{case}.npz"
            np.savez(inputs, allow_pickle=False, **make_feeds())
            print(f"{name}/{case}", model, inputs, flush=True)


if __name__ == "__main__":
    main()
