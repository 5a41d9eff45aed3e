import hashlib
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import ortkiln
from ortkiln import build


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Handler(SimpleHTTPRequestHandler):
    """Serves a folder, with the headers that the Hub's client wants."""

    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path != "/truncated":
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", "100")
        self.end_headers()
        return self.wfile.write(b"only this")

    def end_headers(self):
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", hashlib.sha256(os.fsencode(self.path.rpartition("/")[2])).hexdigest())
        super().end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.folder, server.url, server.requests = folder, f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_file_is_fetched_once(run, out, server):
    (file := server.folder / "ä b.bin").write_bytes(b"content")
    step = build.fetch("a.bin", f" {server.url}/ä b.bin", sha256=f"SHA256:{sha256(file).upper()}\n")

    assert run(step).built and run(step).unchanged
    assert (out / "a.bin").read_bytes() == b"content" and len(server.requests) == 1


def test_a_local_file_is_fetched_by_its_url(run, out, tmp_path):
    (file := tmp_path / "ä b.bin").write_bytes(b"content")

    assert run([build.fetch("a", file.as_uri(), sha256=sha256(file)), build.fetch("b", f"file://{file}")])
    assert (out / "a").read_bytes() == (out / "b").read_bytes() == b"content"
    assert "cannot fetch" in run(build.fetch("c", f"{file.as_uri()}.absent")).failed[0].error


@pytest.mark.parametrize(
    ("file", "checksum", "message"),
    [("a", "0" * 64, "has the SHA-256 checksum"), ("absent", None, "404"), ("truncated", None, "91 more expected")],
)
def test_a_bad_download_is_not_kept(run, out, server, file, checksum, message):
    (server.folder / "a").write_bytes(b"content")

    report = run(build.fetch("a", f"{server.url}/{file}", sha256=checksum))

    assert message in report.failed[0].error
    assert not (out / "a").exists()


def test_external_data_comes_with_its_model(run, out, server, save_model):
    save_model(server.folder / "m.onnx", data="w 1.bin")
    fetch = partial(build.fetch, "a/model.onnx", f"{server.url}/m.onnx")

    assert not run(fetch(data_sha256={"w 1.bin": "0" * 64}))
    assert run(fetch(data_sha256={"w 1.bin": sha256(server.folder / "w 1.bin")}))
    assert sha256(out / "a/w 1.bin") == sha256(server.folder / "w 1.bin")
    [clash] = run([fetch(), build.fetch("a/other.onnx", f"{server.url}/m.onnx")]).failed
    assert "and so does the step" in clash.error


def test_external_data_cannot_leave_the_models_folder(run, server, save_model):
    model = save_model(server.folder / "m.onnx", data="123w.bin")
    model.write_bytes(model.read_bytes().replace(b"123w.bin", b"../w.bin"))

    assert "outside its own folder" in run(build.fetch("m.onnx", f"{server.url}/m.onnx")).failed[0].error
    assert server.requests == ["/m.onnx"]


def test_a_model_is_fetched_from_the_hub(out, server, save_model, monkeypatch, tmp_path):
    for name, value in {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "hub", "HF_HUB_OFFLINE": 0}.items():
        monkeypatch.setenv(name, str(value))  # The client reads these at import, so the step runs in a new process.
    model = save_model(server.folder / "owner/repo/resolve/v1/onnx/m.onnx", data="w.bin")
    shutil.copytree(model.parents[1], model.parents[2] / ("1" * 40))

    report = build.run(build.fetch("m.onnx", "hf://owner/repo@v1/onnx/m.onnx", sha256=sha256(model)), out)

    assert report, str(report)
    assert sha256(out / "w.bin") == sha256(model.with_name("w.bin"))


@pytest.mark.parametrize(("url", "checksum"), [("C:\\m.onnx", None), ("hf://owner/m.onnx", None), ("file:///a", "12")])
def test_a_bad_address_or_checksum_is_refused_at_once(url, checksum):
    with pytest.raises(ortkiln.OptionError):
        build.fetch("a", url, sha256=checksum)
