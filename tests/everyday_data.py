"""The data that people have and that a Gaussian never gives. Shortcuts in arithmetic show on it."""

import numpy as np


def _gaussian(rng, shape, limits):
    return rng.standard_normal(shape)


def _constant_rows(rng, shape, limits):
    """Padding, silence, a blank image. The values are of any size, and their sums are not exact."""
    rows = (*shape[:-1], 1)
    return np.broadcast_to(rng.standard_normal(rows) * 10 ** rng.uniform(-1, min(limits.precision, 5), rows), shape)


def _mask(rng, shape, limits):
    """Ones with a box of zeros, or the reverse."""
    mask = np.zeros(shape)
    starts = [rng.integers(size // 2 + 1) for size in shape[-2:]]
    mask[(..., *(slice(start, start + -(-size // 2)) for start, size in zip(starts, shape[-2:], strict=True)))] = 1
    return mask if rng.random() < 0.5 else 1 - mask


def _exact_zeros(rng, shape, limits):
    """Scattered and in a region, of both signs."""
    return rng.standard_normal(shape) * _mask(rng, shape, limits) * (rng.random(shape) < 0.5)


def _whole_numbers(rng, shape, limits):
    return rng.integers(-4, 5, shape)


def _outlier(rng, shape, limits):
    x = rng.standard_normal(shape)
    x.flat[rng.integers(x.size)] = rng.choice([-1, 1]) * 10.0 ** rng.integers(3, limits.precision + 2)
    return x


def _wide_range(rng, shape, limits):
    """Each element, or each row, has its own order of magnitude. Squares stay finite."""
    most = min(np.log10(limits.max) / 2 - 1, 12)
    return rng.standard_normal(shape) * 10 ** rng.uniform(
        -most, most, shape if rng.random() < 0.5 else (*shape[:-1], 1)
    )


def _infinities(rng, shape, limits):
    x = rng.standard_normal(shape)
    x.flat[rng.integers(x.size, size=2)] = rng.choice([-np.inf, np.inf], 2)
    return x


def _subnormals(rng, shape, limits):
    return rng.standard_normal(shape) * float(limits.smallest_normal) * 2.0 ** -rng.integers(limits.nmant // 2)


KINDS = {
    "gaussian": _gaussian,
    "constant rows": _constant_rows,
    "mask": _mask,
    "exact zeros": _exact_zeros,
    "whole numbers": _whole_numbers,
    "outlier": _outlier,
    "wide range": _wide_range,
    "infinities": _infinities,
    "subnormals": _subnormals,
}


def sample(rng, kind, shape, dtype=np.float32):
    """A floating-point array of one of the `KINDS`."""
    if 0 in shape:
        return np.zeros(shape, dtype)
    limits = np.finfo(dtype)
    with np.errstate(over="ignore"):
        return np.array(KINDS[kind](rng, tuple(shape) or (1,), limits), dtype, order="C").reshape(shape)


def feeds_of_each_kind(rng, dtype=np.float32, **shapes):
    """By kind, a feed whose inputs have these shapes."""
    return {kind: {name: sample(rng, kind, shape, dtype) for name, shape in shapes.items()} for kind in KINDS}
