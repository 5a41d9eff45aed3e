"""`ortkiln exec` among the other commands. The installed command goes to it directly."""

from typing import Any

import typer

from ortkiln.auto import command

_UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}
SETTINGS: dict[str, Any] = {"help": command.SUMMARY, "context_settings": _UNPARSED, "add_help_option": False}


def execute(context: typer.Context) -> None:
    command.main(context.args)
