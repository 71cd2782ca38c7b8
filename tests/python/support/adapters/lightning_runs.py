"""A Lightning module and trainer whose epochs log the scores in `SCORES`."""

import lightning
import torch

from stoker.lightning import CheckpointIO

SCORES = [3.0, 1.0, 2.0, 0.5, 4.0]


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, _index):
        self.log("score", SCORES[self.current_epoch], on_step=False, on_epoch=True)
        return self.layer(batch).square().sum()

    def test_step(self, batch, _index):
        self.log("weight", self.layer.weight.sum())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]


def batches():
    return torch.utils.data.DataLoader(torch.arange(32.0).reshape(8, 4).sin(), batch_size=2)


def make_trainer(*callbacks, plugin=True, **options):
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=len(SCORES),
        callbacks=list(callbacks),
        plugins=[CheckpointIO()] if plugin else None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
