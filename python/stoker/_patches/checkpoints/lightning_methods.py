"""Wraps methods of Lightning's `ModelCheckpoint`, which takes a saved file to be there at once.

With Stoker's plugin a file may come later. Unaware of that, the callback could overwrite a
checkpoint or link to one that is not durable, so without this patch the plugin waits for each save.
Under `stoker run --checkpoints`, the place where `fit` loads its checkpoint is wrapped too.
`_adapters/libraries/lightning_plugin.py` has what each wrapper does.
"""

import functools
import importlib
import inspect
from typing import Any

from stoker._patches.checkpoints import wrapping
from stoker._patches.patch import Mismatch, Patch, expect

# Each method that is wrapped, with the parameters that its wrapper reads.
_METHODS = {
    "on_train_start": {"trainer", "pl_module"},
    "_save_checkpoint": {"self", "trainer", "filepath"},
    "file_exists": {"filepath", "trainer"},
    "_link_checkpoint": {"filepath", "trainer"},
    "_find_last_checkpoints": {"self", "trainer"},
    "on_train_end": {"trainer"},
}
_RESTORE = "_restore_modules_and_callbacks"


def make_patch(name: str, package: str) -> Patch:
    """Lightning is published twice, and each package has classes of its own."""
    patch = Patch(
        name,
        tested_with="Lightning 2.6",
        without_it="has Lightning wait for each save, and not resume by itself",
    )

    @patch.installer(f"{package}.trainer.connectors.checkpoint_connector")
    def install(connectors: Any) -> None:
        callback, connector = connectors.ModelCheckpoint, connectors._CheckpointConnector
        for method, parameters in _METHODS.items():
            if not parameters.issubset(inspect.signature(getattr(callback, method)).parameters):
                raise Mismatch(f"ModelCheckpoint.{method} takes other parameters")
        if not hasattr(callback, "_ModelCheckpoint__resolve_ckpt_dir"):
            raise Mismatch("ModelCheckpoint finds its folder in another way")
        expect(getattr(connector, _RESTORE), "self", "checkpoint_path", "weights_only")
        for method in _METHODS:
            _wrap(callback, method)
        if wrapping.is_for_whole_job():
            wrapping.wrap(connector, _RESTORE, "lightning_plugin", unless=lambda _: False)

    return patch


def _wrap(callback: type, name: str) -> None:
    """Wraps the method, for trainers that have Stoker's plugin and for no others.

    The wrapper is given the original call, and that call's arguments by name.
    """
    original = getattr(callback, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, *args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        plugin = getattr(getattr(given["trainer"], "strategy", None), "_checkpoint_io", None)
        if not getattr(plugin, "_is_staged", False):
            return call()
        adapter = importlib.import_module("stoker._adapters.libraries.lightning_plugin")
        return getattr(adapter, name)(call, **given)

    is_static = isinstance(inspect.getattr_static(callback, name), staticmethod)
    setattr(callback, name, staticmethod(method) if is_static else method)


PATCH = make_patch(__name__, "lightning.pytorch")
