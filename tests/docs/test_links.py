from urllib.parse import unquote, urlsplit

import pytest

import manual
from processes import ROOT


@pytest.mark.parametrize("name", manual.PAGES)
def test_relative_links_and_anchors_resolve(name):
    page = ROOT / name
    for link in manual.links(manual.PAGES[name]):
        address = urlsplit(link)
        if address.scheme:
            continue
        target = page.parent / unquote(address.path) if address.path else page
        assert target.exists(), link
        assert not address.fragment or unquote(address.fragment) in manual.anchors(target.read_text("utf-8")), link


def test_the_readme_lists_every_page():
    table = manual.PAGES["README.md"].partition("## Manual")[2]

    assert {name for name in manual.PAGES if name.startswith("docs/")} <= set(manual.links(table))
