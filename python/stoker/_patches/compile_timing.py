"""Tells `stoker run` when the process compiles, for its accounts and its watch for hangs.

Dynamo has public callbacks for this, but `torch.compiler.reset` removes them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="counts the time spent compiling as starting or as training",
    quiet=True,
)


@PATCH.installer("torch._dynamo.callback")
def install(module: Any) -> None:
    from stoker._native import job

    around_compiling = expect(module.callback_handler.install_callbacks, "trigger")

    @contextlib.contextmanager
    def timed(*args: Any, **kwargs: Any) -> Iterator[None]:
        job.begin_compiling()
        try:
            with around_compiling(*args, **kwargs):
                yield
        finally:
            job.end_phase()

    module.callback_handler.install_callbacks = timed
