"""Turns a page of `ortkiln report` into the manual's picture of it: python scripts/picture_report.py report.html"""

import re
import sys
from pathlib import Path

PICTURE = Path(__file__).parents[1] / "docs/reference/report.svg"
WIDTH, HEIGHT = 960, 1140  # down to the roofline

page = Path(sys.argv[1]).read_text()
style, body = re.findall(r"<style>(.*)</style>.*<body>(.*?)<h2>Kernels</h2>", page)[0]
body = re.sub(r"<title>.*?</title>", "", body).replace("<svg ", '<svg xmlns="http://www.w3.org/2000/svg" ')
PICTURE.write_text(
    f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}">\n'
    f"<style>{style.replace('svg {', 'body svg {')} :root {{ color-scheme: light; background: white }}</style>\n"
    f'<foreignObject width="{WIDTH}" height="{HEIGHT}"><body xmlns="http://www.w3.org/1999/xhtml">\n'
    f"{body}\n</body></foreignObject></svg>\n"
)
