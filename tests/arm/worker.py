"""The emulated side: it holds sessions, and answers pickled calls on its standard input."""

import copyreg
import os
import pickle
import sys
from types import SimpleNamespace
from unittest import mock

import onnxruntime as ort

import helpers
from ortkiln.models.values import from_ort_value, to_ort_value
from ortkiln.store import compiled_model
from ortkiln.targets import find_target

copyreg.pickle(ort.OrtValue, lambda value: (to_ort_value, (from_ort_value(value),)))
_sessions = {}


def open_reference(number, model, optimize):
    _sessions[number] = helpers.cpu_session(model, optimize=optimize)


def open_ours(number, model, options):
    """Returns the plan, and the targets whose stored code was chosen."""
    chosen, choose = set(), compiled_model.choose_target

    def record(code, backend):
        position = choose(code, backend)
        chosen.add(position if isinstance(position, str) else code["targets"][position]["target"])
        return position

    with mock.patch.object(compiled_model, "choose_target", record):
        _sessions[number] = helpers.our_session(model, **options)
    return _sessions[number].plan, chosen


def call(number, method, *arguments):
    return getattr(_sessions[number], method)(*arguments)


def outputs(number):
    return [SimpleNamespace(name=each.name, type=each.type) for each in _sessions[number].get_outputs()]


def close(numbers):
    for number in numbers:
        _sessions.pop(number, None)


def best_target():
    return find_target("host").name


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = function(*arguments)
        except Exception as error:
            answer = error
        answers.write(pickle.dumps(answer))
        answers.flush()
