import sys
from pathlib import Path

from processes import run


def test_the_walkthrough_shows_the_stages_that_the_code_gives(tmp_path):
    page, copy = Path(__file__).parents[2] / "docs/internals/walkthrough.md", tmp_path / "page.md"
    copy.write_text(page.read_text("utf-8").replace("Barrier\n", ""), "utf-8")

    run(sys.executable, Path(__file__).with_name("stages.py"), copy)

    assert page.read_text("utf-8") == copy.read_text("utf-8"), "run `python tests/docs/stages.py`, and reread the page"
