"""Writes docs/reference/operators.md from the lowering rules."""

import argparse
import functools
import inspect
import sys
from collections import defaultdict
from pathlib import Path

import onnx.defs

from ortkiln.graph import storage
from ortkiln.graph.core import Declined
from ortkiln.graph.source import ElementType
from ortkiln.operators.registry import all_rules
from ortkiln.operators.rule import Rule

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "operators.md"
# Later opsets are left out, so that the page does not change with the installed `onnx`.
NEWEST_OPSET = 28

INTRODUCTION = """\
# Operators

<!-- Written by `python scripts/generate_operator_docs.py`. To change a note, edit the docstring of its rule. -->

ortkiln compiles the operators below. Any other node stays on ONNX Runtime's CPU provider, and so does one whose
version, attributes or operands its rule declines. `ortkiln explain MODEL` gives the reason for each such node.

A version is an opset in which the operator changed: a model of opset 17 has version 14 of Add. ONNX Runtime inlines
model-local functions and turns Constant nodes into initializers, so those need no rules.
"""


def note(rule: Rule) -> str:
    function = rule.function.func if isinstance(rule.function, functools.partial) else rule.function
    paragraph = (inspect.getdoc(function) or "").split("\n\n")[0]
    return " ".join(paragraph.split()).replace("|", r"\|")


def operator_table(rules: list[Rule]) -> str:
    versions: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rule in rules:
        versions[rule.op_type, note(rule)] += rule.versions
    rows = sorted((name.lower(), sorted(numbers), name, text) for (name, text), numbers in versions.items())
    lines = [f"| {name} | {', '.join(map(str, numbers))} | {text} |" for _, numbers, name, text in rows]
    return "\n".join(["| Operator | Versions | Notes |", "|---|---|---|", *lines, ""])


def type_table() -> str:
    groups = defaultdict(list)
    for element in ElementType:
        name = {"FLOAT": "float32", "DOUBLE": "float64"}.get(element.name, element.name.lower())
        try:
            computed = storage.compute_type(element).name
            treatment = "Computed as they are" if computed == name else f"Stored as they are, computed in {computed}"
            groups[treatment].append(name)
        except Declined:
            groups["Left to the CPU provider"].append(name)
    groups["Left to the CPU provider"] = [*groups.pop("Left to the CPU provider"), "sequences", "maps", "optionals"]
    lines = [f"| {', '.join(names)} | {treatment} |" for treatment, names in groups.items()]
    return "\n".join(["| Types | Treatment |", "|---|---|", *lines, ""])


def operators_without_rules(covered: set[str]) -> str:
    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if not s.domain and s.since_version <= NEWEST_OPSET]
    newest = {schema.name: schema for schema in sorted(schemas, key=lambda schema: schema.since_version)}
    missing = [schema for name, schema in sorted(newest.items()) if name not in {*covered, "Constant"}]
    functions = [s.name for s in missing if s.has_function or s.has_context_dependent_function]
    return (
        f"These standard operators stay on the CPU provider: "
        f"{', '.join(s.name for s in missing if s.name not in functions)}. So does all of `ai.onnx.ml`.\n\n"
        f"ONNX defines these as functions: {', '.join(functions)}. Where the CPU provider has no kernel for one, "
        "ONNX Runtime expands it, and ortkiln takes the parts that it has rules for.\n"
    )


def page() -> str:
    by_domain = defaultdict(list)
    for rule in all_rules():
        by_domain[rule.domain].append(rule)
    sections = [INTRODUCTION, "## Types\n", type_table()]
    for domain, rules in sorted(by_domain.items()):
        sections += [f"## `{domain or 'ai.onnx'}`\n", operator_table(rules)]
    sections += ["## Operators without a rule\n", operators_without_rules({rule.op_type for rule in by_domain[""]})]
    return "\n".join(sections)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if the page is out of date, and write nothing")
    if not parser.parse_args().check:
        PAGE.write_text(page())
    elif PAGE.read_text() != page():
        sys.exit("docs/reference/operators.md is out of date; run `python scripts/generate_operator_docs.py`")
    print("docs/reference/operators.md agrees with the rules")


if __name__ == "__main__":
    main()
