"""Records what a live process imports, and under which variables, for a standby to repeat."""

import marshal
import os
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from stoker._job import descriptors
from stoker._job.standby.launch import Launch, Variables
from stoker._job.standby.own_code import STANDARD_LIBRARY, is_library

LIMIT_VARIABLE = "STOKER_STANDBY_IMPORTS"
"""How many imports a recipe may have, once a later one has proved wrong to make early."""

TRACED_FILES = "torch._dynamo.funcname_cache"

# Each is a variable's value, or None if it has been removed.
Changes = dict[bytes, bytes | None]
Stamp = tuple[int, int, int]

_STOKER = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_IMPORT_MACHINERY = (
    "<frozen importlib",
    os.path.join(STANDARD_LIBRARY, "importlib"),
    os.path.join(_STOKER, "_patches", "import_hook"),
    os.path.join(_STOKER, "_patches", "standby"),
)


class Import(NamedTuple):
    name: str
    is_by_script: bool  # Whether the job's own code asked for it, and not a library.
    variables: Changes  # How the environment then differed from the launch's.
    search_path: list[str]
    has_other_arguments: bool  # Whether `sys.argv` had changed since the interpreter started.


class Recipe(NamedTuple):
    launch: Launch
    imports: list[Import]
    is_cut_short: bool
    variables_at_first_step: Changes
    compiles: bool
    has_tiny_graph: bool  # Whether this process found that in the cache, as a standby.
    traced_files: list[str]  # The installed files that Dynamo has traced through.
    device_count: int
    own_files: dict[str, Stamp | None]

    @staticmethod
    def read(descriptor: int) -> "Recipe":
        launch, imports, *rest = marshal.loads(
            os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        )
        return Recipe(Launch(*launch), [Import(*each) for each in imports], *rest)


def stamp(path: str) -> Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def variables_now() -> Variables:
    """The environment itself, which must not be changed. It is far quicker than a copy."""
    variables: Variables = vars(os.environ)["_data"]
    return variables


def changes(before: Variables, after: Variables) -> Changes:
    names = before.keys() | after.keys()
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


def file_of(module: object) -> str | None:
    """Asks in such a way that a lazy module does not load."""
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return file if isinstance(file, str) else None


class _Recorder:
    """A finder that finds nothing, and notes each module that it is asked for."""

    def __init__(self, launch: Launch, imports: Iterable[Import], limit: int | None) -> None:
        self.launch = launch
        self.limit = limit
        self._cores = os.sched_getaffinity(0)
        self._arguments = list(sys.argv)
        self.variables_at_first_step: Changes | None = None
        self._imports = {each.name: each for each in imports}
        self._seen: tuple[Variables, Changes, list[str]] = launch.variables, {}, []

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if self.variables_at_first_step is not None:
            return
        if self._seen[0] != variables_now() or self._seen[2] != sys.path:
            variables = dict(variables_now())
            self._seen = (
                variables,
                changes(self.launch.variables, variables),
                list(map(str, sys.path)),
            )
        importer: FrameType | None = sys._getframe(1)
        while importer and importer.f_code.co_filename.startswith(_IMPORT_MACHINERY):
            importer = importer.f_back
        is_by_script = importer is not None and (
            importer.f_globals.get("__name__") == "__main__"
            or not is_library(importer.f_code.co_filename)
        )
        if is_by_script and self.limit is None and self._has_set_up_imports():
            self.limit = len(self._installed())
        # An earlier search for the name either failed, or only asked whether the module exists.
        self._imports.pop(name, None)
        has_other_arguments = getattr(sys, "argv", None) != self._arguments
        self._imports[name] = Import(name, is_by_script, *self._seen[1:], has_other_arguments)

    def _has_set_up_imports(self) -> bool:
        """Whether the script has changed something that libraries take note of as they load."""
        torch = sys.modules.get("torch")
        # If PyTorch is not in site-packages, its own imports count as the script's.
        is_loaded = not _is_initializing("torch") and hasattr(torch, "get_default_dtype")
        return (
            sys.stdout is not sys.__stdout__
            or sys.stderr is not sys.__stderr__
            or os.sched_getaffinity(0) != self._cores
            or any(module is None for module in list(sys.modules.values()))
            or (torch is not None and is_loaded and torch.get_default_dtype() != torch.float32)
        )

    def _installed(self) -> list[Import]:
        """The import of each installed module, unless that is still going on."""
        found = []
        for each in list(self._imports.values()):
            module = sys.modules.get(each.name)
            if (file := file_of(module)) and is_library(file):
                spec = object.__getattribute__(module, "__dict__").get("__spec__")
                parent = each.name.rpartition(".")[0]
                # A package that runs the job as it is imported must not be, nor anything inside it.
                if not getattr(spec, "_initializing", False) and not _is_initializing(parent):
                    found.append(each)
        return found

    def recipe(self) -> Recipe:
        if self.variables_at_first_step is None:
            self.variables_at_first_step = changes(self.launch.variables, dict(variables_now()))
        files = [file for module in list(sys.modules.values()) if (file := file_of(module))]
        torch = sys.modules.get("torch")
        traced = list(getattr(sys.modules.get(TRACED_FILES), "cache", ()))
        return Recipe(
            self.launch,
            self._installed()[: self.limit],
            is_cut_short=self.limit is not None,
            variables_at_first_step=self.variables_at_first_step,
            compiles=_has_compiled(),
            has_tiny_graph=has_tiny_graph,
            traced_files=list(filter(is_library, traced)),
            device_count=torch.cuda.device_count() if torch else 0,
            own_files={file: stamp(file) for file in files if not is_library(file)},
        )


def _is_initializing(package: str) -> bool:
    while package:
        if getattr(getattr(sys.modules.get(package), "__spec__", None), "_initializing", False):
            return True
        package = package.rpartition(".")[0]
    return False


def _has_compiled() -> bool:
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and bool(utilities.counters.get("inductor"))


_recorder: _Recorder | None = None
is_from_standby = has_tiny_graph = False
before_first_step: list[Callable[[], None]] = []


def start_recording(launch: Launch, *, limit: int | None, imported: Iterable[Import] = ()) -> None:
    """`imported` is what this process imported as a standby."""
    global _recorder  # noqa: PLW0603
    _recorder = _Recorder(launch, imported, limit)
    finders: list[Any] = sys.meta_path
    finders.insert(0, _recorder)


def note_first_step() -> None:
    while before_first_step:
        before_first_step.pop()()


def send(supervisor: socket.socket) -> None:
    """Sends the recipe to `stoker run`, unless a standby could gain nothing from it."""
    if _recorder is None or _recorder.launch.pid != os.getpid():
        return
    recipe = _recorder.recipe()
    if all(each.name.partition(".")[0] in sys.stdlib_module_names for each in recipe.imports):
        return
    plain: Any = tuple(recipe.launch), list(map(tuple, recipe.imports)), *recipe[2:]
    with open(descriptors.memfd_create("stoker-recipe"), "wb") as file:
        file.write(marshal.dumps(plain))
        file.flush()
        socket.send_fds(supervisor, [f"recipe {recipe.launch.key}".encode()], [file.fileno()])
