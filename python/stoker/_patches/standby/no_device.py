"""Keeps a standby away from the GPUs, which the live attempt is using.

Libraries ask how many there are as they are imported, and are told what the live process was. One
that goes on to use a GPU is stopped before PyTorch makes any call to CUDA.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from stoker._patches.patch import Mismatch, Patch, replaced

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="has a standby import no library that uses torch",
    quiet=True,
)


@PATCH.installer("torch.cuda")
def check(cuda: Any) -> None:
    if not callable(cuda._is_in_bad_fork):
        raise Mismatch("torch.cuda._is_in_bad_fork is not a function")


@contextlib.contextmanager
def keeping_off_devices(cuda: Any, count: int, stop: Callable[[], NoReturn]) -> Iterator[None]:
    """Enter it as soon as `torch.cuda` has been imported."""
    if not PATCH.is_on():
        stop()
    with contextlib.ExitStack() as stack:
        # This is the first thing that PyTorch calls when it initialises CUDA. Where there is no
        # GPU that may go on and fail, as Inductor expects it to.
        if count:
            stack.enter_context(replaced(cuda, "_is_in_bad_fork", stop))
        if hasattr(native := cuda.torch._C, "_cuda_getDeviceCount"):
            stack.enter_context(replaced(native, "_cuda_getDeviceCount", lambda: count))
        yield
