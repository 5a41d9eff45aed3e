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
