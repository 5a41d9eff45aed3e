"""Draws each engine's speed over the CPU provider's. Needs matplotlib."""

from __future__ import annotations

import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import LLAMA_CPP, OPENVINO, ORT, OURS, Table
from benchmarks.tables import main_rows, ratios

_COLORS = {OURS: "#1f5fa8", OPENVINO: "#c46a1b", LLAMA_CPP: "#6b8e3a"}


def draw_chart(speed: Table, path: Path) -> None:
    bars, ticks, place = [], {}, 0
    for label, row in main_rows(speed).items():
        engines = [engine for engine in _COLORS if engine in row["seconds"]]
        bars += [(e, place + at, statistics.median(ratios(row, e, ORT))) for at, e in enumerate(engines)]
        ticks[label] = place + (len(engines) - 1) / 2
        place += len(engines) + 1

    # Text stays text and ids are fixed, so that the file is small and changes only with the figures.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ortkiln", "font.size": 8}):
        figure = Figure((7, 0.9 + 0.1 * place), layout="constrained")
        axes = figure.subplots()
        for engine, color in _COLORS.items():
            if own := [bar[1:] for bar in bars if bar[0] == engine]:
                drawn = axes.barh(*zip(*own, strict=True), height=1, color=color, label=engine)
                axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=6)
        axes.axvline(1, color="#444", linewidth=0.8, zorder=0)
        axes.set_yticks(list(ticks.values()), list(ticks))
        axes.set(xlabel="Speed, with ONNX Runtime's CPU provider at 1", ylim=(place - 1, -1))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=len(_COLORS), frameon=False)
        figure.savefig(path, metadata={"Date": None})
