"""`ortkiln exec` among the other commands. The installed command goes to it directly."""

import typer

from ortkiln.auto import command

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}


def execute(context: typer.Context) -> None:
    """Run a Python program unedited, with its CPU sessions on ortkiln wherever that is right and faster."""
    command.main(context.args)
