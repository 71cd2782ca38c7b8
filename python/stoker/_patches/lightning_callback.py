"""Wraps methods of Lightning's `ModelCheckpoint`, which takes a saved file to be there at once.

With `stoker.lightning.CheckpointIO` a file may come later. Unaware of that, the callback could
overwrite a checkpoint or link to one that is not durable, so the plugin is refused without this
patch. `_adapters/lightning_plugin.py` has what each wrapper does.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from stoker._errors import Unsupported
from stoker._patches.patch import Mismatch, Patch

PATCH = Patch(
    __name__,
    tested_with="Lightning 2.6",
    without_it="has no plugin for this Lightning",
    quiet=True,  # Importing the plugin raises the same message.
)

# Each method that is wrapped, with the parameters that its wrapper reads.
_METHODS = {
    "_save_checkpoint": {"self", "trainer"},
    "file_exists": {"filepath", "trainer"},
    "_link_checkpoint": {"filepath", "trainer"},
    "_find_last_checkpoints": {"self", "trainer"},
    "on_train_end": {"trainer"},
}


@PATCH.installer("lightning.pytorch.callbacks")
def check(callbacks: Any) -> None:
    for name, parameters in _METHODS.items():
        method = getattr(callbacks.ModelCheckpoint, name)
        if not parameters.issubset(inspect.signature(method).parameters):
            raise Mismatch(f"ModelCheckpoint.{name} takes other parameters")


def around(plugin_class: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Wraps the named method, for trainers that have a plugin of that class and for no others.

    The wrapper is given the original call, and that call's arguments by name.
    """
    if not PATCH.is_on():
        raise Unsupported(PATCH.failure)
    from lightning.pytorch.callbacks import ModelCheckpoint

    original = getattr(ModelCheckpoint, name)
    is_static = isinstance(inspect.getattr_static(ModelCheckpoint, name), staticmethod)

    def install(wrapper: Callable[..., Any]) -> None:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            call = functools.partial(original, *args, **kwargs)
            given = signature.bind(*args, **kwargs).arguments
            plugin = getattr(getattr(given["trainer"], "strategy", None), "_checkpoint_io", None)
            return wrapper(call, **given) if isinstance(plugin, plugin_class) else call()

        setattr(ModelCheckpoint, name, staticmethod(method) if is_static else method)

    return install
