"""The libraries that only `scripts/setup --full` installs, each on two ranks."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
from support.adapters.ranks import as_launched, use_more_libraries
from support.adapters.small_model import loss_at, make_model, weights_of
from support.checkpoint.exactness import assert_same
from support.checkpoint.jobs import KILLED, die, run_job

import stoker

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def _libraries(monkeypatch):
    use_more_libraries(monkeypatch)


def import_deepspeed(rank):
    as_launched(rank, 2)
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.utils import numa

    # It would compile this shortcut for collectives, and gloo serves without it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # On a CPU, ZeRO 3 runs numactl in every step, and so would wait for a write that is held.
    numa.get_numa_cores = functools.cache(numa.get_numa_cores)
    return deepspeed


def make_engine(rank, stage, staged=True):
    deepspeed = import_deepspeed(rank)
    model = make_model()
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if staged:
        engine.checkpoint_engine = stoker.deepspeed.CheckpointEngine(engine)
    return engine


def train_engine(engine, stop):
    """Returns the loss of one more batch, since ZeRO may have split the weights."""
    while engine.global_steps < stop:
        engine.backward(loss_at(engine, engine.global_steps, engine.global_rank))
        engine.step()
    with torch.no_grad():
        return loss_at(engine, stop)


def save_engine_and_die(rank, folder, storage, stage):
    train_engine(engine := make_engine(rank, stage), 1)
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    train_engine(engine, 2)
    storage.hold("global_step2") if rank == 0 else None
    engine.save_checkpoint(folder, client_state={"epoch": 7})
    train_engine(engine, 3)
    dist.barrier()
    die()


def resume_engine(rank, folder, storage, stage):
    unbroken = train_engine(make_engine(rank, stage, staged=False), 4)
    for staged in (True, False):
        _, state = (engine := make_engine(rank, stage, staged)).load_checkpoint(folder)
        assert (engine.global_steps, state["epoch"]) == (2, 7)
        assert_same(train_engine(engine, 4), unbroken)

    engine = make_engine(rank, stage)
    storage.fail("failing/zero_pp_rank_1_mp_rank_00_optim") if rank == 0 else None
    engine.save_checkpoint(folder, "failing")
    with pytest.raises(stoker.StorageError, match="rank_1_mp_rank_00_optim"):
        engine.load_checkpoint(folder)
    assert (folder / "latest").read_text() == "global_step2"
    assert not (folder / "failing").exists()
    if rank == 0:
        shard = folder / "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt"
        shard.write_bytes(shard.read_bytes().replace(b"exp_avg_sq", b"exp_avg_SQ"))
    with pytest.raises(stoker.Corrupt, match="rank_1_mp_rank_00_optim"):
        engine.load_checkpoint(folder)


@pytest.mark.parametrize("stage", [2, 3])
def test_killed_deepspeed_ranks_resume_and_latest_names_only_what_is_durable(
    tmp_path, storage, stage
):
    assert run_job(2, save_engine_and_die, tmp_path, storage, stage) == [KILLED] * 2
    assert not list(tmp_path.glob("global_step2/*.pt"))
    assert (tmp_path / "latest").read_text() == "global_step1"
    storage.release()
    assert run_job(2, resume_engine, tmp_path, storage, stage) == [None, None]


def run_trainer(rank, folder, storage=None, staged=True):
    """With `storage`, dies just after saving step 4, which is then still in memory."""
    import_deepspeed(rank)
    import transformers
    from support.adapters.huggingface_runs import make_trainer

    actions = storage and {4: lambda: rank or storage.hold("checkpoint-4"), 5: die}
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 2}}
    cls = stoker.huggingface.Trainer if staged else transformers.Trainer
    # With `use_cpu`, accelerate would leave DeepSpeed out.
    trainer = make_trainer(
        folder, actions, cls, deepspeed=config, use_cpu=False, save_total_limit=1
    )
    trainer.train(resume_from_checkpoint=staged and not storage)
    assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
    return trainer.steps, trainer.model.state_dict()


def test_a_killed_trainer_resumes_from_deepspeeds_staged_files(tmp_path, storage, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run_job(2, run_trainer, tmp_path / "killed", storage) == [KILLED] * 2
    assert list(tmp_path.glob("killed/checkpoint-2/global_step2/*.pt"))
    assert not list(tmp_path.glob("killed/checkpoint-4/global_step4/*.pt"))
    storage.release()
    steps, resumed = run_job(2, run_trainer, tmp_path / "killed")[1]
    assert steps == [5, 6, 7, 8]
    assert_same(resumed, run_job(2, run_trainer, tmp_path / "whole", None, False)[1][1])


class Titan:
    def __init__(self, folder, staged=True):
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        from torch.distributed.fsdp import fully_shard
        from torchtitan.components.checkpointer import CheckpointManager

        model = self.model = fully_shard(make_model())
        optimizer = self.optimizer = torch.optim.Adam(model.parameters(), 0.1)
        self.step = 0

        class Optimizers:
            def state_dict(self):
                return get_state_dict(model, optimizer)[1]

            def load_state_dict(self, state):
                set_state_dict(model, optimizer, model_state_dict={}, optim_state_dict=state)

        kind = stoker.torchtitan.CheckpointManager if staged else CheckpointManager
        self.manager = kind.Config(interval=1, keep_latest_k=2, last_save_model_only=False).build(
            model_parts=[model],
            optimizers=Optimizers(),
            lr_schedulers={},
            ema=None,
            extra_states={"train_state": self},
            sd_adapter=None,
            base_folder=str(folder),
        )

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]

    def train(self, stop):
        for step in range(self.step, stop):
            loss_at(self.model, step, dist.get_rank()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.step = stop
        return weights_of(self.model)


def save_titan_and_die(rank, folder, storage):
    titan = Titan(folder)
    storage.hold("step-2") if rank == 0 else None
    for step in (1, 2):
        titan.train(step)
        titan.manager.save(step)
    titan.train(3)
    die()


def resume_titan(rank, folder, storage):
    unbroken = Titan(folder, staged=False).train(4)
    for staged in (True, False):
        (titan := Titan(folder, staged)).manager.load()
        assert titan.step == 2
        assert_same(titan.train(4), unbroken)
    storage.fail("step-5") if rank == 0 else None
    (titan := Titan(folder)).train(1)
    titan.manager.save(4, last_step=True)
    assert (folder / "checkpoint/step-4/.metadata").exists()
    titan.manager.save(5)
    with pytest.raises(stoker.Error, match="step-5"):
        titan.manager.close()


def load_damaged_titan(_rank, folder):
    with pytest.raises(BaseException, match="Corrupt"):
        Titan(folder).manager.load()


def test_killed_torchtitan_ranks_resume(tmp_path, storage):
    assert run_job(2, save_titan_and_die, tmp_path, storage) == [KILLED] * 2
    assert not (tmp_path / "checkpoint/step-2/.metadata").exists()
    storage.release()
    assert run_job(2, resume_titan, tmp_path, storage) == [None, None]
    storage.crash()  # Or the step could be read from its memory.
    for shard in tmp_path.glob("checkpoint/step-4/*.distcp"):
        shard.write_bytes(bytes(shard.stat().st_size))
    assert run_job(2, load_damaged_titan, tmp_path) == [None, None]
