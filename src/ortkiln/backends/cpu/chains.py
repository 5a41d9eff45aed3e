"""Finds the float32 convolutions that run line by line, and joins neighbours into chains."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ortkiln.backends.cpu.dilation import split_dilated
from ortkiln.backends.cpu.grouping import separate_channels
from ortkiln.backends.cpu.kernels.chain import CHAIN, MOST_PIXELS, ChainAttrs, Layer, line_sizes, window_of
from ortkiln.backends.cpu.kernels.depthwise import DEPTHWISE, DepthwiseAttrs, image_sizes, tile_pixels
from ortkiln.backends.cpu.kernels.filters import Tile, choose_tile, is_finite, pack_filters
from ortkiln.fusions.epilogues import extend_epilogues
from ortkiln.graph import dims, fused, ops
from ortkiln.graph.builder import Graph, scalar_value
from ortkiln.graph.convolution import POINT, Slide, typical_side, zero_padded
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.indexing import beneath_views
from ortkiln.graph.rewriting import Uses, prune, rewrite
from ortkiln.targets import InstructionSet

# In words. Each line reads all of a chain's weights, so they must stay in the second-level cache with its lines.
_MOST_WEIGHTS, _MOST_LINES = 80 * 1024, 64 * 1024
_LARGE_IMAGE = 100 * 1024  # a smaller one stays there by itself
_LEAST_WIDTH = 20
_SHALLOW = 48  # channels
_GRANULE, _DIVIDING_GRANULE = 24, (4, 6, 8, 12)  # pixels: of a strip, and of the tiles that fill one
_WIDEST_STRIP = 16 * _GRANULE
_MOST_LAYERS, _MOST_BUFFERS = 3, 20


class _Link(NamedTuple):
    """A node that can be a layer of a chain."""

    node: Tensor
    image: Tensor
    layer: Layer
    is_sole_reader: bool  # of the image


def chain_convolutions(g: Graph, isa: InstructionSet, stays_dense: Callable[[Tensor], bool]) -> None:
    """Also gives depthwise, grouped and dilated convolutions their own forms, which chains then start from."""
    if not any(node.op is ops.WINDOW for node in g.main.walk()):
        return

    def specialize(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        return separate_channels(g, node, isa.lanes) if node.op is ops.RESHAPE else split_dilated(g, node)

    rewrite(g, specialize)
    extend_epilogues(g, (DEPTHWISE,))
    uses, chains = prune(g), dict[Tensor, list[_Link]]()
    for block in g.main.blocks():
        links = {node: link for node in block.nodes if (link := _as_link(node, uses)) and not stays_dense(node)}
        while links:
            chain = [links.popitem()[1]]
            while (before := links.get(chain[0].image)) and _can_precede(before, chain, isa):
                chain.insert(0, links.pop(before.node))
            if _pays(chain) and _strip(chain, isa):
                chains[chain[-1].node] = chain

    def replace(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        return _joined(g, chains[node], isa) if node in chains else None

    rewrite(g, replace)


def _unpadded(node: Tensor) -> tuple[Tensor, Slide, Slide] | None:
    """What a layer reads, and how."""
    if node.op is DEPTHWISE:
        return node.args[0], *node.get(DepthwiseAttrs)[:2]
    is_pointwise = node.get(ops.ContractAttrs).depth == 1
    return (node.args[0], POINT, POINT) if is_pointwise else zero_padded(node.args[0])


def _as_link(node: Tensor, uses: Uses) -> _Link | None:
    if node.op not in (fused.DENSE, DEPTHWISE) or node.rank not in (3, 4) or node.size == 0:
        return None
    x, weights = node.args[:2]
    if x.dtype != F32 or x.is_constant or not weights.is_constant or not 1 < dims.static(weights.size) <= _MOST_WEIGHTS:
        return None
    if node.op is fused.DENSE and (node.get(ops.ContractAttrs).batch or not is_finite(weights)):
        return None
    if not (found := _unpadded(node)) or found[0].rank != node.rank or _count_buffers([node]) > _MOST_BUFFERS:
        return None
    image, rows, columns = found
    channels = dims.static(weights.shape[-1 if node.op is DEPTHWISE else -2])
    layer = Layer(node.op is DEPTHWISE, rows, columns, channels, node.shape, Tile(1), node.epilogue, len(node.extras))
    if layer.depth * node.shape[-1] != weights.size:
        return None
    return _Link(node, image, layer, all(uses[each] == 1 for each in _down_to(image, x)))


def _count_buffers(nodes: Iterable[Tensor]) -> int:
    return sum(not arg.is_literal for node in nodes for arg in node.args[1:])


def _down_to(source: Tensor, view: Tensor) -> Iterator[Tensor]:
    yield view
    while view is not source:
        yield (view := view.args[0])


def _is_large(x: Tensor) -> bool:
    return math.prod(map(typical_side, x.shape[1:])) >= _LARGE_IMAGE


def _can_precede(before: _Link, chain: Sequence[_Link], isa: InstructionSet) -> bool:
    longer, layer = [before, *chain], before.layer
    growth = dims.static(layer.shape[-1]) / layer.channels
    if any(link.layer.has_window for link in chain):
        # Neighbouring strips and workgroups compute their common pixels twice. That pays only for an expansion.
        if layer.channels > _SHALLOW or growth < 2:
            return False
    elif not layer.has_window and growth <= 1 / 2:
        return False  # A projection's result is the cheapest place to end a chain.
    return (
        chain[0].is_sole_reader
        and len(longer) <= _MOST_LAYERS
        and sum(link.layer.has_window for link in longer) <= 1
        and _count_buffers(link.node for link in longer) <= _MOST_BUFFERS
        and sum(dims.static(link.node.args[1].size) for link in longer) <= _MOST_WEIGHTS
        and _is_large(before.node)
        and _strip(longer, isa) >= min(2 * _GRANULE, dims.bounds(chain[-1].node.shape[-2])[1])
    )


def _pays(chain: Sequence[_Link]) -> bool:
    """A single layer gains if it saves a copy of its image, or if its filters would not fill `dense`'s vectors."""
    last, has_window = chain[-1].node, any(link.layer.has_window for link in chain)
    width = last.shape[-2] if has_window else dims.product(last.shape[1:-1])
    # A line of unknown width may waste more of its last tile. One of unknown length may be a few tokens.
    if typical_side(width) < _LEAST_WIDTH * (1 if isinstance(width, int) else 2):
        return False
    if last.rank == 3 and not has_window and not isinstance(width, int):
        return False
    if len(chain) > 1 or (has_window and last.op is fused.DENSE):
        return True
    is_computed = beneath_views(chain[0].image).op.is_fusible
    return (is_computed or (not has_window and last.shape[-1] % 16 != 0)) and _is_large(chain[0].image)


def _strip(chain: Sequence[_Link], isa: InstructionSet) -> int:
    """The most pixels of a line of the result for which all lines fit, or 0."""
    layers, width = [link.layer for link in chain], chain[-1].node.shape[-2]
    widths = list(range(_WIDEST_STRIP, 0, -_GRANULE))
    if isinstance(width, int) and width <= _WIDEST_STRIP and layers[window_of(layers)].has_window:
        widths = [width, *(each for each in widths if each < width)]
    return next((each for each in widths if sum(map(math.prod, line_sizes(layers, each, isa.lanes))) <= _MOST_LINES), 0)


def _beneath_input_padding(g: Graph, link: _Link) -> _Link:
    """A model's input is padded with its channels first, as that copy is quicker. A chain needs none."""
    image, layer = link.image, link.layer
    if image.op is not ops.TRANSPOSE or (padded := image.args[0]).op is not ops.PAD or not layer.has_window:
        return link
    perm = image.get(ops.TransposeAttrs).perm
    inner, fill = padded.args
    if scalar_value(fill) != 0 or any(padded.shape[axis] != inner.shape[axis] for axis in (perm[0], perm[-1])):
        return link
    *_, top, left = (0, *(padded.get(ops.PadAttrs).lows[axis] for axis in perm[1:-1]))
    rows, columns = layer.rows._replace(low=layer.rows.low + top), layer.columns._replace(low=layer.columns.low + left)
    return link._replace(image=g.transpose(inner, perm), layer=layer._replace(rows=rows, columns=columns))


def _joined(g: Graph, chain: Sequence[_Link], isa: InstructionSet) -> Tensor:
    last, strip = chain[-1].node, _strip(chain, isa)
    found = _unpadded(chain[0].node)  # again, as it may have been replaced since
    assert found
    chain = [_beneath_input_padding(g, chain[0]._replace(image=found[0])), *chain[1:]]
    middle = window_of([link.layer for link in chain])
    is_whole = chain[middle].layer.has_window and strip == last.shape[-2] and image_sizes(last.shape)[1] != 1
    layers, operands = [], [chain[0].image]
    for position, link in enumerate(chain):
        layer, weights = link.layer, link.node.args[1]
        width, filters = layer.shape[-2], dims.static(layer.shape[-1])
        pixels = width if is_whole and isinstance(width, int) else None
        if layer.is_depthwise:
            tile = Tile(tile_pixels(width) if is_whole else 8)
        else:
            taps = layer.rows.taps * layer.columns.taps
            heights = range(3, MOST_PIXELS + 1) if is_whole or position < middle else _DIVIDING_GRANULE
            if position < middle and not is_whole:
                pixels = chain[middle].layer.columns.reach(strip)
            tile = choose_tile(isa, taps, layer.channels, filters, heights, pixels)
            weights = pack_filters(g, g.reshape(weights, (taps, layer.channels, filters)), tile, isa.lanes)
        layers.append(layer._replace(tile=tile))
        operands += [weights, *link.node.extras]
    granule = math.lcm(*(layer.tile.pixels for layer in layers[middle:]))
    g.origin = chain[middle].node.origin
    return g.node(CHAIN, operands, last.shape, last.dtype, ChainAttrs(tuple(layers), strip, granule))
