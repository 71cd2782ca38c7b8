"""The life of a standby until it is claimed: it imports the recipe's libraries, and waits."""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from stoker._job import SOCKET_VARIABLE, descriptors
from stoker._job.standby import IS_STANDBY, launch, promotion
from stoker._job.standby.assumptions import Assumptions, set_variables
from stoker._job.standby.own_code import is_library
from stoker._job.standby.recipe import TRACED_FILES, Changes, Import, Recipe, changes, variables_now
from stoker._patches.import_hook import after_import
from stoker._patches.standby.argument_reads import withholding_arguments
from stoker._patches.standby.no_device import keeping_off_devices
from stoker._patches.standby.variable_reads import noting_reads

# Without the first two, nothing that a standby imports can join the live attempt's ranks. Without
# the others, neither it nor its children are taken for a part of that attempt.
_RENDEZVOUS = (b"MASTER_ADDR", b"MASTER_PORT")
_HIDDEN = (*_RENDEZVOUS, SOCKET_VARIABLE.encode(), b"STOKER_STANDBYS", b"STOKER_RUN_LOG")
# The next process may be given descriptors with somewhat higher numbers than the live one was.
_SPARE_DESCRIPTORS = 16
# These hash the installed files of Inductor and of Triton, once in a process.
_DIGESTS_OF_COMPILERS = (
    ("torch._inductor.codecache", "torch_key"),
    ("triton.runtime.cache", "triton_key"),
)


def run(instructions: str) -> None:
    """Returns once this standby has been promoted. `instructions` are numbers, as `_begin` sets."""
    control, recipe_file, *limit = map(int, instructions.split())
    recipe = Recipe.read(recipe_file)
    if not limit:
        os.setpgid(0, 0)  # Ctrl-C and other signals to the job's group are not for a standby.
        floor = max(recipe.launch.descriptors) + _SPARE_DESCRIPTORS
        control, recipe_file = (descriptors.move_above(n, floor) for n in (control, recipe_file))
        launch.imitate(recipe.launch)
        _begin(recipe, control, recipe_file, limit=len(recipe.imports) + 1)
    warm_up = _WarmUp(recipe, control, recipe_file, limit[0])
    with socket.socket(fileno=control) as supervisor:
        try:
            assumptions = warm_up.run()
            os.close(recipe_file)
            promotion.await_claim(supervisor, assumptions)
        except Exception as error:
            promotion.refuse(supervisor, f"it failed with {error!r}")


def _begin(recipe: Recipe, control: int, recipe_file: int, limit: int) -> NoReturn:
    """Replaces this process with one that has the live one's command line and variables.

    That makes the recipe's first `limit` imports. The tiny graph counts as one after the last.
    """
    # The numbers of the descriptors that the script will be given must stay taken. What libraries
    # print is kept, to be shown if the standby is used.
    for number in recipe.launch.descriptors:
        source = (
            descriptors.memfd_create("stoker-output")
            if number in (1, 2)
            else os.open(os.devnull, 0)
        )
        if source != number:
            os.dup2(source, number)
            os.close(source)
        os.set_inheritable(number, True)
    for number in (control, recipe_file):
        os.set_inheritable(number, True)
    instructions = {IS_STANDBY.encode(): f"{control} {recipe_file} {limit}".encode()}
    process = recipe.launch
    os.execve(process.executable, process.arguments, process.variables | instructions)


class _WarmUp:
    """Makes a recipe's imports. If one cannot be made early, it starts over to stop before it."""

    def __init__(self, recipe: Recipe, control: int, recipe_file: int, limit: int) -> None:
        self._recipe, self._control, self._recipe_file = recipe, control, recipe_file
        self._limit = limit
        self._at = 0
        self._pid = os.getpid()
        self._assumptions = Assumptions(recipe, launch.current())
        self._guards = contextlib.ExitStack()
        for descriptor in (control, recipe_file):
            os.set_inheritable(descriptor, False)
        _name_process("stoker-warming")

    def run(self) -> Assumptions:
        recipe, assumptions = self._recipe, self._assumptions
        finders: list[Any] = sys.meta_path
        finders.insert(0, self)
        after_import("torch.cuda", self._keep_off_devices)
        with self._guards, noting_reads(self._note_read):
            for at, each in enumerate(recipe.imports[: self._limit]):
                self._at = at
                if each.name not in sys.modules:
                    # A restart need not wait for the rest, which the script will import itself.
                    if self._is_claimed():
                        break
                    self._import(each)
                assumptions.imported.append(each)
            sys.stdout.flush()
            sys.stderr.flush()
            assumptions.output = {each: _contents(each) for each in (1, 2)}
            self._at = len(recipe.imports)
            is_whole = len(assumptions.imported) == self._at and not recipe.is_cut_short
            if recipe.compiles and is_whole and self._limit > self._at and not self._is_claimed():
                self._within(recipe.variables_at_first_step, self._warm_compiler)
        self._at = -1
        finders.remove(self)
        assumptions.is_cut_short = recipe.is_cut_short or self._limit < len(recipe.imports)
        assumptions.finish()
        # The libraries' objects last for good, so the script's collections need not visit them.
        gc.collect()
        gc.freeze()
        _name_process("stoker-standby")
        return assumptions

    def _is_claimed(self, until: int | None = None) -> bool:
        """With `until`, it waits for a claim or for that descriptor, whichever comes first."""
        waiting = select.poll()
        for descriptor in (self._control, self._control if until is None else until):
            waiting.register(descriptor, select.POLLIN)
        return self._control in dict(waiting.poll(0 if until is None else None))

    def _stop_here(self) -> NoReturn:
        if os.getpid() != self._pid:
            os._exit(1)
        launch.imitate(self._recipe.launch)
        _begin(self._recipe, self._control, self._recipe_file, limit=self._at)

    def _warm_compiler(self) -> None:
        # With a GPU, PyTorch uses it to compile even a graph for the CPU.
        if self._recipe.device_count:
            for module, digest in _DIGESTS_OF_COMPILERS:
                if hasattr(sys.modules.get(module), digest) and not self._is_claimed():
                    getattr(sys.modules[module], digest)()
        else:
            self._warm_with_tiny_graph()
        # Dynamo tokenizes each file that it traces through.
        for file in self._recipe.traced_files:
            if not self._is_claimed():
                sys.modules[TRACED_FILES].get_funcname(file, 0)

    def _warm_with_tiny_graph(self) -> None:
        # To compile anew takes long, and sets up Inductor's passes before the script could choose
        # them. So a child does that, and this process only loads what is cached.
        is_cached = self._recipe.has_tiny_graph or self._child_finds_graph()
        if is_cached or self._child_finds_graph():
            if not _load_tiny_graph():
                self._stop_here()
            self._assumptions.has_compiled = True

    def _child_finds_graph(self) -> bool:
        """Has a child load the tiny graph, or else compile it, unless a claim comes first."""
        if self._is_claimed():
            return False
        if (child := os.fork()) == 0:
            try:
                os._exit(0 if _load_tiny_graph() else 1)
            finally:
                os._exit(1)
        with open(descriptors.pidfd_open(child), "rb", buffering=0) as ended:
            self._is_claimed(until=ended.fileno())
        os.kill(child, signal.SIGKILL)
        return os.waitpid(child, 0)[1] == 0

    def _keep_off_devices(self, cuda: ModuleType) -> None:
        if self._at >= 0:  # Otherwise it is the script that has imported torch.
            count = self._recipe.device_count
            self._guards.enter_context(keeping_off_devices(cuda, count, self._stop_here))

    def _note_read(self, name: bytes) -> None:
        if name in _RENDEZVOUS and name in self._recipe.launch.variables:
            self._stop_here()
        self._assumptions.variables_read[name] = self._at

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Notes what is imported, and stops before any of the job's own code could run."""
        finders: list[Any] = sys.meta_path
        later = [each for each in finders[finders.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        file = spec.origin if spec is not None and spec.has_location else None
        if file and not is_library(file):
            self._stop_here()
        self._assumptions.note_lookup(name if path is None else None, file)
        return spec

    def _import(self, each: Import) -> None:
        sys.path[:] = each.search_path
        shared = _shared_state()
        guard = withholding_arguments(self._stop_here)
        with guard if each.has_other_arguments else contextlib.nullcontext():
            self._within(each.variables, lambda: importlib.import_module(each.name))
        self._assumptions.note_search_path(each.search_path)
        # The script may set these up before the import, which then has to come after.
        if any(state != _shared_state()[name] for name, state in shared.items()):
            self._stop_here()

    def _within(self, variables: Changes, work: Any) -> None:
        """Does the work under the variables that the live process had at that point."""
        made = self._assumptions.made_by_libraries
        set_variables(self._recipe.launch.variables, made, variables, dict.fromkeys(_HIDDEN))
        before = dict(variables_now())
        try:
            work()
        except BaseException:
            self._stop_here()
        fresh = changes(before, variables_now())
        # The script would set such a variable after the library, where it had set it before. One
        # with a private name was the library's own in the live process too.
        if any(name in variables and name not in made and name[:1] != b"_" for name in fresh):
            self._stop_here()
        made |= fresh


def _name_process(name: str) -> None:
    with open("/proc/self/comm", "w") as file:
        file.write(name)


def _contents(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


def _shared_state() -> dict[str, object]:
    """The global generators and the root logger's handlers, as far as they exist yet."""
    state: dict[str, object] = {}
    if random := sys.modules.get("random"):
        state["random"] = random.getstate()
    if numpy := sys.modules.get("numpy.random"):
        state["numpy"] = repr(numpy.get_state()[2:]), numpy.get_state()[1].tobytes()
    if torch := sys.modules.get("torch"):
        state["torch"] = torch.default_generator.get_state().tolist()
    if logging := sys.modules.get("logging"):
        state["logging"] = list(logging.root.handlers)
    return state


def _load_tiny_graph() -> bool:
    """Has the compiler do what any first graph needs. Returns whether the graph was cached."""
    torch = sys.modules["torch"]
    weight = torch.ones(2, 2, requires_grad=True)
    torch.compile(_tiny_graph)(torch.ones(2, 2), weight).backward()
    was_cached = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] > 0
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch._inductor.metrics.reset()
    return bool(was_cached)


def _tiny_graph(data: Any, weight: Any) -> Any:
    return (data @ weight).relu().sum()
