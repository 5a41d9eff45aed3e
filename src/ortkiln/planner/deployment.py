"""The archive of a compiled model: its partitions' source graphs and weights, and their code with what it is for.

Every later release must read `options` and `graphs` as docs/reference/format.md specifies them. Of `code` it need only
understand `version`: code of another version is never looked at, and the graphs are compiled again.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import replace

from ortkiln.artifacts.archive import Archive
from ortkiln.backends.interface import Backend
from ortkiln.backends.selection import open_backend
from ortkiln.dim_specs import format_dim_specs
from ortkiln.errors import ArtifactError, CompileError
from ortkiln.forks import cached_property
from ortkiln.graph.encoding import Decoder, Encoder, Json
from ortkiln.graph.source import SourceGraph
from ortkiln.options import Options, parse_options
from ortkiln.planner.kernel_objects import attach_objects, calls_extern
from ortkiln.planner.partition import Partition, compile_partition
from ortkiln.planner.records import CODE_VERSION, decode_variants, encode_variants
from ortkiln.planner.settings import Settings
from ortkiln.planner.variant import trace_whole


def lasting_options(options: Options) -> dict[str, str]:
    """The options that shape a program on any machine, as text. They hold for a compiled model wherever it goes."""
    return {
        "precision": options.precision,
        "winograd": str(int(options.winograd)),
        "dim_specs": format_dim_specs(options.dim_specs),
        "opt_level": options.opt_level,
        "enable_inplace_outputs": str(int(options.enable_inplace_outputs)),
    }


def describe_code(backend: Backend) -> dict[str, Json]:
    return {"version": CODE_VERSION, "made_for": dict(backend.identity)}


def find_mismatch(code: Mapping[str, Json], backend: Backend) -> str | None:
    """Why code with this description cannot run on a back end, if it cannot."""
    if code["version"] != CODE_VERSION:
        return f"its code is of version {code['version']}, and this release of ortkiln runs version {CODE_VERSION}"
    there, here = code["made_for"], backend.identity
    if there["backend"] != here["backend"]:
        return f"it was made for the back end {there['backend']}, and this session uses {here['backend']}"
    differences = []
    if not backend.can_run(there["target"]):
        differences.append(f"it was made for {there['target']}, and the target here is {here['target']}")
    if there["runtime"] != here["runtime"]:
        differences.append(f"it was made for {there['runtime']}, and this is {here['runtime']}")
    return "; ".join(differences) or None


def write_archive(partitions: Mapping[str, Partition], settings: Settings) -> Archive:
    encoder = Encoder()
    graphs = {name: encoder.graph(partition.graph) for name, partition in partitions.items()}
    variants = {name: encode_variants(partition.variants, encoder) for name, partition in partitions.items()}
    code = describe_code(settings.backend) | {"variants": variants, "atoms": encoder.atoms}
    return Archive({"options": lasting_options(settings.options), "graphs": graphs, "code": code}, encoder.buffers)


class CompiledModel:
    """An archive, opened for a session. The options that the session has `chosen` override the stored ones."""

    def __init__(self, archive: Archive, session: Settings, chosen: Set[str]) -> None:
        self._archive = archive
        names = lasting_options(session.options).keys()
        stored = parse_options({name: archive.content["options"].get(name) for name in names})
        options = replace(session.options, **{name: getattr(stored, name) for name in names - chosen})
        self.settings = session
        if options != session.options:
            backend = open_backend(session.driver, options, session.threads, session.warn)
            self.settings = replace(session, options=options, backend=backend)
        before, now = lasting_options(stored), lasting_options(options)
        self._changes = {
            name: f"it was made with {name}={before[name]!r}, and this session asks for {now[name]!r}"
            for name in names
            if before[name] != now[name]
        }

    def graph(self, name: str) -> SourceGraph:
        return Decoder(self._archive.buffers).graph(self._archive.content["graphs"][name])

    def partition(self, name: str, source: SourceGraph) -> Partition:
        """With its stored code if that can serve, and otherwise compiled again. `source` is its `graph`."""
        code = self._archive.content["code"]
        wish = self._reason_to_ignore_code(code)
        other_answers = self._changes.get("precision") or self._changes.get("winograd")
        mismatch = None if wish else find_mismatch(code, self.settings.backend) or other_answers
        if mismatch:
            return self.replace_code(source, mismatch)
        try:
            if wish or not code["variants"][name]:
                variants = None
            else:
                variants = decode_variants(code["variants"][name], self._decoder, self.settings.backend)
        except Exception as error:
            return self.replace_code(source, f"its code cannot be read ({error!r})")
        if variants is None:
            return self._compile(source, wish or "it holds no code")
        for change in self._changes.values():
            self.settings.warn(f"ortkiln keeps a compiled model's code, although {change}. load_compiled=0 replaces it")
        return Partition(source, variants)

    def replace_code(self, source: SourceGraph, reason: str) -> Partition:
        """For code that cannot serve. The session starts slowly, which its user did not ask for and is told."""
        partition = self._compile(source, reason)
        self.settings.warn(f"ortkiln has compiled a compiled model again, because {reason}")
        return partition

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._archive.buffers, self._archive.content["code"]["atoms"])

    def _reason_to_ignore_code(self, code: Json) -> str | None:
        settings = self.settings
        if not settings.options.load_compiled:
            return "load_compiled is off"
        if settings.timeline is not None:
            return "it is being profiled"
        # Code that merely runs here would not be what the new archive says of it.
        if settings.exports and (self._changes or not describe_code(settings.backend).items() <= code.items()):
            return "it is being written for another target or with other options"
        return None

    def _compile(self, source: SourceGraph, reason: str) -> Partition:
        settings, problem = self.settings, f"{reason}, so it must be compiled again, but"
        if (obstacle := settings.backend.obstacle) and not settings.exports:
            raise ArtifactError(f"{problem} {obstacle}")
        source = attach_objects(source, settings, stored=True)
        try:
            traced = trace_whole(source, settings)
        except CompileError as decline:
            # Another back end, or a later release, may decline what was once taken. The model must still open.
            if any(map(calls_extern, source.nodes)):
                raise ArtifactError(f"{problem} {decline}") from decline
            if not settings.allow_fallback:
                raise ArtifactError(f"{problem} it cannot be without CPU fallback: {decline}") from decline
            settings.warn(f"ortkiln leaves a partition of a compiled model to the CPU provider: {decline}")
            return Partition(source, ())
        try:
            return compile_partition(source, traced, settings)
        except CompileError as error:
            raise ArtifactError(f"{problem} {error}") from error
