"""Lays out the page of `ortkiln report`. It has no script, and loads nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element, tostring

from ortkiln.cli.output import INPUT_HEADERS, counted, describe_input, describe_placement, describe_threads, tally
from ortkiln.cli.page import charts
from ortkiln.cli.page.markup import table, tag
from ortkiln.targets import find_target
from ortkiln.tools.profile import Profile
from ortkiln.tools.report import Survey

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = (
    ":root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }"
    "body { max-width: 920px; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }"
    "h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1.15rem; margin: 1.6rem 0 .3rem } p { margin: .4rem 0 }"
    "table { border-collapse: collapse; width: 100%; margin: .6rem 0; font-size: .9rem }"
    "th, td { text-align: left; vertical-align: top; padding: .2rem .5rem; border-bottom: 1px solid #8884 }"
    "th, .number { white-space: nowrap } .number { text-align: right; font-variant-numeric: tabular-nums }"
    "svg { width: 100%; display: block; margin: .5rem 0 } text { fill: currentColor; font-size: 13px }"
    ".grid { stroke: #8884 } .roof { stroke: currentColor; stroke-width: 1.5 } circle { opacity: .7; stroke: Canvas }"
    "i { display: inline-block; width: .75em; height: .75em; margin-right: .35em; border-radius: 2px }"
    ".key { margin-right: 1.1em; white-space: nowrap; display: inline-block } summary { cursor: pointer }"
)
_SHOWN_ROWS = 10


def render_page(name: str, survey: Survey) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", f"{name}: ortkiln report"),
        tag("style", _STYLE),
    )
    head.append(Element("meta", {"name": "viewport", "content": "width=device-width"}))
    setting = f"{survey.backend} on {describe_threads(survey.threads)}; the processor is {find_target('host').name}."
    sections = (*_speed(survey), *_partitions(survey), *_kernels(survey.profile))
    page = tag("html", head, tag("body", tag("h1", name), tag("p", setting), *sections), lang="en")
    return f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"


def _speed(survey: Survey) -> Iterator[Element]:
    result, timing = survey.measurement, survey.measurement.timing
    yield tag("h2", f"{timing.ratio:.2f} times the speed of ONNX Runtime's CPU provider")
    yield charts.speed_bars({"CPU provider": timing.reference_seconds, survey.backend: timing.seconds})
    spread = f"The rounds span {timing.lowest_ratio:.2f} to {timing.highest_ratio:.2f}."
    verdict = "within tolerance" if result.agrees else "past the tolerance; `ortkiln check` tells why"
    yield tag(
        "p", f"{spread} The outputs differ by {result.error:.1e}, which is {verdict}. {survey.sample.vacuity or ''}"
    )
    rows = list(map(describe_input, survey.sample.summarize()))
    yield tag("details", tag("summary", counted(len(rows), "input")), table(INPUT_HEADERS, rows))


def _partitions(survey: Survey) -> Iterator[Element]:
    plan = survey.plan
    yield tag("h2", "Partitions")
    yield tag("p", describe_placement(plan, survey.backend))
    yield charts.partition_strip(plan, survey.node_order)
    if causes := plan.root_causes:
        yield _legend({"A root cause": charts.CAUSE, "Dragged along to the CPU provider": charts.GREY})
        rows = [
            (
                cause.nodes[0].op_type,
                cause.nodes[0].node,
                cause.nodes[0].reason,
                str(len(cause.nodes)),
                str(len(cause.dragged)),
            )
            for cause in causes
        ]
        yield from _folded(["Operator", "First node", "Reason", "Nodes", "Drags along"], rows, (3, 4))
    partitions = [
        (_key(str(number + 1), charts.colour_of(number)), str(len(each.nodes)), tally(each.fusions))
        for number, each in enumerate(plan.partitions)
    ]
    yield from _folded(["Partition", "Nodes", "Fusions"], partitions, (1,))


def _kernels(profile: Profile) -> Iterator[Element]:
    if not profile.kernels:
        return
    seconds: Counter[str] = Counter()
    for kernel in profile.kernels:
        seconds[kernel.kind] += round(kernel.seconds * 1e9)
    colours = dict(zip((kind for kind, _ in seconds.most_common()), charts.COLOURS, strict=False))
    yield tag("h2", "Timeline")
    yield charts.timeline(profile, colours)
    yield _legend(colours | ({"Other": charts.GREY} if len(seconds) > len(colours) else {}))
    if roofline := charts.roofline(profile, colours):
        yield tag("h2", "Roofline")
        yield tag(
            "p", "The lines are this machine's measured limits. A circle is a product, with an area for its time."
        )
        yield roofline
    yield tag("h2", "Kernels")
    rows = [
        (
            kernel.node,
            _key(kernel.kind, colours.get(kernel.kind, charts.GREY)),
            "x".join(map(str, kernel.shape)),
            charts.milliseconds(kernel.seconds),
            charts.of_limit(kernel),
        )
        for kernel in sorted(profile.kernels, key=lambda kernel: -kernel.seconds)
    ]
    yield from _folded(["Node", "Kind", "Shape", "Time", "Of its limit"], rows, (2, 3, 4))


def _folded(
    headers: Sequence[str], rows: Sequence[Sequence[Element | str]], numbers: Sequence[int]
) -> Iterator[Element]:
    """A table whose later rows open on a click."""
    if rows:
        yield table(headers, rows[:_SHOWN_ROWS], numbers)
    if rest := rows[_SHOWN_ROWS:]:
        yield tag("details", tag("summary", f"{len(rest)} more"), table(headers, rest, numbers))


def _legend(colours: Mapping[str, str]) -> Element:
    return tag("p", *(_key(name, colour) for name, colour in colours.items()))


def _key(name: str, colour: str) -> Element:
    return tag("span", tag("i", style=f"background: {colour}"), name, class_="key")
