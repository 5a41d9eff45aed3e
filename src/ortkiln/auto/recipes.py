"""Opens a program's session again, on either engine and in any process."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ortkiln.auto.patches import MethodCall
from ortkiln.auto.sources import ModelSource
from ortkiln.errors import BackendUnavailable, ModelError
from ortkiln.provider.registration import TAKEOVER_ENTRY, TAKEOVER_NAME, register_as

CPU = "CPUExecutionProvider"
FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
FATAL, _SEQUENTIAL = 4, 0
_WITHOUT_EFFECT = ("log", "profile_file_prefix", "optimized_model_filepath")  # on answers and speed
_REPEATABLE = ("add_session_config_entry", "add_free_dimension_override", "register_custom_ops_library")


class Recipe(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def source(self) -> ModelSource: ...

    @property
    def identity(self) -> object:
        """All that can change the answers or the speed, besides the model, the machine and our options."""

    def import_library(self) -> Any: ...

    def on_one_thread(self) -> Recipe: ...

    def open(self, options: Mapping[str, str] | None, external: Iterable[str] = ()) -> Any:
        """On ortkiln with these options, or with None as the program did."""

    def bind(self, opened: Any, feeds: Mapping[str, Any]) -> Callable[[], object]:
        """One run, for timing."""


class SessionRecipe(NamedTuple):
    source: ModelSource
    properties: dict[str, Any] = {}  # noqa: RUF012
    calls: Sequence[MethodCall] = ()
    disabled_optimizers: Sequence[str] = ()

    @classmethod
    def read(cls, model: str | bytes, settings: Any, history: Sequence[MethodCall], disabled: Any) -> SessionRecipe:
        """Raises `BackendUnavailable` for options that another session could not honour."""
        calls = [_anchor(call) for call in history if call.name != "__init__"]
        for call in calls:
            if "initializer" in call.name:
                raise BackendUnavailable("it takes weights from the program's memory, where they may change")
            if not call.name.startswith(_REPEATABLE):
                raise BackendUnavailable(f"its options use {call.name}")
        entries = dict(call.arguments for call in calls if call.name == "add_session_config_entry")
        if settings.enable_profiling:
            raise BackendUnavailable("it is being profiled")
        if entries.get("ep.context_enable") == "1":
            raise BackendUnavailable("it writes a compiled model")
        names = (name for name, member in inspect.getmembers(type(settings)) if isinstance(member, property))
        values = {name: getattr(settings, name) for name in names}
        # As numbers, so that a recipe is unpickled without ONNX Runtime.
        properties = {name: getattr(value, "value", value) for name, value in values.items()}
        return cls(ModelSource(model, entries.get(FOLDER_ENTRY)), properties, calls, sorted(disabled or ()))

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def identity(self) -> object:
        ort = self.import_library()
        properties = sorted(item for item in self.properties.items() if not item[0].startswith(_WITHOUT_EFFECT))
        return ort.__version__, ort.get_build_info(), properties, list(self.calls), self.disabled_optimizers

    def import_library(self) -> Any:
        """Not before, since a trial's process forks, and onnxruntime-genai has a copy of its own."""
        import onnxruntime

        return onnxruntime

    def on_one_thread(self) -> SessionRecipe:
        return self._replace(properties=self.properties | {"intra_op_num_threads": 1, "execution_mode": _SEQUENTIAL})

    def settings(self) -> Any:
        """A copy of the program's SessionOptions."""
        settings = self.import_library().SessionOptions()
        for name, value in self.properties.items():
            setattr(settings, name, type(getattr(settings, name))(value))
        for call in self.calls:
            call.repeat(settings)
        return settings

    def open(self, options: Mapping[str, str] | None, external: Iterable[str] = (), settings: Any = None) -> Any:
        ort, model, settings = self.import_library(), self.source.read(external), settings or self.settings()
        settings.optimized_model_filepath = ""  # The program's own session has written it.
        if isinstance(model, bytes) and not any(FOLDER_ENTRY in call.arguments for call in self.calls):
            settings.add_session_config_entry(FOLDER_ENTRY, str(self.source.folder))
        if options is not None:
            register_as(TAKEOVER_NAME)
            devices = [device for device in ort.get_ep_devices() if device.ep_name == TAKEOVER_NAME]
            settings.add_provider_for_devices(devices, dict(options))
            settings.add_session_config_entry(TAKEOVER_ENTRY, "1")
            settings.log_severity_level = FATAL  # Our warnings are none of the program's business.
        keywords = {"disabled_optimizers": self.disabled_optimizers, "enable_fallback": 0, "read_config_from_model": 0}
        session = ort.InferenceSession(model, settings, [CPU] if options is None else None, **keywords)
        if type(self.source.read(external)) is not type(model):
            raise ModelError(f"{model!s} has changed while it was read")
        return session

    def bind(self, opened: Any, feeds: Mapping[str, Any]) -> Callable[[], object]:
        from ortkiln.engines.runner import SessionRunner

        return SessionRunner(opened).bind(dict(feeds))


def _anchor(call: MethodCall) -> MethodCall:
    """Frees a path from the working directory. A bare name of a library is left to the system's search."""
    *others, last = call.arguments or ("",)
    is_library = call.name == "register_custom_ops_library" and "/" in str(last)
    return (
        call._replace(arguments=(*others, str(Path(last).absolute()))) if is_library or FOLDER_ENTRY in others else call
    )
