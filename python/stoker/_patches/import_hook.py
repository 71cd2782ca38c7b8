"""Calls back once some other code has imported a module."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

Callback = Callable[[ModuleType], None]


def after_import(name: str, callback: Callback) -> None:
    """Calls back at once if the module has been imported already."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        after_future_imports(name.__eq__, callback)


def after_future_imports(is_wanted: Callable[[str], object], callback: Callback) -> None:
    """Calls back for each module with a wanted name that is imported from now on."""
    _finder.watches.append((is_wanted, callback))
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class _Finder:
    """Lets the other finders find a wanted module, and has its loader call back when it is done."""

    def __init__(self) -> None:
        self.watches: list[tuple[Callable[[str], object], Callback]] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        callbacks = [callback for is_wanted, callback in self.watches if is_wanted(name)]
        if not callbacks:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # One loader may serve many modules, as for a zip file.
                for callback in callbacks:
                    callback(module)

        spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec


_finder = _Finder()
