"""Models of about `count` nodes, in the forms that strain different stages. Each takes a float `x` of shape [n, 8]."""

import numpy as np

from helpers import parse

# RandomUniformLike stays on the CPU provider. With equal limits its result is known.
ONES = "RandomUniformLike<low=1.0, high=1.0>"
EYE = np.eye(8, dtype=np.float32)


def _model(steps, result, **weights):
    return parse(
        f"g (float[n, 8] x) => (float[?, ?] y) {{ x0 = Identity(x) {' '.join(steps)} y = {result} }}", **weights
    )


def _repeated(template, times, **weights):
    """`template` makes `{y}` from `{x}`, and `{i}` numbers its other values."""
    steps = (template.format(x=f"x{i}", y=f"x{i + 1}", i=i) for i in range(times))
    return _model(steps, f"Identity(x{times})", **weights)


def chain(count):
    return _repeated("a{i} = Add({x}, x) {y} = Neg(a{i})", count // 2)


def fan(count):
    """Every branch lives until the last node."""
    branches = range(count // 2)
    steps = (f"a{i} = MatMul(x0, w{i}) b{i} = Relu(a{i})" for i in branches)
    weights = {f"w{i}": EYE * np.float32(1 + i / count) for i in branches}
    return _model(steps, f"Concat<axis=1>({', '.join(f'b{i}' for i in branches)})", **weights)


def layers(count):
    weights = {f"w{i}": np.roll(EYE, i, 0) * np.float32(1 + i / count**2) for i in range(count // 3)}
    weights |= {f"b{i}": np.full(8, i / count**2, np.float32) for i in range(count // 3)}
    return _repeated("p{i} = MatMul({x}, w{i}) q{i} = Add(p{i}, b{i}) {y} = Relu(q{i})", count // 3, **weights)


def unlike_layers(count):
    """Each needs a kernel of its own."""
    scales = {f"s{i}": np.float32(1 + (i + 1) / 2**20) for i in range(count // 2)}
    return _repeated("p{i} = MatMul({x}, w) {y} = Mul(p{i}, s{i})", count // 2, w=EYE, **scales)


def alternating(count):
    """A partition for every three nodes, all alike."""
    return _repeated(
        f"p{{i}} = MatMul({{x}}, w) r{{i}} = {ONES}(p{{i}}) {{y}} = Mul(p{{i}}, r{{i}})", count // 3, w=EYE
    )


def alternating_unlike(count):
    """Each partition needs a program of its own."""
    scales = {f"s{i}": np.float32(1 + (i + 1) / 2**20) for i in range(count // 4)}
    template = (
        f"p{{i}} = MatMul({{x}}, w) q{{i}} = Mul(p{{i}}, s{{i}}) r{{i}} = {ONES}(q{{i}}) {{y}} = Mul(q{{i}}, r{{i}})"
    )
    return _repeated(template, count // 4, w=EYE, **scales)


def shape_arithmetic(count):
    """Each size is a function of the one before."""
    steps = ["s0 = Shape<end=1>(x)"]
    steps += [f"a{i} = Mul(s{i}, three) b{i} = Add(a{i}, s0) s{i + 1} = Mod(b{i}, seven)" for i in range(count // 3)]
    sizes = {name: np.int64([value]) for name, value in {"zero": 0, "three": 3, "seven": 7}.items()}
    return _model(steps, f"Slice(x0, zero, s{count // 3})", **sizes)


def slices(count):
    """Each tensor's shape is a function of the one before."""
    template = "a{i} = Slice({x}, one, last) {y} = Concat<axis=0>(a{i}, row)"
    return _repeated(template, count // 2, one=np.int64([1]), last=np.int64([-1]), row=EYE[:2])


def views(count):
    template = "a{i} = Transpose({x}) b{i} = Slice(a{i}, last, first, zero, last) {y} = Transpose(b{i})"
    sizes = {"last": np.int64([-1]), "first": np.int64([-9]), "zero": np.int64([0])}
    steps = (template.format(x=f"x{i}", y=f"x{i + 1}", i=i) for i in range(count // 3))
    return _model(steps, f"MatMul(x{count // 3}, w)", w=EYE, **sizes)


def constants(count):
    """A weight that is computed, with too many elements to be worked out at once."""
    steps = ["w0 = Identity(w)", *(f"w{i + 1} = Neg(w{i})" for i in range(count))]
    return _model(steps, f"MatMul(x0, w{count})", w=np.tile(EYE, 2))


def branches(count):
    template = """{y} = If(positive) <
        then_branch = t{i} () => (float[?, 8] p{i}) {{ p{i} = MatMul({x}, w) }},
        else_branch = e{i} () => (float[?, 8] q{i}) {{ q{i} = Neg({x}) }}>"""
    steps = ["top = ReduceMax<keepdims=0>(x) positive = Greater(top, zero)"]
    steps += [template.format(x=f"x{i}", y=f"x{i + 1}", i=i) for i in range(count // 3)]
    return _model(steps, f"Identity(x{count // 3})", w=EYE, zero=np.float32(0))
