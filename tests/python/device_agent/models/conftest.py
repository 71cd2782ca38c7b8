import pytest
import torch
from support.device import networks


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    file = tmp_path_factory.mktemp("models") / "nét work.pt2"
    torch.export.save(networks.export(networks.NET), file)
    return file


@pytest.fixture(scope="session")
def package(program, shared_stack):
    file = program.with_name("nét work-cpu.pt2")
    assert shared_stack.cli("model", "build", program, "-o", file).stdout.endswith(": built\n")
    return file


@pytest.fixture
def model(cpu, package):
    return cpu.load_model(package)
