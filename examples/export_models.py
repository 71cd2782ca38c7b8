"""Exports distilgpt2 or ResNet-50 from the Hugging Face hub, for `stoker model build`.

Usage: python export_models.py distilgpt2 distilgpt2.pt2
"""

import argparse
from pathlib import Path

import torch
import transformers


class Logits(torch.nn.Module):
    """Gives a model one tensor in and one out, which is all that run_model.cpp can pass."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(x).logits
        return logits


def distilgpt2() -> tuple[Logits, torch.Tensor]:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return Logits(model).eval(), torch.randint(model.config.vocab_size, (1, 32))


def resnet50() -> tuple[Logits, torch.Tensor]:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Logits(model).eval(), torch.randn(1, 3, 224, 224)


MODELS = {"distilgpt2": distilgpt2, "resnet50": resnet50}


def export(name: str, file: Path) -> tuple[Logits, torch.Tensor]:
    """Returns the module and the example that it was exported with."""
    module, example = MODELS[name]()
    torch.export.save(torch.export.export(module, (example,)), file)
    return module, example


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("file", type=Path)
    given = parser.parse_args()
    export(given.model, given.file)
