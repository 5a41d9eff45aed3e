"""Builds HTML and SVG as a tree, so that a model's names can only ever be text in it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from ortkiln.cli.output import plain


def tag(name: str, *children: Element | str, **attributes: str | float) -> Element:
    """In an attribute's name, `_` stands for `-`, and a last one is dropped, as in `class_`."""
    element = Element(name)
    for key, value in attributes.items():
        element.set(key.rstrip("_").replace("_", "-"), value if isinstance(value, str) else f"{value:.6g}")
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + plain(child)
        else:
            element.text = (element.text or "") + plain(child)
    return element


def table(headers: Sequence[str], rows: Iterable[Sequence[Element | str]], numbers: Iterable[int] = ()) -> Element:
    """The columns that hold `numbers` are aligned on the right."""
    classes = ["number" if column in set(numbers) else "" for column in range(len(headers))]

    def row(kind: str, cells: Sequence[Element | str]) -> Element:
        return tag("tr", *(tag(kind, cell, class_=name) for cell, name in zip(cells, classes, strict=True)))

    return tag("table", row("th", headers), *(row("td", cells) for cells in rows))
