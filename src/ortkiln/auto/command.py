"""`ortkiln exec`. It comes before the program at each start, so it imports little, and not the other commands."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from ortkiln.auto.environment import enabling_environment
from ortkiln.errors import Error

SUMMARY = "Run a Python program unedited, with its CPU sessions on ortkiln where that is right and faster."
_ERROR, _CANNOT_RUN, _NOT_FOUND = 2, 126, 127  # the latter two as in a shell
_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGWINCH")
_IGNORED_BY_PYTHON = ("SIGPIPE", "SIGXFSZ")


class _ExecParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(f"{message} (see `ortkiln exec --help`)", _ERROR)


def main(arguments: Sequence[str]) -> NoReturn:
    flags = _parse(arguments)
    try:
        settings = _read_settings(flags)
    except Error as error:
        _fail(str(error), _ERROR)
    try:
        if flags.report or os.isatty(2):
            _exit_as(_run_and_report(flags.command, settings, flags.report))
        for number in _numbers(_IGNORED_BY_PYTHON):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(flags.command[0], flags.command, enabling_environment(**settings))
    except OSError as error:
        status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
        hint = "; for a script, write `ortkiln exec python SCRIPT`" if flags.command[0].endswith(".py") else ""
        _fail(f"cannot run {flags.command[0]!r}: {error.strerror}{hint}", status)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _ExecParser(
        "ortkiln exec",
        usage="%(prog)s [OPTIONS] [--] COMMAND [ARGUMENT...]",
        description=SUMMARY,
        epilog="Example: ortkiln exec -- python app.py",
    )
    parser.add_argument("--wait", action="store_true", help="Let runs wait for their trial, to warm up or to time.")
    parser.add_argument("--capture", metavar="DIR", help="Save each model's first inputs, for check and bench.")
    parser.add_argument("--report", metavar="FILE", help="Write the report as JSON when the program ends.")
    parser.add_argument("--option", metavar="NAME=VALUE", action="append", help="A provider option. May be repeated.")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    flags = parser.parse_args(_join_options(arguments))
    flags.command = flags.command[flags.command[:1] == ["--"] :]
    if not any(flags.command[:1]):
        parser.error("a command is missing, as in `ortkiln exec -- python app.py`")
    if flags.report and (os.path.isdir(flags.report) or not os.access(os.path.dirname(flags.report) or ".", os.W_OK)):  # noqa: PTH112, PTH120
        parser.error(f"cannot write the report to {flags.report!r}")
    return flags


def _join_options(arguments: Sequence[str]) -> list[str]:
    """Undoes the shell's splitting of `--option threads = 2`, but not within the command."""
    joined = list(arguments)
    position = 0
    while position < len(joined) and joined[position].startswith("--") and joined[position] != "--":
        flag, position = joined[position], position + 1
        while flag == "--option" and (after := joined[position + 1 : position + 2]) and not after[0].startswith("--"):
            if not (after[0].startswith("=") or joined[position].endswith("=")):
                break
            joined[position] += joined.pop(position + 1)
        position += flag in ("--option", "--capture", "--report")
    return joined


def _read_settings(flags: argparse.Namespace) -> dict[str, Any]:
    """A mistake shows before the program starts. Paths become absolute, as it may change its folder."""
    if not flags.option and flags.capture is None:
        return {"options": {}, "wait": flags.wait}
    from ortkiln.auto.policy import Policy
    from ortkiln.declarations import as_text

    pairs = [as_text(text).partition("=") for text in flags.option or ()]
    for name, equals, _ in pairs:
        if not equals:
            raise Error(f"--option takes NAME=VALUE, not {name!r}")
    policy = Policy.parse({name: value for name, _, value in pairs}, capture=flags.capture)
    return {"options": policy.spelled, "wait": flags.wait, "capture": policy.capture and str(policy.capture)}


def _run_and_report(command: list[str], settings: dict[str, Any], file: str | None) -> int:
    import tempfile
    from pathlib import Path

    with tempfile.TemporaryDirectory(prefix="ortkiln-", ignore_cleanup_errors=True) as folder:
        status = _run(command, enabling_environment(**settings, reports=folder))

        from ortkiln.auto.reports import Report

        report = Report.collect(Path(folder))
    if file:
        Path(file).write_text(json.dumps([row._asdict() for row in report], indent=2) + "\n")
    if os.isatty(2):
        print(f"\n{report}", *[] if report else ["The program's Python must have ortkiln installed."], file=sys.stderr)
    return status


def _run(command: list[str], environment: dict[str, str]) -> int:
    """The exit status, or minus the number of a signal."""
    awaited = {signal.SIGCHLD, *_numbers(_FORWARDED)}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.posix_spawnp(command[0], command, environment, setsigmask=mask, setsigdef=_numbers(_IGNORED_BY_PYTHON))
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        received = signal.sigwaitinfo(awaited)
        # What the terminal sends has reached the program too. Only of a hangup does it tell a session's leader alone.
        is_for_us_alone = received.si_code <= 0 or (received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid())
        if received.si_signo != signal.SIGCHLD and is_for_us_alone:
            os.kill(child, received.si_signo)
    return os.waitstatus_to_exitcode(ended[1])


def _exit_as(status: int) -> NoReturn:
    """A shell stops a loop only if the command died of Ctrl-C, whatever its status."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the program's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status)


def _numbers(names: Sequence[str]) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
