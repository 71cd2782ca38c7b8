"""A small run that uses every kind of state."""

import random

import numpy as np
import torch
from torch import nn

import stoker


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        self.hidden = nn.Linear(6, 6)
        self.norm = nn.BatchNorm1d(6)
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.dropout(self.norm(self.hidden(self.embedding(tokens)))))


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def new_run(seed, optimizer=torch.optim.AdamW, **options):
    seed_everything(seed)
    model = TiedModel()
    optim = optimizer(model.parameters(), lr=0.01, **options)
    return {
        "optim": optim,
        "model": model,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optim, [2, 5], 0.5),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
        "rng": stoker.RngState(),
        "losses": [],
    }


def train(state, steps):
    model, optim, scaler = state["model"], state["optim"], state["scaler"]
    for _ in range(steps):
        tokens = torch.randint(11, (8,))
        weight = 1 + random.random() + np.random.rand()
        loss = weight * nn.functional.cross_entropy(model(tokens), tokens.roll(1))
        optim.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optim)
        scaler.update()
        state["schedule"].step()
        state["losses"].append(loss.item())
    return state["losses"]
