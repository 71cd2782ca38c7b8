"""Turns Stoker on in a script that does not mention it, as under `stoker run`."""

import os
import warnings

from stoker._job import SOCKET_VARIABLE

SWITCH = "STOKER_TORCH_COMPILE"


def activate() -> None:
    """The `torch.backends` entry point, which every `import torch` calls."""
    if SOCKET_VARIABLE in os.environ:
        try:
            from stoker._job.progress import watch_torch

            watch_torch()
        except Exception as error:  # Anything raised here would break `import torch`.
            warnings.warn(f"`stoker run` cannot watch this process: {error}", stacklevel=1)
    if os.environ.get(SWITCH) != "1":
        return
    try:
        from stoker._compile import enable_compile_cache

        enable_compile_cache()
    except Exception as error:  # Anything raised here would break `import torch`.
        warnings.warn(f"Stoker is not caching torch.compile: {error}", stacklevel=1)


def watch_triton() -> None:
    """Called by `stoker.pth` under `stoker run`, since Triton has no such entry point."""
    from stoker import _patches

    _patches.watch(_patches.TRITON)


def watch_training_libraries() -> None:
    """Called by `stoker.pth` under `stoker run --checkpoints`."""
    from stoker import _patches

    _patches.watch(_patches.CHECKPOINTS)
