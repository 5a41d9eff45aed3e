"""The archive of a compiled model: its partitions' source graphs, weights and code, and what the code is for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from ortkiln.artifacts.archive import Archive
from ortkiln.backends.selection import open_backend
from ortkiln.dim_specs import format_dim_specs
from ortkiln.errors import ArtifactError, CompileError
from ortkiln.graph.encoding import Decoder, Encoder
from ortkiln.options import Options, parse_options
from ortkiln.planner.kernel_objects import attach_objects
from ortkiln.planner.partition import Partition, compile_partition
from ortkiln.planner.records import decode_partition, encode_partition
from ortkiln.planner.settings import Settings
from ortkiln.planner.variant import trace_whole


def lasting_options(options: Options) -> dict[str, str]:
    """The options that shape a program on any machine, as text. They hold for a compiled model wherever it goes."""
    return {
        "precision": options.precision,
        "dim_specs": format_dim_specs(options.dim_specs),
        "opt_level": options.opt_level,
        "enable_inplace_outputs": str(int(options.enable_inplace_outputs)),
    }


def write_archive(partitions: Mapping[str, Partition], settings: Settings) -> Archive:
    encoder = Encoder()
    content = {
        "made_for": settings.backend.identity,
        "options": lasting_options(settings.options),
        "partitions": {name: encode_partition(partition, encoder) for name, partition in partitions.items()},
        "atoms": encoder.atoms,
    }
    return Archive(content, encoder.buffers)


class CompiledModel:
    def __init__(self, archive: Archive, session: Settings) -> None:
        with _reading():
            self._made_for, self._records = dict(archive.content["made_for"]), dict(archive.content["partitions"])
            self._decoder = Decoder(archive.buffers, archive.content["atoms"])
            lasting = lasting_options(session.options)
            stored = parse_options({name: archive.content["options"][name] for name in lasting})
            options = replace(session.options, **{name: getattr(stored, name) for name in lasting})
            backend = open_backend(session.driver, options, session.threads, session.warn)
            self.settings = replace(session, options=options, backend=backend)
            self._difference = self._find_difference()

    def partition(self, name: str) -> Partition:
        """With its stored code if that fits this machine, and otherwise compiled again from its source graph."""
        with _reading():
            record = self._records[name]
            if record["variants"] and not self._difference:
                return decode_partition(record, self._decoder, self.settings.backend)
            source = attach_objects(self._decoder.graph(record["graph"]), self.settings, stored=True)
        try:
            if (obstacle := self.settings.backend.obstacle) and not self.settings.exports:
                raise CompileError(obstacle)
            return compile_partition(source, trace_whole(source, self.settings), self.settings)
        except CompileError as error:
            reason = self._difference or "it holds no code"
            raise ArtifactError(f"{reason}, so it must be compiled again, but {error}") from error

    def _find_difference(self) -> str | None:
        backend, there = self.settings.backend, self._made_for
        here = backend.identity
        if not self.settings.options.load_compiled:
            return "load_compiled is off"
        if self.settings.timeline is not None:
            return "it is being profiled"
        if there["backend"] != here["backend"]:
            return f"it was made for the back end {there['backend']}, and this session uses {here['backend']}"
        differences = []
        if not backend.can_run(there["target"]):
            differences.append(f"it was made for {there['target']}, and the target here is {here['target']}")
        if there["runtime"] != here["runtime"]:
            differences.append(f"it was made for {there['runtime']}, and this is {here['runtime']}")
        return "; ".join(differences) or None


@contextmanager
def _reading() -> Iterator[None]:
    """A checksum proves only that the contents are those that someone wrote."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ArtifactError(f"its contents are not valid ({error!r})") from error
