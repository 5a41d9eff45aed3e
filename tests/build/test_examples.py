from pathlib import Path

import nbformat
from nbclient import NotebookClient


def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/build.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)

    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    for expected in ("2 built, 0 unchanged", "0 built, 2 unchanged", "1 built, 1 unchanged", "[SUCCESS]"):
        assert expected in printed
    assert printed.count(" 0 failed") == 4, printed
