"""Runs a callback once some other code has imported a module."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher:
    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name: str | None = name
        self._callback = callback

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        self._name = None  # So that the search below passes this finder by.
        spec = importlib.util.find_spec(name)
        self._name = name
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            self._name = None
            self._callback()

        spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec
