"""The measurements behind docs/reference/performance.md, kept so that a partial run can replace only its own."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

ORT, OURS, OURS_BF16, OPENVINO, OPENVINO_BF16 = "ORT", "ortkiln", "ortkiln bf16", "OpenVINO", "OpenVINO bf16"
LLAMA_CPP, EARLIER = "llama.cpp", "earlier ortkiln"

Row: TypeAlias = dict[str, Any]
Table: TypeAlias = dict[str, dict[str, Row]]  # by workload, then by case


@dataclass
class Results:
    machine: str
    # By the provider options, which are "" for the defaults, then by the part.
    tables: dict[str, dict[str, Table]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # why a measurement has no rows

    @classmethod
    def read(cls, path: Path) -> Results:
        return cls(**json.loads(path.read_text()))

    def write(self, path: Path) -> None:
        document = json.loads(json.dumps(asdict(self)), parse_float=lambda text: float(f"{float(text):.4g}"))
        path.write_text(json.dumps(document, indent=1) + "\n")

    def get(self, options: str, part: str, workload: str) -> dict[str, Row]:
        return self.tables.get(options, {}).get(part, {}).get(workload, {})

    def put(self, options: str, part: str, workload: str, rows: dict[str, Row], failure: str | None = None) -> None:
        self.tables.setdefault(options, {}).setdefault(part, {})[workload] = rows
        self.failures.pop(key := ", ".join(filter(None, [workload, part, options])), None)
        if failure:
            self.failures[key] = failure
