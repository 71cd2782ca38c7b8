"""Times a model's first forward and backward pass under torch.compile. It does not use Stoker.

Prints, as JSON, the seconds, how many graphs missed each cache, and a digest of the loss and of
every gradient.
"""

import argparse
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import transformers


def build(name: str, edited: bool) -> tuple[Any, dict[str, torch.Tensor]]:
    """Returns the model and a batch. `edited` changes the activation and the batch size."""
    # The edit is chosen so that most of the model's kernels change.
    size = 3 if edited else 2
    if name == "resnet18":
        resnet = transformers.ResNetConfig(
            layer_type="basic",
            depths=[2, 2, 2, 2],
            hidden_sizes=[64, 128, 256, 512],
            hidden_act="silu" if edited else "relu",
        )
        batch = {"pixel_values": torch.randn(size, 3, 64, 64), "labels": torch.arange(size) % 2}
        return transformers.ResNetForImageClassification(resnet), batch
    settings: dict[str, Any] = {"activation_function": "silu"} if edited else {}
    if name == "distilgpt2":
        model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", **settings)
    else:
        settings |= {"n_layer": 2, "n_head": 4, "n_embd": 128, "vocab_size": 1000}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings))
    model.config.use_cache = False
    # Without this the model logs a warning, which breaks the compiled graph in two.
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(1000, (size, 32))
    return model, {"input_ids": tokens, "labels": tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--edited", action="store_true")
    parser.add_argument("--load", type=Path, help="Mega-Cache artifacts to start from")
    parser.add_argument("--save", type=Path, help="where to write Mega-Cache artifacts")
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    model, batch = build(arguments.model, arguments.edited)
    compiled = torch.compile(model.train())

    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    if arguments.load:
        torch.compiler.load_cache_artifacts(arguments.load.read_bytes())
    loss = compiled(**batch).loss
    loss.backward()
    times = {"seconds": time.perf_counter() - start, "cpu": sum(os.times()[:4]) - cpu_start}

    if arguments.save:
        artifacts = torch.compiler.save_cache_artifacts()
        assert artifacts is not None
        arguments.save.write_bytes(artifacts[0])
    digest = hashlib.sha256()
    for tensor in [loss, *(parameter.grad for parameter in model.parameters())]:
        digest.update(tensor.detach().numpy().tobytes())
    counters = torch._dynamo.utils.counters
    autograd = counters["aot_autograd"]
    misses = {
        "graphs_compiled": counters["inductor"]["fxgraph_cache_miss"],
        "graphs_traced": autograd["total"] - autograd["autograd_cache_hit"],
    }
    print(json.dumps({**times, **misses, "digest": digest.hexdigest()}))


if __name__ == "__main__":
    main()
