from urllib.parse import unquote, urlsplit

import pytest

import manual


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for link in manual.links(page.read_text("utf-8")):
        address = urlsplit(link)
        if address.scheme:
            continue
        target = page.parent / unquote(address.path) if address.path else page
        assert target.exists(), link
        assert not address.fragment or unquote(address.fragment) in manual.anchors(target.read_text("utf-8")), link


def test_the_readme_lists_every_page():
    readme, *pages = manual.PAGES
    table = readme.read_text("utf-8").partition("## Manual")[2]

    assert {f"docs/{page.name}" for page in pages} <= set(manual.links(table))
