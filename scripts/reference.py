"""Writes docs/reference from what the programs beside this Python say, and from the sources.

Each page's text above its marker is written by hand, and stays.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path

import api_reference

PAGES = Path(__file__).parents[1] / "docs/reference"
PROGRAMS = Path(sys.executable).parent
MARKER = "<!-- scripts/reference.py writes the rest of this page. -->\n"
DAEMONS = ("cache", "compile", "stager", "agent")
#: These keys' defaults depend on the host, so the page leaves them to the keys' descriptions.
HOST_DEFAULTS = {"memory_budget"}
#: These labels' values depend on the host or the release, so the page does not list them.
OPEN_LABELS = {"device", "method", "version"}

Row = tuple[str, ...]


def output_of(home: Path, program: str, *arguments: str) -> str:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("STOKER_")}
    environment |= {"STOKER_HOME": str(home), "COLUMNS": "100"}
    command = [str(PROGRAMS / program), *arguments]
    return subprocess.check_output(command, env=environment, text=True)


def helps(home: Path, command: Sequence[str] = ("stoker",)) -> Iterator[tuple[str, str]]:
    """Yields the name and the help of a command, and of each of its subcommands."""
    text = output_of(home, *command, "--help")
    yield " ".join(command), text
    if listed := re.search(r"^Commands:\n((?:  .*\n)+)", text, re.MULTILINE):
        for name in re.findall(r"^  (\S+)", listed[1], re.MULTILINE):
            yield from helps(home, [*command, name])


def cli(home: Path) -> str:
    sections = []
    for name, text in helps(home):
        lines = [line.rstrip() for line in text.splitlines() if "-h,--help" not in line]
        body = re.sub(r"\nOptions:\n\n", "\n", "\n".join(lines)).strip()
        sections.append(f"{'#' * max(2, len(name.split()))} {name}\n\n```text\n{body}\n```\n")
    return "\n".join(sections)


def table_cell(text: str) -> str:
    return text.rstrip(".").replace("|", "\\|")


def tables(header: Row, rows: dict[str, list[Row]]) -> str:
    """Returns one table of the rows that every daemon has, and then one for each daemon's own."""
    shared = [row for row in rows[DAEMONS[0]] if all(row in each for each in rows.values())]
    groups = {"Every daemon": shared}
    groups |= {daemon: [row for row in each if row not in shared] for daemon, each in rows.items()}
    sections = []
    for title, group in groups.items():
        lines = [f"| {' | '.join(row)} |\n" for row in (header, ("---",) * len(header), *group)]
        sections.append(f"## {title}\n\n{''.join(lines)}")
    return "\n".join(sections)


def config(home: Path) -> str:
    def keys(daemon: str) -> list[Row]:
        text = output_of(home, f"stoker-{daemon}", "--print-config")
        return [
            (f"`{key}`", "" if key in HOST_DEFAULTS else f"`{value}`", table_cell(meaning))
            for meaning, key, value in re.findall(r"^# (.*)\n(\w+) = (.*)$", text, re.MULTILINE)
        ]

    return tables(("Key", "Default", "Meaning"), {daemon: keys(daemon) for daemon in DAEMONS})


def labels_of(name: str, exposition: str) -> str:
    values: dict[str, set[str]] = {}
    for series in re.findall(rf"^{name}(?:_count)?\{{(.*)\}} ", exposition, re.MULTILINE):
        for label, value in re.findall(r'(\w+)="([^"]*)"', series):
            values.setdefault(label, set()).add(value)
    return "; ".join(
        f"`{label}`" + ("" if label in OPEN_LABELS else f": {', '.join(sorted(seen))}")
        for label, seen in sorted(values.items())
    )


def metrics(home: Path) -> str:
    def families(url: str) -> list[Row]:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            text = page.read().decode()
        found = re.findall(r"^# HELP (\w+) (.*)\n# TYPE \w+ (\w+)$", text, re.MULTILINE)
        return [
            (f"`{name}`", kind, labels_of(name, text), table_cell(meaning))
            for name, meaning, kind in sorted(found)
        ]

    try:
        daemons = json.loads(output_of(home, "stoker", "up", "--json"))["daemons"]
        rows = {daemon: families(daemons[daemon]["metrics_url"]) for daemon in DAEMONS}
    finally:
        output_of(home, "stoker", "down")
    return tables(("Metric", "Type", "Labels", "Meaning"), rows)


def pages() -> dict[Path, str]:
    """Returns the text that each page should have."""
    bodies = {"python": api_reference.python(), "cpp": api_reference.cpp()}
    with tempfile.TemporaryDirectory(prefix="stoker-reference-") as home:
        bodies |= {describe.__name__: describe(Path(home)) for describe in (cli, config, metrics)}
    texts = {}
    for name, body in bodies.items():
        page = PAGES / f"{name}.md"
        texts[page] = f"{page.read_text('utf-8').partition(MARKER)[0]}{MARKER}\n{body}"
    return texts


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for path, contents in pages().items():
        path.write_text(contents, "utf-8")
