"""Stored code runs only if this user's ortkiln wrote it, or the session trusts the file."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortkiln
from compiled_models import compile_to_bytes, embedded_archive, load, only_variant, rewrite_archive
from helpers import parse
from ortkiln.artifacts.archive import Archive, OpenArchive, pack
from ortkiln.artifacts.signing import find_key_file, sign, verify

W = np.arange(4 * 600, dtype=np.float32).reshape(4, 600)
PICKS = np.arange(600)[::-1].copy()
MODEL = parse(
    "g (float[N, 4] x) => (float[N, 600] y) { p = MatMul(x, w)  y = Gather<axis = 1>(p, picks) }", w=W, picks=PICKS
)


@pytest.fixture(scope="module")
def compiled():
    return compile_to_bytes(MODEL)


def is_signed(archive):
    return verify(OpenArchive(b"".join(pack(archive))))


def assert_works(session):
    np.testing.assert_array_equal(session.run(None, {"x": np.eye(4, dtype="f4")})[0], W[:, ::-1])


def test_the_writer_s_own_code_runs_without_a_word(compiled, remove_compiler, capfd):
    remove_compiler()

    assert_works(load(compiled))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("has_key", [False, True])
def test_another_user_compiles_the_graph_and_learns_how_to_trust_the_file(compiled, become_another, capfd, has_key):
    key = become_another()
    if has_key:
        sign(Archive({}, []), set(), pytest.fail)
    without_code = rewrite_archive(compiled, lambda content, buffers: content.pop("code"), signed=False)

    assert_works(load(without_code))
    [warning] = capfd.readouterr().err.splitlines()
    assert "not signed with this user's key" in warning
    assert "load_compiled=1 or ORTKILN_LOAD_COMPILED=1" in warning
    assert key.exists() == has_key
    assert not is_signed(embedded_archive(compiled))


def test_the_option_or_the_environment_trusts_a_file(compiled, become_another, remove_compiler, monkeypatch):
    become_another()
    remove_compiler()

    assert_works(load(compiled, load_compiled=1))
    monkeypatch.setenv("ORTKILN_LOAD_COMPILED", "1")
    assert_works(load(compiled))
    for choice, reason in [("own", "not signed"), (0, "load_compiled is off")]:
        with pytest.raises(Exception, match=reason):
            load(compiled, load_compiled=choice)
    monkeypatch.setenv("ORTKILN_LOAD_COMPILED", "sure")
    with pytest.raises(Exception, match="ORTKILN_LOAD_COMPILED is 'sure'; it must be own"):
        load(compiled)


def test_the_signature_covers_all_but_large_plain_weights(compiled):
    content, buffers = embedded_archive(compiled)

    def holds_with(at):
        changed = [bytes([buffer[0] ^ 1]) + buffer[1:] if n == at else buffer for n, buffer in enumerate(buffers)]
        return is_signed(Archive(content, changed))

    assert [bytes(buffer) for at, buffer in enumerate(buffers) if holds_with(at)] == [W.tobytes()]
    assert PICKS.tobytes() in map(bytes, buffers)


@pytest.mark.parametrize(
    "change",
    [
        lambda content, buffers: content["code"]["atoms"].pop(),
        lambda content, buffers: content["options"].update(opt_level="O1"),
        lambda content, buffers: next(iter(content["graphs"].values()))["opsets"].clear(),
        lambda content, buffers: content["signature"].update(skipped=list(range(len(buffers)))),
        lambda content, buffers: content["signature"].update(skipped=[[]]),
        lambda content, buffers: buffers.__setitem__(-1, bytes(32)),
        lambda content, buffers: buffers.pop(),
        lambda content, buffers: content.pop("signature"),
        lambda content, buffers: buffers.__setitem__(content["signature"]["skipped"][0], b"shorter"),
    ],
)
def test_a_changed_index_is_not_trusted(compiled, change):
    assert not is_signed(embedded_archive(rewrite_archive(compiled, change, signed=False)))


def test_the_library_s_digest_is_sha256_at_every_length():
    assert all(is_signed(sign(Archive({}, [os.urandom(length)]), set(), pytest.fail)) for length in range(130))


def test_what_was_verified_does_not_change_with_the_file():
    file = bytearray().join(pack(sign(Archive({}, [b"code"]), set(), pytest.fail)))

    assert verify(opened := OpenArchive(file))
    file[file.index(b"code")] = ord("m")

    assert opened.buffers[0] == b"code"


def test_compiling_an_untrusted_model_again_signs_none_of_its_code(compiled, remove_compiler):
    def mark(content, buffers):
        variant = only_variant(content)
        buffers[variant["module"]] = bytes(buffers[variant["module"]]) + b"a stranger's code"

    again = compile_to_bytes(rewrite_archive(compiled, mark, signed=False))
    remove_compiler()

    assert b"a stranger's code" not in again
    assert_works(load(again))


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("attribute 'axis' of node 'y' is of the wrong kind", lambda graph: graph["nodes"][1][7].update(axis="1")),
        ("the constant 'w' is not as it is declared", lambda graph: graph["values"]["w"].__setitem__(0, 2)),
        ("the constant 'w' is not as it is declared", lambda graph: graph["constants"]["w"].__setitem__(1, [4, -1])),
        ("the shape of 'x' is not valid", lambda graph: graph["values"]["x"].__setitem__(1, [-2, 4])),
    ],
)
def test_an_untrusted_graph_that_onnx_runtime_would_not_offer_is_refused(compiled, message, change):
    altered = rewrite_archive(compiled, lambda content, buffers: change(*content["graphs"].values()), signed=False)

    with pytest.raises(Exception, match=message):
        load(altered, fallback=True)


def test_writers_that_start_together_share_one_private_key(become_another):
    key = become_another()

    with ThreadPoolExecutor(8) as pool:
        archives = list(pool.map(lambda _: sign(Archive({}, []), set(), pytest.fail), range(8)))

    assert all(map(is_signed, archives))
    assert (key.parent.stat().st_mode & 0o777, key.stat().st_mode & 0o777) == (0o700, 0o600)


@pytest.mark.parametrize("fault", ["not private", "no key of 32 bytes"])
def test_a_key_that_others_may_know_neither_verifies_nor_signs(become_another, fault):
    key = become_another()
    archive = sign(Archive({"for": fault}, []), set(), pytest.fail)
    key.chmod(0o640) if fault == "not private" else key.write_bytes(b"")

    assert not is_signed(archive)
    assert sign(Archive({"other": fault}, []), set(), (warnings := []).append).buffers == [bytes(32)]
    assert [fault in warning for warning in warnings] == [True]


def test_without_a_place_for_the_key_a_model_is_still_written_and_checked(tmp_path, monkeypatch, remove_compiler):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ORTKILN_KEY_FILE", str(tmp_path / "file" / "key"))
    monkeypatch.setattr("ortkiln.artifacts.signing._unsigned", written := set())

    first, second = (ortkiln.compile(MODEL, tmp_path / name) for name in ("a.onnx", "b.onnx"))
    remove_compiler()

    assert first.checked
    assert first.output.read_bytes() == second.output.read_bytes()
    assert_works(load(first.output))
    written.clear()  # as in another process
    with pytest.raises(Exception, match="not signed"):
        load(first.output)
    assert_works(load(onnx.load(first.output), load_compiled=1))


@pytest.mark.skipif(os.name == "nt", reason="the profile folder does not follow HOME")
def test_the_key_lies_in_the_home_and_never_in_the_working_folder(tmp_path, monkeypatch):
    for name in ("ORTKILN_KEY_FILE", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)

    monkeypatch.setenv("HOME", str(tmp_path))
    assert find_key_file().is_relative_to(tmp_path)
    monkeypatch.setattr("platformdirs.user_state_path", lambda name: Path("~/.local/state", name))  # without a home
    with pytest.raises(OSError, match="no home folder"):
        find_key_file()
