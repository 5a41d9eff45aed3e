"""What a session says while it keeps its caller waiting."""

import io
import sys
import threading

import onnxruntime as ort
import pytest

import ortkiln
from helpers import parse
from ortkiln import progress
from ortkiln.backends.cpu.backend import CpuBackend
from ortkiln.options import Options

MODEL = parse("g (float[N, 9] x) => (float[N, 9] y) { e = Exp(x)  y = Softmax(e) }").SerializeToString()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def open_slowly(monkeypatch):
    """Opens a session whose compilation lasts until it has been noticed."""
    noticed, build, watch, show = threading.Event(), CpuBackend.build, progress.Wait._watch, progress._show
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(progress.Wait, "_watch", lambda *args: watch(*args) or noticed.set())
    monkeypatch.setattr(progress, "_show", lambda *args: noticed.set() or show(*args))
    monkeypatch.setattr(CpuBackend, "build", lambda *args: noticed.wait(60) and build(*args))

    def open_session(level=2, shows="1"):
        if shows == "0":
            noticed.set()
        ortkiln.register()
        options = ort.SessionOptions()
        options.log_severity_level = level
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        device = next(d for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == "local-task")
        options.add_provider_for_devices([device], {"progress": shows})
        ort.InferenceSession(MODEL, options)

    return open_session


@pytest.mark.parametrize(("level", "shows", "lines"), [(2, "1", 1), (3, "1", 0), (2, "0", 0)])
def test_one_line_is_logged_if_the_level_and_the_option_allow(open_slowly, capfd, level, shows, lines):
    open_slowly(level, shows)

    assert capfd.readouterr().err.count(progress.NOTICE) == lines


def test_a_terminal_shows_a_line_that_is_wiped(open_slowly, monkeypatch, capfd):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())

    open_slowly()

    _, first, *_, wiping, rest = terminal.getvalue().split("\r")
    assert first.startswith("ortkiln is compiling: program 1, 2 nodes")
    assert wiping.isspace() and len(wiping) >= len(first) and not rest
    assert progress.NOTICE not in capfd.readouterr().err


def test_a_short_wait_is_silent(monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", 1000)
    lines = []

    with progress.Wait(lines.append).compiling(1):
        pass

    assert not lines


def test_the_variable_turns_it_off(monkeypatch):
    monkeypatch.delenv("ORTKILN_PROGRESS")
    assert Options().progress

    monkeypatch.setenv("ORTKILN_PROGRESS", "0")
    assert not Options().progress
