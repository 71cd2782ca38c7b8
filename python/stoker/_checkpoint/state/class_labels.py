"""Names the class that gave a state dict, so that another class is not given it by mistake."""

from typing import Any

from torch.optim import lr_scheduler

from .objects import is_instance
from .optimizers import innermost, is_zero_redundancy


def kind_of(stateful: Any) -> str:
    """The name of its class, without the module, so that code may move between two runs.

    Wrappers that pass a state dict through unchanged may come and go.
    """
    stateful = innermost(stateful)
    if is_instance(stateful, "accelerate.scheduler", "AcceleratedScheduler"):
        return kind_of(stateful.scheduler)
    if is_zero_redundancy(stateful) or is_instance(
        stateful, "torch.distributed.optim", "PostLocalSGDOptimizer"
    ):
        return kind_of(getattr(stateful, "optim", None))
    name: str = stateful.__class__.__name__
    if isinstance(stateful, lr_scheduler.SequentialLR | lr_scheduler.ChainedScheduler):
        return f"{name}({', '.join(map(kind_of, stateful._schedulers))})"
    return name
