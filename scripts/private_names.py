"""Checks that a name which is private to one C++ source means nothing else to its neighbours.

A folder's sources are compiled as one batch (cmake/Sources.cmake), so they share their unnamed
namespaces. Two functions of one name would silently become overloads of each other there.
"""

import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMMENT_OR_STRING = re.compile(
    r"""//.*|R"(\w*)\((?s:.*?)\)\1"|(?<!\w)'(?:\\.|[^'\\])'|"(?:\\.|[^"\\\n])*\""""
)
# With its comment removed, the line that closes a namespace is a brace and two spaces.
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  $", re.M | re.S)
# clang-format starts a declaration in a namespace at the margin, and indents all others.
DECLARATION = re.compile(
    r"^(?:(?:class|struct|enum class|enum) (?:\[\[\w+\]\] )?(\w+) [{:f]"
    r"|(?!template|namespace|using)[\w\[](?:[^(={\n<]|<.*>)*?[ &*](\w+)(?:[({;]| =))",
    re.M,
)
INCLUDE = re.compile(r'^#include "(.+)"', re.M)


@cache
def code_of(file: Path) -> str:
    return COMMENT_OR_STRING.sub("", file.read_text())


def declared_in(code: str) -> set[str]:
    return {kind or value for kind, value in DECLARATION.findall(code)}


@cache
def private_names(source: Path) -> set[str]:
    return declared_in("\n".join(UNNAMED_NAMESPACE.findall(code_of(source))))


@cache
def included_names(file: Path) -> set[str]:
    """What our own headers declare for this file, at any depth."""
    names: set[str] = set()
    for name in INCLUDE.findall(file.read_text()):
        for header in (file.parent / name, ROOT / name):
            if header.is_file():
                names |= declared_in(code_of(header)) | included_names(header)
    return names


def clashes(folder: Path) -> Iterator[str]:
    sources = sorted(path for path in folder.glob("*.cpp") if "int main(" not in code_of(path))
    for source in sources:
        for other in sources:
            if other == source:
                continue
            used = set(re.findall(r"(?<![\w.:])(?<!->)\w+", code_of(other)))
            taken = (included_names(other) & used) - private_names(other)
            if other < source:
                taken |= private_names(other)
            for name in sorted(private_names(source) & taken):
                yield (
                    f"{os.path.relpath(source, ROOT)}: {name} means something else in "
                    f"{other.name}, which is compiled in the same batch; rename one, or share it"
                )


def main(files: list[str]) -> int:
    # The Python tests build their C++ files themselves, one at a time.
    folders = {Path(file).resolve().parent for file in files}
    folders = {folder for folder in folders if not folder.is_relative_to(ROOT / "tests/python")}
    found = [clash for folder in sorted(folders) for clash in clashes(folder)]
    for clash in found:
        print(clash)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
