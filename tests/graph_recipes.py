"""The steps from which random models are made. Each adds a few nodes to a draft, and returns their results.

A divisor, root or logarithm is kept away from zero, so that Gaussian feeds stay finite. Comparisons and casts may read
anything, and often follow a tuned kernel: `judgement.py` tells where rounding may decide them.
"""

import numpy as np
import onnx

from graph_draft import BOOL, F32, F64, I32, I64, MICROSOFT, MOST_ELEMENTS, STATIC_SIZES, Draft, element_type, need

RECIPES = []
MOST_NODES = 25
NOT_SCALAR = range(1, 6)


def recipe(weight=1):
    return lambda function: RECIPES.extend([function] * weight) or function


def generate(seed, most_nodes=MOST_NODES):
    """A model of 5 to `most_nodes` nodes, and its feeds by name."""
    d = Draft(seed)
    d.offered += [d.input(d.choose([I32, I64, BOOL, d.float])) for _ in range(d.integer(0, 2))]
    d.offered.append(d.input(d.float, d.integer(2, 4)))
    wanted = d.integer(5, most_nodes)
    while len(d.nodes) < wanted:
        d.attempt(d.choose(RECIPES), most_nodes)
    return d.finish()


def decision(d, y):
    """A step that turns the least error at zero or at a whole number into another answer."""
    name = d.choose(["Greater", "Greater", "Equal", "LessOrEqual", "Sign", "Floor", "Ceil", "Cast", "Cast"])
    if name == "Cast":
        return d.op(name, y, to=element_type(d.choose([I32, I64, BOOL])))
    return d.op(name, y, *[d.constant(d.choose([0, 0, 1]), y.dtype)] * (name not in ("Sign", "Floor", "Ceil")))


def kernel(weight):
    """A recipe that reaches a tuned kernel. A decision may be fused into it, or read its stored result."""

    def register(function):
        def decided(d):
            y = function(d)
            return y if d.chance() else [y, decision(d, y)][d.integer(0, 1) :]

        return recipe(weight)(decided)

    return register


def any_axis(d, x):
    return d.integer(-x.rank, x.rank - 1)


def partner(d, x, dtype=None):
    """A value, a constant or a new input that broadcasts with `x`, at times through a dynamic axis of size 1."""
    dtype = dtype or x.dtype
    fit = [v for v in d.offered if v is not x and v.dtype == dtype and _broadcasts(x, v)]
    if fit and d.chance(0.6):
        return d.choose(fit)
    axes = range(d.integer(0, x.rank), x.rank)
    if d.chance():
        return d.weights([min(x.sizes(a)) if len({*x.sizes(a)}) == 1 and d.chance(0.8) else 1 for a in axes], dtype)
    kept = [a for a in axes if d.chance(0.8)]
    shapes = [[array.shape[a] if a in kept and d.chance(0.93) else 1 for a in axes] for array in x.arrays]
    return d.input_of([d.random(shape, dtype) for shape in shapes])


def _broadcasts(x, y):
    try:
        return all(np.broadcast(a, b).size <= MOST_ELEMENTS for a, b in zip(x.arrays, y.arrays, strict=True))
    except ValueError:
        return False


def at_least_one(d, x):
    return d.op("Add", d.op("Abs", x), d.constant(1, x.dtype))


@recipe(4)
def smooth(d):
    names = ["Tanh", "Sigmoid", "Erf", "Sin", "Cos", "Atan", "Softplus", "Softsign", "Elu", "Selu", "LeakyRelu"]
    return d.op(d.choose([*names, "HardSigmoid", "HardSwish", "Gelu", "Mish"]), d.pick("f"))


@recipe()
def steep(d):
    x, name = d.pick("f"), d.choose(["Sqrt", "Log", "Reciprocal", "Exp", "Pow"])
    if name == "Exp":
        return d.op("Exp", d.op("Tanh", x))
    return d.op(name, at_least_one(d, x), *[d.constant(d.choose([-0.5, 0.5, 1.5, 2]), x.dtype)] * (name == "Pow"))


@recipe(2)
def piecewise(d):
    x = d.pick("fi")
    if d.chance(0.25):
        return d.op("Clip", x, d.choose(["", d.constant(-1, x.dtype)]), d.constant(2, x.dtype))
    return d.op(d.choose(["Neg", "Abs", "Relu", "Floor", "Ceil", "Round", "Sign"]), x)


@recipe(7)
def arithmetic(d):
    x, name = d.pick("fi"), d.choose(["Add", "Add", "Sub", "Mul", "Mul", "Min", "Max", "Div", "Mod", "Sum", "PRelu"])
    y = partner(d, x)
    if name in ("Div", "Mod"):
        need(name == "Div" or x.dtype.kind == "i")
        return d.op(name, y, at_least_one(d, x))
    result = d.op(name, *((x, y) if name == "PRelu" or d.chance() else (y, x)))
    need(name != "PRelu" or all(a.shape == b.shape for a, b in zip(result.arrays, x.arrays, strict=True)))
    return result


@recipe(2)
def compare(d):
    x = d.pick("fi")
    return d.op(d.choose(["Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"]), x, partner(d, x))


@recipe()
def logic(d):
    x = d.pick("b")
    return d.op("Not", x) if d.chance(0.3) else d.op(d.choose(["And", "Or", "Xor"]), x, partner(d, x))


@recipe(2)
def where(d):
    x = d.pick("fi")
    return d.op("Where", partner(d, x, BOOL), x, partner(d, x))


@recipe(3)
def cast(d):
    x = d.pick()
    target = d.choose([d.float, d.float, F32, F64, I32, I64, BOOL, np.dtype("i1")])
    need(target != x.dtype and (target.itemsize > 1 or x.peak < 10))
    # The CPU provider skips a Cast before one to a byte, and with it a rounding that the model asks for.
    need(target != np.int8 or not any(node.op_type == "Cast" and x.name in node.output for node in d.nodes))
    result = d.op("Cast", x, to=element_type(target))
    return d.op("Cast", result, to=element_type(I32)) if target == np.int8 else result


@recipe(3)
def transpose(d):
    x = d.pick(ranks=range(2, 6))
    return d.op("Transpose", x, perm=d.rng.permutation(x.rank).tolist())


@recipe(2)
def change_rank(d):
    x, name = d.pick(), d.choose(["Flatten", "Unsqueeze", "Squeeze"])
    if name == "Flatten":
        return d.op(name, x, axis=d.integer(0, x.rank))
    axes = range(x.rank + 1) if name == "Unsqueeze" else [a for a in range(x.rank) if {*x.sizes(a)} == {1}]
    return d.op(name, x, d.constant([d.choose(axes)]))


@recipe(2)
def reshape_by_shape(d):
    x = d.pick(ranks=NOT_SCALAR)
    if d.chance():
        part = d.choose([n for n in range(1, 9) if x.fixed(-1) % n == 0])
        head, tail = d.op("Shape", x, end=-1), d.constant([part, x.fixed(-1) // part])
    else:
        at = d.integer(0, x.rank - 1)
        head, tail = d.op("Shape", x, end=at), d.op("ReduceProd", d.op("Shape", x, start=at))
    return d.op("Reshape", x, d.op("Concat", head, tail, axis=0), allowzero=1)


@recipe(3)
def slice_(d):
    x = d.pick(ranks=NOT_SCALAR)
    axis, step = any_axis(d, x), d.choose([1, 1, 1, 2, 3, -1, -2])
    start, end = (d.choose([0, 1, 2, -3, -99]), d.choose([-1, 5, 17, 2**62]))[:: 1 if step > 0 else -1]
    if step > 0 and d.chance(0.25):
        end = d.op("Div", d.op("Gather", d.op("Shape", x), d.constant([axis])), d.constant(2))
    else:
        end = d.constant([end])
    return d.op("Slice", x, d.constant([start]), end, d.constant([axis]), d.constant([step]))


@recipe(2)
def concat(d):
    x = d.pick(ranks=NOT_SCALAR)
    axis = d.integer(0, x.rank - 1)
    shapes = [(*array.shape[:axis], d.choose([0, 1, 3, 8]), *array.shape[axis + 1 :]) for array in x.arrays]
    other = d.input_of([d.random(shape, x.dtype) for shape in shapes])
    return d.op("Concat", *d.choose([(x, other), (other, x), (x, x), (x, other, x)]), axis=axis)


@recipe()
def split(d):
    x = d.pick(ranks=NOT_SCALAR)
    axis = any_axis(d, x)
    need(min(x.sizes(axis)) >= 2)
    return d.op("Split", x, axis=axis, num_outputs=2, outputs=2)


@recipe(2)
def enlarge(d):
    x, name = d.pick(ranks=NOT_SCALAR), d.choose(["Pad", "Pad", "Tile", "Expand"])
    if name == "Tile":
        return d.op(name, x, d.constant(d.rng.integers(1, 3, x.rank)))
    if name == "Expand":
        return d.op(name, partner(d, x), d.op("Shape", x))
    mode = d.choose(["constant", "constant", "edge", "reflect", "wrap"])
    pads = [d.integer(0, 2) * (mode == "constant" or min(x.sizes(a)) > 2) for a in [*range(x.rank)] * 2]
    return d.op(name, x, d.constant(pads), *[d.constant(1, x.dtype)] * d.chance(), mode=mode)


@recipe()
def triangle(d):
    return d.op("Trilu", d.pick("fi", range(2, 6)), d.constant(d.integer(-2, 2)), upper=d.integer(0, 1))


@recipe(4)
def reduce(d):
    x, name = d.pick("fi", NOT_SCALAR), d.choose(["Sum", "Sum", "Mean", "Max", "Min", "L1", "L2", "LogSumExp"])
    axes = d.rng.permutation(x.rank)[: d.choose([1, 1, 2, x.rank])].tolist()
    need(x.dtype.kind == "f" or name in ("Sum", "Max", "Min"))
    need(name in ("Sum", "L1", "L2") or all(min(x.sizes(axis)) for axis in axes))
    return d.op(f"Reduce{name}", x, d.constant(axes), keepdims=d.integer(0, 1))


@recipe()
def running_sum(d):
    x = d.pick("fi", NOT_SCALAR)
    axis = any_axis(d, x)
    return d.op("CumSum", x, d.constant(axis), exclusive=d.integer(0, 1), reverse=d.integer(0, 1))


@recipe(2)
def rank_elements(d):
    x, flag = d.pick("fi", NOT_SCALAR), d.integer(0, 1)
    axis = any_axis(d, x)
    k = d.integer(1, min(*x.sizes(axis), 5))
    if d.chance():
        return d.op(d.choose(["ArgMax", "ArgMin"]), x, axis=axis, keepdims=d.integer(0, 1), select_last_index=flag)
    return d.op("TopK", x, d.constant([k]), axis=axis, largest=flag, outputs=2)


@recipe(3)
def gather(d):
    x = d.pick(ranks=NOT_SCALAR)
    axis, name = d.integer(0, x.rank - 1), d.choose(["Gather", "Gather", "GatherElements", "GatherND"])
    need(min(x.sizes(axis)) and min(x.sizes(0)))
    shape = d.choose([(), (1,), (5,), (2, 3)])
    if name == "GatherND":
        return d.op(name, x, d.input_of([d.rng.integers(-n, n, (*shape, 1)) for n in x.sizes(0)]))
    shapes = [shape if name == "Gather" else (*a.shape[:axis], 3, *a.shape[axis + 1 :]) for a in x.arrays]
    indices = [np.asarray(d.rng.integers(-n, n, shape)) for n, shape in zip(x.sizes(axis), shapes, strict=True)]
    least = indices[np.argmin(x.sizes(axis))]
    chosen = d.constant(least) if name == "Gather" and d.chance() else d.input_of(indices)
    return d.op(name, x, chosen, axis=axis)


@recipe(2)
def scatter(d):
    x, reduction = d.pick("fi", NOT_SCALAR), d.choose(["none", "add", "max", "min"])
    # Only a reduction has a defined answer for repeated indices.
    rows = [d.rng.choice(n, min(n, 3), replace=reduction != "none") for n in x.sizes(0)]
    updates = [d.random((len(row), *a.shape[1:]), x.dtype) for row, a in zip(rows, x.arrays, strict=True)]
    if d.chance():
        name, indices = "ScatterND", [row[:, None] for row in rows]
    else:
        name = "ScatterElements"
        indices = [np.broadcast_to(row, u.shape[::-1]).T.copy() for row, u in zip(rows, updates, strict=True)]
    return d.op(name, x, d.input_of(indices), d.input_of(updates), reduction=reduction)


@kernel(6)
def dense(d):
    x = d.pick("f", NOT_SCALAR)
    depth, residual = x.fixed(-1), d.chance(0.3)
    width = depth if residual else d.choose([*STATIC_SIZES, 47, 48, 64, 97])
    if x.rank == 2 and d.chance():
        w, bias = d.weights((width, depth), x.dtype, depth), d.weights([width], x.dtype)
        y = d.op("Gemm", x, w, bias, transB=1, alpha=d.choose([1.0, 0.5]), beta=d.choose([1.0, -2.0]))
    else:
        y = d.op("MatMul", x, d.weights((depth, width), x.dtype, depth))
        y = d.op("Add", y, d.weights([width], x.dtype)) if d.chance(0.7) else y
    y = d.op(d.choose(["Relu", "Gelu", "Tanh", "Sigmoid"]), y) if d.chance() else y
    return d.op("Add", y, x) if residual else y


@kernel(2)
def product(d):
    x = d.pick("fi", range(2, 5))
    width, batch = d.choose(STATIC_SIZES), d.integer(0, x.rank - 2)
    y = d.input_of([d.random((*a.shape[batch:-2], a.shape[-1], width), x.dtype) for a in x.arrays])
    return d.op("Einsum", x, y, equation="...ij,...jk->...ki") if batch == 0 and d.chance(0.3) else d.op("MatMul", x, y)


@kernel(3)
def attention(d):
    q = d.pick("f", range(2, 5))
    depth, shapes = q.fixed(-1), [(*a.shape[:-2], d.choose([1, 5, 16, 17, 49]), a.shape[-1]) for a in q.arrays]
    k, v = (q, q) if d.chance(0.4) else (d.input_of([d.random(shape, q.dtype) for shape in shapes]) for _ in range(2))
    scores = d.op("MatMul", q, d.op("Transpose", k, perm=[*range(q.rank - 2), q.rank - 1, q.rank - 2]))
    scores = d.op("Mul", scores, d.constant(1 / max(depth**0.5, scores.peak / 4), q.dtype))
    if d.chance(0.4):
        scores = d.op("Add", scores, partner(d, scores))
    elif d.chance():
        scores = d.op(
            "Where", partner(d, scores, BOOL), scores, d.constant(d.choose([-1e4, np.finfo(q.dtype).min]), q.dtype)
        )
    return d.op("MatMul", d.op("Softmax", scores), v)


@kernel(2)
def softmax(d):
    x = d.pick("f", NOT_SCALAR)
    return d.op(d.choose(["Softmax", "Softmax", "LogSoftmax"]), x, axis=any_axis(d, x))


@kernel(3)
def normalize(d):
    x, name = d.pick("f", range(2, 6)), d.choose(["Layer", "Layer", "Instance", "Batch", "spelled out"])
    size = x.fixed(1 if name in ("Instance", "Batch") else -1)
    scale, bias = d.weights([size], x.dtype, 2), d.weights([size], x.dtype)
    epsilon = d.choose([0.25, 1e-5, 1e-5, 1e-12])
    if name == "spelled out":
        power = d.op("ReduceMean", d.op("Mul", x, x), d.constant([-1]))
        return d.op("Mul", d.op("Div", x, d.op("Sqrt", d.op("Add", power, d.constant(epsilon, x.dtype)))), scale)
    need(name != "Instance" or (x.rank > 2 and all(array.size for array in x.arrays)))
    statistics = [d.weights([size], x.dtype), d.constant(d.rng.uniform(0.5, 2, size), x.dtype)] * (name == "Batch")
    return d.op(f"{name}Normalization", x, scale, bias, *statistics, epsilon=epsilon)


def image(d):
    x = d.pick("f", (3, 4)) if d.chance(0.7) else d.input(d.float, d.integer(3, 4))
    taps = [d.integer(1, min(3, *x.sizes(axis))) for axis in range(2, x.rank)]
    pads = [d.integer(0, size - 1) for size in taps * 2]
    return x, {"kernel_shape": taps, "pads": pads, "strides": [d.choose([1, 1, 2]) for _ in taps]}


@kernel(4)
def convolve(d):
    x, window = image(d)
    group = d.choose([1, 1, x.fixed(1)])
    depth, width = x.fixed(1) // group, d.choose(STATIC_SIZES) if group == 1 else group
    name = d.choose(["Conv", "Conv", "Conv", "ConvTranspose"])
    shape = [*((width, depth) if name == "Conv" else (x.fixed(1), width // group)), *window["kernel_shape"]]
    w = d.weights(shape, x.dtype, depth * np.prod(window["kernel_shape"]))
    y = d.op(name, x, w, *[d.weights([width], x.dtype)] * d.chance(), group=group, **window)
    return d.op("Relu", y) if d.chance() else y


@kernel(1)
def convolve_many_channels(d):
    """On small images, Winograd's method starts at 32 channels and 16 tiles of 4 x 4."""
    channels, pad = d.choose([32, 35]), d.integer(0, 1)
    x = d.input_of([d.random((1, channels, d.integer(17, 20), d.integer(17, 20)), F32) for _ in d.feeds])
    w = d.weights((32, channels, 3, 3), F32, 9 * channels)
    return d.op("Conv", x, w, *[d.weights([32], F32)] * d.chance(), pads=[pad] * 4)


@kernel(1)
def convolve_depthwise(d):
    channels, size = d.choose([8, 19]), d.choose([3, 3, 5])
    x = d.input_of([d.random((1, channels, d.integer(1, 12), d.integer(1, 12)), d.float) for _ in d.feeds])
    return d.op("Conv", x, d.weights((channels, 1, size, size), x.dtype, size**2), group=channels, pads=[size // 2] * 4)


@kernel(2)
def multiply_bytes(d):
    x, width = d.pick("f", range(2, 5)), d.choose(STATIC_SIZES)
    need(x.dtype == F32 and all(array.size for array in x.arrays))
    is_image = x.rank == 4 and d.chance()
    # Weights of 7 bits, since without VNNI the CPU provider's own sums can saturate.
    w = d.constant(d.rng.integers(-64, 64, (width, x.fixed(1), 3, 3) if is_image else (x.fixed(-1), width)), np.int8)
    if d.chance():
        steps, scale, zero = d.op("DynamicQuantizeLinear", x, outputs=3)
    else:
        scale, zero = d.constant(d.choose([0.03, 1 / 32]), F32), d.constant(d.choose([0, 128, 131]), np.uint8)
        steps = d.op("QuantizeLinear", x, scale, zero)
    sums = d.op("ConvInteger", steps, w, zero, pads=[1] * 4) if is_image else d.op("MatMulInteger", steps, w, zero)
    return d.op("Mul", d.op("Cast", sums, to=element_type(F32)), d.op("Mul", scale, d.constant(1 / 256, F32)))


@kernel(2)
def multiply_blocks(d):
    x, width, block = d.pick("f", range(2, 4)), d.choose(STATIC_SIZES), d.choose([16, 32])
    need(x.dtype == F32)
    blocks = -(-x.fixed(-1) // block)
    w = d.constant(d.rng.integers(0, 256, (width, blocks, block // 2)), np.uint8)
    layout = {"K": x.fixed(-1), "N": width, "bits": 4, "block_size": block}
    return d.op("MatMulNBits", x, w, d.weights((width, blocks), F32, 16 * x.fixed(-1)), domain=MICROSOFT, **layout)


@recipe(3)
def pool(d):
    (x, window), name = image(d), d.choose(["MaxPool", "AveragePool", "GlobalAveragePool", "Resize"])
    need(min(x.sizes(1)))
    if name == "Resize":
        scales = [1, 1, *(d.choose([1, 2, 2, 4]) for _ in range(2, x.rank))]
        # Along an axis that stays, the CPU provider's interpolation spreads an infinity, and ONNX's does not.
        modes = ["nearest", *["linear"] * 3 * (x.rank == 4 and min(scales[2:]) > 1)]
        return d.op(name, x, "", d.constant(scales, F32), mode=d.choose(modes))
    return d.op(name, x, **({} if name.startswith("Global") else window))


@recipe()
def positions(d):
    x = d.pick("fi", NOT_SCALAR)
    count = d.op("Gather", d.op("Shape", x), d.constant(-1))
    return d.op("Add", x, d.op("Cast", d.op("Range", d.constant(0), count, d.constant(1)), to=element_type(x.dtype)))


@recipe(2)
def sized_by_data(d):
    x = d.pick("fi", NOT_SCALAR)
    axis, name = d.integer(0, x.rank - 1), d.choose(["NonZero", "Compress", "Slice"])
    if name == "Slice":
        end = d.input_of([d.rng.integers(-2, n + 2, 1) for n in x.sizes(axis)])
        return d.op(name, x, d.constant([0]), end, d.constant([axis]))
    mask = d.input_of([d.rng.random(n) < d.choose([0, 0.5, 0.5, 1]) for n in x.sizes(axis)])
    if name == "Compress":
        return d.op(name, x, mask, axis=axis)
    return d.op("Gather", x, d.op("Squeeze", d.op(name, mask), d.constant([0])), axis=axis)


def typed(x, name):
    sizes = f"[{', '.join('?' * x.rank)}]" if x.rank else ""
    return f"{onnx.TensorProto.DataType.Name(element_type(x.dtype)).lower()}{sizes} {name}"


@recipe(2)
def branch(d):
    x, a, b = d.pick("fi", NOT_SCALAR), d.name("t"), d.name("t")
    if d.chance():
        condition = d.input_of([d.random((), BOOL) for _ in d.feeds])
    else:
        condition = d.op("Greater", d.op("Size", x), d.constant(x.arrays[0].size - 1))
    first = d.choose([f"Concat<axis=0>({x}, {x})", f"Neg({x})", f"Identity({x})"])
    then_branch = f"yes () => ({typed(x, a)}) {{ {a} = {first} }}"
    other = partner(d, x)
    need(getattr(other, "rank", 0) <= x.rank)
    else_branch = f"no () => ({typed(x, b)}) {{ {b} = Add({x}, {other}) }}"
    return d.op("If", condition, then_branch=then_branch, else_branch=else_branch)


@recipe(2)
def iterate(d):
    x = d.pick("f", range(1, 5))
    i, on, more, state, item, mixed, new, seen = (d.name("t") for _ in range(8))
    if d.chance(0.4):
        need(min(x.sizes(0)))
        start = d.input_of([d.random(array.shape[1:], x.dtype) for array in x.arrays])
        body = f"""step ({typed(start, state)}, {typed(start, item)}) => ({typed(start, new)}, {typed(start, seen)}) {{
            {mixed} = Sub({item}, {state})  {new} = Sigmoid({mixed})  {seen} = Abs({mixed}) }}"""
        directions = {"scan_input_directions": [d.integer(0, 1)], "scan_output_directions": [d.integer(0, 1)]}
        return d.op("Scan", start, x, body=body, num_scan_inputs=1, outputs=2, **directions)
    grows = d.chance(0.3)
    body = f"""step (int64 {i}, bool {on}, {typed(x, state)}) => (bool {more}, {typed(x, new)}, {typed(x, seen)}) {{
        {more} = {d.choose([f"Identity({on})", f"Less({i}, {d.constant(2)})"])}
        {mixed} = {f"Concat<axis=0>({state}, {x})" if grows else f"Add({state}, {x})"}
        {new} = Tanh({mixed})  {seen} = Neg({x if grows else mixed}) }}"""
    trips = d.input_of([np.array(d.choose([0, 1, 2, 3, 4])) for _ in d.feeds]) if d.chance() else d.constant(3)
    last, stack = d.op("Loop", trips, d.constant(True, BOOL), x, body=body, outputs=2)
    # After no iteration the stack's shape depends on ONNX Runtime's shape inference, so nothing may build on it.
    return [last, stack] if min(stack.sizes(0)) else last
