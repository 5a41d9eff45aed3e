"""Fits the polynomials of the transcendental functions, and writes them to their `coefficients.py`.

Each has the least maximum of a weighted error, found by Remez's exchange on a grid. The weight makes that the
relative error of the function that the polynomial serves.
"""

import itertools
from pathlib import Path

import numpy as np
from mpmath import mp

mp.dps = 80
TARGET = Path(__file__).parents[1] / "src/ortkiln/backends/codegen/transcendental/coefficients.py"
HEADER = '''"""Polynomials by type, lowest power first. `scripts/fit_polynomials.py` writes this file."""

from ortkiln.graph.core import F32, F64

# fmt: off'''
POINTS = 600


def odd(function):
    """For `function(x) = x + x * z * P(z)` with `z = x * x`: what P should be, and the weight of its error."""

    def goal(z):
        ratio = function(mp.sqrt(z)) / mp.sqrt(z)
        return (ratio - 1) / z, z / ratio

    return goal


def erf_goal(x):
    # The floor keeps the fit tame where erf has all but reached 1.
    return mp.log(mp.erfc(x), 2) / x, max(mp.erfc(x), mp.exp(-4.5 * x)) * mp.ln2 * x / mp.erf(x)


def log_tail_goal(z):
    return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2, z**2 / 2


EXP_END, LOG_END, SIN_END = 0.3467, 0.02944, 0.617  # ln(2) / 2, (3 - sqrt(8))^2 and (pi / 4)^2, with a margin

# Name, meaning, goal, and for each type the degree and the interval.
FITS = [
    ("EXP", "exp(x) = 1 + x + x^2 P(x)", lambda x: ((mp.expm1(x) - x) / x**2, abs(x**2 / mp.expm1(x))),
     {"F32": (4, -EXP_END, EXP_END), "F64": (10, -EXP_END, EXP_END)}),
    ("EXP_SHORT", "exp(x) = 1 + x P(x)", lambda x: (mp.expm1(x) / x, abs(x) / mp.exp(x)),
     {"F32": (4, -EXP_END, EXP_END)}),
    ("EXP2", "2^x = 1 + x P(x)", lambda x: ((2**x - 1) / x, x / (2**x - 1)),
     {"F32": (5, -0.5, 0.5), "F64": (10, -0.5, 0.5)}),
    ("ERF", "erf(x) = 1 - 2^(x P(x))", erf_goal, {"F32": (7, 0, 4), "F64": (24, 0, 6)}),
    ("SINH", "sinh(x) = x + x^3 P(x^2)", odd(mp.sinh), {"F32": (2, 0, 1), "F64": (6, 0, 1)}),
    ("LOG", "2 atanh(x) = 2x + x^3 P(x^2)", lambda z: (2 * odd(mp.atanh)(z)[0], z / 2),
     {"F32": (2, 0, LOG_END), "F64": (6, 0, LOG_END)}),
    ("LOG_TAIL", "2 atanh(x) = 2x + 2x^3 / 3 + x^5 P(x^2)", log_tail_goal, {"F64": (7, 0, LOG_END)}),
    ("SIN", "sin(x) = x + x^3 P(x^2)", odd(mp.sin), {"F32": (2, 0, SIN_END), "F64": (5, 0, SIN_END)}),
    ("COS", "cos(x) = 1 + x^2 P(x^2)", lambda z: ((mp.cos(mp.sqrt(z)) - 1) / z, z / mp.cos(mp.sqrt(z))),
     {"F32": (3, 0, SIN_END), "F64": (6, 0, SIN_END)}),
    ("ASIN", "asin(x) = x + x^3 P(x^2)", odd(mp.asin), {"F32": (4, 0, 0.25), "F64": (11, 0, 0.25)}),
    ("ATAN", "atan(x) = x + x^3 P(x^2)", odd(mp.atan), {"F32": (7, 0, 1), "F64": (18, 0, 1)}),
]  # fmt: skip


def fit(goal, degree, low, high):
    """The coefficients, and their largest weighted error."""
    grid = [low + (high - low) * mp.sinpi(mp.mpf(i + 0.5) / (2 * POINTS)) ** 2 for i in range(POINTS)]
    wanted, weights = zip(*map(goal, grid), strict=True)
    chosen = [int((i + 0.4) * POINTS / (degree + 2)) for i in range(degree + 2)]
    while True:
        rows = [[grid[i] ** p for p in range(degree + 1)] + [(-1) ** k / weights[i]] for k, i in enumerate(chosen)]
        *coefficients, level = mp.lu_solve(rows, [wanted[i] for i in chosen])
        values = [mp.fsum(c * x**p for p, c in enumerate(coefficients)) for x in grid]
        errors = [(value - y) * weight for value, y, weight in zip(values, wanted, weights, strict=True)]
        if (worst := max(map(abs, errors))) < 1.01 * abs(level):
            return coefficients, float(worst)
        candidates = [i for i in range(POINTS) if abs(errors[i]) > 0.999 * abs(level)]
        runs = itertools.groupby(candidates, lambda i, errors=errors: errors[i] > 0)
        chosen = [max(run, key=lambda i, errors=errors: abs(errors[i])) for _, run in runs]
        while len(chosen) > degree + 2:
            chosen.pop(0 if abs(errors[chosen[0]]) < abs(errors[chosen[-1]]) else -1)


def main():
    lines = [HEADER]
    for name, meaning, goal, variants in FITS:
        lines.append(f"{name} = {{  # {meaning}")
        for dtype, (degree, low, high) in variants.items():
            coefficients, error = fit(goal, degree, low, high)
            texts = [str(np.float32(c) if dtype == "F32" else float(c)) + "," for c in coefficients]
            lines.append(f"    {dtype}: (  # P on [{low}, {high}], relative error {error:.1e}")
            lines += ["        " + " ".join(texts[at : at + 4]) for at in range(0, len(texts), 4)]
            lines.append("    ),")
        lines.append("}")
    TARGET.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
