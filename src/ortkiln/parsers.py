"""Parsers of options' values. Each raises a ValueError that says what the value must be."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

SWITCH = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}
T = TypeVar("T")


def between(least: int, most: int, need: str = "") -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[+-]?\d{1,20}", text) or not least <= int(text) <= most:
            raise ValueError(need or f"be a whole number from {least} to {most}")
        return int(text)

    return parse


def look_up(values: Mapping[str, T], need: str) -> Callable[[str], T]:
    def parse(text: str) -> T:
        if text.lower() not in values:
            raise ValueError(need)
        return values[text.lower()]

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    return look_up({choice.lower(): choice for choice in choices}, f"be {', '.join(choices[:-1])} or {choices[-1]}")


parse_switch = look_up(SWITCH, "be 1 or 0, true or false, on or off")


def parse_path(text: str) -> Path:
    # Unlike Path.expanduser, this accepts a name that merely starts with a tilde.
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def parse_folder(text: str) -> Path:
    if not text or os.path.isfile(parse_path(text)):  # noqa: PTH113
        raise ValueError("name a folder")
    return parse_path(text)


def parse_bytes(text: str) -> int:
    if not (found := re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?)\s*([kmgt]?)(?:i?b)?", text.lower())):
        raise ValueError("be a number of bytes, with K, M, G or T for powers of 1024")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
