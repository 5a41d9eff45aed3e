"""The page of `ortkiln report`, as a real browser shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import onnx
import pytest

from helpers import normal, parse
from ortkiln.cli import main
from ortkiln.engines.timing import Timing
from ortkiln.tools import bench

HOSTILE = "</title></svg><img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>&amp;"
PROBE = """<script>onload = () => {
  const all = selector => [...document.querySelectorAll(selector)];
  const marks = svg => [...svg.querySelectorAll('rect, circle')].map(mark => mark.getBoundingClientRect());
  const within = (a, b) => a.width > 0 && a.left >= b.left - 1 && a.right <= b.right + 2 && a.bottom <= b.bottom + 1;
  const seen = {
    title: document.title,
    text: document.body.textContent,
    headings: all('h2').map(each => each.textContent),
    hints: all('svg title').map(each => each.textContent),
    foreign: all('img, script, link, iframe, [href], [src]').length - 1,
    figures: all('svg').map(svg => marks(svg).length && marks(svg).every(m => within(m, svg.getBoundingClientRect()))),
    overflows: document.documentElement.scrollWidth > innerWidth,
  };
  document.body.innerHTML = '<pre></pre>';
  document.querySelector('pre').textContent = JSON.stringify(seen);
}</script>"""


@pytest.fixture
def write_report(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "time_side_by_side", lambda *_: Timing(0.003, 0.002, 1.5, 1.4, 1.6))

    def write(model, *arguments):
        onnx.save(model, tmp_path / "<b>model.onnx")
        with pytest.raises(SystemExit) as stop:
            main(["report", str(tmp_path / "<b>model.onnx"), "-o", str(tmp_path / "new" / "r.html"), *arguments])
        assert stop.value.code == 0
        return (tmp_path / "new" / "r.html").read_text()

    return write


def browse(page, folder):
    """What a script finds in the page. Its security policy is removed, so that only its escaping protects it."""
    browser = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    page, policies = re.subn(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", page)
    assert policies == 1
    (folder / "probed.html").write_text(page.replace("</head>", f"{PROBE}</head>"))
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-sync"]
    flags += ["disable-component-update", f"user-data-dir={folder / 'profile'}", "dump-dom"]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *(f"--{flag}" for flag in flags), (folder / "probed.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body><pre>(.*)</pre>", dom)[1]))


def test_a_browser_draws_every_figure_and_shows_names_as_text(write_report, rng, tmp_path):
    model = parse(
        """g (float[N, 256] x, string[1] s) => (float[N, 256] y, string[1] t) {
            p = MatMul(x, w)  y = Softmax(p)  t = StringConcat(s, s)
        }""",
        w=normal(rng, 256, 256) / 16,
    )
    for number, node in enumerate(model.graph.node):
        node.name = f"{HOSTILE}{number}"

    seen = browse(write_report(model, "--dim", "N=64"), tmp_path)

    assert (seen["title"], seen["foreign"], seen["overflows"]) == ("<b>model.onnx: ortkiln report", 0, False)
    assert seen["headings"][1:] == ["Partitions", "Timeline", "Roofline", "Kernels"]
    assert seen["headings"][0].startswith("1.50 times the speed")
    assert seen["figures"] == [True] * 4
    assert "runs 2 of 3 nodes" in seen["text"]
    assert any(hint.startswith("StringConcat: ") and hint.endswith(f"{HOSTILE}2") for hint in seen["hints"])


@pytest.mark.parametrize("backend", ["iree-cpu", "cpu"])
def test_a_model_without_our_kernels_has_a_page_too(write_report, backend):
    page = write_report(parse("g (string[1] s) => (string[1] t) { t = StringConcat(s, s) }"), "--backend", backend)

    assert "Partitions" in page
    assert "Roofline" not in page


def test_only_a_page_is_overwritten(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["report", "model.onnx", "-o", str(tmp_path / "model.onnx")])

    assert "takes an .html file" in capsys.readouterr().err
