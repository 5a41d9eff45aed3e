"""Writes compiled models, and alters them."""

import onnx
import onnxruntime as ort

import ortkiln
from helpers import planned_session
from ortkiln.artifacts.archive import Archive, identify, pack, unpack
from ortkiln.artifacts.signing import sign


def session_options(entries=None, *, fallback=False, **provider_options):
    ortkiln.register()
    options = ort.SessionOptions()
    [device] = [d for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == "local-task"]
    provider_options = {"background_compile": 0} | provider_options
    options.add_provider_for_devices([device], {name: str(value) for name, value in provider_options.items()})
    for key, value in {"session.disable_cpu_ep_fallback": int(not fallback), **(entries or {})}.items():
        options.add_session_config_entry(key, str(value))
    return options


def _source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def compile_to_bytes(model, **options):
    return ort.ModelCompiler(session_options(**options), _source(model), True).compile_to_bytes()


def compile_to_file(model, path, *, embed=False, **options):
    path.parent.mkdir(exist_ok=True)
    ort.ModelCompiler(session_options(**options), _source(model), embed).compile_to_file(str(path))
    return path


def load(model, entries=None, **options):
    """A session with its plan as `.plan`. Warnings go to standard error."""
    return planned_session(model, session_options(entries, **options))


def attributes(node):
    return {attribute.name: attribute for attribute in node.attribute}


def embedded_archive(data):
    return unpack(attributes(onnx.load_from_string(data).graph.node[0])["ep_cache_context"].s)


def only_variant(content):
    [[programs]] = content["code"]["programs"].values()
    [variant] = programs["variants"]
    return variant


def rewrite_archive(data, change, *, signed=True):
    """The model after `change(content, buffers)`, with a valid checksum, as another release might have written it."""
    model, (content, buffers) = onnx.load_from_string(data), embedded_archive(data)
    change(content, buffers)
    if signed:
        content, buffers = sign(Archive(content, buffers), set(), print)
    stored, named = b"".join(pack(Archive(content, buffers))), attributes(model.graph.node[0])
    named["ep_cache_context"].s, named["notes"].s = stored, identify(stored).encode()
    return model.SerializeToString()
