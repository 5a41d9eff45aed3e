"""Finds the outputs that can be made by updating an input where it lies, as a cache of keys and values is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from ortkiln.graph import ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.indexing import is_update, keeps_order, underlying
from ortkiln.steps.schedule import Schedule


def reusable_inputs(g: Graph, in_place: Collection[int], schedule: Schedule) -> dict[Tensor, Tensor]:
    """For each output that is an `update`, the input that it may overwrite, if nothing else needs that."""
    main = g.main
    results = [underlying(result) for result in main.results]
    updates = [results[position] for position in in_place if is_update(results[position])]
    if not updates:
        return {}
    readers = Counter(tensor for node in main.walk() if node in schedule.stored for tensor in schedule.reads(node))
    readers.update(underlying(result) for block in main.blocks() for result in block.results)
    reusable = {}
    for node in updates:
        start, *rest = node.args
        if start.op is not ops.SELECT or start in schedule.stored or results.count(node) > 1:
            continue
        source = start.args[1]
        while (source.op is ops.PAD or keeps_order(source)) and source not in schedule.stored:
            source = source.args[0]
        others = {tensor for arg in rest for tensor in ({arg} if arg in schedule.stored else schedule.reads(arg))}
        if source.op is ops.INPUT and readers[source] == 1 and source not in others:
            reusable[node] = source
    return reusable
