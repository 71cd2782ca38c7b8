"""A Hugging Face `Trainer` whose checkpoints go through the stager."""

import transformers as _transformers

from stoker._adapters.libraries.trainer import get_last_checkpoint
from stoker._patches.checkpoints import trainer_methods as _trainer_methods

__all__ = ["Trainer", "get_last_checkpoint"]


@_trainer_methods.extend
class Trainer(_transformers.Trainer):
    """Stands in for `transformers.Trainer`. For a subclass of that, list this one first:

        class MyTrainer(stoker.huggingface.Trainer, SFTTrainer): ...

    Training goes on once a checkpoint survives the process. The folders are the usual ones, and
    `train` resumes only from one that is whole and intact.
    """
