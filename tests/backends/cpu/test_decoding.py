"""What one step of a language model needs: attention for few queries, and a cache that is updated where it lies."""

import numpy as np
import onnxruntime as ort
import pytest

from helpers import assert_matches_reference, assert_same, cpu_session, normal, our_session, parse

CAPACITY = 40


def layer(more_outputs="", more_nodes=""):
    return parse(
        f"""g (float[B, S, 256] x, float[B, 2, P, 32] k, float[B, 2, P, 32] v, int32[B] last, bool[T] mask)
            => (float[] y, float[] new_k, float[] new_v{more_outputs}) {{
            size = Shape(mask)
            total = Cast<to=6>(size)
            y, new_k, new_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
                x, "", "", k, v, last, total)
            {more_nodes}
        }}"""
    )


def step(rng, counts, length, held):
    feed = {name: normal(rng, len(counts), 2, held, 32) for name in "kv"}
    lengths = {"last": np.int32(counts) - 1, "mask": np.ones(max(counts), bool)}
    return feed | lengths | {"x": normal(rng, len(counts), length, 256)}


def run_in_place(session, feed, arrays=None):
    arrays = arrays or {name: feed[name].copy() for name in "kv"}
    binding, caches = session.io_binding(), {name: ort.OrtValue.ortvalue_from_numpy(arrays[name]) for name in "kv"}
    for name, value in feed.items():
        binding.bind_ortvalue_input(name, caches.get(name) or ort.OrtValue.ortvalue_from_numpy(value))
    for output in session.get_outputs():
        if output.name.startswith("new_"):
            binding.bind_ortvalue_output(output.name, caches[output.name[-1]])
        else:
            binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def test_few_queries_attend_to_any_number_of_keys(rng):
    sizes = [(1, 1), (1, 16), (1, 37), (2, 5), (4, 33), (5, 9), (17, 17), (50, 70)]

    plan = assert_matches_reference(layer(), *(step(rng, [keys], length, keys - length) for length, keys in sizes))

    assert plan.fusions["Attention"] == 1


def test_a_shared_cache_is_written_only_where_the_new_tokens_go(rng, request):
    if request.config.getoption("--interpret"):
        pytest.skip("the interpreter writes whole outputs")
    ours, reference = our_session(layer()), cpu_session(layer())

    for counts, length in [([7], 7), ([8], 1), ([CAPACITY], 1), ([21, 21], 1)]:
        feed = step(rng, counts, length, CAPACITY)
        assert_same(run_in_place(ours, feed), run_in_place(reference, feed))

    ragged = step(rng, [3, 30], 1, CAPACITY)
    expected = reference.run(None, ragged)
    ragged["v"][0, :, 2:] = ragged["k"][0, :, 2:] = np.nan
    y, _, values = run_in_place(ours, ragged)
    assert_same([y, values[:, :, :30]], [expected[0], expected[2][:, :, :30]])


def test_a_shared_cache_that_another_node_reads_is_still_read_as_it_was(rng):
    model = layer(", float[] change", "change = Sub(new_v, v)")
    feed = step(rng, [9], 1, CAPACITY)

    change = run_in_place(our_session(model), feed)[3]

    assert_same([change], cpu_session(model).run(["change"], feed))


def test_a_refused_length_leaves_a_shared_cache_as_it_was(rng):
    session, feed = our_session(layer()), step(rng, [9], 3, CAPACITY)

    for last in (-1, 0, CAPACITY):
        caches = {name: feed[name].copy() for name in "kv"}
        with pytest.raises(RuntimeError, match="seqlens_k is out of range"):
            run_in_place(session, feed | {"last": np.int32([last])}, caches)
        assert_same([caches["k"], caches["v"]], [feed["k"], feed["v"]])


def test_the_cpu_provider_can_repeat_a_step_that_has_written_to_a_shared_cache(rng, monkeypatch):
    monkeypatch.setattr("ortkiln.operators.fourier.LONGEST", 4)
    model = layer(
        ", float[] spectrum",
        """count = ReduceMax<keepdims=0>(last)
           length = Cast<to=7>(count)
           form = Constant<value_ints=[1, 128, 1]>()
           column = Reshape(y, form)
           spectrum = DFT(column, length)""",
    )
    session, feed = our_session(model, fallback=True, cache=0), step(rng, [9], 1, CAPACITY)
    assert not session.plan.declined

    assert_same(run_in_place(session, feed), cpu_session(model).run(None, feed), (1e-4, 1e-4))
