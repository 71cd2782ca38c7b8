"""A Llama that is made from a config, with AdamW, and a real training step."""

import hashlib
import math
import time
from typing import Any

import torch
import transformers

# A parameter has a weight and two moments, of four bytes each.
_BYTES_PER_PARAMETER = 12
_WIDTH, _MLP_WIDTH, _VOCABULARY = 2048, 5632, 32000


def _config(gigabytes: float) -> Any:
    """Has as many layers as make that much state. Zero gives a tiny model, for a rehearsal."""
    width, mlp_width, vocabulary = (
        (_WIDTH, _MLP_WIDTH, _VOCABULARY) if gigabytes else (64, 128, 256)
    )
    in_layers = gigabytes * 1e9 / _BYTES_PER_PARAMETER - 2 * vocabulary * width
    sizes: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "vocab_size": vocabulary,
        "num_attention_heads": max(width // 128, 2),
        "num_hidden_layers": max(math.ceil(in_layers / (width * (4 * width + 3 * mlp_width))), 2),
    }
    return transformers.LlamaConfig(**sizes, use_cache=False)


class Job:
    def __init__(self, device: str, gigabytes: float) -> None:
        self.device = torch.device(device)
        torch.manual_seed(0)
        with self.device:
            self.model: Any = transformers.LlamaForCausalLM(_config(gigabytes))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.state: dict[str, Any] = {"model": self.model, "optim": self.optimizer}
        self._batch = (4, 2048) if gigabytes else (2, 16)
        self._has_autocast = bool(gigabytes)
        self._batches_per_step = 1

    def compile(self) -> None:
        """Compiles a layer at a time, as large jobs do. They all share one graph."""
        for layer in self.model.model.layers:
            layer.compile()

    def step(self) -> None:
        """Returns once the device has finished it."""
        for _ in range(self._batches_per_step):
            tokens = torch.randint(self.model.config.vocab_size, self._batch, device=self.device)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self._has_autocast):
                loss = self.model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.synchronize()

    def lengthen_step_to(self, seconds: float) -> None:
        """Accumulates the gradients of as many batches as take that long."""
        self.step()
        start = time.perf_counter()
        self.step()
        self._batches_per_step = math.ceil(seconds / (time.perf_counter() - start))

    def synchronize(self) -> None:
        """Waits for the training stream alone, so that a checkpoint's copy may run on beside it."""
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.state.items()}

    def tensors(self) -> list[torch.Tensor]:
        found = []
        for parameter in self.model.parameters():
            state = self.optimizer.state[parameter]
            found += [parameter.detach(), *(state[name] for name in sorted(state))]
        return found

    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def fingerprint(self) -> str:
        """Digests the state on its device. Each word has its own odd weight, so any one shows."""
        sums = []
        for tensor in self.tensors():
            words = tensor.reshape(-1).view(torch.int32)
            weights = torch.arange(1, 2 * len(words), 2, device=words.device)
            sums.append(int((weights * words).sum()))
        return hashlib.sha256(repr(sums).encode()).hexdigest()
