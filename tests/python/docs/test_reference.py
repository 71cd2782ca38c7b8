"""The help of every program, and the pages that are made from it."""

import re
import runpy
import sys

import pytest
from support.docs.manual import PAGES, text_of
from support.private_stack import REPOSITORY

sys.path.append(str(REPOSITORY / "scripts"))
reference = runpy.run_path(str(REPOSITORY / "scripts/reference.py"))
DAEMONS = [f"stoker-{daemon}" for daemon in reference["DAEMONS"]]


@pytest.fixture(scope="module")
def helps(shared_stack):
    walk = reference["helps"]
    return {
        name: text
        for program in ["stoker", "stoker-c++", *DAEMONS]
        for name, text in walk(shared_stack.home, [program])
    }


def unknown_words(line, helps):
    """The subcommand and long flags of a command line that its help does not offer."""
    words = line.partition(" -- ")[0].split()
    name = words.pop(0)
    while words and f"{name} {words[0]}" in helps:
        name += f" {words.pop(0)}"
    if "\nCommands:" in helps[name] and words and words[0].isalpha():
        return [words[0]]
    flags = [word.partition("=")[0] for word in words if re.match(r"--\w", word)]
    return [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", helps[name])]


def test_every_command_has_an_example_of_itself(helps):
    assert {"stoker up", "stoker cache explain", "stoker tune", "stoker-agent"} <= set(helps)
    for name, text in helps.items():
        example = re.search(
            rf"^Example: (?:\w+=\S+ )*({re.escape(name)}(?: .*)?)$", text, re.MULTILINE
        )
        assert example, f"`{name} --help` has no example"
        assert unknown_words(example[1], helps) == [], name


def test_the_manual_names_only_real_commands_and_flags(helps):
    command = re.compile(rf"(?:^|[`(]|\$ )((?:stoker|{'|'.join(DAEMONS)}) [^`#)\n]*)", re.MULTILINE)
    lines = [
        re.sub(r'"?\$\(.*', "", line)
        for page in PAGES
        if page not in ("docs/formats.md", "docs/reference/cli.md")
        for line in command.findall(text_of(page))
    ]
    assert len(lines) > 50
    assert [line for line in lines if unknown_words(line, helps)] == []


def test_the_reference_pages_are_what_the_programs_say():
    for path, text in reference["pages"]().items():
        assert path.read_text("utf-8") == text, "run `.venv/bin/python scripts/reference.py`"
