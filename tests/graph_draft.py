"""A random model under construction.

Each node runs on the CPU provider as it is added, so a recipe sees the real shapes and magnitudes for every feed.
"""

import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from helpers import cpu_session

F16, F32, F64, I32, I64, BOOL = map(np.dtype, ("f2", "f4", "f8", "i4", "i8", "?"))
OPSET = 21
STATIC_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 49)
DYNAMIC_SIZES = (0, 1, 1, 2, 2, 3, 3, 5, 7, 8, 9, 15, 16, 17, 31, 47, 48, 49)
MOST_ELEMENTS = 40_000


class Unsuitable(Exception):
    """A recipe does not apply to the values that it drew."""


def need(condition):
    if not condition:
        raise Unsuitable


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    arrays: list  # one for each feed
    exact: bool  # every correct implementation gives the same bits, so it may be compared, rounded or sorted
    precision: np.dtype  # the coarsest floating-point type that it was rounded to

    def __str__(self):
        return self.name

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def peak(self):
        return max(np.abs(array.astype(F64)).max(initial=0) for array in self.arrays)

    def sizes(self, axis):
        return [array.shape[axis] for array in self.arrays]

    def fixed(self, axis):
        """The size of an axis that has the same one in every feed."""
        need(len(set(self.sizes(axis))) == 1 and self.sizes(axis)[0] > 0)
        return self.sizes(axis)[0]


class Draft:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.float = self.choose([F32] * 6 + [F64, F16])
        self.feeds = [{} for _ in range(self.integer(2, 3))]
        self.inputs, self.constants, self.nodes, self.values, self.offered = [], {}, [], {}, []
        self._symbols = {name: [self.choose(DYNAMIC_SIZES) for _ in self.feeds] for name in "ABC"}
        for sizes in self._symbols.values():
            sizes[0] = max(sizes[0], 2)  # One feed is ordinary.
        self._count = 0

    def choose(self, options):
        need(len(options))
        return options[self.rng.integers(len(options))]

    def integer(self, low, high):
        need(low <= high)
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def name(self, prefix="v"):
        self._count += 1
        return f"{prefix}{self._count}"

    def random(self, shape, dtype):
        if dtype.kind == "f":
            return np.asarray(self.rng.standard_normal(shape), dtype)
        return np.asarray(self.rng.integers(0, 2, shape) if dtype == BOOL else self.rng.integers(-6, 7, shape), dtype)

    def input(self, dtype, rank=None):
        rank = self.choose([0, 1, 2, 2, 2, 3, 3, 3, 4, 4]) if rank is None else rank
        odds = [0.25 if axis == rank - 1 else 0.5 for axis in range(rank)]
        declared = [self.choose("ABC") if self.chance(odd) else self.choose(STATIC_SIZES) for odd in odds]
        shapes = [[self._symbols[s][i] if s in self._symbols else s for s in declared] for i in range(len(self.feeds))]
        if max(map(np.prod, shapes)) > MOST_ELEMENTS / 4:
            return self.input(dtype, rank)
        return self._declare(declared, [self.random(shape, dtype) for shape in shapes])

    def input_of(self, arrays):
        """An input with these contents. Its axes that vary have no names."""
        shapes = zip(*(array.shape for array in arrays), strict=True)
        return self._declare([sizes[0] if len(set(sizes)) == 1 else None for sizes in shapes], arrays)

    def _declare(self, shape, arrays):
        value = Value(self.name(), arrays, exact=True, precision=F64)
        self.inputs.append(helper.make_tensor_value_info(value.name, element_type(value.dtype), shape))
        self.values[value.name] = value
        return value

    def constant(self, content, dtype=I64):
        self.constants[name := self.name("c")] = np.asarray(content, dtype)
        return name

    def weights(self, shape, dtype, fan_in=1):
        return self.constant(self.random(shape, dtype) / (fan_in**0.5 if dtype.kind == "f" else 1), dtype)

    def pick(self, kinds="fib", ranks=range(6), exact=False):
        """A value that an earlier recipe gave, most likely a recent one."""
        fit = [v for v in self.offered if v.dtype.kind in kinds and v.rank in ranks and (v.exact or not exact)]
        need(fit)
        return fit[-min(self.rng.geometric(0.55), len(fit))]

    def op(self, op_type, *operands, exact=False, outputs=1, **attributes):
        """Adds a node. `exact` says that it rounds nothing. A body is given as text."""
        names = [self.name() for _ in range(outputs)]
        bodies = {key: text for key, text in attributes.items() if key == "body" or key.endswith("_branch")}
        attributes |= {key: onnx.parser.parse_graph(text) for key, text in bodies.items()}
        node = helper.make_node(op_type, list(map(str, operands)), names, **attributes)
        read = dict.fromkeys(re.findall(r"\b[vc]\d+\b", " ".join([*node.input, *bodies.values()])))
        sources = [self.values[name] for name in read if name in self.values]
        inputs = [helper.make_tensor_value_info(v.name, element_type(v.dtype), [None] * v.rank) for v in sources]
        alone = self._model([node], inputs, [onnx.ValueInfoProto(name=name) for name in names], read)
        try:
            session = cpu_session(alone)
            runs = [session.run(None, {v.name: v.arrays[i] for v in sources}) for i in range(len(self.feeds))]
        except Exception as error:
            raise Unsuitable from error
        self.nodes.append(node)
        for name, arrays in zip(names, zip(*runs, strict=True), strict=True):
            need(all(array.size <= MOST_ELEMENTS and array.ndim == arrays[0].ndim <= 5 for array in arrays))
            dtype = arrays[0].dtype
            is_exact = dtype.kind != "f" or (exact and all(v.exact for v in sources))
            precision = F64 if is_exact else min([dtype, *(v.precision for v in sources)], key=lambda t: t.itemsize)
            self.values[name] = Value(name, list(arrays), is_exact, precision)
        return self.values[names[0]] if outputs == 1 else [self.values[name] for name in names]

    def attempt(self, recipe, most_nodes):
        """Applies a recipe, or leaves the model as it was."""
        mark = len(self.nodes)
        try:
            results = recipe(self)
            results = [self._tamed(value) for value in (results if isinstance(results, list) else [results])]
            need(len(self.nodes) <= most_nodes)
            self.offered += results
        except Unsuitable:
            del self.nodes[mark:]

    def _tamed(self, x):
        """Keeps magnitudes near 1, so that errors do not grow and integers do not overflow."""
        need(np.isfinite(x.peak))
        if x.dtype.kind == "f" and x.peak > 8:
            need(x.peak < 4096)
            return self.op("Mul", x, self.constant(2 ** -np.ceil(np.log2(x.peak / 4)), x.dtype))
        return self.op("Mod", x, self.constant(11, x.dtype)) if x.peak > 200 else x

    def finish(self):
        """The model, its feeds and its outputs: every value that nothing reads, and a few others."""
        read = set(re.findall(r"\b[vc]\d+\b", " ".join(map(_reads, self.nodes))))
        made = [self.values[name] for node in self.nodes for name in node.output]
        outputs = [v for v in made if v.name not in read or (v in self.offered and self.chance(0.15))]
        inputs = [declared for declared in self.inputs if declared.name in read]
        declared = [helper.make_tensor_value_info(v.name, element_type(v.dtype), [None] * v.rank) for v in outputs]
        feeds = [{x.name: self.values[x.name].arrays[i] for x in inputs} for i in range(len(self.feeds))]
        return self._model(self.nodes, inputs, declared, read), feeds, outputs

    def _model(self, nodes, inputs, outputs, read):
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in read]
        graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _reads(node):
    return " ".join([*node.input, *(_reads(inner) for attribute in node.attribute for inner in attribute.g.node)])
