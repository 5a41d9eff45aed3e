import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from processes import run

EXEC = (sys.executable, "-m", "ortkiln", "exec")
PROGRAM = """
import multiprocessing, sys
from onnxruntime import InferenceSession

def work(path):
    InferenceSession(path)

if __name__ == "__main__":
    for method in sys.argv[1:]:
        child = multiprocessing.get_context(method).Process(target=work, args=[f"{method}.onnx"])
        child.start()
        child.join()
"""


def test_it_reaches_children_however_they_start(dense, tmp_path):
    methods = ["fork", "forkserver", "spawn"]
    (tmp_path / "app.py").write_text(PROGRAM)
    for method in methods:
        (tmp_path / f"{method}.onnx").write_bytes(dense.SerializeToString())

    run(*EXEC, "--report", "report.json", "--", sys.executable, "-m", "app", *methods, cwd=tmp_path)

    rows = json.loads((tmp_path / "report.json").read_text())
    assert sorted(Path(row["model"]).stem for row in rows) == methods


def test_a_program_without_onnx_runtime_imports_nothing_and_keeps_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    script = "import sys, sitecustomize; print('ortkiln' in sys.modules, sitecustomize.__file__, sys.argv[1:])"

    printed = run(*EXEC, sys.executable, "-c", script, "--wait", "--option", "a=", "b", PYTHONPATH=tmp_path)

    assert (
        printed.stdout == f"theirs\ntheirs\nFalse {tmp_path / 'sitecustomize.py'} ['--wait', '--option', 'a=', 'b']\n"
    )


def test_a_python_that_lacks_ortkiln_is_unharmed(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("print('imported')")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")

    printed = run(*EXEC, tmp_path / "bare/bin/python", "-c", "import onnxruntime", cwd=tmp_path)

    assert (printed.stdout, printed.stderr) == ("imported\n", "")


def test_a_program_that_calls_enable_itself_is_in_the_report(path, tmp_path):
    script = "import ortkiln; ortkiln.enable(); import onnxruntime; onnxruntime.InferenceSession('model.onnx')"

    run(*EXEC, "--report", "report.json", sys.executable, "-c", script, cwd=tmp_path)

    assert [row["model"] for row in json.loads((tmp_path / "report.json").read_text())] == [str(path)]


def test_it_needs_no_standard_error():
    run("sh", "-c", 'exec "$@" 2>&-', "sh", *EXEC, "sh", "-c", "exit 7", status=7)


def test_options_reach_the_program(tmp_path):
    script = "import os; os.chdir('/'); import onnxruntime, ortkiln.auto.control as c; p = c._docket.policy; "
    flags = ("--wait", "--capture", "in", "--option", "Cache-Dir", "=", "here")

    printed = run(
        *EXEC, *flags, sys.executable, "-c", script + "print(p.wait, p.capture, p.options.cache_dir)", cwd=tmp_path
    )

    assert printed.stdout.split() == ["True", str(tmp_path / "in"), str(tmp_path / "here")]


@pytest.mark.parametrize("reports", [False, True])
def test_the_status_and_signals_pass(tmp_path, reports):
    command = (*EXEC, *["--report", tmp_path / "report.json"] * reports, "sh", "-c")
    run(*command, "exit 7", status=7)
    run(*command, "kill -PIPE $$", status=-signal.SIGPIPE)
    with subprocess.Popen([*command, "echo; exec sleep 100"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_on_a_terminal_ctrl_c_arrives_once_and_the_report_follows(path):
    script = f"""
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
import onnxruntime
onnxruntime.InferenceSession({str(path)!r})
print("ready", flush=True)
print("senders", signal.sigwaitinfo([signal.SIGINT]).si_pid, signal.sigtimedwait([signal.SIGINT], 0.3))
"""
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *EXEC, sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process, os.fdopen(ours) as screen:
        os.close(theirs)
        assert screen.readline() == "ready\n"
        os.write(ours, b"\x03")
        lines = [screen.readline() for _ in range(4)]
        assert process.wait() == 0

    assert "senders 0 None" in lines[0]
    assert lines[3].split(maxsplit=2) == ["model.onnx", "onnxruntime", "it has not run yet\n"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "a command is missing"),
        (["--", "", "app.py"], 2, "a command is missing"),
        (["--option", "thread=2", "true"], 2, "did you mean 'threads'"),
        (["--option", "threads", "true"], 2, "NAME=VALUE"),
        (["--report", "/absent/report.json", "true"], 2, "cannot write the report"),
        (["absent.py"], 127, "python SCRIPT"),
    ],
)
def test_a_mistake_is_one_line(arguments, status, message):
    [line] = run(*EXEC, *arguments, status=status).stderr.splitlines()
    assert line.startswith("error: ") and message in line
