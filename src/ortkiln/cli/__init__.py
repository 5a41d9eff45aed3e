"""The `ortkiln` command."""

from ortkiln.cli.app import main

__all__ = ["main"]
