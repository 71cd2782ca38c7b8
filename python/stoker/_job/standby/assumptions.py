"""What a standby took for granted as it warmed up, and whether that still holds."""

import os
import re
import sys
from importlib.machinery import PathFinder

from stoker._job.standby.launch import Launch, Variables
from stoker._job.standby.own_code import LIBRARY_FOLDERS, is_library
from stoker._job.standby.recipe import (
    Changes,
    Import,
    Recipe,
    changes,
    file_of,
    stamp,
    variables_now,
)

PER_ATTEMPT = re.compile(
    rb"_|OLDPWD|STOKER_(ATTEMPT|SECONDS_TRAINED)|MASTER_(ADDR|PORT)"
    rb"|TORCHELASTIC_(RUN_ID|ERROR_FILE|RESTART_COUNT)|SLURM_(STEP|SRUN|TASK_PID).*"
)
"""Variables that launchers set anew each time, and that no native library reads as it loads."""

_SETS_UP_IMPORTS = re.compile(rb"environ|putenv|sys\.path|sys\.modules|set_default_dtype")


def set_variables(base: Variables, *layers: Changes) -> None:
    """Makes the environment `base` with the layers of changes on top."""
    wanted: Changes = dict(base)
    for layer in layers:
        wanted |= layer
    now = variables_now()
    for name in now.keys() | wanted.keys():
        if (value := wanted.get(name)) is None:
            if name in now:
                os.unsetenv(name)
                del now[name]
        elif now.get(name) != value:
            os.environb[name] = value


class Assumptions:
    def __init__(self, recipe: Recipe, own: Launch) -> None:
        self.recipe = recipe
        self.imported: list[Import] = []
        self.is_cut_short = self.has_compiled = False
        self.variables_read: dict[bytes, int] = {}  # The last import that read each.
        self.made_by_libraries: Changes = {}
        self.output: dict[int, bytes] = {}  # What the imports printed, by descriptor.
        self.search_path = list(sys.path)  # As the script should find it, but for its own folder.
        self._traits = own.traits
        self._installed = _list_installed()
        loaded = [own.executable, *filter(None, map(file_of, list(sys.modules.values())))]
        self._stamps = {file: stamp(file) for file in loaded}
        self._names: set[str] = set()
        self._own_folders: set[str] = set()
        self._in_own_folders: set[tuple[str, bool]] = set()

    def note_lookup(self, top_level_name: str | None, file: str | None) -> None:
        if top_level_name:
            self._names.add(top_level_name)
        if file:
            self._stamps.setdefault(file, stamp(file))

    def note_search_path(self, before_import: list[str]) -> None:
        self._own_folders.update(each for each in before_import if not is_library(each))
        self.search_path += [
            each for each in sys.path if each not in before_import and each not in self.search_path
        ]

    def finish(self) -> None:
        self._in_own_folders = self._find_in_own_folders()

    def _find_in_own_folders(self) -> set[tuple[str, bool]]:
        """The names that libraries looked for and the job's folders have, and which are modules."""
        PathFinder.invalidate_caches()
        found = set()
        for folder in filter(os.path.isdir, (each or "." for each in self._own_folders)):
            for name in self._names & {each.partition(".")[0] for each in os.listdir(folder)}:
                spec = PathFinder.find_spec(name, [folder])
                # A plain folder, such as one of logs, matters only if nothing else has its name.
                if spec is not None and (spec.has_location or not file_of(sys.modules.get(name))):
                    found.add((name, spec.has_location))
        return found

    def objection(self, launch: Launch) -> str | None:
        """Returns why the standby could not behave as the process that `launch` describes would."""
        earlier = self.recipe.launch
        for name, trait in launch.traits.items():
            if self._traits.get(name) != trait:
                return f"the process has another {name}"
        if launch.scheduling != os.SCHED_OTHER:
            return "the process has a scheduling policy of its own"
        # The earlier process's numbers were kept free of libraries' files. Others may not be.
        added = set(launch.descriptors) - set(earlier.descriptors)
        is_taken = any(os.path.lexists(f"/proc/self/fd/{number}") for number in added)
        if is_taken or not launch.descriptors[:3] == earlier.descriptors[:3] == [0, 1, 2]:
            return "the process has other descriptors"
        for variable in sorted(changes(earlier.variables, launch.variables)):
            if variable in self.variables_read or not PER_ATTEMPT.fullmatch(variable):
                return f"the variable {os.fsdecode(variable)} has changed"
        if _list_installed() != self._installed:
            return "a package has been installed or removed"
        for file, known in self._stamps.items():
            if stamp(file) != known:
                return f"{file} has changed"
        for name, _ in self._find_in_own_folders() ^ self._in_own_folders:
            return f"the job's folder has gained or lost a module named {name}"
        # Any other edit is simply seen, since none of the job's own code has run.
        for file, known in self.recipe.own_files.items():
            if stamp(file) not in (known, None):
                with open(file, "rb") as source:
                    if _SETS_UP_IMPORTS.search(source.read()):
                        return f"{file} has changed, and may set up its imports differently"
        return None


def _list_installed() -> list[set[str]]:
    folders = filter(os.path.isdir, LIBRARY_FOLDERS)
    return [set(os.listdir(folder)) - {"__pycache__"} for folder in folders]
