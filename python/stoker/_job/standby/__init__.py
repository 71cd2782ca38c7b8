"""Keeps a warm interpreter ready for each process of a job, to take its place at a restart.

1. A live process records the installed libraries that it imports, as a `recipe`.
2. `stoker run` starts a standby from it, with the same command line. The standby is held just
   before the script would run, and imports those libraries (`warm_up`).
3. At a restart, the launcher starts a new process as usual. That claims the standby, and hands over
   its `launch`: its variables, descriptors and so on (`stand_in`).
4. If nothing that the standby assumed has changed, it takes those on, and lets the interpreter go
   on to the script (`promotion`). What the script sets before its imports is checked as it runs
   (`script_checks`).
"""

import os

from stoker._patches.standby.interpreter_start import call_before_script

IS_STANDBY = "STOKER_STANDBY"

_is_prepared = False


def prepare() -> None:
    """Called by `stoker.pth`, which a virtual environment runs twice."""
    global _is_prepared  # noqa: PLW0603
    if not _is_prepared:
        _is_prepared = True
        call_before_script(_wait_as_standby if IS_STANDBY in os.environ else _start_as_live_process)


def _wait_as_standby() -> None:
    try:
        from stoker._job.standby import own_code, warm_up

        own_code.find_own_packages()
        warm_up.run(os.environ.pop(IS_STANDBY))
    except BaseException:  # Whatever goes wrong, the script must not run beside the live attempt.
        os._exit(1)


def _start_as_live_process() -> None:
    from stoker._job.standby import launch, own_code, recipe, stand_in

    limit = os.environ.pop(recipe.LIMIT_VARIABLE, None)
    try:
        own = launch.current()
    except OSError:  # Its folder has been deleted, or there is no /proc.
        return
    stand_in.hand_over_if_possible(own)
    own_code.find_own_packages()
    recipe.start_recording(own, limit=None if limit is None else int(limit))
