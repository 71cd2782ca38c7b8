import pytest
from support.private_stack import PrivateStack

import stoker


@pytest.fixture(scope="module")
def validated_stack(tmp_path_factory):
    """In STOKER_HOME. Its executors run under the validation layer, which must say nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
        with PrivateStack(tmp_path_factory.mktemp("validated")) as stack:
            patch.setenv("STOKER_HOME", str(stack.home))
            yield stack
    assert "Validation " not in stack.log("agent")


@pytest.fixture(scope="module")
def vulkan(validated_stack):
    device = stoker.device("vulkan:0")
    yield device
    device.close()


@pytest.fixture
def lavapipe(vulkan):
    if not vulkan.model.startswith("llvmpipe"):
        pytest.skip("is about lavapipe")
    return vulkan
