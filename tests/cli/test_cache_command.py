import json

import pytest

from ortkiln.artifacts.archive import Archive
from ortkiln.artifacts.cache import Cache
from ortkiln.cli import main
from ortkiln.options import parse_options


@pytest.fixture
def cache_command(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("ORTKILN_CACHE_DIR", str(tmp_path / "cache"))

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["cache", *arguments])
        assert stop.value.code == 0
        return capfd.readouterr().out

    return run


def test_info_counts_what_clear_removes(cache_command, tmp_path):
    Cache(parse_options({}), pytest.fail).write(64 * "a", Archive(None, [bytes(2**20)]))
    [entry] = (folder := tmp_path / "cache").iterdir()
    usage = {"path": str(folder), "entries": 1, "bytes": entry.stat().st_size}

    assert cache_command("info") == f"Folder: {folder}\nEntries: 1\nSize: 1.0 MiB of 1,024.0 MiB\n"
    assert json.loads(cache_command("info", "--json", "--option", "cache_limit=2M")) == usage | {"limit": 2**21}
    assert json.loads(cache_command("clear", "--json")) == usage
    assert not entry.exists()


def test_a_missing_folder_is_an_empty_cache(cache_command, tmp_path):
    other = tmp_path / "other"

    assert cache_command("clear", "--option", f"cache_dir={other}") == f"Removed 0 entries (0.0 MiB) from {other}\n"
    assert json.loads(cache_command("info", "--json"))["entries"] == 0
    assert not list(tmp_path.iterdir())
