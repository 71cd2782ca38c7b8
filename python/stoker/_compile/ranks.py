"""Tells whether ranks wait for each other while they compile.

A rank that hit a cache would then leave one that missed waiting for ever, so all of them must miss.
"""

import importlib

import torch

Settings = list[tuple[str, str]]

_INDUCTOR = "torch._inductor.config"
_FUNCTORCH = "torch._functorch.config"

# The settings under which ranks do each stage together. Not every version has all of them.
PARTITION: Settings = [(_FUNCTORCH, "_sync_decision_cross_ranks")]
LOWER: Settings = [
    (_INDUCTOR, "distributed_max_autotune_gemm"),
    (_INDUCTOR, "aten_distributed_optimizations.enable_overlap_scheduling"),
    (_INDUCTOR, "aten_distributed_optimizations.spmd_check"),
    ("torch._inductor.config_comms", "runtime_estimations_align_across_all_distributed_ranks"),
]
RECOMPILE: Settings = [
    ("torch._dynamo.config", "enable_compiler_collectives"),
    (_FUNCTORCH, "_sync_cache_decision_cross_ranks"),
    *PARTITION,
    *LOWER,
]


def wait_for_each_other(settings: Settings) -> bool:
    """Whether there are several ranks, and any of these settings is on."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    return distributed.get_world_size() > 1 and any(
        getattr(importlib.import_module(module), name, False) for module, name in settings
    )
