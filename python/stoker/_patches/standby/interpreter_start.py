"""Calls back when the interpreter has finished starting, and is about to run the script.

That is where a standby waits. `stoker.pth` runs too early, before other packages' `.pth` files and
`sitecustomize`, so this wraps the last step of the `site` module.
"""

import site
from collections.abc import Callable

from stoker._patches.patch import Patch

PATCH = Patch(__name__, tested_with="Python 3.11", without_it="keeps no standby", quiet=True)


def call_before_script(callback: Callable[[], None]) -> None:
    def wrap(name: str, is_last: Callable[[], bool]) -> None:
        step = getattr(site, name)

        def step_and_call_back() -> None:
            setattr(site, name, step)
            step()
            if is_last():
                callback()

        setattr(site, name, step_and_call_back)

    with PATCH.guard():
        wrap("execsitecustomize", lambda: not site.ENABLE_USER_SITE)
        wrap("execusercustomize", lambda: True)
