"""Makes a rank of `run_job` look to the training libraries as a launcher's would."""

import os

import pytest

from support.private_stack import REPOSITORY

LIBRARIES = REPOSITORY / "build/libraries/site-packages"


def as_launched(rank, size):
    if size > 1:
        os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size))
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"}
        os.environ |= {"MASTER_ADDR": "127.0.0.1"}


def turn_on_fsdp(accelerator, state_dict_type):
    """accelerate chooses FSDP only where there are GPUs, though its code for it runs on gloo."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type=state_dict_type, cpu_ram_efficient_loading=False
    )


def use_more_libraries(monkeypatch):
    """Lets this test and its jobs import TRL, DeepSpeed and torchtitan."""
    if not LIBRARIES.exists():
        pytest.skip("run ./scripts/setup --full to install TRL, DeepSpeed and torchtitan")
    monkeypatch.syspath_prepend(LIBRARIES)
    monkeypatch.setenv("PYTHONPATH", str(LIBRARIES), prepend=os.pathsep)
