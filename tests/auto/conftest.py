import threading

import onnx
import pytest

import ortkiln
from ortkiln.auto import launching
from ortkiln.auto.sources import stamp_of
from ortkiln.auto.verdicts import Lap, Verdict
from ortkiln.models.model import Model


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    ortkiln.disable()


@pytest.fixture
def path(dense, tmp_path):
    """Each test's model has a verdict of its own, while all share the compiled code."""
    dense.doc_string = str(tmp_path)
    onnx.save(dense, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


class Jury:
    """Gives verdicts in place of trials, when it is open."""

    def __init__(self):
        self.is_open, self.samples, self.trials = threading.Event(), [], 0
        self.is_open.set()
        self.lap, self.verdict = Lap(2, 1), Verdict(error=0.0)

    def start(self, recipe, policy, ledger, samples):
        self.trials += 1
        self._log, self._folder = samples, recipe.source.folder
        self._names = Model(recipe.source.read()).named_files
        self._external = {name: stamp_of(self._folder / name) for name in self._names}
        return True

    def finish(self, ledger):
        assert self.is_open.wait(60)
        self.samples = list(self._log)
        laps = {size: self.lap for size, _ in self.samples} | ledger.read().laps
        ledger.write(self.verdict._replace(laps=laps, external=self._external))


@pytest.fixture
def jury(monkeypatch):
    jury = Jury()
    monkeypatch.setattr(launching, "start_trial", jury.start)
    monkeypatch.setattr(launching, "await_trial", jury.finish)
    yield jury
    jury.is_open.set()
