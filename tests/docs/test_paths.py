"""The manual may name a path from the repository's root, or only its last parts, as in `steps/slots.py`."""

import re

import pytest

import manual
from processes import ROOT

_TOPS = (".ci", "benchmarks", "docs", "examples", "native", "scripts", "src", "tests")
_PATHS = [*ROOT.iterdir(), *(path for top in _TOPS for path in (ROOT / top).rglob("*"))]
# Git leaves a folder behind if Python has cached something in it.
_FILES = [path.relative_to(ROOT) for path in _PATHS if path.is_file() and "__pycache__" not in path.parts]
_PARTS = {file.parts for file in _FILES} | {folder.parts for file in _FILES for folder in file.parents}
_ENDINGS = {"/".join(parts[start:]) for parts in _PARTS for start in range(len(parts))}
_OURS = re.compile(rf"[\w./-]+(\.(py|pyi|c|h|toml|ipynb)|/)|({'|'.join(_TOPS)})/[\w./-]+")
_THE_READERS_OWN = {"app.py", "pipeline.py", "kernels.c", "bin/", "genfiles/", "dist/", "NAME.test/"}


def missing_paths(text):
    words = (re.sub(r"^benchmarks\.(\w+)$", r"benchmarks/\1.py", word) for word in manual.code_words(text))
    named = {word.removeprefix("./") for word in words if _OURS.fullmatch(word)} - _THE_READERS_OWN
    return {path for path in named if path.rstrip("/") not in _ENDINGS}


@pytest.mark.parametrize("name", manual.PAGES)
def test_the_paths_that_a_page_names_exist(name):
    assert not missing_paths(manual.PAGES[name])


def test_missing_files_folders_and_modules_are_found():
    page = "`steps/slots.py` `graph/slots.py` `steps/` `stairs/` `tests/no`\n```sh\npython -m benchmarks.no\n```"

    assert missing_paths(page) == {"graph/slots.py", "stairs/", "tests/no", "benchmarks/no.py"}
