import numpy as np
import onnx
import pytest

from ortkiln import InputError
from ortkiln.models.input_files import read_archive, write_archive
from ortkiln.models.inputs import complete_inputs


def signature(inputs):
    return onnx.parser.parse_model(f'<opset_import: ["" : 21]> g ({inputs}) => () {{ }}')


DECODER = signature(
    """int64[batch, sequence] input_ids, int64[batch, total_sequence] attention_mask,
       int64[batch, sequence] position_ids, float[batch, 2, past_sequence, 8] past_key"""
)


def test_a_decoder_gets_a_mask_and_positions_that_fit_its_cache():
    feeds = complete_inputs(DECODER, {}, {"sequence": 2, "past_sequence": 5})

    assert feeds["attention_mask"].tolist() == [[1] * 7]
    assert feeds["position_ids"].tolist() == [[5, 6]]
    assert feeds["past_key"].shape == (1, 2, 5, 8)


def test_given_inputs_settle_the_sizes_of_generated_ones():
    feeds = complete_inputs(DECODER, {"input_ids": [[1], [2], [3]]}, {})

    assert feeds["input_ids"].dtype == np.int64
    assert feeds["attention_mask"].shape == (3, 17)


def test_indices_stay_inside_the_table_that_they_index():
    model = onnx.parser.parse_model(
        '<opset_import: ["" : 21]> g (int64[N] ids) => (float[N] y) <float[2] t = {1, 2}> { y = Gather(t, ids) }'
    )

    assert set(complete_inputs(model, {}, {})["ids"]) == {0, 1}


def test_generated_inputs_repeat_and_survive_a_file(tmp_path):
    model = signature("bfloat16[3] h, string[2] s, float k")
    write_archive(tmp_path / "inputs.npz", complete_inputs(model, {}, {}))

    restored = complete_inputs(model, read_archive(tmp_path / "inputs.npz"), {})

    for name, value in complete_inputs(model, {}, {}).items():
        assert restored[name].tolist() == value.tolist()


@pytest.mark.parametrize(
    ("given", "dims", "message"),
    [
        ({}, {"seq": 2}, "no dynamic dimension 'seq'; its names are 'batch', 'sequence', "),
        ({"ids": [[1]]}, {}, "no input 'ids'; its inputs are 'input_ids', "),
        ({"input_ids": [[1]]}, {"batch": 2}, "'batch' is set to 2, but is 1 in input 'input_ids'"),
    ],
)
def test_mistakes_are_named(given, dims, message):
    with pytest.raises(InputError, match=message):
        complete_inputs(DECODER, given, dims)


def test_a_number_fills_an_optional_input_in_its_type():
    [x] = complete_inputs(signature("optional(float[2]) x"), {"x": 1}, {}).values()

    assert (x.dtype, x.tolist()) == (np.float32, [1, 1])


def test_a_map_must_be_given():
    with pytest.raises(InputError, match="'m', which is a map"):
        complete_inputs(signature("map(int64, float[]) m"), {}, {})
