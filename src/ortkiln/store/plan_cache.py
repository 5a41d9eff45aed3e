"""Keeps the plans of large graphs in the cache: tracing them again would take most of a warm start."""

from __future__ import annotations

import json
from collections.abc import Set
from dataclasses import astuple

from ortkiln.artifacts.archive import Archive, digest
from ortkiln.artifacts.cache import Cache, make_key
from ortkiln.declarations import Affects, spell_options
from ortkiln.graph.encoding import Decoder, Encoder
from ortkiln.graph.source import SourceGraph
from ortkiln.planner.plan import GraphPlan, plan_graph
from ortkiln.plans import Decline, TooSmall
from ortkiln.store.records import decode_variants, encode_variants
from ortkiln.variants.partition import Partition
from ortkiln.variants.settings import Settings

_FEWEST_NODES = 100
_DECLINES = {kind.__name__: kind for kind in (Decline, TooSmall)}  # those that a final plan can have


def find_plan(graph: SourceGraph, settings: Settings, taken: Set[int], nested: bool) -> GraphPlan:
    """What `plan_graph` gives. Rules may look at the weights, so these are part of the key.

    The entry refers to the graph's own weights. What was folded from them is stored, and the key encrypts it.
    """
    if len(graph.nodes) < _FEWEST_NODES or not _may_store(settings):
        return plan_graph(graph, settings, taken, nested)
    encoder, cache = Encoder(), Cache(settings.options, settings.warn)
    key = make_key(
        {
            "graph": json.dumps(encoder.graph(graph)),
            "weights": digest(encoder.digests).hex(),
            "offer": repr((sorted(taken), nested, settings.allow_fallback, settings.exports)),
            "options": repr(spell_options(settings.options, Affects.ANSWERS, Affects.CODE)),
            **settings.backend.identity,
        }
    )
    if entry := cache.read(key):
        decoder = Decoder([*encoder.buffers, *entry.buffers], entry.content["atoms"])
        partitions = [
            Partition(decoder.graph(source), decode_variants(variants, decoder, settings.backend))
            for source, variants in entry.content["partitions"]
        ]
        return GraphPlan(partitions, [_DECLINES[kind](*fields) for kind, *fields in entry.content["declined"]])

    plan, borrowed = plan_graph(graph, settings, taken, nested), len(encoder.buffers)
    records = [(encoder.graph(each.graph), encode_variants(each.variants, encoder)) for each in plan.partitions]
    if plan.is_final and (nested or all(variants for _, variants in records)):
        declined = [(type(decline).__name__, *astuple(decline)) for decline in plan.declined]
        content = {"partitions": records, "declined": declined, "atoms": encoder.atoms}
        cache.write(key, Archive(content, encoder.buffers[borrowed:]))
    return plan


def _may_store(settings: Settings) -> bool:
    """Not if the plan depends on files, or if making it is wanted for its side effects."""
    options = settings.options
    writes_files = any(getattr(options, name) for name in spell_options(options, Affects.FILES))
    usable = options.cache and not settings.backend.obstacle and settings.timeline is None
    return usable and not options.input_files and not writes_files
