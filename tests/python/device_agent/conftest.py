import pytest

import stoker


@pytest.fixture
def cpu():
    device = stoker.device("cpu")
    yield device
    device.close()
