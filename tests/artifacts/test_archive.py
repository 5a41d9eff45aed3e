import json
import struct

import hypothesis
import pytest
import xxhash
from hypothesis import strategies as st

from ortkiln import ArtifactError
from ortkiln.artifacts.archive import Archive, pack, unpack

many = hypothesis.settings(max_examples=100)
documents = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5) | st.just("\udcff"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
archives = st.builds(Archive, documents, st.lists(st.binary(max_size=100), max_size=3))


def packed(archive):
    return b"".join(pack(archive))


def sealed(body):
    """Written from the manual's description, not with `pack`."""
    return b"ORTKILN\0" + struct.pack("<QQ", 1, 40 + len(body)) + xxhash.xxh3_128_digest(body) + body


def with_index(text):
    return struct.pack("<Q", len(text)) + text


def test_the_layout_is_the_documented_one():
    index = with_index(b'{"content":7,"buffers":[2,1]}'.ljust(320 - 48))

    assert packed(Archive(7, [b"ab", b"c"])) == sealed(index + b"ab".ljust(64, b"\0") + b"c")


def test_the_library_s_checksum_is_xxh3_around_every_stripe_and_block(rng):
    for length in (*range(70), *range(700, 800), *range(1700, 1800), 2**23 + 5):
        assert unpack(packed(Archive(None, [data := rng.bytes(length)]))).buffers == [data]


@many
@hypothesis.given(archives)
def test_what_is_packed_is_unpacked(archive):
    content, buffers = unpack(packed(archive))

    assert (content, list(map(bytes, buffers))) == archive


@many
@hypothesis.given(archives, st.data())
def test_every_truncation_and_every_changed_byte_is_noticed(archive, data):
    whole = bytearray(packed(archive))
    at = data.draw(st.integers(0, len(whole) - 1))

    with pytest.raises(ArtifactError, match="truncated"):
        unpack(bytes(whole[:at]))
    whole[at] ^= data.draw(st.integers(1, 255))
    with pytest.raises(ArtifactError):
        unpack(bytes(whole))


indexes = documents | st.fixed_dictionaries({"content": st.none(), "buffers": st.lists(documents) | documents})


@many
@hypothesis.given(st.binary() | indexes.map(lambda index: with_index(json.dumps(index).encode()) + bytes(200)))
@hypothesis.example(with_index(b"[" * 100_000))
def test_any_bytes_under_a_valid_checksum_are_read_or_refused(body):
    try:
        _, buffers = unpack(sealed(body := body.ljust(280)))
    except ArtifactError as error:
        assert "its index cannot be read" in str(error)
    else:
        assert sum(map(len, buffers)) <= len(body)
