"""What all patches share: when they are installed, and how they stand down."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from stoker._patches.import_hook import after_import

Installer = Callable[[Any], None]


class Mismatch(Exception):
    """The library is not as a patch expects."""


class Patch:
    """One change to another library, which stands down if the library is not as it expects.

    Standing down is for good, and affects no other patch. Code that would be wrong without this
    one must ask `is_on` first, or be turned off by `fallback`.

    `without_it` ends a sentence that begins with "Stoker". It is given as a warning, and as a
    problem by `stoker doctor`. A `minor` patch only saves a little time, so it gives no warning,
    and the doctor lists it without failing. A `quiet` one gives no warning because its caller
    raises an error instead, or because it serves only `stoker run`'s standbys and accounts.
    """

    def __init__(
        self,
        module_name: str,
        *,
        tested_with: str,
        without_it: str,
        minor: bool = False,
        quiet: bool = False,
        fallback: Callable[[], None] | None = None,
    ) -> None:
        self.name = module_name.removeprefix("stoker._patches.")
        self.tested_with = tested_with
        self.is_minor = minor
        self.failure: str | None = None
        """If it has stood down, a sentence that says what is lost and why."""
        self._without_it = without_it
        self._quiet = quiet or minor
        self._fallback = fallback
        self._pending: dict[str, Installer] = {}
        self._is_watching = False

    @property
    def libraries(self) -> set[str]:
        """The top-level packages in which it has yet to be installed."""
        return {module.partition(".")[0] for module in self._pending}

    def installer(self, module: str) -> Callable[[Installer], Installer]:
        """Marks the function that checks and changes the named module, which it is given."""

        def register(install: Installer) -> Installer:
            self._pending[module] = install
            return install

        return register

    def watch(self) -> None:
        """Installs it in each module just after the process imports that module.

        Inductor takes seconds to import, which a process that never compiles should not pay.
        """
        if not self._is_watching:
            self._is_watching = True
            for module in list(self._pending):
                after_import(module, functools.partial(self._install, module))

    def is_on(self) -> bool:
        """Installs it now if need be, so that a module which has been renamed is noticed."""
        for module in list(self._pending):
            self._install(module)
        return self.failure is None

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Leaves the block and stands down if the library turns out to differ while in use."""
        try:
            yield
        except (AttributeError, ImportError, LookupError, OSError, TypeError, Mismatch) as error:
            self._stand_down(error)

    def _install(self, name: str, module: object = None) -> None:
        try:
            module = module or importlib.import_module(name)
            # The import may have led back here, and have installed it already.
            if install := self._pending.pop(name, None):
                install(module)
        except Exception as error:  # Anything raised here would break the user's own import.
            self._stand_down(error)

    def _stand_down(self, error: Exception) -> None:
        if self.failure is not None:
            return
        self._pending.clear()
        self.failure = (
            f"Stoker {self._without_it}: its patch {self.name}, which was tested with "
            f"{self.tested_with}, does not fit the installed version ({error!r})"
        )
        if self._fallback:
            self._fallback()
        if not self._quiet:
            warnings.warn(self.failure, stacklevel=1)


def expect(function: Callable[..., Any], *parameters: str) -> Callable[..., Any]:
    """Returns the function if its parameters begin with these. Raises `Mismatch` if not."""
    if tuple(inspect.signature(function).parameters)[: len(parameters)] != parameters:
        raise Mismatch(f"{function.__qualname__} takes other parameters")
    return function


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an attribute of a module another value until the block ends, for every thread."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
