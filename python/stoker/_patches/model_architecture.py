"""Chooses the processor that a model is built for, in a torch that has no `cpp.march`.

Such a torch always passes `-march=native`, and its package could then crash on another host.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stoker._errors import Unsupported
from stoker._patches.patch import Patch, expect, replaced

PATCH = Patch(__name__, tested_with="torch 2.11", without_it="cannot build models", quiet=True)


@PATCH.installer("torch._inductor.cpp_builder")
def check(cpp_builder: Any) -> None:
    if not hasattr(cpp_builder.config.cpp, "march"):
        expect(cpp_builder._get_optimization_cflags, "cpp_compiler")


@contextmanager
def taken_from(options: dict[str, object]) -> Iterator[None]:
    """If Inductor lacks the option `cpp.march`, takes it out, and applies it within the block."""
    from torch._inductor import config, cpp_builder

    if hasattr(config.cpp, "march"):
        yield
        return
    if not PATCH.is_on():
        raise Unsupported(PATCH.failure)
    choose, flag = cpp_builder._get_optimization_cflags, f"march={options.pop('cpp.march')}"

    def choose_for_architecture(*arguments: Any, **named: Any) -> Any:
        flags, linker_flags = choose(*arguments, **named)
        return [flag if each == "march=native" else each for each in flags], linker_flags

    with replaced(cpp_builder, "_get_optimization_cflags", choose_for_architecture):
        yield
