"""Reads the manual's pages: their links, headings and words of code, and their examples as a script."""

import re
import shlex
from collections import Counter
from itertools import pairwise

from markdown_it import MarkdownIt

from processes import ROOT

_FILES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
PAGES = {page.relative_to(ROOT).as_posix(): page.read_text("utf-8") for page in sorted(_FILES)}
_MARKER = re.compile(r"<!-- not run: \S.* -->")


def _tokens(text):
    return MarkdownIt().enable("table").parse(text)


def links(text):
    inline = [child for token in _tokens(text) for child in token.children or ()]
    return [address for token in inline if (address := token.attrGet("href") or token.attrGet("src"))]


def code_words(text):
    """Those of the inline code and of the shell's blocks."""
    tokens = _tokens(text)
    inline = [child for token in tokens for child in token.children or () if child.type == "code_inline"]
    return [word for token in [*inline, *(t for t in tokens if t.info == "sh")] for word in token.content.split()]


def anchors(text):
    """As GitHub makes them from the headings."""
    found, seen = set(), Counter()
    for token, title in pairwise(_tokens(text)):
        if token.type == "heading_open":
            words = "".join(child.content for child in title.children)
            slug = re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def script(text):
    """The Python blocks and `ortkiln` commands, each on the line where the page has it. A command calls `_command`."""
    lines = [""] * len(text.splitlines())
    for before, block in pairwise(_tokens(text)):
        if block.type != "fence" or (before.type == "html_block" and _MARKER.match(before.content)):
            continue
        first = block.map[0] + 1
        if block.info == "python":
            code = block.content.splitlines()
            lines[first : first + len(code)] = code
        elif block.info == "sh":
            for found in re.finditer(r"^ortkiln ((?:.*\\\n)*.*)", block.content, re.MULTILINE):
                arguments = shlex.split(found[1].replace("\\\n", ""), comments=True)
                lines[first + block.content.count("\n", 0, found.start())] = f"_command({arguments!r})"
    return "\n".join(lines)
