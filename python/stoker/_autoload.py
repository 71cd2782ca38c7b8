"""The `torch.backends` entry point, which every `import torch` calls."""

import os
import warnings

SWITCH = "STOKER_TORCH_COMPILE"


def activate() -> None:
    if os.environ.get(SWITCH) != "1":
        return
    try:
        from stoker._compile import enable_compile_cache

        enable_compile_cache()
    except Exception as error:  # Anything raised here would break `import torch`.
        warnings.warn(f"Stoker is not caching torch.compile: {error}", stacklevel=1)
