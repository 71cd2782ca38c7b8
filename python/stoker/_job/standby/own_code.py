"""Tells installed libraries, which a standby imports early, from the job's own code."""

import os
import re
import site
import sys

STANDARD_LIBRARY = os.path.dirname(os.__file__)
LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (STANDARD_LIBRARY, *site.getsitepackages(), site.USER_SITE or STANDARD_LIBRARY)
)
# These are libraries even where they are the program, as a launcher is, or were built from source.
_ALWAYS_LIBRARIES = {"torch", "accelerate", "stoker"}


def _read(path: str) -> str:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def _packages_of_program() -> set[str]:
    """The package that `-m` names, or that an installed command's script imports."""
    if sys.argv[0] == "-m":
        return {sys.orig_argv[-len(sys.argv)].removeprefix("-m").partition(".")[0]}
    if os.path.dirname(os.path.abspath(sys.argv[0])) == os.path.dirname(sys.executable):
        return set(re.findall(r"^from (\w+)", _read(sys.argv[0]), re.MULTILINE))
    return set()


def _packages_from_folders() -> set[str]:
    """Those that were installed from a folder, as by `pip install .`."""
    names: set[str] = set()
    for folder in filter(os.path.isdir, LIBRARY_FOLDERS[1:]):
        for record in (folder + each for each in os.listdir(folder) if each.endswith(".dist-info")):
            if '"dir_info"' in _read(f"{record}/direct_url.json"):
                names.update(re.findall(r"^(\w+)(?:/|\.py,)", _read(f"{record}/RECORD"), re.M))
    return names


_own_packages: list[str] = []


def find_own_packages() -> None:
    """Call this before the script runs, while `sys.argv` is still as the interpreter set it."""
    _own_packages[:] = [
        folder + name + ending
        for name in (_packages_of_program() | _packages_from_folders()) - _ALWAYS_LIBRARIES
        for folder in LIBRARY_FOLDERS[1:]
        for ending in ("/", ".py/")
    ]


def is_library(path: str) -> bool:
    """Whether the file or folder is installed, and is not the job's own or an editable package."""
    path = os.path.join(path, "")
    is_installed = path.startswith(LIBRARY_FOLDERS) and not path.startswith(tuple(_own_packages))
    return is_installed or path.startswith("<frozen ")
