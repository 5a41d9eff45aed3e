"""The ways in which the kernel for LSTM, GRU and RNN divides its work, and its tiles' edges."""

import numpy as np
import pytest

from helpers import assert_matches_reference, emulate, normal, parse

LAYERS = {"Lstm": ("LSTM", 4, ""), "Gru": ("GRU", 3, ", linear_before_reset=1"), "Rnn": ("RNN", 1, "")}
LAYERS["GruInTwoPhases"] = ("GRU", 3, "")


@pytest.mark.parametrize(
    ("kind", "size", "direction", "threads", "target"),
    [
        ("Lstm", 270, "bidirectional", 5, "host"),
        ("Lstm", 70, "bidirectional", 3, "x86-64-v3"),
        ("Gru", 330, "reverse", 3, "x86-64-v3"),
        ("GruInTwoPhases", 390, "bidirectional", 4, "host"),
        ("GruInTwoPhases", 1, "forward", 2, "aarch64"),
        ("Rnn", 530, "forward", 2, "x86-64-v3"),
    ],
)
def test_workers_divide_directions_sequences_and_units(rng, monkeypatch, kind, size, direction, threads, target):
    emulate(monkeypatch, target)
    (op, gates, attributes), sides = LAYERS[kind], 1 + (direction == "bidirectional")
    model = parse(
        f"""g (float[T, N, 3] x, int32[N] lengths, float[{sides}, N, {size}] h0) => (float[] y, float[] h) {{
            y, h = {op}<hidden_size={size}, direction="{direction}" {attributes}>(x, w, r, b, lengths, h0)
        }}""",
        w=normal(rng, sides, gates * size, 3),
        r=normal(rng, sides, gates * size, size) / np.float32(2 * size**0.5),
        b=normal(rng, sides, 2 * gates * size),
    )
    feeds = [
        {"x": normal(rng, 5, n, 3), "lengths": np.int32(5 - np.arange(n) % 5), "h0": normal(rng, sides, n, size)}
        for n in (1, 2, 3, 5, 7, 11, 53, 150)
    ]

    plan = assert_matches_reference(model, *feeds, options={"threads": threads})

    assert kind.removesuffix("InTwoPhases") in plan.partitions[0].fusions


def test_stacked_layers_carry_their_states_through_several_dispatches(rng):
    model = parse(
        """g (float[T, N, 128] x) => (float[] y, float[] h, float[] c) {
            first = LSTM<hidden_size=64, direction="bidirectional">(x, w, r)
            turned = Transpose<perm=[0, 2, 1, 3]>(first)
            joined = Reshape(turned, shape)
            y, h, c = LSTM<hidden_size=64, direction="bidirectional">(joined, w, r)
        }""",
        w=normal(rng, 2, 256, 128) / 11,
        r=normal(rng, 2, 256, 64) / 16,
        shape=[0, 0, -1],
    )

    assert_matches_reference(model, {"x": normal(rng, 9000, 1, 128)}, {"x": normal(rng, 1, 2, 128)})
