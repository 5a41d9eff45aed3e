"""The `ortkiln` command's entry. `exec` must not delay a program by the other commands' imports."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["exec"]:
        from ortkiln.auto.command import main as execute

        execute(sys.argv[2:])

    from ortkiln.cli import main as run_command

    run_command()


if __name__ == "__main__":
    main()
