"""For each library, a job that trains one model with Adam and saves it after every step."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import stoker
from stoker._native.checkpoint import await_queued_writes

PRELOADED = ["transformers.trainer", "lightning", "deepspeed", "torchtitan.components.checkpointer"]
SAVES = 4
LAYERS = 24
#: Real training goes on for longer than this before its first save.
SECONDS_BEFORE_FIRST_SAVE = 1.0


class Model(torch.nn.Sequential):
    def __init__(self, weight_bytes: int) -> None:
        self.width = round((weight_bytes / 4 / LAYERS) ** 0.5)
        super().__init__(*(torch.nn.Linear(self.width, self.width) for _ in range(LAYERS)))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": super().forward(x).square().sum()}  # type: ignore[no-untyped-call]

    def batch(self) -> torch.Tensor:
        return torch.ones(1, self.width)

    def adam(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-5, fused=True)


class Clock:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.stalls: list[float] = []

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Times a save, and then lets its writes end, as they would before the next real save."""
        time.sleep(0.05 if self.stalls else SECONDS_BEFORE_FIRST_SAVE)
        began = time.perf_counter()
        yield
        self.stalls.append(time.perf_counter() - began)
        await_queued_writes(self.folder)
        os.sync()


def start_group_of_one(folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=0, world_size=1)


def trainer(size: int, is_staged: bool, clock: Clock) -> None:
    import transformers

    base: Any = stoker.huggingface.Trainer if is_staged else transformers.Trainer  # type: ignore[attr-defined]

    class Timed(base):  # type: ignore[misc]
        def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
            with clock.saving() if self.control.should_save else contextlib.nullcontext():
                super()._maybe_log_save_evaluate(*args, **kwargs)

    model = Model(size // 3)
    arguments = transformers.TrainingArguments(
        clock.folder, max_steps=SAVES, save_steps=1, use_cpu=True, disable_tqdm=True
    )
    Timed(model, arguments, train_dataset=[{"x": model.batch()[0]}] * 8 * SAVES).train()


def accelerate(size: int, is_staged: bool, clock: Clock) -> None:
    from accelerate import Accelerator  # type: ignore[import-untyped]

    from stoker.accelerate import stage_saves

    accelerator = stage_saves(Accelerator(cpu=True)) if is_staged else Accelerator(cpu=True)
    model = Model(size // 3)
    model, optimizer = accelerator.prepare(model, model.adam())
    for step in range(SAVES):
        accelerator.backward(model(model.batch())["loss"])
        optimizer.step()
        with clock.saving():
            accelerator.save_state(f"{clock.folder}/{step}")


def lightning(size: int, is_staged: bool, clock: Clock) -> None:
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from stoker.lightning import CheckpointIO

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Model(size // 3)

        def training_step(self, batch: torch.Tensor) -> Any:
            return self.model(batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return self.model.adam()

    class Timed(ModelCheckpoint):
        def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
            with clock.saving():
                super().on_train_batch_end(*args, **kwargs)

    module = Module()
    Trainer(
        accelerator="cpu",
        max_steps=SAVES,
        logger=False,
        enable_progress_bar=False,
        callbacks=[Timed(clock.folder, every_n_train_steps=1, save_top_k=-1)],
        plugins=[CheckpointIO()] if is_staged else [],
    ).fit(module, iter([module.model.batch()] * SAVES))


def deepspeed(size: int, is_staged: bool, clock: Clock) -> None:
    import deepspeed

    from stoker.deepspeed import CheckpointEngine

    # It would compile this shortcut for collectives, and gloo serves without it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    start_group_of_one(clock.folder)
    model = Model(size // 4)  # ZeRO saves the weights twice.
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=model.adam(), config=config)
    if is_staged:
        engine.checkpoint_engine = CheckpointEngine(engine)
    for _ in range(SAVES):
        engine.backward(engine(model.batch())["loss"])
        engine.step()
        with clock.saving():
            engine.save_checkpoint(clock.folder)


def torchtitan(size: int, is_staged: bool, clock: Clock) -> None:
    from torchtitan.components.checkpointer import CheckpointManager as Stock

    from stoker.torchtitan import CheckpointManager

    start_group_of_one(clock.folder)
    optimizer = (model := Model(size // 3)).adam()
    manager = (
        (CheckpointManager if is_staged else Stock)
        .Config(interval=1)
        .build(
            model_parts=[model],
            optimizers=optimizer,
            lr_schedulers={},
            ema=None,
            extra_states={},
            sd_adapter=None,
            base_folder=clock.folder,
        )
    )
    for step in range(SAVES):
        model(model.batch())["loss"].backward()
        optimizer.step()
        with clock.saving():
            manager.save(step + 1)
    manager.close()


JOBS = {
    "Trainer": trainer,
    "accelerate": accelerate,
    "Lightning": lightning,
    "DeepSpeed": deepspeed,
    "torchtitan": torchtitan,
}


def run(library: str, size: int, is_staged: bool, folder: str, home: str) -> list[float]:
    os.environ["STOKER_HOME"] = home
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Only the table goes to standard output.
    warnings.simplefilter("ignore")
    JOBS[library](size, is_staged, clock := Clock(folder))
    return clock.stalls
