"""Calls back when a promoted standby's script reaches the import of a library.

The library is loaded already, so the import system's own hooks are never asked. This is the moment
at which a new process would have loaded it, and so the one at which to check the variables.
"""

import builtins
from collections.abc import Callable
from typing import Any

from stoker._patches.patch import Patch

PATCH = Patch(__name__, tested_with="Python 3.11", without_it="keeps no standby", quiet=True)


def call_before_imports(pending: dict[str, Callable[[], None]]) -> Callable[[], None]:
    """Calls each once, when its module or one inside that is imported. Returns what undoes this."""
    plain = builtins.__import__
    seen: set[str] = set()

    def undo() -> None:
        pending.clear()
        if builtins.__import__ is checking:  # The script may have put its own around it.
            builtins.__import__ = plain

    def checking(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        # Dynamo runs tens of thousands of import statements, so a name is looked at only once.
        module = name if level == 0 and name not in seen else ""
        while module:
            seen.add(module)
            if callback := pending.pop(module, None):
                callback()
                if not pending:
                    undo()
            module = module.rpartition(".")[0]
        return plain(name, globals, locals, fromlist, level)

    if pending:
        builtins.__import__ = checking
    return undo
