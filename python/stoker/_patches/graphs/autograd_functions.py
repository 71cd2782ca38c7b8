"""Lets the autograd cache hold graphs that apply a `torch.autograd.Function`.

Packages such as FlashAttention wrap their operators in one. PyTorch skips such a graph by default,
since its key does not check the graphs that Dynamo makes of the forward and the backward. Stoker's
key checks every nested graph.
"""

import functools
from typing import Any

from stoker._patches.graphs import keys
from stoker._patches.patch import Patch
from stoker._patches.torch_settings import setting

PATCH = Patch(
    __name__, tested_with="torch 2.14", without_it="traces graphs with autograd functions again"
)


@PATCH.installer("torch._dynamo.backends.common")
def install(common: Any) -> None:
    switch = setting("torch._functorch.config", "autograd_cache_allow_custom_autograd_functions")
    compile_graph = common.aot_module_simplified

    @functools.wraps(compile_graph)
    def allow_and_compile(*arguments: Any, **named: Any) -> Any:
        switch.default = keys.are_sound()
        return compile_graph(*arguments, **named)

    common.aot_module_simplified = allow_and_compile
