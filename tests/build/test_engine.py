import importlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
import pytest

import ortkiln
from ortkiln import build


@build.rule
def join(output, *sources, end=""):
    output.write_text("".join(source.read_text() for source in sources) + end)


@build.rule
def fail(output, *sources):
    output.write_text("half")
    raise ValueError("no luck")


@build.rule
def copy_folder(output, source):
    shutil.copytree(source, output)


class Idle(Executor):
    def submit(self, *args):
        pytest.fail("a step ran")


def names(results):
    return [result.name for result in results]


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "sourcé 1.txt").write_text("a")
    return path


def test_a_step_waits_for_all_its_inputs(run, out, source):
    left, right = join("left", source, end="l"), join("deep/right", join("middle", str(source), end="m"), end="r")

    report = run(join("both", left, right))

    assert report and names(report.built) == ["left", "middle", "deep/right", "both"]
    assert (out / "both").read_text() == "alamr"


def test_independent_steps_run_side_by_side(run):
    barrier = threading.Barrier(2)
    meet = build.rule(lambda output: output.write_text(str(barrier.wait(60))))

    assert run([meet("a"), meet("b")])


def test_a_thousand_unchanged_steps_do_no_work(run, source):
    assert len(run(join(f"{n}.txt", source, end=str(n)) for n in range(1000)).built) == 1000
    source.touch()

    assert len(run((join(f"{n}.txt", source, end=str(n)) for n in range(1000)), executor=Idle()).unchanged) == 1000


def test_a_change_rebuilds_only_what_follows_from_it(run, tmp_path, source):
    (other := tmp_path / "other").write_text("o")
    length = build.rule(lambda output, file: output.write_text(str(len(file.read_text()))))
    steps = [join("a2", join("a1", source)), join("after", length("length", source)), join("b", other)]
    run(steps)
    before = source.stat()
    source.write_text("z")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert names(run(steps).built) == ["a1", "a2", "length"]
    assert len(run(steps, force=True).built) == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda out: (out / "a").unlink(),
        lambda out: (out / "a").write_text("b"),
        lambda out: [stamp.write_text("{") for stamp in out.glob(".ortkiln/stamps/*")],
    ],
)
def test_a_damaged_output_is_built_again(run, out, source, damage):
    run(join("a", source))
    damage(out)

    assert names(run(join("a", source)).built) == ["a"]
    assert (out / "a").read_text() == "a"


def test_a_build_can_be_moved(run, out, source, tmp_path):
    run(join("b", join("a", source)))

    assert run(join("b", join("a", source)), output_dir=out.rename(tmp_path / "moved"), executor=Idle())


def test_failures_stop_only_their_dependents_and_are_all_listed(run, out, source, tmp_path):
    nothing = build.rule(lambda output: None)
    steps = [join("c", join("b", fail("a"))), join("fine", source), nothing("empty"), join("d", tmp_path / "absent")]

    report = run(steps)

    assert not report
    assert (names(report.failed), names(report.skipped)) == (["a", "empty", "d"], ["b", "c"])
    assert all(text in str(report) for text in ("ValueError: no luck", "did not write", "absent does not exist"))
    assert "in fail" in report.failed[0].traceback
    assert sorted(path.name for path in out.iterdir()) == [".ortkiln", "fine"]


def test_a_failure_keeps_the_earlier_output(run, out, source):
    run(join("a", source))

    assert not run(fail("a"))
    assert (out / "a").read_text() == "a"


def test_a_folder_becomes_a_folder(run, out, tmp_path):
    (folder := tmp_path / "in" / "sub").mkdir(parents=True)
    (folder / "old").write_text("1")
    step = copy_folder("copy", folder.parent)
    assert run(step).built and run(step).unchanged

    (folder / "old").rename(folder / "new")
    assert run(step).built
    assert [path.name for path in (out / "copy/sub").iterdir()] == ["new"]

    (out / "copy/sub/new").unlink()
    assert run(step).built


def test_what_is_not_the_builds_own_is_never_replaced(run, out, tmp_path):
    (out / "mine").mkdir(parents=True)
    (out / "mine/notes").write_text("1")
    (out / "input").write_text("2")
    (tmp_path / "in").mkdir()

    report = run([copy_folder("mine", tmp_path / "in"), join("input", out / "input", end="!")])

    assert "no build has made" in report.failed[0].error and "would replace its input" in report.failed[1].error
    assert (out / "mine/notes").read_text() + (out / "input").read_text() == "12"


PIPELINE = """
import dataclasses, functools, re
SCALE = 2
@dataclasses.dataclass
class Style:
    width: int = 1
    def pad(self, text): return text + "." * self.width
@functools.cache
def helper(n): return n * SCALE
def write(output, *, n=1, style=Style(), pattern=re.compile("a")):
    output.write_text(style.pad(str([helper(n) for _ in {"p", "q"}])))
"""


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("import", "# A remark moves the lines.\nimport", False),
        ("SCALE = 2", "SCALE = 2; UNUSED = 3", False),
        ("SCALE = 2", "SCALE = 3", True),
        ("n * SCALE", "n + SCALE", True),
        ("n=1", "n=2", True),
        ('"q"', '"r"', True),
        ('"."', '"-"', True),
        ("Style()", "Style(2)", True),
        ('compile("a")', 'compile("b")', True),
    ],
)
def test_a_function_is_run_again_when_its_meaning_changes(run, old, new, changes):
    def step(text):
        exec(text, scope := {"__name__": "__main__"})
        return build.rule(scope["write"])("a")

    assert run(step(PIPELINE)).built

    assert bool(run(step(PIPELINE.replace(old, new))).built) == changes


def test_a_helper_in_the_users_own_package_is_watched(run, tmp_path, monkeypatch):
    (file := tmp_path / "folder_without_init/words.py").parent.mkdir()
    file.write_text("def word(): return 'a'")
    monkeypatch.syspath_prepend(tmp_path)
    exec(
        "import folder_without_init.words\ndef write(out): out.write_text(folder_without_init.words.word())",
        scope := {},
    )
    step = build.rule(scope["write"])("a")
    assert run(step).built and run(step).unchanged

    file.write_text("def word(): return 'other'")
    importlib.reload(sys.modules["folder_without_init.words"])
    assert run(step).outputs[0].read_text() == "other"


def test_arguments_count_by_value_and_paths_by_content(run, source):
    touch = build.rule(lambda output, **arguments: output.touch())
    array = np.zeros(5000)
    run(touch("a", array=array, file=source))
    assert run(touch("a", file=source, array=array.copy())).unchanged

    array[2500] = 1
    assert run(touch("a", array=array, file=source)).built
    source.write_text("b")
    assert run(touch("a", array=array, file=source)).built


@pytest.mark.parametrize("name", ["", "/a", "C:\\a", "c:a", "\\\\host\\share\\a", "../a", "a\\..\\..\\b", ".ortkiln/a"])
def test_a_name_cannot_leave_the_folder(name):
    with pytest.raises(ortkiln.OptionError, match="relative path inside"):
        join(name)


@pytest.mark.parametrize(("first", "second"), [("a/b", "a\\b"), ("a", "A"), ("é", "e\u0301"), ("a", "a/b")])
def test_outputs_cannot_collide_on_any_system(run, out, first, second):
    with pytest.raises(ortkiln.OptionError, match=r"one place|lies inside"):
        run([join(first), join(second)])

    assert not out.exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: join("a", wrong=1), "do not fit"),
        (lambda: join("a", 3), "path or a step"),
        (lambda: join("a", end=[join("b")]), "holds steps"),
        (lambda: build.run("a", "out"), "steps that rules return"),
        (lambda: build.run([], "out", jobs=0), "jobs is 0"),
        (lambda: build.run([], "out", executor=4), "must be a concurrent"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ortkiln.OptionError, match=message):
        call()


def test_two_builds_cannot_share_a_folder(run, out):
    report = run(build.rule(lambda output: build.run([], out))("a"))

    assert "another build is writing" in report.failed[0].error


def test_workers_serve_many_steps_and_a_crash_fails_only_its_own(out):
    pid = build.rule(lambda output: output.write_text(str(os.getpid())))
    crash = build.rule(lambda output: os._exit(1))

    report = build.run([pid("a"), pid("b"), crash("crash"), pid("c")], out, jobs=1)

    assert names(report.failed) == ["crash"] and "crashed" in report.failed[0].error
    assert (out / "a").read_text() == (out / "b").read_text() != str(os.getpid())


SLOW = """
import os, sys, time
from ortkiln import build

@build.rule
def slow(output):
    output.write_text("half")
    print(os.getpid(), flush=True)
    time.sleep(120)

build.run(slow("slow"), sys.argv[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it uses process groups and /proc")
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_build_leaves_no_half_written_output(run, out, tmp_path, sent):
    (script := tmp_path / "no_main_guard.py").write_text(SLOW)
    with subprocess.Popen(
        [sys.executable, script, out],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        worker = int(child.stdout.readline())
        os.killpg(child.pid, sent)
        assert child.wait(100) == -sent

    assert not (out / "slow").exists()
    if sent == signal.SIGINT:
        assert not Path(f"/proc/{worker}").exists() and not list(out.rglob("slow"))
    assert run(join("next")) and not list(out.rglob("slow"))
