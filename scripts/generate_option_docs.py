"""Writes the tables of docs/reference/options.md from the options' declarations."""

import argparse
import ast
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import pairwise, takewhile
from pathlib import Path

from ortkiln.declarations import declared
from ortkiln.engines.engines import EngineOptions
from ortkiln.engines.vendors import VENDORS
from ortkiln.options import Options
from ortkiln.parsers import parse_bytes
from ortkiln.session.session import ProfilingOptions

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "options.md"
# The provider's tables are named after their first options, and each ends where the next begins.
TABLE = re.compile(r"(?<=<!-- table: )(\w+) -->\n.*?(?=<!-- end -->)", re.DOTALL)
HEADER = ["Name", "Default", "Affects", "Meaning"]


def docstrings(kind: type) -> Iterator[tuple[str, str]]:
    """Python does not keep those of fields, so they are read from the source."""
    for owner in kind.__mro__[:-2]:
        for pair in pairwise(ast.parse(inspect.getsource(owner)).body[0].body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    yield name, " ".join(text.split())


def rows(kind: type) -> Iterator[tuple[str, list[str]]]:
    described = dict(docstrings(kind))
    for field in fields(kind):
        if field.name not in described:
            sys.exit(f"{kind.__name__}.{field.name} needs a docstring")
        entry = declared(kind)[field.name]
        meaning, _, default = (part.removesuffix(".") for part in described[field.name].partition(" Default: "))
        defaults = [*(f"`{name}`" for name in entry.variables), default or show_default(kind, field.name)]
        affects = entry.affects.name.capitalize() + (", kept" if entry.kept else "")
        yield field.name, [f"`{field.name}`", ", else ".join(defaults), affects, meaning]


def show_default(kind: type, name: str) -> str:
    entry = declared(kind)[name]
    value = entry.default() if callable(entry.default) else entry.default
    if value in (None, (), {}):
        return "None"
    if entry.parse is parse_bytes and value % 2**30 == 0:
        return f"`{value >> 30}G`"
    return f"`{entry.spell(value) if kind is Options else value}`"


def table(header: list[str], body: Iterable[list[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |\n" for row in (header, *body))
    return "".join([first, "|---" * len(header), "|\n", *rest])


def vendor_tables() -> Iterator[str]:
    for backend, (_, kind) in VENDORS.items():
        keys = {name: entry.key and f"`{entry.key}`" for name, entry in declared(kind).items()}
        yield f"### `{backend}={kind.__name__}(...)`\n"
        yield table([*HEADER, "The provider's key"], ([*row, keys[name] or "None"] for name, row in rows(kind)))


def page(old: str) -> str:
    provider = dict(rows(Options))
    tables = {
        "session": table(HEADER, (row for kind in (EngineOptions, ProfilingOptions) for _, row in rows(kind))),
        "vendors": "\n".join(vendor_tables()),
    }
    firsts = [name for name in TABLE.findall(old) if name not in tables]
    names = list(provider)
    if names[0] not in firsts:
        sys.exit(f"the page needs a table that starts at {names[0]!r}")
    for first in firsts:
        others = takewhile(lambda name: name not in firsts, names[names.index(first) + 1 :])
        tables[first] = table(HEADER, (provider[name] for name in (first, *others)))
    return TABLE.sub(lambda found: f"{found[1]} -->\n\n{tables[found[1]]}\n", old)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date, and write nothing")
    old = PAGE.read_text(encoding="utf-8")
    if not parser.parse_args().check:
        PAGE.write_text(page(old), encoding="utf-8")
    elif old != page(old):
        sys.exit("docs/reference/options.md is out of date; run `python scripts/generate_option_docs.py`")
    print("docs/reference/options.md agrees with the declarations")


if __name__ == "__main__":
    main()
