import numpy as np
import onnx
import pytest

import ortkiln
from helpers import parse
from ortkiln.models.model import load_model


def test_files_are_found_in_bodies_and_attributes(tmp_path):
    model = parse(
        """g (bool c) => (float[1] y) {
            k = Constant<value = float[1] {1}>()
            y = If<
                then_branch = t () => (float[1] a) <float[1] inner = {2}> { a = Add(k, inner) },
                else_branch = e () => (float[1] b) {
                    b = com.microsoft.EPContext<embed_mode=0, ep_cache_context="s">(w)
                }
            >(c)
        }""",
        w=np.ones(1, "f4"),
    )
    tensors = {"k": model.graph.node[0].attribute[0].t, "inner": model.graph.node[1].attribute[0].g.initializer[0]}
    for name, tensor in {**tensors, "sub/é": model.graph.initializer[0]}.items():
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=name)

    assert load_model(model).named_files == ["inner", "k", "s", "sub/é"]


def test_negative_and_unnamed_sizes_are_dynamic():
    model = parse("g (float[n, ?, 0, 7] x) => (float[] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = -1

    assert load_model(model).dynamic_sizes() == [("x", "n"), ("x", ""), ("x", "")]
    assert load_model(model).ranked_values == {"x"}


def test_a_truncated_model_is_a_model_error(dense):
    with pytest.raises(ortkiln.ModelError, match="not an ONNX model"):
        ortkiln.Session(dense.SerializeToString()[:40], dims={"batch": 1})
