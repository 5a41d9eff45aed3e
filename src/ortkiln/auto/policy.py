"""What the user asked of `enable` or `ortkiln exec`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ortkiln.declarations import as_text, option_name, parse_named, spell_options
from ortkiln.errors import OptionError
from ortkiln.options import Options, parse_options
from ortkiln.parsers import parse_folder, parse_switch


class Policy(NamedTuple):
    options: Options
    spelled: dict[str, str]  # for our sessions, with paths that hold in any process
    wait: bool
    capture: Path | None
    reports: Path | None  # a folder in which each process keeps its report for `ortkiln exec`

    @classmethod
    def parse(
        cls,
        options: Mapping[str, object],
        wait: object = False,
        capture: str | os.PathLike[str] | None = None,
        reports: str | None = None,
    ) -> Policy:
        parsed = parse_options(options, others=("wait", "capture"))
        if not parsed.cache:
            raise OptionError(
                "option 'cache' must be 1 here: a trial hands over its code and verdict through the cache"
            )
        given = {"cache_dir", *map(option_name, options)}
        return cls(
            parsed,
            {name: text for name, text in spell_options(parsed).items() if name in given} | {"progress": "0"},
            parse_named("option 'wait'", parse_switch, as_text(wait)),
            None if capture is None else parse_named("option 'capture'", parse_folder, as_text(capture)),
            Path(reports) if reports else None,
        )
