"""Reads the weights that a session's options supply through `add_initializer`.

ONNX Runtime offers a graph with the file's weights, and has no getter for the supplied ones. But it refuses to add a
name twice, which tells the names, and a session without nodes returns the values.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress

from ortkiln.graph.source import TensorData
from ortkiln.native import Pointer, ffi, shim
from ortkiln.provider.api import ApiError, api, check, get
from ortkiln.provider.tensors import read_constant

_NO_PATH = "\0".encode("utf-16-le")  # empty, whether paths are wide or not


class SuppliedWeights:
    def __init__(self, options: Pointer, *, readable: bool) -> None:
        """`options` is a copy of the session's, which this changes. Unless `readable`, no session is made of them."""
        self._options, self._readable = options, readable
        self._is_supplied: dict[str, bool] = {}
        self._values: dict[str, TensorData | None] = {}

    def among(self, names: Iterable[str]) -> set[str]:
        wanted = set(names)
        for name in wanted - self._is_supplied.keys():
            status = api.AddInitializer(self._options, _raw(name), _stand_in)
            self._is_supplied[name] = bool(status)
            if status:
                api.ReleaseStatus(status)
        return {name for name in wanted if self._is_supplied[name]}

    def read(self, names: Collection[str]) -> dict[str, TensorData]:
        """Copies of those supplied weights that can be had."""
        if missing := [name for name in names if name not in self._values]:
            self._values |= dict.fromkeys(missing)
            # It fails if the options hold something that only the real model fits, such as external initializers.
            with suppress(ApiError, UnicodeError):
                self._values |= self._fetch(missing) if self._readable else {}
        return {name: value for name in names if (value := self._values[name])}

    def _fetch(self, names: list[str]) -> dict[str, TensorData | None]:
        options, model = self._options, _model_returning(names)
        check(api.DisableProfiling(options))
        check(api.DisableCpuMemArena(options))  # or the least value would keep all the others' memory
        check(api.SetOptimizedModelFilePath(options, _NO_PATH))
        check(api.SetSessionLogSeverityLevel(options, shim.ORT_LOGGING_LEVEL_FATAL))
        with ExitStack() as stack:
            environment = get("void*", api.CreateEnv, shim.ORT_LOGGING_LEVEL_WARNING, b"ortkiln")  # the existing one
            stack.callback(api.ReleaseEnv, environment)
            session = get("void*", api.CreateSessionFromArray, environment, model, len(model), options)
            stack.callback(api.ReleaseSession, session)
            texts, values = [ffi.new("char[]", _raw(name)) for name in names], ffi.new("void*[]", len(names))
            check(api.Run(session, ffi.NULL, ffi.NULL, ffi.NULL, 0, texts, len(texts), values))
            for value in values:
                stack.callback(api.ReleaseValue, value)
            return dict(zip(names, map(read_constant, values), strict=True))


def _model_returning(names: list[str]) -> bytes:
    """Its own weights are strings, which `read_constant` does not take for an answer."""
    from onnx import TensorProto, ValueInfoProto, helper

    weights = [TensorProto(name=name, data_type=TensorProto.STRING, string_data=[b""]) for name in names]
    graph = helper.make_graph([], "supplied", [], [ValueInfoProto(name=name) for name in names], weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())


def _raw(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def _create_stand_in() -> Pointer:
    """An empty tensor that owns no memory, as `AddInitializer` demands."""
    place = get("void*", api.CreateCpuMemoryInfo, shim.OrtDeviceAllocator, shim.OrtMemTypeDefault)
    try:
        type = shim.ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT
        return get("void*", api.CreateTensorWithDataAsOrtValue, place, ffi.NULL, 0, [0], 1, type)
    finally:
        api.ReleaseMemoryInfo(place)


_stand_in = _create_stand_in()
