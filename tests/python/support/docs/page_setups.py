"""What each page's examples take as given, and what must be true after they have run.

A page's setup is a generator. It makes files in the current folder, and yields the variables that
the page's Python examples use. When the examples have run it is sent their variables, to check.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy
import torch

import stoker
from support.private_stack import BIN, REPOSITORY

SCALE = 'extern "C" void scale(float* x, float a, long n) { while (n--) x[n] *= a; }\n'


def cli(*arguments):
    return json.loads(subprocess.check_output([BIN / "stoker", *arguments, "--json"]))


def committed(directory):
    steps = cli("checkpoint", "ls", directory)["steps"]
    return [step["step"] for step in steps if step["status"] == "committed"]


def training(steps):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())

    def train_one_step():
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    return {
        "model": model,
        "optimizer": optimizer,
        "steps": steps,
        "train_one_step": train_one_step,
    }


def write_script():
    Path("train.py").write_text("import os; open('ran', 'w').write(os.environ['CXX'])")


def readme():
    write_script()
    os.symlink(BIN.parent, ".venv")
    given = training(steps=10_000)
    earlier = {"model": given["model"], "optim": given["optimizer"], "rng": stoker.RngState()}
    with stoker.Checkpointer("runs/gpt2") as saver:
        saver.save(9997, earlier)
    yield given
    assert committed("runs/gpt2") == [9999, 9998, 9997]
    assert Path("ran").read_text() == "stoker-c++"


def checkpoints():
    given = training(steps=1201)
    earlier = {"model": given["model"], "optim": given["optimizer"], "rng": stoker.RngState()}
    with stoker.Checkpointer("runs/gpt2") as saver:
        saver.save(1198, earlier | {"epoch": 7})
    with stoker.Checkpointer("runs/by-hand") as saver:
        saver.save(1199, earlier | {"epoch": 7})
    given["total_steps"] = given.pop("steps")
    yield given | {"torch": torch, "make_model": lambda: torch.nn.Linear(2, 2)}
    assert [committed(f"runs/{run}") for run in ("gpt2", "by-hand", "sharded", "a")] == [
        [1200, 1199, 1198],
        [1200, 1199],
        [0],
        [0],
    ]
    assert b'"weight"' in Path("model.safetensors").read_bytes()


def adapters():
    import lightning
    from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    tokens = torch.arange(4)
    names = yield {
        "stoker": stoker,
        "torch": torch,
        "lightning": lightning,
        "step": 3,
        "model": GPT2LMHeadModel(GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1)),
        "args": TrainingArguments("runs/hf", max_steps=2, save_steps=1, use_cpu=True),
        "data": [{"input_ids": tokens, "labels": tokens}],
        "module": Module(),
        "loader": torch.utils.data.DataLoader(torch.ones(2, 2)),
    }
    names["future"].result()
    assert names["state"]["step"] == 3
    for written in ("latest/.metadata", "hf/checkpoint-2/model.safetensors", "lit/last.ckpt"):
        assert Path("runs", written).exists()


def compiling():
    write_script()
    Path("include").mkdir()
    Path("scale.cpp").write_text(SCALE)
    Path("scale.cu").write_text("template <class T> __global__ void scale(T* x) { *x *= 2; }\n")
    yield {}
    assert {Path(built).read_bytes()[:4] for built in ("scale.so", "scale.cubin")} == {b"\x7fELF"}
    assert "shader/" in json.dumps(cli("cache", "ls"))


def kernels():
    shutil.copy(REPOSITORY / "examples/kernels/matmul.cpp", ".")
    Path("scale.cpp").write_text(f"{SCALE}static_assert(UNROLL > 0);\n")
    numpy.save("x.npy", numpy.ones(1000, "float32"))
    numpy.save("scaled.npy", numpy.full(1000, 2, "float32"))
    names = yield {
        "Path": Path,
        "a": torch.ones(8, 4),
        "b": torch.ones(4, 8),
        "m": 8,
        "n": 8,
        "k": 4,
    }
    assert torch.from_dlpack(names["x"]).unique().tolist() == [2]
    assert torch.from_dlpack(names["y"]).unique().tolist() == [36]
    assert names["total"].tolist() == [2] * 8


def models():
    numpy.save("x.npy", numpy.ones((5, 36), "float32"))
    names = yield {}
    expected = names["net"](torch.ones(5, 36))
    torch.testing.assert_close(names["y"], expected)
    torch.testing.assert_close(torch.from_numpy(numpy.load("results/0.npy")), expected)
    torch.testing.assert_close(names["z"], expected)


def vulkan():
    Path("include").mkdir()
    Path("scale.comp").write_text("#version 450\nlayout(local_size_x = TILE) in;\nvoid main() {}\n")
    yield {}
    assert Path("scale.spv").read_bytes()[:4] == b"\x03\x02\x23\x07"


def operations():
    Path("train.py").write_text("import stoker; stoker.device('cpu').empty(1)")
    yield {}
    assert json.loads(Path("run.json").read_text())["traceEvents"]


def cluster():
    subprocess.run([BIN / "stoker", "up"], check=True)
    Path("ssh").write_text('#!/bin/sh\nhost=$1; shift; STOKER_HOME="$PWD/$host" exec "$@"\n')
    Path("ssh").chmod(0o755)
    os.environ["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"
    yield {}
    assert Path("node7/identity").exists()
    assert [key["name"] for key in cli("keys", "ls")] == ["node1"]


SETUPS = {
    "README.md": readme,
    "docs/checkpoints.md": checkpoints,
    "docs/checkpoints/adapters.md": adapters,
    "docs/compiling.md": compiling,
    "docs/kernels.md": kernels,
    "docs/models.md": models,
    "docs/operations.md": operations,
    "docs/operations/cluster.md": cluster,
    "docs/vulkan.md": vulkan,
}
