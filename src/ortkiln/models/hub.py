"""Files on the Hugging Face Hub."""

from __future__ import annotations

import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

from ortkiln.errors import ModelError

HUB_FORMS = "hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE"


def is_on_hub(address: str) -> bool:
    return address.strip().lower().startswith("hf://")


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, address: str) -> HubFile | None:
        found = re.fullmatch(r"(?i)hf://([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", address.strip())
        return cls(found[1], found[2] and unquote(found[2]), found[3]) if found else None

    def beside(self, name: str) -> HubFile:
        return replace(self, path=posixpath.normpath(posixpath.join(posixpath.dirname(self.path), name)))

    def download(self) -> Path:
        """Its place in the Hub's cache."""
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.repo, self.path, revision=self.revision))
        except Exception as error:  # The client's errors, and those of its HTTP library, share no base.
            raise ModelError(f"cannot download hf://{self.repo}/{self.path}: {' '.join(str(error).split())}") from error
