"""Checks, as a promoted standby's script runs, that it sets up its imports as it did last time.

A script may set a variable or extend the search path before it imports a library. The standby
imported the library as the last attempt had set those. If this one sets them differently, the
script is started again, cold.
"""

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import NoReturn

from stoker._job import ranks
from stoker._job.standby import recipe
from stoker._job.standby.assumptions import PER_ATTEMPT, Assumptions
from stoker._job.standby.launch import Launch
from stoker._patches.standby.import_statements import call_before_imports

# Native code reads variables unseen, so those of the usual libraries are taken to have been read.
_NATIVE = re.compile(rb"(OMP|GOMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|(PY)?TORCH|TF|XLA|RAYON)_.*")


def install(assumptions: Assumptions, launch: Launch) -> None:
    def check_variables(assumed: recipe.Changes, rule: re.Pattern[bytes] | None, at: int) -> None:
        now = recipe.variables_now()
        for name in sorted(recipe.changes(launch.variables, now).keys() | assumed.keys()):
            expected = assumed.get(name, launch.variables.get(name))
            if now.get(name) in (expected, assumptions.made_by_libraries.get(name, expected)):
                continue
            may_be_read = rule and rule.fullmatch(name) and not PER_ATTEMPT.fullmatch(name)
            if may_be_read or name in assumptions.variables_read:
                _start_cold(launch, f"the script set {os.fsdecode(name)} differently", at)

    def check_import(at: int, is_early: bool) -> None:
        each = assumptions.imported[at]
        # Up to its first library a script has done little, so any change is enough to begin again.
        check_variables(each.variables, re.compile(b".*") if is_early else _NATIVE, at)
        if _own_folders(sys.path) != _own_folders(each.search_path):
            _start_cold(launch, "the script set sys.path differently", at)

    pending: dict[str, Callable[[], None]] = {}
    is_early = True
    for at, each in enumerate(assumptions.imported):
        if each.name.partition(".")[0] in sys.stdlib_module_names:
            continue
        # PyTorch imports its compiler when it is first needed, and that reads many variables.
        if each.is_by_script or each.name == "torch._dynamo":
            pending[each.name] = functools.partial(check_import, at, is_early)
            is_early = False
    recipe.before_first_step.append(call_before_imports(pending))
    if assumptions.has_compiled:
        assumed = assumptions.recipe.variables_at_first_step
        last = len(assumptions.imported)
        recipe.before_first_step.append(lambda: check_variables(assumed, None, last))


def _own_folders(search_path: list[str]) -> list[str]:
    return [each for each in map(str, search_path) if not recipe.is_library(each)]


def _start_cold(launch: Launch, why: str, limit: int) -> NoReturn:
    """`limit` keeps the next standby from making the import that could not be made early."""
    print(f"stoker: starting again without the standby, since {why}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    # A rank cannot join its group a second time, so the whole attempt has to begin again.
    if ranks.is_in_group() or os.getpid() != launch.pid:
        os._exit(1)
    os.chdir(launch.directory)
    variables = launch.variables | {recipe.LIMIT_VARIABLE.encode(): b"%d" % limit}
    os.execve(launch.executable, launch.arguments, variables)
