"""Routes a library's method through the adapter's function of the same name."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from stoker._job import CHECKPOINTS_VARIABLE


def is_for_whole_job() -> bool:
    """Whether this process is under `stoker run --checkpoints`."""
    return CHECKPOINTS_VARIABLE in os.environ


def call_adapter(
    module: str, name: str, call: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`call` is the stock method, bound to `owner`.

    The adapter is imported only now, since a patch is installed while its library is half imported.
    """
    adapter = importlib.import_module(f"stoker._adapters.libraries.{module}")
    if not adapter.applies_to(owner):
        return call(*args, **kwargs)
    return getattr(adapter, name)(call, owner, *args, **kwargs)


def wrap(kind: type, name: str, module: str, unless: Callable[[Any], bool]) -> None:
    """Wraps a method of the library's own class, for every object but those that `unless` picks."""
    stock = getattr(kind, name)

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if unless(self):
            return stock(self, *args, **kwargs)
        return call_adapter(module, name, functools.partial(stock, self), self, *args, **kwargs)

    setattr(kind, name, method)
