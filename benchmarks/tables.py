"""Turns measurements into Markdown, and puts it between the markers of a page."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from benchmarks.results import EARLIER, LLAMA_CPP, OPENVINO, OPENVINO_BF16, ORT, OURS, OURS_BF16, Results, Row, Table
from benchmarks.workloads import BROAD, FAMILIES, WORKLOADS
from ortkiln.backends.timeline import MODELLED_THREADS
from ortkiln.cli.output import percent

_DASH = "-"
_LONG_SECONDS = 0.01  # A shorter run has too little work for many threads.


def rows_of(table: Table, names: Iterable[str] = WORKLOADS) -> Iterator[tuple[str, Row]]:
    return ((f"{name} {case}", row) for name in names for case, row in table.get(name, {}).items())


def main_rows(table: Table, names: Iterable[str] = BROAD) -> dict[str, Row]:
    """Each workload counts once in a mean, by its main case."""
    return {name: row for name in names if (row := table.get(name, {}).get(WORKLOADS[name].main_case)) is not None}


def ratios(row: Row, ours: str, peer: str) -> list[float]:
    """The peer's time over ours, in each round."""
    seconds = row["seconds"]
    return [a / b for a, b in zip(seconds[peer], seconds[ours], strict=True)] if {ours, peer} <= seconds.keys() else []


def _markdown(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if len(lines) > 2 else ""


def _time(row: Row, engine: str) -> str:
    if engine not in row["seconds"]:
        return _DASH
    milliseconds = statistics.median(row["seconds"][engine]) * 1e3
    return f"{milliseconds:.{4 if milliseconds < 1 else 2}f}"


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


def _speedups(speed: Table, names: Iterable[str], peer: str, ours: str = OURS) -> dict[str, float]:
    rows = main_rows(speed, names).items()
    return {name: statistics.median(each) for name, row in rows if (each := ratios(row, ours, peer))}


def _headline(speed: Table) -> str:
    def cells(peer: str) -> list[str]:
        if not (speedups := _speedups(speed, BROAD, peer)):
            return []
        worst, mean = min(speedups, key=speedups.__getitem__), statistics.geometric_mean(speedups.values())
        slower = sum(speedup < 1 for speedup in speedups.values())
        return [
            peer,
            f"{len(speedups)} of {len(BROAD)}",
            f"**{mean:.2f}**",
            f"{speedups[worst]:.2f} ({worst})",
            str(slower),
        ]

    titles = ["Against", "Models", "Geometric mean of speedups", "Worst", "Slower on ortkiln"]
    table = _markdown(titles, filter(None, map(cells, (ORT, OPENVINO, LLAMA_CPP, EARLIER))))
    wrong = [name for name, row in main_rows(speed).items() if OURS in row["wrong"]]
    return table + (f"\n\nOutside the tolerance: {', '.join(wrong)}." if wrong else "")


def _families(speed: Table) -> str:
    def mean(names: Collection[str], ours: str, peer: str) -> str:
        if not (speedups := _speedups(speed, names, peer, ours).values()):
            return _DASH
        partial = f"; only {len(speedups)} of {len(names)}" if len(speedups) < len(names) else ""
        return f"**{statistics.geometric_mean(speedups):.2f}** (lowest {min(speedups):.2f}{partial})"

    groups = [(title, list(family), OURS, OPENVINO) for title, family in FAMILIES.items()]
    groups.append(("Held out from tuning", [name for name in BROAD if BROAD[name].held_out], OURS, OPENVINO))
    groups.append(("With `precision=bf16`", [name for name in BROAD if BROAD[name].bf16], OURS_BF16, OPENVINO_BF16))
    rows = ([t, ", ".join(names), mean(names, ours, ORT), mean(names, ours, peer)] for t, names, ours, peer in groups)
    return _markdown(["Family", "Models", f"Against {ORT}", f"Against {OPENVINO}"], (r for r in rows if r[2] != _DASH))


def _slower(speed: Table) -> str:
    def is_slower(row: Row) -> bool:
        return any(statistics.median(ratios(row, OURS, peer) or [1]) < 1 for peer in (ORT, OPENVINO, LLAMA_CPP))

    peers = [ORT, OPENVINO, *([LLAMA_CPP] if _speedups(speed, BROAD, LLAMA_CPP) else [])]
    rows = ([label, *(_speedup(row, OURS, peer) for peer in peers)] for label, row in rows_of(speed) if is_slower(row))
    return _markdown(["Workload", *(f"Against {peer}" for peer in peers)], rows)


def _beside(speed: Table, peer: str) -> str:
    """For a peer that only some runs have. The outputs of an earlier ortkiln are checked too."""

    def cells(label: str, row: Row) -> list[str]:
        checks = [_error(row, peer), _error(row, OURS), f"{row['change']:.1e}"] if peer == EARLIER else []
        return [label, _time(row, peer), _time(row, OURS), _speedup(row, OURS, peer), *checks]

    checks = [f"Error, {peer}", f"Error, {OURS}", "Between the two"] if peer == EARLIER else []
    titles = ["Workload", f"{peer} (ms)", f"{OURS} (ms)", "Speedup", *checks]
    return _markdown(titles, (cells(label, row) for label, row in rows_of(speed) if peer in row["seconds"]))


def _cores(table: Table, speed: Table) -> str:
    def cells(name: str, row: Row) -> list[str]:
        timed, kinds = main_rows(speed, [name]).get(name), list(row["16"].items())[:2]
        shares = (f"{sum(row[str(threads)].values()):.1%}" for threads in MODELLED_THREADS)
        causes = ", ".join(f"{kind} {share:.0%}" for kind, share in kinds if share >= 0.01)
        return [name, _time(timed, OURS) if timed else _DASH, *shares, causes or _DASH]

    rows = main_rows(table, WORKLOADS)
    titles = ["Workload", "Measured (ms)", *(f"Under {threads} tasks" for threads in MODELLED_THREADS), "Most at 16"]
    long = {
        name: sum(rows[name]["16"].values())
        for name, row in main_rows(speed, rows).items()
        if statistics.median(row["seconds"][OURS]) >= _LONG_SECONDS
    }
    summary = ""
    if long:
        worst, wide = max(long, key=long.__getitem__), sum(share <= 0.1 for share in long.values())
        summary = (
            f"Of the {len(long)} models that take 10 ms or more, {wide} have at least 90% of their work in steps "
            f"that can use 16 threads. The lowest is {worst}, with {1 - long[worst]:.0%}."
        )
    return f"{summary}\n\n{_markdown(titles, (cells(*row) for row in rows.items()))}".strip()


def _startup(table: Table) -> str:
    rows = dict(rows_of(table))
    gains = {
        label: row[EARLIER]["processor_seconds"] / row["cold"]["processor_seconds"]
        for label, row in rows.items()
        if EARLIER in row
    }

    def cells(label: str, row: Row) -> list[str]:
        seconds = (f"{row[start]['seconds']:.2f}" for start in (ORT, "cold", "warm"))
        colds = (
            f"{row[s]['processor_seconds']:.1f}" if s in row else _DASH for s in ("cold", EARLIER)[: 1 + bool(gains)]
        )
        return [label, *seconds, *colds, *(f"{row[start]['peak_mib']:.0f}" for start in (ORT, "cold", "warm"))]

    times, peaks = ([f"{start} ({unit})" for start in (ORT, "Cold", "Warm")] for unit in ("s", "MiB"))
    colds = ["Cold (processor s)", *([f"Cold, {EARLIER} (processor s)"] if gains else [])]
    text = _markdown(["Workload", *times, *colds, *peaks], (cells(*row) for row in rows.items()))
    if gains:
        mean, lowest = statistics.geometric_mean(gains.values()), min(gains.values())
        text += (
            f"\n\nThe {EARLIER} takes **{mean:.2f}** times the processor time for a cold start, as the geometric mean "
            f"over {len(gains)} models (lowest {lowest:.2f})."
        )
    return text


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

    plain = rows(lambda name: not WORKLOADS[name].unquantized)
    lowered = ((label, row) for label, row in rows_of(speed) if OURS_BF16 in row["seconds"])
    return {
        "headline": _headline(speed),
        "families": _families(speed),
        "slower": _slower(speed),
        "float32": _compared(plain, OURS, OPENVINO, distances=False),
        "bf16": _compared(lowered, OURS_BF16, OPENVINO_BF16, distances=False),
        "quantized": _compared(rows(lambda name: WORKLOADS[name].unquantized), OURS, OPENVINO, ".2g", distances=True),
        "llama": _beside(speed, LLAMA_CPP),
        "earlier": _beside(speed, EARLIER),
        "cores": _cores(parts.get("cores", {}), speed),
        "startup": _startup(parts.get("startup", {})),
        "growth": _growth(parts.get("growth", {})),
    }


def joined(parts: Mapping[str, Table]) -> str:
    return "\n\n".join(filter(None, sections(parts).values()))


def fill_page(page: str, results: Results) -> str:
    """Replaces what lies between each `<!-- NAME -->` and `<!-- end -->`."""
    others = [f"### `{options}`\n\n{_summary(parts)}" for options, parts in sorted(results.tables.items()) if options]
    texts = sections(results.tables.get("", {})) | {"machine": results.machine, "options": "\n\n".join(others)}
    texts["slower"] = texts["slower"] or (texts["headline"] and "No workload is slower.")
    failures = "\n".join(f"- Failed: {what}: `{why.replace('`', '')}`" for what, why in results.failures.items())
    texts["headline"] = f"{texts['headline']}\n\n{failures}".strip()
    return re.sub(
        rf"<!-- ({'|'.join(texts)}) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{texts[match[1]] or 'Not measured.'}\n\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def _summary(parts: Mapping[str, Table]) -> str:
    """The table beside an earlier ortkiln has our times and errors, and so stands for the others."""
    tables = sections(parts)
    return (
        "\n\n".join(tables[name] for name in ("headline", "families", "earlier"))
        if tables["earlier"]
        else joined(parts)
    )
