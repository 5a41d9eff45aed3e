"""Patches onnxruntime-genai. Its sessions are out of Python's reach, so a verdict holds from a model's next load."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ortkiln.auto.cases import Case, describe
from ortkiln.auto.docket import Docket
from ortkiln.auto.patches import MethodCall, record_calls, wrap
from ortkiln.auto.recipes import FATAL, Recipe
from ortkiln.auto.sources import ModelSource
from ortkiln.errors import BackendUnavailable
from ortkiln.provider.registration import add_to_genai

_TIMED_TOKENS = 16  # after the prompt
_STAND_IN_PROMPT = np.arange(100, 164, dtype=np.int32)  # for `wait`, which must decide before there is a real one
_seats = WeakKeyDictionary[Any, "GenaiSeat"]()  # by model and by generator


class GenaiRecipe(NamedTuple):
    source: ModelSource  # of the decoder
    folder: Path
    config: dict[str, Any]  # the folder's, without the calls
    calls: Sequence[MethodCall]

    @classmethod
    def read(cls, history: Sequence[MethodCall]) -> GenaiRecipe:
        folder, calls = Path(history[0].arguments[0]).absolute(), history[1:]
        config = json.loads((folder / "genai_config.json").read_bytes())
        model = config["model"]
        providers = [name for each in model["decoder"]["session_options"].get("provider_options", ()) for name in each]
        for call in calls:
            if call.name in ("append_provider", "set_provider_option"):
                providers.append(call.arguments[0])
            elif call.name == "clear_providers":
                providers.clear()
            elif call.name != "overlay" or json.loads(call.arguments[0]).keys() - {"search"}:
                raise BackendUnavailable(f"its Config uses {call.name}")
        if other := next((name for name in providers if name.lower() not in ("cpu", "cpuexecutionprovider")), None):
            raise BackendUnavailable(f"it runs on {other}")
        if model["decoder"].get("pipeline") or model.keys() & {"encoder", "vision", "speech", "embedding"}:
            raise BackendUnavailable("only a model that is one decoder is tried")
        return cls(ModelSource(str(folder / model["decoder"]["filename"])), folder, config, calls)

    @property
    def name(self) -> str:
        return str(self.folder)

    @property
    def identity(self) -> object:
        from importlib.metadata import version

        return self.import_library().__version__, version("onnxruntime"), self.config, list(self.calls)

    @property
    def prompt_name(self) -> str:
        return str(self.config["model"]["decoder"].get("inputs", {}).get("input_ids", "input_ids"))

    def import_library(self) -> Any:
        import onnxruntime_genai

        return onnxruntime_genai

    def on_one_thread(self) -> GenaiRecipe:
        return self._replace(calls=[*self.calls, _set_session_options(intra_op_num_threads=1)])

    def configure(self, options: Mapping[str, str] | None, external: Iterable[str] = ()) -> Any:
        if not isinstance(self.source.read(external), Path):
            raise BackendUnavailable("the model has changed since it was loaded")
        config = self.import_library().Config(str(self.folder))
        for call in self.calls:
            call.repeat(config)
        if options is not None:
            add_to_genai(config, options)
            _set_session_options(log_severity_level=FATAL).repeat(config)
        return config

    def open(self, options: Mapping[str, str] | None, external: Iterable[str] = ()) -> Any:
        return self.import_library().Model(self.configure(options, external))

    def bind(self, opened: Any, feeds: Mapping[str, Any]) -> Callable[[], object]:
        """Reads the prompt, and then fixed tokens one by one, so that both engines do the same. Gives the logits."""
        og, prompt = self.import_library(), feeds[self.prompt_name][0].astype(np.int32)
        prompt = prompt[: self.config["model"]["context_length"] - _TIMED_TOKENS - 1]
        parameters = og.GeneratorParams(opened)
        parameters.set_search_options(max_length=len(prompt) + _TIMED_TOKENS + 1, batch_size=1, num_beams=1)

        def generate() -> object:
            generator, logits = og.Generator(opened, parameters), []
            for tokens in (prompt, *np.resize(prompt, (_TIMED_TOKENS, 1))):
                generator.append_tokens(tokens)
                logits.append(generator.get_logits())
            return np.stack(logits)

        return generate


def _set_session_options(**values: int) -> MethodCall:
    return MethodCall("overlay", (json.dumps({"model": {"decoder": {"session_options": values}}}),), {})


class GenaiSeat:
    """A loaded model, which cannot move."""

    def __init__(self, case: Case, recipe: GenaiRecipe) -> None:
        self.case, self.prompt_name = case, recipe.prompt_name
        self.recipe: Recipe = recipe
        self.is_ours, self.can_move = False, False

    def watch(self, tokens: Any, run: Callable[[], Any]) -> Any:
        def read_prompt() -> dict[str, Any]:
            array = tokens.as_numpy() if hasattr(tokens, "as_numpy") else tokens
            return {self.prompt_name: np.atleast_2d(np.asarray(array, np.int64))[:1]}

        case = self.case
        look = case.look(self, read_prompt) if tokens is not None and case.count_run() else None
        start, result = perf_counter(), run()
        case.seconds += perf_counter() - start
        if look:
            case.learn(self, look)
        return result

    def move(self, to_ours: bool) -> None: ...

    def step_aside(self) -> None: ...

    def leave(self) -> None: ...


def patch(docket: Docket, undo: ExitStack) -> None:
    import onnxruntime_genai as og

    changing = [name for name in vars(og.Config) if not name.startswith(("_", "from_"))]
    wrap(undo, og.Model, "__init__", partial(_load_model, docket, record_calls(undo, og.Config, changing)))
    wrap(undo, og.Generator, "__init__", _create_generator)
    for name in ("append_tokens", "generate_next_token"):
        wrap(undo, og.Generator, name, _generate)


def _load_model(
    docket: Docket, histories: Mapping[Any, list[MethodCall]], load: Callable[..., None], model: Any, given: Any
) -> None:
    history = [MethodCall("__init__", (given,), {})] if isinstance(given, str) else histories.get(given)
    try:
        if not history:
            raise BackendUnavailable("its Config was made before ortkiln.enable(), or from a package")
        recipe = GenaiRecipe.read(history)
        case = docket.find_case(recipe)
    except Exception as error:
        load(model, given)
        docket.leave_alone(history[0].arguments[0] if history else "a generative model", describe(error))
        return
    seat = GenaiSeat(case, recipe)
    if case.policy.wait and not case.verdict.laps:
        seat.watch(_STAND_IN_PROMPT, lambda: None)
    with case.guard():
        if case.starts_on_ours:
            load(model, recipe.configure(case.policy.spelled, case.verdict.external))
            seat.is_ours = True
    if not seat.is_ours:
        load(model, given)
    _seats[model] = seat
    case.admit(seat)


def _create_generator(create: Callable[..., None], generator: Any, model: Any, *arguments: Any) -> None:
    create(generator, model, *arguments)
    if seat := _seats.get(model):
        _seats[generator] = seat


def _generate(method: Callable[..., Any], generator: Any, *arguments: Any) -> Any:
    run = partial(method, generator, *arguments)
    return seat.watch(arguments[0] if arguments else None, run) if (seat := _seats.get(generator)) else run()
