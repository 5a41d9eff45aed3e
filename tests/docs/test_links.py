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


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_an_index_lists_every_page(index):
    tables = manual.PAGES[index].rpartition("## Manual")[2]
    listed = {(ROOT / index).parent / link for link in manual.links(tables)}

    assert set(ROOT.glob("docs/*/*.md")) <= listed
