"""scripts/check_libraries.py runs onnxruntime-genai itself. These need only its configuration."""

import json

import pytest

from ortkiln import BackendUnavailable
from ortkiln.auto.genai import GenaiRecipe
from ortkiln.auto.patches import MethodCall


@pytest.fixture
def read(path):
    def read(providers, *calls, **parts):
        decoder = {"filename": path.name, "session_options": {"provider_options": [{name: {}} for name in providers]}}
        path.with_name("genai_config.json").write_text(json.dumps({"model": {"decoder": decoder, **parts}}))
        history = [("__init__", str(path.parent)), *calls]
        return GenaiRecipe.read([MethodCall(name, tuple(arguments), {}) for name, *arguments in history])

    return read


def test_a_decoder_on_the_cpu_is_tried(read, path):
    assert read([]).source.read() == path
    assert len(read(["cuda"], ["clear_providers"], ["overlay", '{"search": {"top_k": 1}}']).calls) == 2


@pytest.mark.parametrize(
    ("providers", "calls", "parts", "why"),
    [
        (["cuda"], [], {}, "it runs on cuda"),
        ([], [["clear_providers"], ["append_provider", "dml"]], {}, "it runs on dml"),
        ([], [["overlay", '{"model": {}}']], {}, "its Config uses overlay"),
        ([], [], {"encoder": {}}, "one decoder"),
    ],
)
def test_other_models_are_left_alone(read, providers, calls, parts, why):
    with pytest.raises(BackendUnavailable, match=why):
        read(providers, *calls, **parts)
