"""`ortkiln cache`"""

from __future__ import annotations

import typer

from ortkiln.artifacts.cache import Cache
from ortkiln.cli.arguments import Json, Options
from ortkiln.cli.assignments import parse_provider_options
from ortkiln.cli.output import print_json, say
from ortkiln.options import parse_options

cache = typer.Typer(help="Show or empty the cache of compiled code.")


@cache.command(epilog="Example: ortkiln cache info --option cache_dir=~/kiln")
def info(option: Options = None, json: Json = False) -> None:
    """Show the cache's folder, size and limit."""
    store = _open(option)
    usage, limit = _usage(store), store.options.cache_limit
    if json:
        print_json({"path": str(store.options.cache_dir), **usage, "limit": limit})
    else:
        say(f"Folder: {store.options.cache_dir}")
        say(f"Entries: {usage['entries']}")
        say(f"Size: {_mebibytes(usage['bytes'])} of {_mebibytes(limit)}")


@cache.command(epilog="Example: ortkiln cache clear")
def clear(option: Options = None, json: Json = False) -> None:
    """Remove every entry. Other files in the folder stay, and open sessions are not disturbed."""
    store = _open(option)
    usage, folder = _usage(store), store.options.cache_dir
    store.clear()
    if json:
        print_json({"path": str(folder), **usage})
    else:
        entries = "1 entry" if usage["entries"] == 1 else f"{usage['entries']} entries"
        say(f"Removed {entries} ({_mebibytes(usage['bytes'])}) from {folder}")


def _open(assignments: list[str] | None) -> Cache:
    return Cache(parse_options(parse_provider_options(assignments)), say)


def _usage(store: Cache) -> dict[str, int]:
    sizes = [status.st_size for status in store.entries().values()]
    return {"entries": len(sizes), "bytes": sum(sizes)}


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
