"""GPT-2 124M with AdamW: 1.49 GB of state, and a real training step."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 50257, 1024, 768, 12, 12
TOKENS_PER_STEP = 16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).view(len(x), 3, HEADS, -1).permute(1, 2, 0, 3)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(0, 1).flatten(1))
        return torch.add(x, self.down(functional.gelu(self.up(self.mlp_norm(x)))))


class Gpt2(nn.Module):
    """The output layer uses `tokens` directly. DCP would write a tied parameter twice."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(VOCABULARY, WIDTH))
        self.positions = nn.Parameter(torch.empty(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(ids, self.tokens) + self.positions[: len(ids)]
        return functional.linear(self.norm(self.blocks(x)), self.tokens)


class Job:
    """A model and its optimizer. The weights are zero until `trained` or a restore fills them."""

    def __init__(self) -> None:
        with torch.device("meta"):
            self.model = Gpt2()
        for parameter in self.model.to_empty(device="cpu").parameters():
            nn.init.zeros_(parameter)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.state: dict[str, Any] = {"model": self.model, "optim": self.optimizer}

    @classmethod
    def trained(cls) -> "Job":
        torch.manual_seed(0)
        job = cls()
        for name, parameter in job.model.named_parameters():
            nn.init.normal_(parameter, 1.0 if name.endswith("norm.weight") else 0.0, 0.02)
        job.step()
        return job

    def allocate_optimizer_state(self) -> None:
        for parameter in self.model.parameters():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = {"step": torch.zeros(()), **moments}

    def step(self) -> None:
        ids = torch.randint(VOCABULARY, (TOKENS_PER_STEP + 1,))
        functional.cross_entropy(self.model(ids[:-1]), ids[1:]).backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.state.items()}

    def tensors(self) -> list[torch.Tensor]:
        found = []
        for parameter in self.model.parameters():
            state = self.optimizer.state[parameter]
            found += [parameter.detach(), *(state[name] for name in sorted(state))]
        return found

    def fingerprint(self) -> list[int]:
        """A sum of each tensor's bits, to show that a timed restore did restore."""
        return [int(t.view(torch.int32).sum(dtype=torch.int32)) for t in self.tensors()]
