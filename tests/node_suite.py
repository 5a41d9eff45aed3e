"""Runs the cases of ONNX's node suite that the CPU provider passes, and says which of them ortkiln runs whole.

Each int64 input of rank 0 or 1, other than the first input, becomes an initializer, as real models have them.
A case is whole if it passes with fallback to the CPU provider disabled, and partial if it passes only with it.
The run fails if a case is wrong, gives an error or crashes, or if one that is listed as whole no longer is.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import pickle
import sys
import tempfile
import textwrap
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import platformdirs
from onnx import numpy_helper

from helpers import cpu_session, our_session
from ortkiln.backends.selection import CPU_DRIVERS
from ortkiln.models.values import from_ort_value, is_extension_array, is_extension_type, to_ort_value
from workers import isolated_map, use_interpreter

WHOLE_LIST = Path(__file__).parent / "conformance" / "whole_cases.txt"
OUTCOMES = ("whole", "partial", "wrong", "error", "crash")


@dataclass(frozen=True)
class Case:
    model: bytes
    feed: dict
    expected: list
    rtol: float
    atol: float

    def with_initializers(self):
        model, feed = onnx.load_from_string(self.model), dict(self.feed)
        for declared in list(model.graph.input)[1:]:
            value = feed.get(declared.name)
            if isinstance(value, np.ndarray) and value.dtype == np.int64 and value.ndim <= 1:
                model.graph.input.remove(declared)
                model.graph.initializer.append(numpy_helper.from_array(feed.pop(declared.name), declared.name))
                model.ir_version = max(model.ir_version, 4)  # Before that, an initializer had to be an input.
        return replace(self, model=model.SerializeToString(), feed=feed)

    def run(self, session):
        if any(is_extension_type(output.type) for output in session.get_outputs()):
            feed = {name: to_ort_value(value) for name, value in self.feed.items()}
            return [from_ort_value(value) for value in session.run_with_ort_values(None, feed)]
        return session.run(None, {k: to_ort_value(v) if is_extension_array(v) else v for k, v in self.feed.items()})

    def compare(self, actual, expected):
        if expected is None:
            assert actual is None, "an empty optional was expected"
        elif isinstance(expected, list):
            assert isinstance(actual, list) and len(actual) == len(expected), f"{len(expected)} values were expected"
            for pair in zip(actual, expected, strict=True):
                self.compare(*pair)
        else:
            found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
            assert found == wanted, f"{found} is not {wanted}"
            if "float" in expected.dtype.name:
                # ONNX's own runner allows bfloat16 two units in the last place.
                rtol = max(self.rtol, 2**-6) if expected.dtype.name == "bfloat16" else self.rtol
                np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol, self.atol)
            else:
                np.testing.assert_array_equal(actual, expected)


def _plain(value):
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _collect():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    cases = {}
    for case in collected:
        inputs, outputs = case.data_sets[0]
        feed = {declared.name: _plain(value) for declared, value in zip(case.model.graph.input, inputs, strict=False)}
        name = case.name.removeprefix("test_")
        cases[name] = Case(case.model.SerializeToString(), feed, _plain(list(outputs)), case.rtol, case.atol)
    return cases


def _cpu_passes(case):
    try:
        for form in (case, case.with_initializers()):
            form.compare(form.run(cpu_session(form.model, optimize=True)), form.expected)
    except Exception:
        return False
    return True


def load_cases(jobs):
    """The cases that the CPU provider passes, by name. Finding them is slow, so they are kept."""
    path = platformdirs.user_cache_path("ortkiln-tests") / f"node-cases-{onnx.__version__}-{ort.__version__}.pickle"
    if not path.exists():
        cases = _collect()
        passes = dict(isolated_map(lambda name: _cpu_passes(cases[name]), cases, jobs=jobs, crashed=lambda _: False))
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(pickle.dumps({name: vars(cases[name]) for name in sorted(cases) if passes[name]}))
        draft.replace(path)
    return {name: Case(**fields) for name, fields in pickle.loads(path.read_bytes()).items()}


def _brief(error):
    return textwrap.shorten(" ".join([str(error), *getattr(error, "__notes__", [])]), 700)


def judge(case, driver="local-task"):
    """The outcome, and why it is not `whole`."""
    try:
        try:
            session, outcome, detail = our_session(case.model, optimize=True, driver=driver), "whole", ""
        except Exception as refusal:
            session, outcome = our_session(case.model, optimize=True, fallback=True, driver=driver), "partial"
            # A node that was handed back for being in a small group is a consequence, not a cause.
            causes = (f"{d.op_type}: {d.reason}" for d in session.plan.declined if "too small" not in d.reason)
            detail = "; ".join(dict.fromkeys(causes)) or _brief(refusal)
        actual = case.run(session)
    except Exception as error:
        return "error", _brief(error)
    try:
        case.compare(actual, case.expected)
    except AssertionError as error:
        return "wrong", _brief(error)
    return outcome, detail


def read_list():
    """The names in the list. A line is a first word, a colon, and the endings that follow it ("." for none)."""
    lines = WHOLE_LIST.read_text().splitlines() if WHOLE_LIST.exists() else []
    rows = (line.split(":") for line in lines if not line.startswith("#"))
    return {word if rest == "." else f"{word}_{rest}" for word, endings in rows for rest in endings.split()}


def write_list(names):
    endings = {}
    for name in sorted(names):
        word, _, rest = name.partition("_")
        endings.setdefault(word, []).append(rest or ".")
    lines = ["# The node cases that run whole, by first word. Written by `python tests/node_suite.py --update`."]
    for word, rests in endings.items():
        lines += [f"{word}: {line}" for line in textwrap.wrap(" ".join(rests), 110, break_long_words=False)]
    WHOLE_LIST.write_text("\n".join(lines) + "\n")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", action="append", metavar="SUBSTRING", help="only cases so named; may be repeated")
    parser.add_argument("--spread", type=int, metavar="N", help="only N listed cases, evenly spread")
    parser.add_argument("--interpret", action="store_true", help="run core graphs in NumPy instead of compiling them")
    parser.add_argument("--driver", default="local-task", help="such as vulkan or mlx; the list holds for CPUs only")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes to run at once")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--raw", action="store_true", help="leave the int64 inputs as inputs, and ignore the list")
    mode.add_argument("--update", action="store_true", help="write the outcomes to the list of whole cases")
    arguments = parser.parse_args()
    if arguments.update and arguments.driver not in CPU_DRIVERS:
        parser.error("the list of whole cases holds for CPUs only")
    return arguments


def main():
    arguments = parse_arguments()
    cases, listed = load_cases(arguments.jobs), set() if arguments.raw else read_list()
    names = [name for name in cases if any(part in f"test_{name}" for part in arguments.k or [""])]
    if arguments.spread:
        names = [name for name in names if name in listed]
        count = min(arguments.spread, len(names))
        names = [names[i * len(names) // count] for i in range(count)]
    if arguments.interpret:
        use_interpreter()

    def trial(name):
        return judge(cases[name] if arguments.raw else cases[name].with_initializers(), arguments.driver)

    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("ORTKILN_CACHE_DIR", scratch)
        for name, (outcome, why) in isolated_map(trial, names, jobs=arguments.jobs, crashed=lambda why: ("crash", why)):
            outcomes[name] = outcome
            if outcome != "whole":
                print(f"{outcome:7} test_{name}: {why}", flush=True)
    totals, whole = Counter(outcomes.values()), {name for name in names if outcomes[name] == "whole"}
    lost = sorted(listed.intersection(names) - whole) if arguments.driver in CPU_DRIVERS else []
    if arguments.update:
        write_list(listed.difference(lost) | whole)
    elif lost:
        print("No longer whole:", *lost)
    summary = ", ".join(f"{totals[outcome]} {outcome}" for outcome in OUTCOMES)
    print(f"{len(names)} cases: {summary} ({len(whole) / max(len(names), 1):.1%} whole)")
    return totals["whole"] + totals["partial"] < len(names) or (bool(lost) and not arguments.update)


if __name__ == "__main__":
    sys.exit(main())
