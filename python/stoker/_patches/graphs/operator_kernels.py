"""Notes the Python functions that are registered as kernels of operators.

The dispatcher keeps them in C++, and cannot be asked for them. `_compile/custom_operators.py` needs
them to tell whose code tracing would run.
"""

import functools
import itertools
import weakref
from typing import Any

from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__, tested_with="torch 2.14", without_it="traces graphs with custom operators again"
)

# The notes are kept on each library, so that they hold no function longer than PyTorch does.
_NOTES = "stoker_kernels"
_libraries: weakref.WeakSet[Any] = weakref.WeakSet()
_order = itertools.count()


def registered(namespace: str) -> dict[str, list[object]]:
    """Returns the kernels, oldest first, by the names that `torch.library._impls` gives them."""
    live = [each for each in list(_libraries) if each.ns == namespace and each.m is not None]
    kernels: dict[str, list[object]] = {}
    for _, name, kernel in sorted(note for library in live for note in getattr(library, _NOTES)):
        kernels.setdefault(name, []).append(kernel)
    return kernels


@PATCH.installer("torch.library")
def install(library: Any) -> None:
    register = expect(library.Library.impl, "self", "op_name", "fn", "dispatch_key")

    @functools.wraps(register)
    def register_and_note(
        self: Any, op_name: Any, fn: Any, dispatch_key: str = "", **named: Any
    ) -> None:
        register(self, op_name, fn, dispatch_key, **named)
        with PATCH.guard():
            operator = op_name if isinstance(op_name, str) else op_name.name()
            name = f"{self.ns}/{operator.split('::')[-1]}/{dispatch_key or self.dispatch_key}"
            vars(self).setdefault(_NOTES, []).append((next(_order), name, fn))
            _libraries.add(self)

    library.Library.impl = register_and_note
