import os
import re
import subprocess

import pytest
from support.docs.manual import PAGES, anchors_in, examples_of, links_in, text_of
from support.private_stack import REPOSITORY

FOLDERS = "|".join(
    path.name for path in REPOSITORY.glob("[a-z]*/") if path.name not in ("build", "dist")
)


def destinations(page):
    """Of each link within the tree: the path from its root, and the anchor."""
    for link in links_in(text_of(page)):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            yield os.path.normpath(f"{page}/../{path}") if path else page, anchor


def exists(path, anchor):
    return (REPOSITORY / path).exists() and (not anchor or anchor in anchors_in(text_of(path)))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_quoted_paths_lead_somewhere(page):
    assert [link for link in destinations(page) if not exists(*link)] == []
    quoted = re.findall(rf"`(?:\./)?((?:{FOLDERS})/[\w./-]*)[` ]", text_of(page))
    assert [path for path in quoted if not exists(path, "")] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {path for path, _ in destinations("README.md")} == {"README.md"}


def test_pages_named_outside_the_manual_exist():
    search = ["grep", "-rIohE", "--exclude=*.md", r"\bdocs/[a-z/-]+\.md(#[a-z-]+)?"]
    named = subprocess.check_output([*search, *FOLDERS.split("|")], cwd=REPOSITORY, text=True)
    assert "docs/formats.md" in named
    assert {name for name in named.split() if not exists(*name.partition("#")[::2])} == set()


def test_contributing_quotes_the_real_rpc():
    sources = text_of("services/schema/daemon.capnp") + text_of("services/host/shell.cpp")
    quotes = [each for each in examples_of("CONTRIBUTING.md") if each.place.endswith("-an-rpc")]
    assert [quote.code in sources for quote in quotes] == [True, True]
