"""Seeded inputs with the ranges and structure of real ones."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

Feeds: TypeAlias = dict[str, NDArray[Any]]

_CLS, _SEP = 101, 102


def _rng() -> np.random.Generator:
    return np.random.default_rng(0)


def _words(batch: int, length: int) -> NDArray[np.int64]:
    """Ids that are ordinary words in each of the vocabularies used here."""
    return _rng().integers(1000, 20000, (batch, length))


def _smooth(*shape: int) -> NDArray[np.float32]:
    """Noise of unit variance with a 1/f spectrum over the last two axes, as photographs and spectrograms have."""
    frequency = np.hypot(np.fft.fftfreq(shape[-2])[:, None], np.fft.fftfreq(shape[-1]))
    field = np.fft.ifft2(np.fft.fft2(_rng().standard_normal(shape)) / (frequency + 0.01)).real
    return np.asarray((field - field.mean()) / field.std(), np.float32)


def sentences(batch: int, length: int, *, token_types: bool = True) -> Feeds:
    """BERT inputs. The first row is full, and the others are padded by up to a half."""
    lengths = np.linspace(length, length // 2, batch).astype(np.int64)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = _words(batch, length) * mask
    ids[:, 0] = _CLS
    ids[np.arange(batch), lengths - 1] = _SEP
    return {"input_ids": ids, "attention_mask": mask} | ({"token_type_ids": np.zeros_like(ids)} if token_types else {})


def translation(batch: int, length: int, decoded: int) -> Feeds:
    return sentences(batch, length, token_types=False) | {"decoder_input_ids": _words(batch, decoded)}


def decoder_step(batch: int, length: int, past: int, *, layers: int, heads: int, positions: bool) -> Feeds:
    """`length` new tokens after `past` cached ones, for heads of size 64."""
    rng = _rng()
    feeds: Feeds = {"input_ids": _words(batch, length), "attention_mask": np.ones((batch, past + length), np.int64)}
    if positions:
        feeds["position_ids"] = np.tile(np.arange(past, past + length), (batch, 1))
    for layer in range(layers):
        for kind in ("key", "value"):
            feeds[f"past_key_values.{layer}.{kind}"] = rng.standard_normal((batch, heads, past, 64), np.float32)
    return feeds


def after_prefill(model: Callable[[], Path], step: Callable[[int, int, int], Feeds], past: int) -> Feeds:
    """One token after `past` others, with the cache that the CPU provider computes for them."""
    session = ort.InferenceSession(model())
    names = [output.name for output in session.get_outputs() if output.name.startswith("present")]
    cache = zip(names, session.run(names, step(1, past, 0)), strict=True)
    return step(1, 1, past) | {name.replace("present", "past_key_values"): value for name, value in cache}


def images(batch: int, size: int = 224) -> Feeds:
    return {"pixel_values": _smooth(batch, 3, size, size)}


def spectrograms(batch: int) -> Feeds:
    """Thirty seconds of Whisper's log-mel features."""
    return {"input_features": 0.4 * _smooth(batch, 80, 3000)}


def waveforms(batch: int, seconds: int) -> Feeds:
    return {"input_values": _smooth(batch, 1, 16000 * seconds)[:, 0]}


def phonemes(count: int) -> Feeds:
    """Piper's ids: start, letters with a pad after each, end. Its noise scales are zero, so that runs repeat."""
    ids = np.zeros((1, count), np.int64)
    ids[0, ::2] = _rng().integers(14, 39, ids[0, ::2].size)
    ids[0, 0], ids[0, -1] = 1, 2
    return {"input": ids, "input_lengths": np.array([count]), "scales": np.array([0, 1, 0], np.float32)}


def greeting(voice: Callable[[], Path]) -> Feeds:
    """Kokoro's phonemes for "Hello world." A made-up voice would not do: it gives noise, far beyond full scale."""
    ids = [50, 83, 54, 156, 31, 16, 65, 156, 87, 123, 54, 46, 4]
    style = np.fromfile(voice(), np.float32).reshape(-1, 1, 256)[len(ids)]
    return {"input_ids": np.array([[0, *ids, 0]]), "style": style, "speed": np.ones(1, np.float32)}


def audio_chunk() -> Feeds:
    """Silero's 32 ms at 16 kHz, after 64 samples of the chunk before."""
    state = 0.1 * _rng().standard_normal((2, 1, 128), np.float32)
    return {"input": 0.1 * _smooth(1, 1, 576)[:, 0], "state": state, "sr": np.array(16000)}


def printed_text(batch: int, height: int, width: int) -> Feeds:
    """Lines of dark strokes on grainy paper, between -1 and 1. A line is 48 pixels high."""
    rng = _rng()
    strokes = (rng.random((batch, 1, height // 4, width // 4)) < 0.4).repeat(4, 2).repeat(4, 3)
    ink = strokes & (abs(np.arange(height)[:, None] % 48 - 24) < 12) & (np.arange(width) % 20 < 16)
    return {"x": (0.9 - 1.7 * ink + 0.03 * rng.standard_normal((batch, 3, height, width))).astype(np.float32)}


def latents(batch: int, size: int = 32) -> Feeds:
    """A diffusion block's feature map, its embedded time step, and a prompt of 77 tokens."""
    rng = _rng()
    time, prompt = (rng.standard_normal((batch, *shape), np.float32) for shape in [(1280,), (77, 768)])
    return {"features": _smooth(batch, 320, size, size), "time": time, "prompt": prompt}


def frames(batch: int, length: int) -> Feeds:
    return {"frames": _smooth(batch, length, 128)}


def rows(batch: int) -> Feeds:
    return {"features": _rng().standard_normal((batch, 64), np.float32)}


def candidates(batch: int) -> Feeds:
    rng = _rng()
    return {"numbers": rng.standard_normal((batch, 13), np.float32), "categories": rng.integers(0, 1000, (batch, 26))}
