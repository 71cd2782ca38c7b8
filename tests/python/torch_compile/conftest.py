import pytest
from support.compile.nodes import PARTS, misses, under_stoker
from support.private_stack import PrivateStack


@pytest.fixture(scope="session")
def warm(tmp_path_factory):
    with PrivateStack(tmp_path_factory.mktemp("warm")) as stack:
        stack.cli("up")
        stack.node = tmp_path_factory.mktemp("node")
        stack.results, stack.report = under_stoker(
            stack, *PARTS, node=stack.node, TORCH_COMPILE_JOB_ID="job"
        )
        stack.misses = misses(stack, "torch/autograd/")
        stack.bundle = stack.home / "warm.stoker"
        stack.cli("cache", "export", stack.bundle)
        yield stack
