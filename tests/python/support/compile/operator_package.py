"""A package with custom operators, laid out as an installer would, and a job that trains with it.

The gradient of each operator is `helpers.gradient`, which only tracing runs. So a wrong hit in the
autograd cache shows as a stale gradient.
"""

import base64
import hashlib
import importlib
import sys

import torch

OPERATORS = """
import torch
from fastops import helpers

@torch.library.custom_op("fastops::copy", mutates_args=())
def copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()

copy.register_fake(torch.empty_like)
copy.register_autograd(lambda context, incoming: helpers.gradient(incoming))

@torch.library.custom_op("fastops::times", mutates_args=())
def times(x: torch.Tensor, factor: int) -> torch.Tensor:
    return x * factor

times.register_fake(lambda x, factor: torch.empty_like(x))

torch.library.define("fastops::by_parts", "(Tensor x) -> Tensor")
torch.library.impl("fastops::by_parts", "CPU", lambda x: x.clone())
torch.library.register_fake("fastops::by_parts", lambda x: torch.empty_like(x))
torch.library.register_autograd("fastops::by_parts", lambda _, incoming: helpers.gradient(incoming))

class Copy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.ops.fastops.times(x, 1)

    @staticmethod
    def backward(context, incoming):
        return helpers.gradient(incoming)

in_function = Copy.apply
by_parts = torch.ops.fastops.by_parts
"""

HELPERS = """
import os, torch
from fastops import table

FACTOR = 1

def gradient(incoming):
    return torch.ops.fastops.times(incoming, {factor})
"""


def install(site, factor="FACTOR", *, version="1.0", listed=True, more=None):
    """Writes the package. If it is not `listed`, that is an editable install."""
    files = {
        "fastops/__init__.py": OPERATORS.encode(),
        "fastops/helpers.py": HELPERS.format(factor=factor).encode(),
        "fastops/table.py": b"two = 2\n",
        **(more or {}),
    }
    rows = []
    for name, contents in files.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_bytes(contents)
        digest = base64.urlsafe_b64encode(hashlib.sha256(contents).digest()).decode().rstrip("=")
        rows.append(f"{name},sha256={digest},{len(contents)}\n")
    record = site / f"fastops-{version}.dist-info/RECORD"
    record.parent.mkdir(exist_ok=True)
    record.write_text("".join(rows) if listed else "__editable__.fastops.pth,,\n")
    return str(site)


def train(site, operator="copy", first=""):
    """Returns the gradient of one element. `first` is code that the job runs after its imports."""
    sys.dont_write_bytecode = True
    sys.path.insert(0, site)
    fastops = importlib.import_module("fastops")
    exec(first, {"__name__": "__main__", "fastops": fastops, "torch": torch})
    function = getattr(fastops, operator)
    x = torch.ones(4, requires_grad=True)
    torch.compile(lambda x: function(x), fullgraph=True)(x).backward(torch.ones(4))  # noqa: PLW0108
    return x.grad[0].item()
