"""Downloads a file, and for a model its external data."""

from __future__ import annotations

import posixpath
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, urlsplit

from ortkiln.build.steps import output_name
from ortkiln.errors import Error, OptionError
from ortkiln.models.hub import HUB_FORMS, HubFile, is_on_hub
from ortkiln.models.model import Model

_SCHEMES = ("http", "https", "file", "hf")
_TIMEOUT = 60  # seconds without any data


def is_address(source: object) -> bool:
    """A Windows drive is no scheme."""
    return isinstance(source, str) and source.strip().lower().startswith(tuple(f"{name}://" for name in _SCHEMES))


def parse_address(url: str) -> str:
    if not is_address(url):
        raise OptionError(f"cannot fetch {url!r}: an address starts with one of {', '.join(_SCHEMES)} and ://")
    if is_on_hub(url) and not HubFile.parse(url):
        raise OptionError(f"cannot fetch {url!r}: expected {HUB_FORMS}")
    return url.strip()


def parse_checksum(text: str) -> str:
    if not (found := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", str(text).strip().lower())):
        raise OptionError(f"a SHA-256 checksum has 64 hexadecimal digits, not {text!r}")
    return found[1]


def download(output: Path, *, url: str, sha256: str | None, data_sha256: Mapping[str, str]) -> None:
    _download_file(output, url, sha256)
    locations = _data_locations(output) if ".onnx" in (output.suffix.lower(), url[-5:].lower()) else []
    for location in data_sha256.keys() - locations:
        raise Error(f"{url} has no external data in {location!r}, for which a checksum is given")
    for location in locations:
        _download_file(output.parent / location, _beside(url, location), data_sha256.get(location))


def _data_locations(model: Path) -> list[str]:
    try:
        return sorted(set(map(output_name, Model(model).named_files)))
    except OptionError:
        raise Error("the model names external data outside its own folder") from None


def _beside(url: str, location: str) -> str:
    if is_on_hub(url):
        return posixpath.join(posixpath.dirname(url), location)
    parts = urlsplit(url)
    return parts._replace(path=posixpath.join(posixpath.dirname(parts.path), quote(location))).geturl()


def _download_file(path: Path, url: str, sha256: str | None) -> None:
    """Not by `pooch.retrieve`, which logs each download and makes files that only their owner can read."""
    from urllib.request import urlretrieve

    import pooch

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        if on_hub := HubFile.parse(url):
            shutil.copyfile(on_hub.download(), path)
        elif urlsplit(url).scheme == "file":
            urlretrieve(url, path)
        else:
            pooch.HTTPDownloader(chunk_size=2**20, timeout=_TIMEOUT)(url, path, None)
    except (OSError, ValueError) as error:
        raise Error(f"cannot fetch {url}: {' '.join(str(error).split())}") from error
    if sha256 and (found := pooch.file_hash(path)) != sha256:
        raise Error(f"{url} has the SHA-256 checksum {found}, not {sha256}")
