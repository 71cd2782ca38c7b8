"""A Hugging Face `Trainer` for a tiny GPT-2, which saves every two of its eight steps."""

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

from stoker.huggingface import Trainer

TOKENS = torch.randint(16, (12, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def gpt2():
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


class Steps(TrainerCallback):
    """Notes the steps that run, and acts at the start of some."""

    def __init__(self, actions):
        self.actions = actions
        self.seen = []

    def on_step_begin(self, args, state, control, **_):
        self.seen.append(state.global_step + 1)
        self.actions.get(state.global_step + 1, lambda: None)()


def make_trainer(folder, actions=None, cls=Trainer, model=gpt2, **options):
    """`actions` maps a step to what to call as it begins. `options` are TrainingArguments."""
    transformers.set_seed(0)
    arguments = {"max_steps": 8, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True} | options
    trainer = cls(
        model(),
        TrainingArguments(
            str(folder), per_device_train_batch_size=2, disable_tqdm=True, **arguments
        ),
        train_dataset=DATA,
        eval_dataset=DATA[:2],
        callbacks=[steps := Steps(actions or {})],
    )
    trainer.steps = steps.seen
    return trainer


def flip(path):
    """Damages one bit of a file, in a place that loading it would use."""
    data = bytearray(path.read_bytes())
    data[-100 if path.suffix == ".safetensors" else len(data) // 2] ^= 1
    path.write_bytes(data)


BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
WORST = BEST | {"metric_for_best_model": "loss", "greater_is_better": True}
