"""Checks, as a promoted standby's script runs, that it sets up its imports as it did last time.

A script may set a variable or extend the search path before it imports a library. The standby
imported the library as the last attempt had set those. If this one sets them differently, the
script is started again, cold.
"""

import contextlib
import functools
import glob
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from stoker._job import ranks
from stoker._job.standby import recipe
from stoker._job.standby.assumptions import PER_ATTEMPT, Assumptions
from stoker._job.standby.launch import Launch
from stoker._job.standby.own_code import is_library
from stoker._patches.standby.import_statements import call_before_imports

# Native code reads variables unseen, so those of the usual libraries are taken to have been read.
_NATIVE = re.compile(
    rb"(OMP|GOMP|KMP|MKL|OPENBLAS|GOTO|BLIS|NPY|ONEDNN|DNNL|ATEN|C10|(PY)?TORCH|GLOG|TF|XLA|RAYON"
    rb"|OPENCV|ARROW)_.*"
)
_SECONDS_TO_BE_ENDED = 10


def install(assumptions: Assumptions, launch: Launch) -> None:
    def check_variables(assumed: recipe.Changes, at: int, may_load_native_code: bool) -> None:
        now = recipe.variables_now()
        for name in sorted(recipe.changes(launch.variables, now).keys() | assumed.keys()):
            expected = assumed.get(name, launch.variables.get(name))
            if now.get(name) in (expected, assumptions.made_by_libraries.get(name, expected)):
                continue
            is_native = _NATIVE.fullmatch(name) and not PER_ATTEMPT.fullmatch(name)
            if (is_native and may_load_native_code) or assumptions.variables_read.get(
                name, -1
            ) >= at:
                start_cold(f"the script set {os.fsdecode(name)} differently", at)

    def check_import(at: int) -> None:
        each = assumptions.imported[at]
        check_variables(each.variables, at, may_load_native_code=each.is_by_script)
        if _own_folders(sys.path) != _own_folders(each.search_path):
            start_cold("the script set sys.path differently", at)

    start_cold = functools.partial(_start_cold, launch, _position_of_input())
    pending: dict[str, Callable[[], None]] = {}
    for at, each in enumerate(assumptions.imported):
        # PyTorch imports its compiler when it is first needed, and that reads many variables.
        is_checked = each.is_by_script or each.name == "torch._dynamo"
        if is_checked and each.name.partition(".")[0] not in sys.stdlib_module_names:
            pending[each.name] = functools.partial(check_import, at)
    recipe.before_first_step.append(call_before_imports(pending))
    if assumptions.has_compiled:
        assumed = assumptions.recipe.variables_at_first_step
        last = len(assumptions.imported)
        recipe.before_first_step.append(lambda: check_variables(assumed, last, False))


def _position_of_input() -> int | None:
    try:
        return os.lseek(0, 0, os.SEEK_CUR)
    except OSError:
        return None


def _own_folders(search_path: list[str]) -> list[str]:
    return [each for each in map(str, search_path) if not is_library(each)]


def _start_cold(launch: Launch, input_position: int | None, why: str, limit: int) -> NoReturn:
    """`limit` keeps the next standby from making the import that could not be made early."""
    print(f"stoker: starting again without the standby, since {why}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    # A rank cannot join its group a second time, and a child of `multiprocessing` cannot read its
    # task again. So the whole attempt has to begin again.
    is_spawned = "--multiprocessing-fork" in launch.arguments
    if ranks.is_in_group() or is_spawned or os.getpid() != launch.pid:
        from stoker._job import connection

        connection.attach()
        connection.tell(needs_cold_start=True, **ranks.describe())
        # `stoker run` first tells the other nodes, through a store that may be in this process.
        try:
            time.sleep(_SECONDS_TO_BE_ENDED)
        finally:
            os._exit(1)
    # What the script's first lines have started or read, they are about to start or read again.
    for children in glob.glob("/proc/self/task/*/children"):
        with contextlib.suppress(OSError), open(children) as file:
            for child in map(int, file.read().split()):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if input_position is not None:
        os.lseek(0, input_position, os.SEEK_SET)
    os.chdir(launch.directory)
    variables = launch.variables | {recipe.LIMIT_VARIABLE.encode(): b"%d" % limit}
    os.execve(launch.executable, launch.arguments, variables)
