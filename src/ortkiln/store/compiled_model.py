"""The archive of a compiled model: its partitions' source graphs and weights, and their code with what it is for.

Every later release must read `options` and `graphs` as docs/reference/format.md specifies them. Of `code` it need only
understand `version`: code of another version is never looked at, and the graphs are compiled again.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import TypeGuard

from ortkiln.artifacts.archive import Archive, OpenArchive
from ortkiln.artifacts.signing import sign, verify
from ortkiln.backends.cpu.backend import CpuBackend
from ortkiln.backends.gpu.backend import GpuBackend, GpuProgram
from ortkiln.backends.interface import Backend
from ortkiln.backends.selection import for_each_target, open_backend
from ortkiln.declarations import Affects, spell_options
from ortkiln.errors import ArtifactError, CompileError
from ortkiln.forks import cached_property
from ortkiln.graph.encoding import Decoder, Encoder, Json
from ortkiln.graph.source import ElementType, SourceGraph
from ortkiln.native import shim
from ortkiln.options import TRUST_VARIABLE, Options, Trust, parse_options
from ortkiln.planner.validation import validate_graph
from ortkiln.store.native_code import encode_for_loader, through_loader
from ortkiln.store.records import decode_variants, encode_variants
from ortkiln.store.standalone import describe_partition
from ortkiln.variants.kernel_objects import attach_objects, calls_extern
from ortkiln.variants.partition import Partition, compile_partition
from ortkiln.variants.settings import Settings
from ortkiln.variants.variant import Variant, trace_whole

CODE_VERSION: int = shim.KILN_CODE_VERSION
_TRUSTING = f"If you trust the file as you would a program, set load_compiled=1 or {TRUST_VARIABLE}=1"
_REFRESHING = "Install iree-base-compiler if it is missing, or compile the source model again for this machine"
_UNSIGNED_RELEASE = " (code from a release that signed none never runs, even if trusted: compile the source again)"
_SMALL_BYTES = 2**12
# Code is compiled without regard to the values in a large tensor of weights, and clamps any index made from one.
_WEIGHT_TYPES = frozenset(
    type for type in ElementType if type.storage.kind == "f" or type.storage.itemsize == 1 or type.name == "BFLOAT16"
)


def describe_code(settings: Settings) -> dict[str, Json]:
    return {"version": CODE_VERSION, "targets": [_describe(each.backend) for each in _by_target(settings)]}


def _by_target(settings: Settings) -> list[Settings]:
    def open_for(options: Options) -> Settings:
        backend = open_backend(settings.driver, options, settings.threads, settings.warn)
        return replace(settings, options=options, backend=backend)

    listed = for_each_target(settings.driver, settings.options)
    return [open_for(options) for options in listed] if len(listed) > 1 else [settings]


def _describe(backend: Backend) -> dict[str, Json]:
    if isinstance(backend, CpuBackend):
        return {**backend.identity, "needs": [backend.target.architecture, *sorted(backend.target.needs)]}
    return dict(backend.identity)


def _uses_loader(backend: Backend) -> TypeGuard[CpuBackend]:
    return isinstance(backend, CpuBackend) and backend.uses_executor


def choose_target(code: Mapping[str, Json], backend: Backend) -> int | str:
    """The position of the best of this code's targets that can run on a back end, or why none can."""
    here = backend.identity
    if code["version"] != CODE_VERSION:
        return f"its code is of version {code['version']}, and this release of ortkiln runs version {CODE_VERSION}"
    targets = code["targets"]
    if (there := targets[0])["backend"] != here["backend"]:
        return f"it was made for the back end {there['backend']}, and this session uses {here['backend']}"
    best = next((at for at, each in enumerate(targets) if backend.can_run(each["target"])), -1)
    differences = []
    if best < 0:
        names = ", ".join(each["target"] for each in targets)
        differences.append(f"it was made for {names}, and the target here is {here['target']}")
    if there["runtime"] != here["runtime"]:
        differences.append(f"it was made for {there['runtime']}, and this is {here['runtime']}")
    return "; ".join(differences) or best


def write_archive(partitions: Mapping[str, Partition], settings: Settings) -> Archive:
    """The partitions have their code for the session's own target, and get that for the others here."""
    encoder, targets = Encoder(), _by_target(settings)
    graphs = {name: encoder.graph(partition.graph) for name, partition in partitions.items()}

    def encode_programs(partition: Partition, target: Settings) -> Json:
        variants, backend = partition.variants, target.backend
        if variants and backend.identity != settings.backend.identity:
            variants = _compile_for(target, partition.graph).variants
        if _uses_loader(backend):
            return encode_for_loader(variants, backend, encoder)
        return {"variants": encode_variants(variants, encoder)}

    code = describe_code(settings) | {
        "programs": {name: [encode_programs(each, target) for target in targets] for name, each in partitions.items()},
        "partitions": {name: describe_partition(each, encoder) for name, each in partitions.items()},
        "atoms": encoder.atoms,
    }
    archive = Archive({"options": settings.options.kept, "graphs": graphs, "code": code}, encoder.buffers)
    return sign(archive, _plain_weights([each.graph for each in partitions.values()], encoder), settings.warn)


def _compile_for(target: Settings, source: SourceGraph) -> Partition:
    name = target.backend.identity["target"]
    target.progress(f"Compiling {len(source.nodes)} nodes for {name}")
    try:
        return compile_partition(source, trace_whole(source, target), target)
    except CompileError as error:
        raise CompileError(f"it does not compile for {name}, so leave that out of the list: {error}") from error


def _plain_weights(graphs: list[SourceGraph], encoder: Encoder) -> set[int]:
    """The buffers that cannot steer the code's use of memory. Signing them would slow every load."""
    if any(calls_extern(node) for graph in graphs for node in graph.nodes):  # A kernel may take anything as an index.
        return set()
    plain, others = set[int](), set[int]()
    for tensor in (tensor for graph in graphs for _, tensor in graph.all_constants()):
        is_plain = tensor.type in _WEIGHT_TYPES and tensor.array.nbytes > _SMALL_BYTES
        (plain if is_plain else others).add(encoder.array(tensor.array))
    return plain - others  # Equal bytes share a buffer, whatever their types.


class CompiledModel:
    """An archive, opened for a session. The options that the session has `chosen` override the stored ones."""

    def __init__(self, archive: OpenArchive, session: Settings, chosen: Set[str]) -> None:
        trust = session.options.load_compiled
        self._archive, self._is_trusted = archive, verify(archive) if trust is Trust.OWN else trust is Trust.ANYBODY
        self._warned: set[str] = set()
        names = session.options.kept.keys()
        stored = parse_options({name: archive.content["options"].get(name) for name in names})
        options = replace(session.options, **{name: getattr(stored, name) for name in names - chosen})
        self.settings = session
        if options != session.options:
            flushes = session.flushes_subnormals and not session.exports
            backend = open_backend(session.driver, options, session.threads, session.warn, flush_subnormals=flushes)
            self.settings = replace(session, options=options, backend=backend)
        before, now = stored.kept, options.kept
        self._changes = {
            name: f"it was made with {name}={before[name]!r}, and this session asks for {now[name]!r}"
            for name in names
            if before[name] != now[name]
        }

    def graph(self, name: str) -> SourceGraph:
        graph = Decoder(self._archive.buffers).graph(self._archive.content["graphs"][name])
        if not self._is_trusted:
            validate_graph(graph)
        return graph

    def partition(self, name: str, source: SourceGraph) -> Partition:
        """With its stored code if that can serve, and otherwise compiled again. `source` is its `graph`."""
        if wish := self._reason_to_ignore_code():
            return self._compile(source, wish)
        if not self._is_trusted:
            reason = "it is not signed with this user's key, so its code is not trusted"
            # Trust alone would not help a model that no release had signed yet.
            age = "" if "signature" in self._archive.content else _UNSIGNED_RELEASE
            return self.replace_code(source, reason + age)
        code = self._archive.content["code"]
        rounding = spell_options(self.settings.options, Affects.ANSWERS)
        other_answers = "; ".join(text for name, text in self._changes.items() if name in rounding)
        target = choose_target(code, self.settings.backend)
        if isinstance(target, str) or other_answers:
            return self.replace_code(source, target if isinstance(target, str) else other_answers)
        try:
            records = code["programs"][name][target]["variants"]
            variants = decode_variants(records, self._decoder, self.settings.backend) if records else ()
        except Exception as error:
            return self.replace_code(source, f"its code cannot be read ({error!r})")
        if not variants:
            return self._compile(source, "it holds no code")
        for change in self._changes.values():
            self.settings.warn(f"ortkiln keeps a compiled model's code, although {change}. load_compiled=0 replaces it")
        if _uses_loader(self.settings.backend):
            variants = through_loader(variants, self._archive, target, name)
        return Partition(source, tuple(map(self._with_timeline, variants)))

    def _with_timeline(self, variant: Variant) -> Variant:
        """Any code for a GPU can time its kernels."""
        if isinstance(variant.compiled, GpuProgram):
            return replace(variant, compiled=replace(variant.compiled, timeline=self.settings.timeline))
        return variant

    def replace_code(self, source: SourceGraph, reason: str) -> Partition:
        """For code that cannot serve. The session starts slowly, which its user did not ask for and is told."""
        partition = self._compile(source, reason)
        if partition.variants:
            self._warn_once("has compiled a compiled model again", f"because {reason}{self._how_to_trust}")
        return partition

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._archive.buffers, self._archive.content["code"]["atoms"])

    @property
    def _how_to_trust(self) -> str:
        return f". {_TRUSTING}" if not self._is_trusted and self.settings.options.load_compiled is Trust.OWN else ""

    def _warn_once(self, event: str, details: str) -> None:
        """The details may differ for each of many partitions."""
        if event not in self._warned:
            self._warned.add(event)
            self.settings.warn(f"ortkiln {event}, {details}")

    def _reason_to_ignore_code(self) -> str | None:
        settings = self.settings
        if settings.options.load_compiled is Trust.NOBODY:
            return "load_compiled is off"
        if settings.timeline is not None and not isinstance(settings.backend, GpuBackend):
            return "it is being profiled"
        if not (settings.exports and self._is_trusted):
            return None
        # Code that merely runs here would not be what the new archive says of it.
        if self._changes or not describe_code(settings).items() <= self._archive.content["code"].items():
            return "it is being written for another target or with other options"
        return None

    def _compile(self, source: SourceGraph, reason: str) -> Partition:
        """Without variants if it cannot be compiled: the model must still open, and the CPU provider runs those."""
        settings = self.settings
        source = attach_objects(source, settings, trusted=self._is_trusted)
        try:
            if (obstacle := settings.backend.obstacle) and not settings.exports:
                raise CompileError(obstacle)
            return compile_partition(source, trace_whole(source, settings), settings)
        except CompileError as error:
            cause = f"{reason}, and it cannot be compiled again: {error}"
            remedy = f". {_REFRESHING}{self._how_to_trust}"
            if any(map(calls_extern, source.nodes)):
                raise ArtifactError(f"{cause}. The CPU provider cannot run its extern kernels{remedy}") from error
            if not settings.allow_fallback:
                raise ArtifactError(f"{cause}. Fallback to the CPU provider is disabled{remedy}") from error
            self._warn_once("runs a compiled model's graph on the CPU provider", f"because {cause}{remedy}")
            return Partition(source, (), obstacle=f"the compiled model's code does not run, because {cause}")
