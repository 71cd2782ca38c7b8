"""A model and its batches, for the libraries that leave the loop to the script."""

import torch


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


def loss_at(model, step, rank=0):
    return model(torch.arange(8.0).reshape(2, 4).add(3 * step + rank).sin()).square().sum()


def weights_of(model):
    """Every rank must call it, since it gathers what is sharded."""
    return {
        name: (each.full_tensor() if hasattr(each, "full_tensor") else each).clone()
        for name, each in model.state_dict().items()
    }
