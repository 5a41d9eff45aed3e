"""Finds the rule for a node."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator
from functools import cache

from ortkiln import operators
from ortkiln.graph.core import Declined
from ortkiln.graph.source import SourceNode
from ortkiln.operators.rule import Rule


def all_rules() -> Iterator[Rule]:
    """The rules of every module in this package that has a `lowers`."""
    for module in pkgutil.walk_packages(operators.__path__, f"{operators.__name__}."):
        yield from getattr(importlib.import_module(module.name), "lowers", ())


@cache
def _table() -> dict[tuple[str, str], dict[int, Rule]]:
    table: dict[tuple[str, str], dict[int, Rule]] = {}
    for rule in all_rules():
        versions = table.setdefault((rule.domain, rule.op_type), {})
        assert versions.keys().isdisjoint(rule.versions), f"two rules for {rule.op_type}"
        versions.update(dict.fromkeys(rule.versions, rule))
    return table


def find_rule(node: SourceNode) -> Rule:
    domain = "" if node.domain == "ai.onnx" else node.domain
    name = f"{domain}.{node.op_type}" if domain else node.op_type
    versions = _table().get((domain, node.op_type))
    if versions is None:
        raise Declined(f"operator {name} is not supported")
    if node.version not in versions:
        raise Declined(f"version {node.version} of operator {name} is not supported")
    return versions[node.version]
