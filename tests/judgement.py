"""Judges outputs by the CPU provider's, with no tolerance but what rounding can be shown to do to each element.

Where an output differs, the CPU provider runs the model again node by node, and each result is moved by the rounding
error that its operator may have (`rounding_errors.py`). An element is right if such runs surround it. So a comparison
may flip only where its operand is a rounding error from the threshold, and an exact result must be met exactly.
"""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from helpers import cpu_session, our_session
from rounding_errors import BOUNDS, Step, finite_size, linear, sum_ulps, terms_of

MOST_RUNS = 1000  # a few settle nearly all; the rest find what only one rounding of many gives
# Only for the count: an element that is further off, relative to itself, is said to be excused.
ORDINARY_ULPS = 256
ILL_CONDITIONED, BY_POSITION = "ill-conditioned", "NaN by position"
# The CPU provider keeps or loses a NaN by its place in a vector. These are the signs that make each a maximum.
EXTREMES = {"MaxPool": 1, "GlobalMaxPool": 1, "ReduceMax": 1, "ReduceMin": -1}


class Mismatch(AssertionError):
    pass


class Judge:
    """`counts` has how many results it saw, and how many of them it excused for each cause."""

    def __init__(self, model, *, optimize=False):
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        # A provider is offered the graph after the basic optimizations.
        levels = ort.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_ENABLE_BASIC if optimize else levels.ORT_DISABLE_ALL
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder, "model.onnx"))
            self.session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            # It spells out where the CPU provider rounds to float16.
            self.model = onnx.load(options.optimized_model_filepath)
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in self.model.graph.initializer}
        self.names = [output.name for output in self.session.get_outputs()]
        self.counts, self._sessions = Counter(), {}

    def check(self, feed, outputs):
        """Raises `Mismatch` unless these outputs are right for this feed."""
        expected = self.session.run(None, feed)
        with np.errstate(all="ignore"):
            doubts = [_Doubt(*each) for each in zip(self.names, outputs, expected, strict=True)]
            for number in range(MOST_RUNS):
                if not (unsettled := [doubt for doubt in doubts if doubt.open.any()]):
                    break
                run = _Run(self, feed, number)
                for doubt in unsettled:
                    doubt.admit(run.values[doubt.name], doubt.name in run.after_nan)
            for doubt in doubts:
                doubt.conclude(self.counts)

    def evaluate(self, position, values):
        """One node's results on the CPU provider."""
        node = self.model.graph.node[position]
        if position not in self._sessions:
            inputs = [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
                for name, x in values.items()
            ]
            graph = helper.make_graph([node], "step", inputs, [onnx.ValueInfoProto(name=n) for n in node.output if n])
            model = helper.make_model(graph, ir_version=self.model.ir_version, opset_imports=self.model.opset_import)
            self._sessions[position] = cpu_session(model)
        return self._sessions[position].run(None, values)


class _Doubt:
    """The elements of an output that differ from the CPU provider's, and the range that runs have given for each."""

    def __init__(self, name, actual, expected):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            raise Mismatch(f"{name} is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}")
        self.name, self.dtype, self.size, self.after_nan = name, actual.dtype, actual.size, False
        self.places = np.flatnonzero((actual != expected) & ((actual == actual) | (expected == expected)))
        self.actual, self.expected = (self._take(x) for x in (actual, expected))
        self.low = self.high = self.expected
        self.open = np.ones(len(self.places), bool)

    def _take(self, x):
        return x.ravel()[self.places].astype(np.float64 if x.dtype.kind == "f" else np.longdouble)

    def admit(self, result, after_nan):
        seen = self._take(result)
        self.after_nan |= after_nan
        self.low, self.high = np.fmin(self.low, seen), np.fmax(self.high, seen)
        # Both sides have errors, and a few runs do not reach the ends of the range.
        margin = np.nan_to_num(self.high - self.low, posinf=0) / 2
        margin = margin if self.dtype.kind == "f" else np.floor(margin)
        inside = (self.low - margin <= self.actual) & (self.actual <= self.high + margin)
        self.open &= ~(inside | (np.isnan(seen) & np.isnan(self.actual)))

    def conclude(self, counts):
        if self.open.any():
            at = np.flatnonzero(self.open)[0]
            raise Mismatch(
                f"{self.name} is wrong in {self.open.sum()} of {self.size} places: element {self.places[at]} is "
                f"{self.actual[at]:.9g} for {self.expected[at]:.9g}, and rounding gives "
                f"{self.low[at]:.9g} to {self.high[at]:.9g}"
            )
        excused = np.ones_like(self.open)
        if self.dtype.kind == "f":
            ulps = min(ORDINARY_ULPS, 0.002 / np.finfo(self.dtype).eps)
            ulp = np.spacing(np.abs(self.expected).astype(self.dtype)).astype(np.float64)
            excused = ~(np.abs(self.actual - self.expected) <= ulps * ulp)
        counts["results"] += self.size
        counts[BY_POSITION if self.after_nan else ILL_CONDITIONED] += int(excused.sum())


class _Run:
    """The model's values when each node errs. Runs come in pairs, whose errors are opposite."""

    def __init__(self, judge, feed, number):
        self.judge, self.number, self.rng = judge, number, np.random.default_rng(number // 2)
        self.sign = (-1) ** number
        self.values, self.after_nan, self.summed = judge.constants | feed, set(), set()
        self.products = {}  # the ulps of each, where it is inexact
        for position, node in enumerate(judge.model.graph.node):
            read = {name: self.values[name] for name in _reads(node) if name in self.values}
            for name, y in zip(filter(None, node.output), judge.evaluate(position, read), strict=True):
                if y.dtype.kind == "f" and y.size:
                    y = self._erring(self._step(position, node, y), name)
                self.values[name] = y
                for marked in (self.after_nan, self.summed):
                    marked.update([name] * (not marked.isdisjoint(read)))

    def _step(self, position, node, y):
        def rerun(operands):
            given = {name: np.asarray(x, self.values[name].dtype) for name, x in zip(node.input, operands) if name}  # noqa: B905
            return self.judge.evaluate(position, {name: self.values[name] for name in node.input if name} | given)[0]

        return Step(node, [self.values.get(name) for name in node.input], y, rerun)

    def _erring(self, step, name):
        op_type = step.node.op_type
        if op_type in EXTREMES and np.isnan(step.operands[0]).any():
            self.after_nan.add(name)
            return _extreme_with_nan(step, EXTREMES[op_type])
        if op_type == "ReduceLogSumExp" and (np.isnan(step.operands[0]).any() and np.isinf(step.y).any()):
            # It finds its greatest term in the same way, and stops at an infinite one.
            self.after_nan.add(name)
            step.y = step.y + 0 * step.rerun([np.clip(step.operands[0], 0, 1), *step.operands[1:]])
        if op_type.startswith("Reduce"):
            self.summed.add(name)
        if op_type == "Add" and (rounded := [self.products[x] for x in step.node.input if x in self.products]):
            # A bias may be one more term of a product's sum.
            return np.asarray(self._moved(step.y, step.ulps(rounded[0], finite_size(step.size)), step.y), step.y.dtype)
        if op_type not in BOUNDS or (op_type == "Div" and step.node.input[1] not in self.summed):
            return step.y
        error, center = BOUNDS[op_type](step), step.y.astype(np.float64)
        if isinstance(error, tuple):
            true, error = error
            center = true if self.number < 2 or self.rng.random() < 0.7 else center
        if op_type == "MatMul":
            self.products[name] = (error > 0) * sum_ulps(terms_of(step))
        y = self._moved(center, np.nan_to_num(error, posinf=0), step.operands[0])
        # A sum whose terms' sizes overflow gives any of these, by its order.
        if BOUNDS[op_type] is linear and (overflows := np.isinf(error)).any():
            y = np.where(overflows, self.rng.choice([np.nan, np.inf, -np.inf, 0], y.shape) + y, y)
        return np.asarray(np.maximum(y, 0) if op_type in ("Softmax", "Exp", "ReduceL2") else y, step.y.dtype)

    def _moved(self, y, error, x):
        """Elements err each in its own way. Later runs also move all one way, or onto a whole number or the operand."""
        style = self.rng.choice(["fully", "partly", "alike", "onto", "not"])
        style = "fully" if self.number < 2 else style
        if style == "onto":
            target = x if x.shape == y.shape and self.rng.random() < 0.5 else np.rint(y)
            return np.where(np.abs(target - y) <= error, target, y)
        signs = (self.rng.integers(2, size=() if style == "alike" else y.shape, dtype=np.int8) * 2 - 1) * self.sign
        share = self.rng.random(y.shape) ** 3 if style == "partly" else self.rng.random() if style == "alike" else 1
        return y if style == "not" else y + error * signs * share


def _extreme_with_nan(step, sign):
    """What the manual promises: a pool keeps any NaN, and a reduction only a leading one."""
    x, *others = step.operands
    is_nan = np.isnan(x)
    if step.node.op_type.endswith("Pool"):
        scalar = step.node.op_type == "MaxPool" and (x.ndim == 3 or step.attribute("strides", [1])[-1] > 2)
        return step.y if scalar or x.dtype == np.float64 else np.where(step.rerun([is_nan]) > 0, np.nan, step.y)
    numbers = step.rerun([np.where(is_nan, -sign * np.inf, x), *others])
    earliness = -sign * np.arange(x.size).reshape(x.shape)
    leads = step.rerun([earliness, *others]) == step.rerun([np.where(is_nan, earliness, -sign * np.inf), *others])
    return np.where(leads, np.nan, numbers)


def _reads(node):
    body = [inner for attribute in node.attribute for inner in attribute.g.node]
    made = {name for inner in body for name in inner.output}
    return [*node.input, *(name for inner in body for name in _reads(inner) if name not in made)]


def assert_right(model, feeds, **options):
    """Runs each of the named feeds on one session without CPU fallback, and returns its plan."""
    ours, judge = our_session(model, **options), Judge(model)
    for name, feed in feeds.items():
        try:
            judge.check(feed, ours.run(None, feed))
        except Mismatch as mismatch:
            raise Mismatch(f"{name}: {mismatch}") from None
    return ours.plan
