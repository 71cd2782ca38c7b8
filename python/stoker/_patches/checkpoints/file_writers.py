"""Redirects the functions that write tensors to files, while a library saves a checkpoint.

The libraries decide what to save and under which names, and offer no way to change who writes it.
Only the saving thread's calls are redirected, and only those with the usual options. Any other
writes its file as always, and the file is then listed with its checksum like a small one.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from stoker._patches.patch import Patch, expect, replaced

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="leaves a library to write its checkpoints' files itself",
)

# Where the libraries keep `safetensors.torch.save_file`.
_SAVE_FILE_NAMES = {
    "safetensors.torch": "save_file",
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
    "accelerate.utils.other": "safe_save_file",
}
_USUAL_OPTIONS: tuple[dict[str, bool], ...] = {}, {"_use_new_zipfile_serialization": True}

_this_thread = threading.local()


class Stager(Protocol):
    """Each method returns False to leave the file to the library."""

    def save_object(self, obj: object, file: Any) -> bool: ...
    def save_tensors(self, tensors: Any, file: Any, metadata: Any) -> bool: ...
    def save_shards(self, state_dict: dict[str, Any], directory: Any) -> bool: ...


@PATCH.installer("torch")
def check(torch: Any) -> None:
    expect(torch.serialization.save, "obj", "f")


def is_redirected() -> bool:
    return getattr(_this_thread, "stager", None) is not None


@contextlib.contextmanager
def redirected(stager: Stager) -> Iterator[None]:
    places: list[tuple[str, str, Callable[..., Any]]] = [
        ("torch", "save", _save_object),
        ("torch.distributed.checkpoint", "save", _save_shards),
        *((module, name, _save_tensors) for module, name in _SAVE_FILE_NAMES.items()),
    ]
    with contextlib.ExitStack() as undo:
        for module_name, name, redirect in places if PATCH.is_on() else ():
            if stock := getattr(module := sys.modules.get(module_name), name, None):
                undo.enter_context(replaced(module, name, functools.partial(redirect, stock)))
        undo.callback(setattr, _this_thread, "stager", getattr(_this_thread, "stager", None))
        _this_thread.stager = stager
        yield


def _save_object(stock: Any, obj: object, f: Any, *args: Any, **options: Any) -> None:
    is_usual = is_redirected() and not args and options in _USUAL_OPTIONS
    if not (is_usual and _this_thread.stager.save_object(obj, f)):
        stock(obj, f, *args, **options)


def _save_tensors(
    stock: Any, tensors: Any, filename: Any, metadata: Any = None, **options: Any
) -> None:
    is_usual = is_redirected() and not options
    if not (is_usual and _this_thread.stager.save_tensors(tensors, filename, metadata)):
        stock(tensors, filename, metadata=metadata, **options)


def _save_shards(stock: Any, state_dict: Any, **options: Any) -> Any:
    """Only accelerate's own calls are staged, which are known to ignore the result."""
    dcp = sys.modules["torch.distributed.checkpoint"]
    writer = options.get("storage_writer")
    is_usual = (
        is_redirected()
        and sys._getframe(1).f_globals["__name__"].startswith("accelerate.")
        and options.keys() == {"storage_writer", "planner"}
        and type(writer) is dcp.FileSystemWriter
        and type(options["planner"]) is dcp.DefaultSavePlanner
    )
    if is_usual and _this_thread.stager.save_shards(state_dict, options["storage_writer"].path):
        return None
    return stock(state_dict, **options)
