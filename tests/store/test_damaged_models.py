import shutil

import hypothesis
import numpy as np
import onnx
import pytest
from hypothesis import strategies as st

from compiled_models import attributes, compile_to_bytes, compile_to_file, embedded_archive, load, rewrite_archive
from helpers import parse


def scaling(factor):
    return parse("g (float[N, 2] x) => (float[N, 2] y) { y = Mul(x, w) }", w=np.float32([factor, 1]))


def assert_works(session):
    assert session.run(None, {"x": np.float32([[3, 4]])})[0].tolist() == [[6, 4]]


@pytest.fixture
def model(tmp_path):
    return compile_to_file(scaling(2), tmp_path / "folder" / "model.onnx")


def side_file(model):
    [path] = model.parent.glob("*.bin")
    return path


def name_side_file(path, name):
    model = onnx.load(path)
    attributes(model.graph.node[0])["ep_cache_context"].s = str(name).encode()
    onnx.save(model, path)


DAMAGE = [
    ("it is truncated: only 0 bytes", lambda data: b""),
    (r"it is truncated: 500 of \d+ bytes", lambda data: data[:500]),
    ("its checksum does not match", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    ("its checksum does not match", lambda data: data + b"\n"),
    ("version 200, is newer than this ortkiln's", lambda data: data[:8] + bytes([200]) + data[9:]),
    ("it was not written by ortkiln", lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
]


@pytest.mark.parametrize(("message", "damage"), DAMAGE)
def test_a_damaged_side_file_gives_a_clear_error(model, message, damage):
    side_file(model).write_bytes(damage(side_file(model).read_bytes()))

    with pytest.raises(Exception, match=f"cannot load the compiled model.*{message}"):
        load(model, fallback=True)


@pytest.mark.parametrize(("message", "damage"), DAMAGE)
def test_a_damaged_embedded_archive_gives_a_clear_error(message, damage):
    model = onnx.load_from_string(compile_to_bytes(scaling(2)))
    context = attributes(model.graph.node[0])["ep_cache_context"]
    context.s = damage(context.s)

    with pytest.raises(Exception, match=f"cannot load the compiled model.*{message}"):
        load(model, fallback=True)


def test_the_side_file_of_another_model_is_refused(model, tmp_path):
    other = compile_to_file(scaling(3), tmp_path / "other" / "model.onnx")
    shutil.copy(side_file(other), side_file(model))

    with pytest.raises(Exception, match="that of another model"):
        load(model)


def test_a_node_whose_types_were_changed_is_refused():
    model = onnx.load_from_string(compile_to_bytes(scaling(2)))
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8

    with pytest.raises(Exception, match="inputs and outputs are not those of its partition"):
        load(model)


def test_a_missing_side_file_is_named(model):
    (path := side_file(model)).unlink()

    with pytest.raises(Exception, match=f"{path.name}' is missing from"):
        load(model)


@pytest.mark.parametrize("name", ["../outside.bin", "sub/../../outside.bin", r"..\outside.bin", "{}", "link.bin"])
def test_a_side_file_cannot_lie_outside_the_folder(model, tmp_path, name):
    outside = side_file(model).rename(tmp_path / "outside.bin")
    (model.parent / "sub").mkdir()
    (model.parent / "link.bin").symlink_to(outside)
    name_side_file(model, name.format(outside))

    with pytest.raises(Exception, match="outside the model's folder"):
        load(model)


def test_a_hugging_face_cache_links_both_files_into_its_store(model, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "0a1b").mkdir(parents=True)
    for number, path in enumerate([model, side_file(model)]):
        path.rename(blobs / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")

    assert_works(load(snapshot / model.name))


def test_a_link_to_the_model_alone_and_a_relative_path_are_enough(model, tmp_path, monkeypatch):
    (tmp_path / "current.onnx").symlink_to(model)
    monkeypatch.chdir(tmp_path)

    assert_works(load("current.onnx"))


def places(value):
    """Each container in a JSON document, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@hypothesis.settings(max_examples=40)
@hypothesis.given(st.data(), st.sampled_from([None, -1, 10**30, 0.5, "", "\0", [], [[]], {}]))
def test_nonsense_under_a_valid_checksum_is_an_error_of_ours(data, nonsense):
    compiled = compile_to_bytes(scaling(2))
    position = data.draw(st.integers(0, len(list(places(embedded_archive(compiled).content["graphs"]))) - 1))

    def change(content, buffers):
        container, key = list(places(content["graphs"]))[position]
        container[key] = nonsense

    try:
        session = load(rewrite_archive(compiled, change, signed=False))
    except Exception as error:
        assert "ortkiln: cannot load the compiled model" in str(error)
    else:
        assert_works(session)
