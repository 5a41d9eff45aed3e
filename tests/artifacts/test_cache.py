"""The cache by itself, and how files are written."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ortkiln
from ortkiln.artifacts import cache as cache_module
from ortkiln.artifacts.archive import Archive, pack
from ortkiln.artifacts.cache import Cache, make_key
from ortkiln.artifacts.files import write_atomically
from ortkiln.artifacts.sealing import seal
from ortkiln.options import parse_options

A, B, C = (letter * 64 for letter in "abc")


def open_cache(folder, warn=pytest.fail, **options):
    return Cache(parse_options({"cache_dir": folder, **options}), warn)


def entry(size=1000):
    return Archive("content", [bytes(size)])


def keys(cache):
    return {key for key in (A, B, C) if cache._path(key) in cache.entries()}


def test_the_least_recently_used_entries_go_first(tmp_path):
    cache = open_cache(tmp_path, cache_limit="4K")
    for age, key in enumerate([A, B]):
        cache.write(key, entry())
        os.utime(cache._path(key), (age, age))

    assert cache.read(A)
    cache.write(C, entry())

    assert keys(cache) == {A, C}


def test_an_entry_past_the_limit_pushes_nothing_out(tmp_path):
    cache = open_cache(tmp_path, cache_limit=2000)
    cache.write(A, entry())
    cache.write(B, entry(5000))

    assert keys(cache) == {A}


def test_only_our_own_files_are_ever_removed(tmp_path):
    abandoned, theirs = tmp_path / ".ortkiln-partial-00", tmp_path / "notes.kiln"
    for path in (abandoned, theirs):
        path.write_bytes(bytes(5000))
        os.utime(path, (0, 0))
    cache = open_cache(tmp_path, cache_limit=2000)

    cache.write(A, entry())
    assert not abandoned.exists()
    cache.clear()
    assert list(tmp_path.iterdir()) == [theirs]


def test_a_cache_that_is_off_neither_reads_nor_writes(tmp_path):
    open_cache(tmp_path).write(A, entry())

    assert open_cache(tmp_path, cache="off").read(A) is None
    assert open_cache(tmp_path / "new", cache=0).read_or_make(B, entry) == (entry(), False)
    assert not (tmp_path / "new").exists()


def test_it_is_private_to_its_user(tmp_path, monkeypatch):
    cache = open_cache(folder := tmp_path / "cache")
    cache.write(A, entry())
    [path] = folder.iterdir()

    assert (folder.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    path.chmod(0o620)
    assert cache.read(A) is None
    path.chmod(0o600)
    assert cache.read(A)
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    assert cache.read(A) is None


@pytest.mark.parametrize("stored", [seal(entry(), B), Archive({"other": "archive"}, []), entry()])
def test_an_entry_under_the_wrong_name_is_rebuilt(tmp_path, stored):
    cache = open_cache(tmp_path)
    write_atomically(cache._path(A), pack(stored), 0o600)

    assert [cache.read_or_make(A, entry)[1] for _ in range(2)] == [False, True]


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_disk_that_takes_no_file_costs_a_warning(tmp_path, monkeypatch, number):
    def refuse(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    cache = open_cache(tmp_path, (warnings := []).append)
    cache.write(A, entry())
    for name in ("open", "utime"):
        monkeypatch.setattr(os, name, refuse)

    assert [cache.read_or_make(key, entry)[1] for key in (A, B)] == [True, False]
    assert [os.strerror(number) in warning for warning in warnings] == [True]


def start(script, *arguments):
    prelude = """
import os, signal, sys, time
from pathlib import Path
from ortkiln.artifacts import archive, cache, files
from ortkiln.options import parse_options
folder, key = Path(sys.argv[1]), 64 * "a"
store = cache.Cache(parse_options({"cache_dir": folder}), print)
"""
    command = [sys.executable, "-c", prelude + script, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_disk_that_fills_up_during_a_write_keeps_no_part_of_it(tmp_path):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
print(store.read_or_make(key, lambda: archive.Archive(None, [bytes(100_000)]))[1])
"""
    warning, found = start(script, tmp_path).communicate()[0].splitlines()

    assert ("cannot write to its cache" in warning, found) == (True, "False")
    assert not list(tmp_path.iterdir())


def test_processes_that_start_together_make_an_entry_once(tmp_path):
    script = """
print("ready", flush=True)
sys.stdin.read()
print(store.read_or_make(key, lambda: time.sleep(0.3) or archive.Archive(None, []))[1])
"""
    children = [start(script, tmp_path) for _ in range(3)]
    assert [child.stdout.readline() for child in children] == ["ready\n"] * 3

    for child in children:
        child.stdin.close()

    assert sorted(child.stdout.read() for child in children) == ["False\n", "True\n", "True\n"]
    assert [child.wait() for child in children] == [0] * 3


# Forks a writer for each system call of a write, and kills it just before that call.
KILL_AT_EVERY_STEP = """
def write():
    {write}

def writer_dies_at(step):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == signal.SIGKILL
    calls = iter(range(step))
    def watch(frame, event, called):
        if event == "c_call" and getattr(called, "__module__", None) in ("posix", "fcntl", "io", "_io"):
            next(calls, None) is None and os.kill(os.getpid(), signal.SIGKILL)
    def pieces(chunks):
        for chunk in chunks:
            yield chunk
            os.getpid()
    cache.pack = lambda entry: pieces(archive.pack(entry))
    sys.setprofile(watch)
    write()
    os._exit(0)

import filelock
old, new = (archive.Archive(None, [bytes([fill]) * 100_000] * 2) for fill in (1, 2))
seen, step = set(), 0
while True:
    store.clear()
    store.write(key, old)
    if not writer_dies_at(step):
        break
    seen.add(store.read(key).buffers[1][-1])
    assert store.read_or_make(64 * "b", lambda: new)[0].buffers[1][-1] == 2
    step += 1
print(sorted(seen), step > 5)
"""


@pytest.mark.parametrize(
    ("write", "seen"),
    [
        ("files.write_atomically(store._path(key), cache.pack(cache.seal(new, key)), 0o600)", [1, 2]),
        ("store.read_or_make(64 * 'b', lambda: new)", [1]),
    ],
    ids=["replacing a file", "making an entry"],
)
def test_a_writer_that_is_killed_loses_nothing_and_blocks_nobody(tmp_path, write, seen):
    printed, _ = start(KILL_AT_EVERY_STEP.format(write=write), tmp_path).communicate(timeout=120)

    assert printed == f"{seen} True\n"


def test_a_key_changes_with_any_file_of_the_package(tmp_path_factory, monkeypatch):
    def key(files):
        package = tmp_path_factory.mktemp("package")
        for name, text in files.items():
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            (package / name).write_text(text)
        monkeypatch.setattr(cache_module, "_PACKAGE", package)
        return make_key({})

    assert Path(ortkiln.__file__).parent == cache_module._PACKAGE
    files = {"top.py": "1", "any/folder/deep.py": "2", "any/kernel.mlir": "3"}

    assert key(files) == key(files | {"any/__pycache__/deep.pyc": "4"})
    assert len({key(files), *(key(files | {name: "edited"}) for name in files)}) == 4
    assert key({"here.py": "1"}) != key({"there.py": "1"})


def test_an_entry_is_encrypted_and_its_key_is_not_stored(tmp_path):
    cache, plain = open_cache(tmp_path), Archive("content", [bytes(9 * 2**20)])
    cache.write(A, plain)
    [path] = tmp_path.iterdir()
    stored = path.name.encode() + path.read_bytes()

    assert cache.read(A) == plain
    assert not any(secret in stored for secret in (A.encode(), bytes(100)))
    assert stored.count(stored[1000:1032]) == 1  # The key stream does not repeat.
