"""Trains for six steps with the library that is named, and never mentions Stoker.

It saves every second step in the current folder. If there is a file `stop`, it removes that and
waits to be killed as step 5 begins. At the end, the first rank prints a digest of the weights.
"""

import hashlib
import importlib
import os
import signal
import sys

import torch

STEPS = 6
TOKENS = torch.randint(16, (4, 6), generator=torch.Generator().manual_seed(0))
IS_FIRST_RANK = os.environ.get("RANK", "0") == "0"


def begin_step(step):
    if IS_FIRST_RANK:
        print(f"\nstep {step}", flush=True)
        if step == 5 and os.path.exists("stop"):
            os.remove("stop")
            print("waiting", os.getpid(), flush=True)
            signal.pause()


def with_transformers(library):
    import transformers

    class Steps(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            begin_step(state.global_step + 1)

    transformers.set_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, eos_token_id=0))
    options = {"max_steps": STEPS, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True}
    options |= {"per_device_train_batch_size": 1, "disable_tqdm": True}
    data = [{"input_ids": row, "labels": row} for row in TOKENS.tolist()]
    if library == "transformers":
        arguments = transformers.TrainingArguments("out", **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
    else:
        import datasets
        import peft
        import tokenizers
        import trl

        words = tokenizers.models.WordLevel({str(n): n for n in range(16)}, "0")
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig("out", bf16=False, **options),
            train_dataset=datasets.Dataset.from_list(data),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizers.Tokenizer(words), eos_token="0"
            ),
            peft_config=peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True),
        )
    trainer.add_callback(Steps())
    trainer.train()
    return model


def with_lightning(library):
    lightning = importlib.import_module(library)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(6, 1)

        def training_step(self, batch):
            begin_step(self.global_step + 1)
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    torch.manual_seed(0)
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    trainer = lightning.Trainer(
        accelerator="cpu", devices=ranks, max_epochs=STEPS // 2, enable_progress_bar=False
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(TOKENS.float(), 2 // ranks))
    return module


def with_accelerate(_library):
    import accelerate

    torch.manual_seed(0)
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(6, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))
    saved = [step for step in range(STEPS) if os.path.isdir(f"out/checkpoint-{step}")]
    if saved:
        accelerator.load_state(f"out/checkpoint-{saved[-1]}")
    for step in range(max(saved, default=0) + 1, STEPS + 1):
        begin_step(step)
        accelerator.backward(model(TOKENS.float() + step).square().sum())
        optimizer.step()
        optimizer.zero_grad()
        if step % 2 == 0:
            accelerator.save_state(f"out/checkpoint-{step}")
    return model


TRAINERS = {
    "transformers": with_transformers,
    "trl": with_transformers,
    "lightning": with_lightning,
    "pytorch_lightning": with_lightning,
    "accelerate": with_accelerate,
}

if __name__ == "__main__":
    trained = TRAINERS[sys.argv[1]](sys.argv[1])
    if IS_FIRST_RANK:
        weights = torch.nn.utils.parameters_to_vector(trained.parameters()).detach()
        print("\nweights", hashlib.sha256(weights.numpy()).hexdigest(), flush=True)
    if torch.distributed.is_initialized():
        # Gloo's threads can abort a process that exits while they still hold its tensors.
        torch.distributed.destroy_process_group()
