"""The project's Markdown pages, as their headings, links and examples."""

import re
from dataclasses import dataclass

from support.private_stack import REPOSITORY

PAGES = sorted(
    str(path.relative_to(REPOSITORY))
    for path in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]
)
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)


@dataclass(frozen=True)
class Example:
    place: str  # As a link would name it: PAGE#SECTION.
    language: str
    code: str


def text_of(page):
    return (REPOSITORY / page).read_text("utf-8")


def anchors_in(text):
    """Returns the anchor of each heading, in order, as GitHub would name it."""
    anchors, seen = [], []
    for heading in _HEADING.findall(_FENCED.sub("", text)):
        name = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        anchors.append(f"{name}-{seen.count(name)}" if name in seen else name)
        seen.append(name)
    return anchors


def links_in(text):
    return re.findall(r"\]\(([^)\s]+)\)", _FENCED.sub("", text))


def examples_of(page):
    text = text_of(page)
    return [
        Example(f"{page}#{anchors_in(text[: block.start()])[-1]}", *block.groups())
        for block in _FENCED.finditer(text)
    ]
