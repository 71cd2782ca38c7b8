"""Checks that the given C++ files include only what the table in ARCHITECTURE.md allows."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INCLUDE = re.compile(r'\s*#\s*include\s*([<"])(.+?)[>"]')
QUOTED = re.compile(r"`([^`]+)`")


class Layers:
    """The folders of the table, and the folders and `<libraries/>` that each may include."""

    def __init__(self, page: str) -> None:
        table = page[page.index("| Folder | May include |") :].split("\n\n")[0]
        shared = page[page.index("*Shared code* is") :].split("\n\n")[0]
        cells: dict[str, str] = {}
        for row in table.splitlines()[2:]:
            folders, allowed = row.strip("|").split("|")
            allowed = allowed.replace("Shared code", shared)
            cells |= dict.fromkeys(QUOTED.findall(folders), allowed)
        self._allowed = {folder: set(QUOTED.findall(cell)) for folder, cell in cells.items()}
        for folder, cell in cells.items():
            self._allowed[folder] |= set(cells) if "Anything of ours" in cell else {folder}
        self._libraries = {n for names in self._allowed.values() for n in names if n[0] == "<"}
        self._public = [folder for folder in cells if folder.endswith("/include/")]

    def folder_of(self, path: str) -> str | None:
        return max((f for f in self._allowed if path.startswith(f)), key=len, default=None)

    def _home_of(self, header: str, beside: Path | None) -> str | None:
        """The folder or library that a header is from, if the table names it."""
        for base in [*([beside] if beside else []), *(ROOT / folder for folder in self._public)]:
            if (base / header).is_file():
                return self.folder_of(os.path.relpath(base / header, ROOT))
        library = f"<{header.split('/')[0]}/>"
        # By name alone, since generated headers are not in the tree.
        return library if library in self._libraries else self.folder_of(os.path.normpath(header))

    def violations(self, file: Path) -> Iterator[str]:
        name = os.path.relpath(file, ROOT)
        if (folder := self.folder_of(name)) is None:
            yield f"{name}: its folder has no row in ARCHITECTURE.md"
            return
        for number, line in enumerate(file.read_text(errors="replace").splitlines(), 1):
            if not (include := INCLUDE.match(line)):
                continue
            if include[2] == "nlohmann/json.hpp" and name != "common/json.h":
                yield f"{name}:{number}: include common/json.h, which checks the range of numbers"
            home = self._home_of(include[2], file.parent if include[1] == '"' else None)
            if home is None:
                continue
            if not self._allowed[folder] & {include[2], home, home.removesuffix("include/")}:
                yield (
                    f"{name}:{number}: {include[2]} is from {home}, which ARCHITECTURE.md does "
                    f"not let {folder} include"
                )


def main(files: list[str]) -> int:
    layers = Layers((ROOT / "ARCHITECTURE.md").read_text())
    found = [violation for file in files for violation in layers.violations(Path(file).resolve())]
    for violation in found:
        print(violation)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
