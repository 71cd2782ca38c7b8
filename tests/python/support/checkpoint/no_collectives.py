"""Makes a gloo job as strict as one that has only NCCL, and no GPU to spare for Stoker."""

import torch.distributed as dist


def forbid_collectives():
    """From here on, this process fails if it makes a process group or uses the ones that it has."""

    def refuse(*_, **__):
        raise AssertionError("a process group was made or used")

    dist.distributed_c10d._new_process_group_helper = refuse
    for name in dir(dist.ProcessGroup):
        if name.lstrip("_").startswith(("all", "barrier", "broadcast", "gather", "scatter")):
            setattr(dist.ProcessGroup, name, refuse)
