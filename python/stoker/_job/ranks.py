"""Reads this process's place among the job's ranks. It imports nothing, and calls no collective."""

import os
import pickle
import sys
from typing import Any

# torchrun sets the first pair, and the others are MPI's.
_LAUNCHER_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
]


def _default_group() -> Any:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return getattr(getattr(c10d, "GroupMember", None), "WORLD", None)


def is_in_group() -> bool:
    return _default_group() is not None


def is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def describe() -> dict[str, object]:
    variables = os.environ
    facts: dict[str, object] = {"parent": os.getppid()}
    if processes := sys.modules.get("multiprocessing.process"):
        target = getattr(processes.current_process(), "_target", None)
        facts["under_spawn"] = getattr(target, "__module__", "") == "torch.multiprocessing.spawn"
    if "TORCHELASTIC_RUN_ID" in variables:
        facts["under_torchrun"] = True
        facts["launcher_restarts"] = variables.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        facts["store_prefix"] = variables.get("TORCHELASTIC_RESTART_COUNT", "")
    if (group := _default_group()) is not None:
        facts |= {"in_group": True, "rank": group.rank(), "world_size": group.size()}
        return facts | _store_address()
    for names in _LAUNCHER_VARIABLES:
        rank, size = (variables.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return facts | {"rank": int(rank), "world_size": int(size)}
    return facts


def _store_address() -> dict[str, object]:
    distributed = sys.modules["torch.distributed"]
    try:
        store = distributed.distributed_c10d._get_default_store()
    except (KeyError, ValueError):  # Another thread is making or destroying the group.
        return {}
    while isinstance(store, distributed.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, distributed.TCPStore):
        return {}
    return {"store_host": store.host, "store_port": store.port}


def count_collectives() -> int:
    """How many collectives the default group has begun. A rank that lags has begun fewer."""
    group = _default_group()
    return 0 if group is None else int(group._get_sequence_number_for_group())


def save_flight_recorder(folder: str) -> None:
    """Saves PyTorch's record of recent collectives, if it has one, as `torchfrtrace` reads it."""
    if (group := _default_group()) is None:
        return
    c10d = sys.modules["torch"]._C._distributed_c10d
    # NCCL has a recorder of its own, and the other back ends share one.
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        if hasattr(c10d, name) and pickle.loads(dump := getattr(c10d, name)()).get("entries"):
            with open(os.path.join(folder, f"rank_{group.rank()}"), "wb") as file:
                file.write(dump)
            return
