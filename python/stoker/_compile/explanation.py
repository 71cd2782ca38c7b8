"""Names the parts of a graph's key, for `stoker cache explain`."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import torch

from stoker._compile import graph_key

# These parts of PyTorch's key are left out, since Stoker's part says the same and more.
_REPEATED = ("stoker", "example_inputs", "inductor_config", "autograd_config")


def fields(parts: Mapping[str, object], key: graph_key.GraphKey) -> list[tuple[str, str]]:
    """Describes each of PyTorch's `parts` of a key, and then each of Stoker's."""
    described = []
    for name, part in parts.items():
        if isinstance(part, torch.fx.GraphModule):
            code = [m.code for m in part.modules() if isinstance(m, torch.fx.GraphModule)]
            size = len(part.graph.nodes)
            described.append(("graph", f"{size} nodes {_describe(''.join(code).encode())}"))
        elif name.startswith(_REPEATED):
            continue
        elif isinstance(part, Mapping):
            described += [(f"{name}.{key}", _describe(value)) for key, value in part.items()]
        else:
            described.append((name, _describe(part)))
    described += key.facts.items()
    # Inputs that are alike are listed once, since a model has hundreds of parameters.
    described += [("input", text) for text in dict.fromkeys(key.inputs)]
    return [(name, text.encode(errors="backslashreplace").decode()) for name, text in described]


def _describe(value: object) -> str:
    if isinstance(value, bytes):
        return f"#{hashlib.sha256(value).hexdigest()[:12]}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, str | int | float | torch.dtype | None):
        return str(value)
    return type(value).__name__
