"""Fine-tunes a language model on a text file. Kill it at any time, and it resumes.

stoker run --restarts 3 -- python finetune.py --text book.txt --run-dir runs/book
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stoker

# This kernel runs in the device agent. A bug in it raises stoker.KernelFault, and cannot crash the
# job.
COUNT_CORRECT = """
#include <algorithm>

extern "C" void count_correct(const float* logits, const long* targets, long rows, long vocabulary,
                              long* correct) {
  *correct = 0;
  for (long row = 0; row < rows; ++row) {
    const float* scores = logits + row * vocabulary;
    *correct += std::max_element(scores, scores + vocabulary) - scores == targets[row];
  }
}
"""


class NextTokenAccuracy:
    def __init__(self) -> None:
        self.device = stoker.device("cpu")
        self.kernel = self.device.kernel(COUNT_CORRECT, "count_correct", options=["-O3"])
        self.correct = self.device.tensor(torch.zeros(1, dtype=torch.int64))

    def __call__(self, logits: torch.Tensor, targets: torch.Tensor) -> float:
        shared = [self.device.tensor(tensor.detach().cpu()) for tensor in (logits, targets)]
        self.kernel(*shared, targets.numel(), logits.shape[-1], self.correct)
        self.device.synchronize()
        return int(torch.from_dlpack(self.correct)) / targets.numel()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file to train on")
    parser.add_argument("--run-dir", type=Path, required=True, help="where checkpoints go")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument(
        "--save-every", type=int, help="by default, as often as costs 2%% of the time"
    )
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--log", default=os.devnull, help="gets a line of JSON for each step")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    # A resumed run repeats the original bit for bit only if PyTorch itself does.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) <= arguments.length:
        raise SystemExit(
            f"{arguments.text} has {len(tokens)} tokens; it needs over {arguments.length}"
        )
    windows = tokens.unfold(0, arguments.length + 1, 1)

    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(arguments.model)
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    accuracy = NextTokenAccuracy()

    @torch.compile
    def forward(inputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(inputs, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        return loss, logits.detach()

    # The random state decides the batches and the dropout, so it is part of the checkpoint.
    state = {"model": model, "optimizer": optimizer, "random": stoker.RngState()}
    checkpoints = stoker.Checkpointer(arguments.run_dir, keep=2)
    for step in checkpoints.steps(state, arguments.steps, arguments.save_every):
        started = time.monotonic()
        batch = windows[torch.randint(len(windows), (arguments.batch,))].to(device)
        inputs, targets = batch[:, :-1].contiguous(), batch[:, 1:].contiguous()
        loss, logits = forward(inputs, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        report: dict[str, Any] = {
            "step": step,
            "loss": loss.item(),
            "accuracy": accuracy(logits, targets),
            "step_seconds": time.monotonic() - started,
            "finished_at": time.time(),
            "restored_from": checkpoints.restored_from,
            "pid": os.getpid(),
        }
        with open(arguments.log, "a") as log:
            print(json.dumps(report), file=log)
        print(
            "step {step:3}  loss {loss:.4f}  accuracy {accuracy:4.0%}".format(**report), flush=True
        )


if __name__ == "__main__":
    main()
