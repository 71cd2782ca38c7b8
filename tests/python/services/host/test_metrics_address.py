"""Where a daemon serves its metrics and health, and what it tells whoever asks there."""

import socket
import urllib.error

import pytest
import torch
from support.private_stack import BIN, eventually, http_get

import stoker


@pytest.fixture
def taken():
    with socket.create_server(("127.0.0.1", 0)) as other:
        yield f"127.0.0.1:{other.getsockname()[1]}"


def health_of_a_pool_that_cannot_join(stack, address_to_join, metrics_address=None):
    """The page, and the reason that `stoker status` gives."""
    chosen = f'metrics_address = "{metrics_address}"' if metrics_address else ""
    key = stack.cli("keys", "show").stdout.strip()
    stack.configure(f'[compile]\njoin = "{key}@{address_to_join}"\n{chosen}')
    stack.cli("up", check=False)

    def page():
        try:
            http_get(stack.status()["compile"]["metrics_url"].replace("metrics", "-/healthy"))
        except urllib.error.HTTPError as refusal:
            return refusal.read().decode()

    return eventually(page), stack.status()["compile"]["problem"]


@pytest.fixture
def nowhere():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unheard.getsockname()[1]}"


@pytest.mark.parametrize("address", ["default", "taken", "chosen"])
def test_only_an_address_that_was_chosen_tells_why_a_daemon_is_unhealthy(
    stack, nowhere, taken, address
):
    chosen = {"default": None, "taken": taken, "chosen": "localhost:0"}[address]
    page, reason = health_of_a_pool_that_cannot_join(stack, nowhere, chosen)
    assert nowhere in reason
    assert (nowhere in page) == (address == "chosen")


@pytest.mark.filterwarnings("ignore:.*lock")
def test_a_private_stager_whose_port_is_taken_warns_and_saves(stack, taken, tmp_path):
    stack.configure(f'[stager]\nmetrics_address = "{taken}"\n')
    with stoker.Checkpointer(tmp_path / "secret-project") as checkpoints:
        checkpoints.save(1, {"secret-weights": torch.ones(3)}).wait()
        metrics = stack.metrics("stager")
    assert (tmp_path / "secret-project/step-1/stoker.json").exists()
    assert metrics["stoker_stager_staged_total"] == 1
    assert not [series for series in metrics if "secret" in series]
    assert f"cannot serve metrics on {taken}" in stack.log("stager")


def test_an_operators_daemon_whose_port_is_taken_does_not_start(stack, taken):
    stack.configure(f'[stager]\nmetrics_address = "{taken}"\n')
    result = stack.run(BIN / "stoker-stager", check=False, timeout=60)
    assert (result.returncode, f"cannot serve metrics on {taken}" in result.stderr) == (1, True)
