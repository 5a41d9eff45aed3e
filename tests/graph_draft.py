"""A random model under construction.

Each node runs on the CPU provider as it is added, so a recipe sees the real shapes and magnitudes for every feed.
"""

import re
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import everyday_data
from helpers import cpu_session

F16, F32, F64, I32, I64, BOOL = map(np.dtype, ("f2", "f4", "f8", "i4", "i8", "?"))
MICROSOFT = "com.microsoft"
OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid(MICROSOFT, 1)]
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
        self._count, self._whole_weights = 0, self.choose([0, 0.3, 1])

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
        value = Value(self.name(), arrays)
        self.inputs.append(helper.make_tensor_value_info(value.name, element_type(value.dtype), shape))
        self.values[value.name] = value
        return value

    def constant(self, content, dtype=I64):
        self.constants[name := self.name("c")] = np.asarray(content, dtype)
        return name

    def weights(self, shape, dtype, fan_in=1):
        if dtype.kind == "f" and self.chance(self._whole_weights):
            return self.constant(self.choose([np.ones(shape), *[self.rng.integers(-2, 3, shape)] * 2]), dtype)
        return self.constant(self.random(shape, dtype) / (fan_in**0.5 if dtype.kind == "f" else 1), dtype)

    def pick(self, kinds="fib", ranks=range(6)):
        """A value that an earlier recipe gave, most likely a recent one."""
        fit = [v for v in self.offered if v.dtype.kind in kinds and v.rank in ranks]
        need(fit)
        return fit[-min(self.rng.geometric(0.55), len(fit))]

    def op(self, op_type, *operands, outputs=1, domain="", **attributes):
        """Adds a node. A body is given as text."""
        names = [self.name() for _ in range(outputs)]
        bodies = {key: text for key, text in attributes.items() if key == "body" or key.endswith("_branch")}
        attributes |= {key: onnx.parser.parse_graph(text) for key, text in bodies.items()}
        node = helper.make_node(op_type, list(map(str, operands)), names, domain=domain, **attributes)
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
            self.values[name] = Value(name, list(arrays))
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
        """The model, and its feeds by name. Its outputs are every value that nothing reads, and a few others."""
        read = set(re.findall(r"\b[vc]\d+\b", " ".join(map(_reads, self.nodes))))
        made = [self.values[name] for node in self.nodes for name in node.output]
        outputs = [v for v in made if v.name not in read or (v in self.offered and self.chance(0.15))]
        inputs = [declared for declared in self.inputs if declared.name in read]
        declared = [helper.make_tensor_value_info(v.name, element_type(v.dtype), [None] * v.rank) for v in outputs]
        feeds = [{x.name: self.values[x.name].arrays[i] for x in inputs} for i in range(len(self.feeds))]
        named = {f"feed {number}": feed for number, feed in enumerate(feeds)}
        named |= {kind: self._refilled(feeds, kind) for kind in everyday_data.KINDS if kind != "gaussian"}
        return self._model(self.nodes, inputs, declared, read), named

    def _refilled(self, feeds, kind):
        """One of the feeds, most likely the ordinary one, with data of this kind in all or most of its floats."""
        feed, share = self.choose([feeds[0], feeds[0], *feeds]), self.choose([1, 1, 0.6])
        chosen = {name: x for name, x in feed.items() if x.dtype.kind == "f" and self.chance(share)}
        return feed | {name: everyday_data.sample(self.rng, kind, x.shape, x.dtype) for name, x in chosen.items()}

    def _model(self, nodes, inputs, outputs, read):
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in read]
        graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
        return helper.make_model(graph, ir_version=10, opset_imports=OPSETS)


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _reads(node):
    return " ".join([*node.input, *(_reads(inner) for attribute in node.attribute for inner in attribute.g.node)])
