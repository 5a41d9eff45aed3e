import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import assert_matches_reference, assert_same, cpu_session, emulate, normal, our_session, parse

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES, HIDDEN = 5, 19
ACTIVATIONS = [
    *("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus", "LeakyRelu"),
    *("ThresholdedRelu", "Elu", "Affine", "ScaledTanh", "HardSigmoid"),
]


def layer(rng, op, attributes="", direction="forward", optional="b, lengths, h, c, p"):
    """A model of one layer. It has all the inputs, and `optional` says which of them the node gets."""
    sides, width = 1 + (direction == "bidirectional"), GATES[op] * HIDDEN
    operands = ", ".join(optional.split(", ")[: 5 if op == "LSTM" else 3])
    outputs = ["y", "last_h", "last_c"][: 2 + (op == "LSTM")]
    return parse(
        f"""g (float[T, B, F] x, int32[N] lengths, float[?, ?, {HIDDEN}] h, float[?, ?, {HIDDEN}] c)
            => ({", ".join(f"float[] {name}" for name in outputs)}) {{
            {", ".join(outputs)} = {op}<hidden_size={HIDDEN}, direction="{direction}" {attributes}>(x, w, r, {operands})
        }}""",
        w=normal(rng, sides, width, FEATURES) / 4,
        r=normal(rng, sides, width, HIDDEN) / 8,
        b=normal(rng, sides, 2 * width) / 4,
        p=normal(rng, sides, 3 * HIDDEN) / 4,
    )


def feed(rng, steps, lengths, direction="forward"):
    h, c = normal(rng, 2, 1 + (direction == "bidirectional"), len(lengths), HIDDEN)
    return {"x": normal(rng, steps, len(lengths), FEATURES), "lengths": np.array(lengths, np.int32), "h": h, "c": c}


@pytest.mark.parametrize(
    ("op", "attributes", "direction"),
    [
        ("LSTM", "", "bidirectional"),
        ("LSTM", ", input_forget=1, clip=0.4", "reverse"),
        ("GRU", ", clip=0.4", "bidirectional"),
        ("GRU", ", linear_before_reset=1, clip=0.4", "reverse"),
        ("RNN", ', activations=["Relu", "Sigmoid"], clip=0.7', "bidirectional"),
    ],
)
def test_sequences_of_a_batch_end_at_their_own_lengths(rng, op, attributes, direction):
    sizes = [(4, [4, 1, 3]), (1, [1]), (5, [2, 0, 3, 1, 2, 2, 3, 1, 4]), (2, [0, 0])]

    assert_matches_reference(layer(rng, op, attributes, direction), *(feed(rng, *size, direction) for size in sizes))


@pytest.mark.parametrize(("op", "attributes"), [("LSTM", ""), ("GRU", ""), ("GRU", ", linear_before_reset=1")])
@pytest.mark.usefixtures("each_backend")
def test_the_portable_form_gives_the_same_answers(rng, monkeypatch, op, attributes):
    emulate(monkeypatch, "x86-64-v2")
    feeds = [feed(rng, *size, "bidirectional") for size in [(5, [4, 1, 0]), (2, [0])]]

    assert_matches_reference(layer(rng, op, attributes, "bidirectional"), *feeds)


@pytest.mark.parametrize("op", GATES)
def test_optional_inputs_may_be_absent(rng, op):
    poisoned = feed(rng, 3, [0, 0])
    poisoned["x"][1, 0, 0] = np.nan

    assert_matches_reference(layer(rng, op, optional='""'), feed(rng, 6, [0] * 3), poisoned)


@pytest.mark.parametrize("op", GATES)
def test_batch_first_layout_only_moves_axes(rng, op):
    model, inputs = layer(rng, op, ", layout=1", "bidirectional"), feed(rng, 4, [4, 2, 3], "bidirectional")
    ours = our_session(model).run(None, {name: x.swapaxes(0, 1) if x.ndim == 3 else x for name, x in inputs.items()})
    next(attribute for attribute in model.graph.node[0].attribute if attribute.name == "layout").i = 0

    y, *states = cpu_session(model).run(None, inputs)

    assert_same(ours, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)])


def test_bad_inputs_fail_and_leave_the_session_usable(rng):
    model, good = layer(rng, "GRU"), feed(rng, 3, [3, 2])
    session = our_session(model)

    with pytest.raises(Exception, match=r"GRU node 'y'.*sequence length"):
        session.run(None, feed(rng, 3, [4, 2]))
    with pytest.raises(Exception, match=r"GRU node 'y'.*4 features"):
        session.run(None, good | {"x": normal(rng, 3, 2, 4)})
    assert_same(session.run(None, good), cpu_session(model).run(None, good))


@given(data=st.data(), op=st.sampled_from(list(GATES)), seed=st.integers(0, 2**16))
def test_activations_take_their_parameters_in_turn(data, op, seed):
    rng, count = np.random.default_rng(seed), 2 * max(GATES[op] - 1, 1)
    names = data.draw(st.lists(st.sampled_from(ACTIVATIONS), min_size=count, max_size=count))
    attributes = f", activations={names}".replace("'", '"')
    for name in ("alpha", "beta"):
        if values := data.draw(st.lists(st.sampled_from([0.25, 0.5, 0.75]), max_size=count)):
            attributes += f", activation_{name}={values}"

    model = layer(rng, op, attributes, "bidirectional")

    assert_matches_reference(model, feed(rng, 2, [2, 1], "bidirectional"), tolerance=(1e-4, 1e-4))


def quantized_layer(rng, size, dtype, per_column, direction):
    sides, limits = 1 + (direction == "bidirectional"), np.iinfo(dtype)
    shape = (sides, 4 * size) if per_column else (sides,)
    return parse(
        f"""g (float[T, B, F] x, int32[N] lengths, float[?, ?, ?] h, float[?, ?, ?] c)
            => (float[] y, float[] last_h, float[] last_c) {{
            y, last_h, last_c = com.microsoft.DynamicQuantizeLSTM<hidden_size={size}, direction="{direction}">
                (x, w, r, b, lengths, h, c, p, w_scale, zero, r_scale, zero)
        }}""",
        # Half the range, as the CPU provider's sums saturate without VNNI.
        w=rng.integers(limits.min // 2, limits.max // 2, (sides, FEATURES, 4 * size), dtype),
        r=rng.integers(limits.min // 2, limits.max // 2, (sides, size, 4 * size), dtype),
        b=normal(rng, sides, 8 * size) / 4,
        p=normal(rng, sides, 3 * size) / 4,
        w_scale=rng.uniform(0.002, 0.004, shape).astype("f4"),
        r_scale=rng.uniform(0.001, 0.002, shape).astype("f4"),
        zero=np.full(shape, 61 if dtype == np.uint8 else 0, dtype),
    )


@pytest.mark.parametrize(
    ("dtype", "per_column", "direction", "target"),
    [
        (np.int8, True, "bidirectional", "host"),
        (np.uint8, False, "reverse", "x86-64-v3"),
        (np.uint8, True, "forward", "aarch64-dot"),
        (np.uint8, False, "bidirectional", "x86-64-v2"),
    ],
)
def test_quantized_layers_round_as_the_cpu_provider_does(rng, monkeypatch, dtype, per_column, direction, target):
    if target != "host":
        emulate(monkeypatch, target)
    sizes = [(4, [4, 1, 3]), (3, [3]), (5, [2, 0, 3, 1, 2, 2, 3]), (2, [0, 0])]
    model = quantized_layer(rng, HIDDEN, dtype, per_column, direction)

    assert_matches_reference(model, *(feed(rng, *size, direction) for size in sizes))
