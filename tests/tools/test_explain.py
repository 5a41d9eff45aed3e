import huggingface_hub
import numpy as np
import onnx
import pytest

import ortkiln
from ortkiln.models.encoder import build_encoder
from ortkiln.models.model import load_model


def dense():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]> g (float[N, 32] x) => (float[N, 32] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(32, dtype=np.float32), "w"))
    return model


def test_a_path_bytes_and_a_proto_give_the_same_plan(tmp_path):
    onnx.save(dense(), tmp_path / "m.onnx", save_as_external_data=True)

    plans = [ortkiln.explain(model) for model in (tmp_path / "m.onnx", dense().SerializeToString(), dense())]

    assert [[partition.op_types for partition in plan.partitions] for plan in plans] == [[("MatMul",)]] * 3


def test_the_built_in_encoder_runs_whole_and_agrees():
    model = build_encoder(layers=1, hidden=40, heads=2, intermediate=72, vocabulary=50, positions=16)
    mask = np.array([[1] * 9, [1] * 5 + [0] * 4])

    report = ortkiln.check(model, {"attention_mask": mask})

    assert report.ok
    assert (len(report.plan.partitions), report.plan.declined) == (1, [])


def test_a_hub_address_brings_its_external_data(tmp_path, monkeypatch):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    (snapshot / "onnx").mkdir(parents=True)
    onnx.save(dense(), blobs / "m.onnx", save_as_external_data=True, location="./m.data")

    def download(repo, file, revision):
        assert (repo, revision) == ("owner/repo", "refs/pr/1")
        (snapshot / file).symlink_to(blobs / file.removeprefix("onnx/"))
        return str(snapshot / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)

    assert load_model(" HF://owner/repo@refs%2Fpr%2F1/onnx/m.onnx").with_weights() == dense()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("absent.onnx", "absent.onnx: no such file"),
        ("~absent.onnx", "no such file"),
        pytest.param("x" * 300, "too long", id="long"),
        ("caf\udce9.onnx", "only paths that are UTF-8"),
        (".", "it is a folder"),
        ("hf://owner/repo", "expected hf://OWNER/REPO/FILE"),
        (b"not a model", "cannot load the model"),
        (3, "not int"),
    ],
)
def test_a_bad_model_is_a_model_error(model, message):
    with pytest.raises(ortkiln.ModelError, match=message):
        ortkiln.explain(model)


def test_the_back_end_and_options_are_checked_before_the_model():
    with pytest.raises(ortkiln.BackendUnavailable, match="choose from iree-cpu"):
        ortkiln.explain("absent.onnx", "tpu")
    with pytest.raises(ortkiln.OptionError, match="threads"):
        ortkiln.explain("absent.onnx", thread=2)
