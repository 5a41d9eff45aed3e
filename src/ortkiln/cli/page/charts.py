"""Draws the report's figures as SVG. Each mark has a `title`, which a browser shows under the pointer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

from ortkiln.cli.output import counted
from ortkiln.cli.page.markup import tag
from ortkiln.plans import Plan
from ortkiln.tools.profile import KernelTime, Profile

WIDTH = 920
# Okabe and Ito's colours, which colour-blind readers tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#f0e442")
CAUSE, GREY = "#d55e00", "#9aa0a6"
_MOST_SPANS = 4000  # A long loop has far more calls than a picture has room for.
_ROOF_HEIGHT, _MARGIN = 380, 56


def speed_bars(seconds: Mapping[str, float]) -> Element:
    """The last is ours."""
    scale = (WIDTH - 260) / max(seconds.values())
    marks = []
    for row, (name, time) in enumerate(seconds.items()):
        colour, top = COLOURS[0] if row == len(seconds) - 1 else GREY, 32 * row
        marks += [
            _text(name, 130, top + 18, "end"),
            tag("rect", x=140, y=top + 2, width=time * scale, height=22, rx=3, fill=colour),
            _text(milliseconds(time), 148 + time * scale, top + 18),
        ]
    return _figure("The time of one run", 32 * len(seconds), marks)


def partition_strip(plan: Plan, order: Sequence[str]) -> Element:
    """The nodes from left to right, in the order of the model's file."""
    places = {
        node: (f"Partition {n + 1}", colour_of(n)) for n, each in enumerate(plan.partitions) for node in each.nodes
    }
    for decline in plan.declined:
        dragged = (f"On the CPU provider, because of {decline.cause}", GREY)
        places[decline.node] = dragged if decline.cause is not None else (f"{decline.op_type}: {decline.reason}", CAUSE)
    nodes = [node for node in dict.fromkeys([*order, *places]) if node in places]
    step, left, marks = WIDTH / max(len(nodes), 1), 0.0, []
    for (place, colour), group in itertools.groupby(nodes, places.__getitem__):
        run = list(group)
        title = tag("title", f"{place}. {counted(len(run), 'node')}, from {run[0]}")
        marks.append(tag("rect", title, x=left, y=0, width=max(len(run) * step, 1.5), height=30, fill=colour))
        left += len(run) * step
    return _figure("Where each node runs", 30, marks)


def timeline(profile: Profile, colours: Mapping[str, str]) -> Element:
    """One lane for the compiled partitions, and one for the kernels. What is left grey is outside them."""
    whole, *spans = profile.spans
    scale = (WIDTH - 90) / (whole.seconds or 1)
    marks = [_text(name, 80, top + 18, "end") for name, top in (("Partitions", 0), ("Kernels", 34))]
    marks.append(tag("rect", x=90, y=0, width=WIDTH - 90, height=26, fill=GREY, opacity=0.35))
    for span in sorted(spans, key=lambda span: -span.seconds)[:_MOST_SPANS]:
        is_partition = span.name == "Partition" and not span.kernel
        title = tag("title", f"{span.name} {span.kernel.node if span.kernel else ''}: {milliseconds(span.seconds)}")
        place = {"x": 90 + span.start * scale, "y": 0 if is_partition else 34, "height": 26 if is_partition else 40}
        colour = COLOURS[0] if is_partition else colours.get(span.name, GREY)
        marks.append(tag("rect", title, width=max(span.seconds * scale, 0.3), fill=colour, **place))
    for fifth in range(6):
        anchor = {0: "start", 5: "end"}.get(fifth, "middle")
        marks.append(_text(milliseconds(whole.seconds * fifth / 5), 90 + (WIDTH - 90) * fifth / 5, 92, anchor))
    return _figure("One run, kernel by kernel", 98, marks)


def roofline(profile: Profile, colours: Mapping[str, str]) -> Element | None:
    """None if no kernel multiplies. The others have no place on it, and are held against memory in the table."""
    kernels = [kernel for kernel in profile.kernels if kernel.operations and kernel.bytes and kernel.seconds]
    if not (kernels and profile.peaks):
        return None
    peaks, (cache, *_, memory) = profile.peaks.arithmetic, profile.peaks.bandwidth.values()
    top = max(peaks.values())
    x, columns = _log_axis([*map(_intensity, kernels), top / cache / 2, top / memory * 2], _MARGIN, WIDTH - 10)
    y, rows = _log_axis([*map(_rate, kernels), top * 1.2, top / 10], _ROOF_HEIGHT - 40, 10)
    marks = list(_grid(x, columns, y, rows))

    def roof(label: str, start: tuple[float, float], end: tuple[float, float], anchor: str) -> None:
        marks.append(tag("line", x1=x(start[0]), y1=y(start[1]), x2=x(end[0]), y2=y(end[1]), class_="roof"))
        (across, up), (right, down) = (end, (-4, -6)) if anchor == "end" else (start, (30, 6))
        marks.append(_text(label, x(across) + right, y(up) + down, anchor))

    for kind, peak in peaks.items():
        roof(f"{kind}: {peak / 1e9:.0f} GFLOP/s", (peak / cache, peak), (columns[-1], peak), "end")
    for name, bandwidth in (("Cache", cache), ("Memory", memory)):
        least = max(columns[0], 1.3 * rows[0] / bandwidth)
        roof(f"{name}: {bandwidth / 1e9:.0f} GB/s", (least, least * bandwidth), (top / bandwidth, top), "start")
    for kernel in sorted(kernels, key=lambda kernel: -kernel.seconds):
        title = tag(
            "title", f"{kernel.kind} {kernel.node}: {_rate(kernel) / 1e9:.0f} GFLOP/s, {of_limit(kernel)} of its limit"
        )
        place = {"cx": x(_intensity(kernel)), "cy": y(_rate(kernel))}
        radius = 3 + 22 * math.sqrt(kernel.seconds / profile.kernel_seconds)
        marks.append(tag("circle", title, r=radius, fill=colours.get(kernel.kind, GREY), **place))
    return _figure("Each kernel against the roofline", _ROOF_HEIGHT, marks)


def colour_of(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds * 1e3:.0f} ms"


def of_limit(kernel: KernelTime) -> str:
    return f"{kernel.limit_seconds / kernel.seconds:.0%}" if kernel.limit_seconds and kernel.seconds else ""


def _intensity(kernel: KernelTime) -> float:
    return kernel.operations / kernel.bytes


def _rate(kernel: KernelTime) -> float:
    return kernel.operations / kernel.seconds


def _log_axis(values: Sequence[float], start: float, end: float) -> tuple[Callable[[float], float], list[float]]:
    """From a value to its place, and the powers of ten that span the values."""
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    ticks = [10.0**power for power in range(low, high + 1)]
    return lambda value: start + (end - start) * (math.log10(value) - low) / (high - low), ticks


def _grid(
    x: Callable[[float], float], columns: Sequence[float], y: Callable[[float], float], rows: Sequence[float]
) -> Iterator[Element]:
    for tick in columns:
        yield tag("line", x1=x(tick), x2=x(tick), y1=y(rows[0]), y2=y(rows[-1]), class_="grid")
        yield _text(f"{tick:g}", x(tick), y(rows[0]) + 16, "end" if tick == columns[-1] else "middle")
    for tick in rows:
        yield tag("line", x1=x(columns[0]), x2=x(columns[-1]), y1=y(tick), y2=y(tick), class_="grid")
        yield _text(f"{tick / 1e9:g}", _MARGIN - 6, y(tick) + 4, "end")
    yield _text("Operations for each byte", WIDTH / 2, _ROOF_HEIGHT - 4, "middle")
    yield tag("g", _text("GFLOP/s", 0, 0, "middle"), transform=f"translate(12 {_ROOF_HEIGHT / 2 - 20}) rotate(-90)")


def _text(text: str, x: float, y: float, anchor: str = "start") -> Element:
    return tag("text", text, x=x, y=y, text_anchor=anchor)


def _figure(description: str, height: float, marks: Sequence[Element]) -> Element:
    return tag("svg", *marks, viewBox=f"0 0 {WIDTH} {height}", role="img", aria_label=description)
