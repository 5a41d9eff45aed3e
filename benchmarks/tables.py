"""Turns measurements into Markdown, and puts it between the markers of a page."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from benchmarks.results import OPENVINO, OPENVINO_BF16, ORT, OURS, OURS_BF16, Results, Row, Table
from benchmarks.workloads import FLOAT32, UNTUNED, WORKLOADS
from ortkiln.cli.output import percent

_DASH = "-"


def rows_of(table: Table, names: Iterable[str] = WORKLOADS) -> Iterator[tuple[str, Row]]:
    return ((f"{name} {case}", row) for name in names for case, row in table.get(name, {}).items())


def ratios(row: Row, ours: str, peer: str) -> list[float]:
    """The peer's time over ours, in each round."""
    seconds = row["seconds"]
    return [a / b for a, b in zip(seconds[peer], seconds[ours], strict=True)] if {ours, peer} <= seconds.keys() else []


def _markdown(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if len(lines) > 2 else ""


def _time(row: Row, engine: str) -> str:
    return f"{statistics.median(row['seconds'][engine]) * 1e3:.2f}" if engine in row["seconds"] else _DASH


def _speedup(row: Row, ours: str, peer: str) -> str:
    each = ratios(row, ours, peer)
    return f"**{statistics.median(each):.2f}** ({min(each):.2f}-{max(each):.2f})" if each else _DASH


def _error(row: Row, engine: str, form: str = ".1e") -> str:
    text = format(row["errors"][engine], form) if engine in row["errors"] else _DASH
    return f"{text} **wrong**" if engine in row["wrong"] else text


def _compared(rows: Iterable[tuple[str, Row]], ours: str, peer: str, form: str = ".1e", *, distances: bool) -> str:
    """With `distances`, the errors are not from ORT's outputs, so ORT has one too."""
    rows, engines = list(rows), (ORT, peer, ours)
    erring = engines if distances else engines[1:]
    titles = [*(f"{e} (ms)" for e in engines), f"Against {ORT}", f"Against {peer}", *(f"Error, {e}" for e in erring)]

    def cells(label: str, row: Row) -> list[str]:
        taken = "" if row["share"] == 1 else f" ({percent(row['share'])} of nodes)"
        times, errors = (_time(row, e) for e in engines), (_error(row, e, form) for e in erring)
        return [label + taken, *times, _speedup(row, ours, ORT), _speedup(row, ours, peer), *errors]

    reasons = {label.split()[0]: row["missing"][peer] for label, row in rows if peer in row["missing"]}
    notes = [f"- {peer} on {workload}: {reason}" for workload, reason in reasons.items()]
    return "\n\n".join([_markdown(["Workload", *titles], (cells(*row) for row in rows)), "\n".join(notes)]).strip()


def _means(speed: Table) -> str:
    def main_cases(names: Iterable[str]) -> list[tuple[str, str]]:
        return [(name, WORKLOADS[name].main_case) for name in names]

    lowered = [name for name in FLOAT32 if WORKLOADS[name].bf16]
    groups = [
        ("minilm, every shape", [("minilm", case) for case in WORKLOADS["minilm"].cases], OURS, OPENVINO),
        (f"float32: {', '.join(FLOAT32)}", main_cases(FLOAT32), OURS, OPENVINO),
        (f"bf16: {', '.join(lowered)}", main_cases(lowered), OURS_BF16, OPENVINO_BF16),
        (f"untuned: {', '.join(UNTUNED)}", main_cases(UNTUNED), OURS, OPENVINO),
    ]

    def mean(cases: Sequence[tuple[str, str]], ours: str, peer: str) -> str:
        rows = (speed[name][case] for name, case in cases if case in speed.get(name, {}))
        medians = [statistics.median(each) for row in rows if (each := ratios(row, ours, peer))]
        if not medians:
            return _DASH
        partial = f"; only {len(medians)} of {len(cases)}" if len(medians) < len(cases) else ""
        return f"**{statistics.geometric_mean(medians):.2f}** (lowest {min(medians):.2f}{partial})"

    rows = ([title, mean(cases, ours, ORT), mean(cases, ours, peer)] for title, cases, ours, peer in groups)
    titles = ["Geometric mean of speedups", f"Against {ORT}", f"Against {OPENVINO} at the same precision"]
    return _markdown(titles, (row for row in rows if row[1] != _DASH))


def _startup(table: Table) -> str:
    def cells(label: str, row: Row) -> list[str]:
        peer, warm = row[ORT]["peak_mib"], row["warm"]["peak_mib"]
        seconds = (f"{row[start]['seconds']:.2f}" for start in (ORT, "cold", "warm"))
        return [label, *seconds, f"{peer:.0f}", f"{row['cold']['peak_mib']:.0f}", f"{warm:.0f}", f"{warm - peer:+.0f}"]

    titles = [f"{start} ({unit})" for unit in ("s", "MiB") for start in (ORT, "Cold", "Warm")]
    return _markdown(["Workload", *titles, f"Warm over {ORT} (MiB)"], (cells(*row) for row in rows_of(table)))


def _growth(table: Table) -> str:
    def cells(label: str, row: Row) -> list[str]:
        pairs = row[ORT], row[OURS]
        times = (f"{large['seconds'] / small['seconds']:.1f}x" for small, large in pairs)
        peaks = (f"{small['peak_mib']:.0f} to {large['peak_mib']:.0f}" for small, large in pairs)
        return [label, f"{row['arithmetic']:.1f}x", *times, *peaks]

    titles = [f"{what}, {engine}{unit}" for what, unit in [("Time", ""), ("Peak", " (MiB)")] for engine in (ORT, OURS)]
    return _markdown(["Workload", "Arithmetic", *titles], (cells(*row) for row in rows_of(table)))


def sections(parts: Mapping[str, Table]) -> dict[str, str]:
    """The tables for one set of provider options, by their markers' names. Those with no rows are empty."""
    speed = parts.get("speed", {})

    def rows(wanted: Callable[[str], object]) -> Iterator[tuple[str, Row]]:
        return rows_of(speed, filter(wanted, WORKLOADS))

    plain = rows(lambda name: name not in UNTUNED and not WORKLOADS[name].unquantized)
    lowered = ((label, row) for label, row in rows_of(speed) if OURS_BF16 in row["seconds"])
    return {
        "means": _means(speed),
        "float32": _compared(plain, OURS, OPENVINO, distances=False),
        "bf16": _compared(lowered, OURS_BF16, OPENVINO_BF16, distances=False),
        "quantized": _compared(rows(lambda name: WORKLOADS[name].unquantized), OURS, OPENVINO, ".3f", distances=True),
        "untuned": _compared(rows_of(speed, UNTUNED), OURS, OPENVINO, distances=False),
        "startup": _startup(parts.get("startup", {})),
        "growth": _growth(parts.get("growth", {})),
    }


def joined(parts: Mapping[str, Table]) -> str:
    return "\n\n".join(filter(None, sections(parts).values()))


def fill_page(page: str, results: Results) -> str:
    """Replaces what lies between each `<!-- NAME -->` and `<!-- end -->`."""
    others = [f"### `{options}`\n\n{joined(parts)}" for options, parts in sorted(results.tables.items()) if options]
    texts = sections(results.tables.get("", {})) | {"machine": results.machine, "options": "\n\n".join(others)}
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{texts[match[1]] or 'Not measured.'}\n\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )
