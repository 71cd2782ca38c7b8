"""Small models, and ways to tamper with their archives."""

import json
import zipfile

import torch


class Net(torch.nn.Module):
    """A model with the features that exporting finds hard.

    It has 36 channels, a weight large enough for a buffer of its own, and an operator that
    AOTInductor leaves to ATen.
    """

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(36, 4, 3)
        self.wide = torch.nn.Linear(4 * 6 * 6, 4096)
        self.table = torch.nn.Embedding(10, 9)

    def forward(self, image, row, *, scale=2):
        features = self.wide(self.conv(image).relu().flatten(1)) * scale
        square = self.table(row).view(-1, 3, 3)
        return {"features": features, "more": [torch.linalg.matrix_exp(square), None]}


def net():
    torch.manual_seed(0)
    return Net().eval().requires_grad_(False)


def inputs(batch=2):
    return torch.randn(batch, 36, 8, 8), torch.randint(10, (batch,))


def export(module):
    batch = torch.export.Dim("batch", max=16)
    shapes = {"image": {0: batch}, "row": {0: batch}, "scale": None}
    return torch.export.export(module, inputs(), {"scale": 2}, dynamic_shapes=shapes)


def check(model, batch=2):
    given = inputs(batch)
    torch.testing.assert_close(model(*given, scale=2), NET(*given), rtol=1e-4, atol=1e-4)


def rewritten(source, target, ending="", change=None, add=None):
    """Copies an archive, applying `change` to the members whose names have that ending."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, change(data) if change and name.endswith(ending) else data)
        for name, data in (add or {}).items():
            new.writestr(f"{old.namelist()[0].partition('/')[0]}/{name}", data)
    return target


def with_fields(**fields):
    return lambda data: json.dumps(json.loads(data) | fields)


NET = net()
