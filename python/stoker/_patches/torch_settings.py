"""How patches change the settings in torch's config modules."""

import importlib
import types
from collections.abc import Callable
from typing import Any

from stoker._patches.patch import Mismatch


def setting(module: str, name: str) -> Any:
    """Its entry, whose `default` a patch changes. A plain assignment would hold for one thread."""
    entry = importlib.import_module(module)._config[name]
    if not hasattr(entry, "default"):
        raise Mismatch(f"{module}.{name} has no default")
    return entry


def serve_remote_cache(cache: Any, switch: Any, make_backend: Callable[[], object | None]) -> None:
    """Puts Stoker in the place of Redis for one of PyTorch's remote caches, and turns that on.

    `switch` is the cache's `setting`. PyTorch asks for a back end each time that it uses the cache,
    and gets an empty one whenever `make_backend` returns None.
    """
    if not hasattr(cache, "backend_override_cls"):
        raise Mismatch(f"{cache.__name__} takes no other back end")
    empty = types.SimpleNamespace(get=lambda key: None, put=lambda key, data: None)
    cache.backend_override_cls = lambda: make_backend() or empty
    if switch.default is None:  # A cache that the user has turned off stays off.
        switch.default = True
