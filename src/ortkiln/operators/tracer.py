"""Lowers a source graph node by node, inferring symbolic shapes on the way."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ortkiln.background import checkpoint
from ortkiln.dim_specs import DimSpec, SizeRange
from ortkiln.garbage import collection_paused
from ortkiln.graph import dims, storage
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Block, Declined, Limits, Tensor, require
from ortkiln.graph.dims import Atom, Dim, Shape
from ortkiln.graph.source import DeclaredShape, SourceGraph, SourceNode
from ortkiln.operators.half_precision import Rounding
from ortkiln.operators.phases import find_phases
from ortkiln.operators.registry import find_rule
from ortkiln.operators.rule import Node
from ortkiln.plans import in_body, unknown_rank

MAX_NESTING = 16
_PLACEHOLDERS = frozenset({"any", "dyn", "dynamic", "none", "null", "unk", "unknown"})


@dataclass
class Trace:
    """A source graph in core operators. Unless nodes were declined, `graph` computes its outputs from its inputs."""

    graph: Graph
    declined: dict[int, str] = field(default_factory=dict)  # reasons by node id
    bugs: set[int] = field(default_factory=set)  # the declined nodes whose rules raised something else than `Declined`
    shapes: dict[str, Shape] = field(default_factory=dict)  # of every value whose rank is known
    nodes: dict[int, list[Tensor]] = field(default_factory=dict)  # what each node became
    names: dict[Dim, str] = field(default_factory=dict)  # the model's own, for the sizes that have one


class _Scope:
    """The values of a graph or of a subgraph."""

    def __init__(self, g: Graph, source: SourceGraph, values: MutableMapping[str, Tensor], depth: int = 0) -> None:
        self.g, self.source, self.values, self.depth = g, source, values, depth
        self._constants: dict[str, Tensor] = {}
        self._rounding = Rounding(source)

    def read(self, name: str) -> Tensor:
        if name in self.source.constants:
            data = self.source.constants[name]
            storage.compute_type(data.type)
            if name not in self._constants:
                self._constants[name] = self.g.constant(data.array)
            return storage.widen(self.g, self._constants[name], data.type, data.shape)
        storage.compute_type(self.source.values[name].type)
        require(name in self.values, unknown_rank(name))
        return self.values[name]

    def operand(self, reader: SourceNode | None, name: str) -> Tensor:
        origin = self._rounding.origin(reader, name) if reader else name
        return self._rounding.received(self.g, reader, name, self.read(origin))

    def lower(self, node: SourceNode) -> dict[str, Tensor]:
        checkpoint()
        rule = find_rule(node)
        operands = [self.operand(node, name) if name else None for name in node.inputs]
        inputs = tuple(self._rounding.input_type(node, name) if name else None for name in node.inputs)
        outputs = tuple(self.source.values[name].type if name else None for name in node.outputs)
        wanted = {name: storage.compute_type(type_) for name, type_ in zip(node.outputs, outputs, strict=True) if name}
        outer, self.g.origin = self.g.origin, f"{node.op_type} node {node.label!r}"
        try:
            results = rule.lower(self.g, operands, Node(node, inputs, outputs, self._subgraph))
        finally:
            self.g.origin = outer
        given = {name: result for name, result in zip(node.outputs, results, strict=False) if result is not None}
        for name, dtype in wanted.items():
            require(name in given, f"its output {node.outputs.index(name)} is not supported")
            assert given[name].dtype == dtype, f"output {name!r} is {given[name].dtype}, not {dtype}"
        return {name: self._rounding.given(self.g, node, name, given[name]) for name in wanted}

    def _subgraph(self, source: SourceGraph, args: Sequence[Tensor]) -> list[Tensor]:
        require(self.depth < MAX_NESTING, f"control flow is nested more than {MAX_NESTING} deep")
        require(len(args) == len(source.inputs), f"its body has {len(source.inputs)} inputs, not {len(args)}")
        values = ChainMap(dict(zip(source.inputs, args, strict=True)), self.values)
        inner = _Scope(self.g, source, values, self.depth + 1)
        for node in source.nodes:
            try:
                inner.values.update(inner.lower(node))
            except Declined as decline:
                raise Declined(in_body(node.op_type, node.label, str(decline))) from None
        return [inner.operand(None, name) for name in source.outputs]


def trace(
    source: SourceGraph,
    input_shapes: Mapping[str, DeclaredShape | None] | None = None,
    *,
    optimistic: bool = True,
    refused: Mapping[int, str] | None = None,
    limits: Limits | None = None,
    ranges: DimSpec | None = None,
    example: Mapping[str, Sequence[int]] | None = None,
) -> Trace:
    """Lowers every node but the `refused`. What a declined node gives is treated like an input.

    An optimistic trace assumes that sizes of one name are equal, and what `Graph.assume` is asked. The caller
    must see that named sizes lie in their `ranges`. The shapes of an `example` run choose between branches that differ
    in rank.
    """
    declared = {name: value.shape for name, value in source.values.items()} | dict(input_shapes or {})
    terms = _Terms(declared, optimistic, refused or {}, find_phases(source), limits, ranges or {}, example or {})
    first, places = _trace_once(source, terms, {})
    solved = _solve(first.graph) if optimistic and not first.declined else {}
    if not solved:
        return first
    # Sizes that turned out equal are spelled alike from the start, so that more shapes cancel and more patterns match.
    second, _ = _trace_once(source, terms, _by_place(places, solved))
    return first if second.declined else second


@dataclass(frozen=True)
class _Terms:
    declared: Mapping[str, DeclaredShape | None]
    optimistic: bool
    refused: Mapping[int, str]
    phases: Mapping[int, str]  # refused too, though their rules work
    limits: Limits | None
    ranges: DimSpec
    example: Mapping[str, Sequence[int]]


_Place = tuple[str, int]  # a value's name and an axis


def _by_place(places: Mapping[_Place, Dim], solved: Mapping[Atom, Dim]) -> dict[_Place, Dim]:
    return {place: dims.substitute(size, solved) for place, size in places.items()}


def _solve(g: Graph) -> dict[Atom, Dim]:
    """Input sizes that follow from the other ones, as sums of them."""
    solved: dict[Atom, Dim] = {}
    for a, b in g.equalities:
        zero = dims.substitute(a - b, solved)
        if not g.is_early(zero) or any(atom.kind != "symbol" for atom in dims.atoms_of(zero)):
            continue
        for atom in sorted(dims.symbols_of([zero]), key=lambda atom: (atom.high - atom.low, atom), reverse=True):
            sign = dims.terms_of(zero).get((atom,), 0)
            value = atom.dim - zero * sign
            if abs(sign) == 1 and atom not in dims.symbols_of([value]) and dims.bounds(value)[0] >= 0:
                solved = {other: dims.substitute(size, {atom: value}) for other, size in solved.items()}
                solved[atom] = value
                break
    return solved


@collection_paused()
def _trace_once(source: SourceGraph, terms: _Terms, known: Mapping[_Place, Dim]) -> tuple[Trace, dict[_Place, Dim]]:
    result = Trace(g := Graph(optimistic=terms.optimistic))
    scope = _Scope(g, source, {})
    places: dict[_Place, Dim] = {}
    named: dict[str, Dim] = {}

    def receive(name: str, shape: DeclaredShape | None, *, is_input: bool) -> None:
        element = source.values[name].type
        if element is None or shape is None:
            return
        sizes: list[Dim] = []
        for axis, size in enumerate(shape):
            if isinstance(size, int):
                sizes.append(size)
            elif terms.optimistic and size in named and not _is_doubtful(size, shape[:axis]):
                sizes.append(named[size])
            else:
                sizes.append(_new_size(g, terms.ranges.get(size or "")))
                if size:
                    named.setdefault(size, sizes[-1])
            if is_input:
                if name in terms.example and (atom := dims.as_atom(sizes[-1])):
                    g.example[atom] = terms.example[name][axis]
                places[name, axis] = sizes[-1]
                sizes[-1] = known.get((name, axis), sizes[-1])
                if isinstance(size, str) and not _is_doubtful(size, shape[:axis]):
                    result.names.setdefault(sizes[-1], size)
        result.shapes[name] = tuple(sizes)
        with suppress(Declined):  # the nodes that read it give the reason
            storage.compute_type(element)
            stored = g.input(storage.stored_shape(element, tuple(sizes)), element.storage)
            scope.values[name] = storage.widen(g, stored, element, tuple(sizes))

    for name in _received(source):
        receive(name, terms.declared[name], is_input=True)
    for node in source.nodes:
        start = len(g.main.nodes)
        inferred = _infer_shapes(scope, node) if node.id in terms.phases else {}
        reason = terms.refused.get(node.id) or terms.phases.get(node.id) or _attempt(scope, node, terms, result)
        if reason:
            result.declined[node.id] = reason
        result.nodes[node.id] = g.main.nodes[start:]
        for name in filter(None, node.outputs):
            if reason:
                receive(name, inferred.get(name, terms.declared[name]), is_input=False)
            else:
                result.shapes[name] = scope.values[name].shape
    for name in source.outputs:
        element = source.values[name].type
        if name in scope.values and element:
            g.main.results.append(storage.narrow(g, scope.values[name], element))
    return result, places


def _is_doubtful(name: str, earlier_axes: DeclaredShape) -> bool:
    """Whether a size's name may only say that it is dynamic. If such sizes must be equal, `_solve` finds it."""
    is_placeholder = not any(map(str.isalpha, name)) or name.lower() in _PLACEHOLDERS
    return is_placeholder or (name in earlier_axes and not name.startswith("\0"))  # the planner's own are proven


def _new_size(g: Graph, sizes: SizeRange | None) -> Dim:
    if sizes is None:
        return g.input_size()
    low, high = -(-sizes.low // sizes.step), sizes.high // sizes.step
    return sizes.step * (low if low == high else g.input_size(low, max(low, min(high, dims.MAX_SIZE // sizes.step))))


def _received(source: SourceGraph) -> list[str]:
    """The inputs, and for a subgraph the outer values that it reads."""
    made = {name for node in source.nodes for name in node.outputs}
    read = (name for node in source.nodes for name in node.reads())
    return [
        name for name in dict.fromkeys([*source.inputs, *read]) if name not in made and name not in source.constants
    ]


def _attempt(scope: _Scope, node: SourceNode, terms: _Terms, result: Trace) -> str | None:
    """Lowers a node, or says why not."""
    try:
        with scope.g.transaction():
            start = len(scope.g.main.nodes)
            results = scope.lower(node)
            if terms.limits:
                _check_limits(terms.limits, scope.source, node, Block(nodes=scope.g.main.nodes[start:]))
            scope.values.update(results)
    except Declined as decline:
        return str(decline)
    except Exception as error:
        result.bugs.add(node.id)
        return f"ortkiln has a bug in the rule for this node: {error!r}"
    return None


def _infer_shapes(scope: _Scope, node: SourceNode) -> dict[str, DeclaredShape]:
    """Of the outputs of a node that is left out. Where ONNX Runtime knows no rank, all that follows would be lost."""
    shapes: dict[str, DeclaredShape] = {}
    with suppress(Declined), scope.g.transaction():
        for name, result in scope.lower(node).items():
            shapes[name] = tuple(size if isinstance(size, int) else None for size in result.shape)
        raise Declined("only its shapes are wanted")
    return shapes


def _check_limits(limits: Limits, source: SourceGraph, node: SourceNode, made: Block) -> None:
    """Any operand or result may become an input or an output of a partition, so their stored types count too."""
    declared = (source.values[name].type for name in (*node.reads(), *node.outputs) if name in source.values)
    dtypes = {element.storage for element in declared if element}
    for tensor in made.walk():
        if not tensor.is_constant:
            dtypes.update(operand.dtype for operand in (tensor, *tensor.args))
            if reason := limits.refusal(tensor):
                raise Declined(reason)
    for dtype in sorted(dtypes, key=str):
        if not limits.holds(dtype):
            raise Declined(f"it needs the type {dtype}, which this device lacks")
