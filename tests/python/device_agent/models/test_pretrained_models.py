"""Real models, from a C++ client."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest
import torch
from support.private_stack import REPOSITORY, descendants, eventually


def own_kibibytes(pid):
    """What it alone has written, less the weights, which count as its own until they are shared."""
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    mappings = re.findall(r"Private_Dirty: +(\d+).*?Anonymous: +(\d+)", smaps, re.DOTALL)
    return sum(min(int(dirty), int(anonymous)) for dirty, anonymous in mappings)


@pytest.mark.full
@pytest.mark.parametrize("name", ["distilgpt2", "resnet50"])
def test_a_cpp_client_with_no_python_matches_eager(stack, tmp_path, name):
    export = runpy.run_path(str(REPOSITORY / "examples/export_models.py"))["export"]
    module, example = export(name, tmp_path / "program.pt2")
    stack.cli("up")
    stack.cli("model", "build", "program.pt2", "-o", "package.pt2", cwd=tmp_path)
    dtype = str(example.dtype).removeprefix("torch.")
    command = [REPOSITORY / "build/release/bin/run_model", "package.pt2", dtype, *example.shape]
    with subprocess.Popen(
        list(map(str, command)), cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as client:
        for given in example.flip(-1), example.roll(5, -1):
            client.stdin.write(given.numpy().tobytes())
            client.stdin.flush()
            expected = module(given).detach()
            result = bytearray(client.stdout.read(expected.nbytes))
            result = torch.frombuffer(result, dtype=expected.dtype).view_as(expected)
            torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)

        agent = stack.pid("agent")
        maps = {
            pid: Path(f"/proc/{pid}/maps").read_text()
            for pid in (client.pid, agent, *descendants(agent))
        }
        executors = [pid for pid, mapped in maps.items() if "model.so" in mapped]
        assert len(executors) == 1
        eventually(lambda: own_kibibytes(executors[0]) < 10_000)  # A call works in twice that.
        assert "libtorch" not in maps[client.pid] + maps[agent]
        assert any("libtorch_cpu" in each for each in maps.values())
        for each in maps.values():
            assert not any(part in each for part in ("libpython", "torch_python", "bin/python"))
    assert client.returncode == 0
    for file in tmp_path.glob("*.pt2"):
        file.unlink()
