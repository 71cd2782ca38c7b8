import pytest
from support.device.cuda_library import gpu_count

import stoker


@pytest.fixture(scope="session")
def gpus():
    if not gpu_count():
        pytest.skip("needs a GPU or the driver double")
    return gpu_count()


@pytest.fixture
def gpu(gpus):
    device = stoker.device("cuda:0")
    yield device
    device.close()


@pytest.fixture
def double_folder(gpus, tmp_path, monkeypatch):
    """Controls the double in this process, and in daemons that start from now on."""
    monkeypatch.setenv("CUDA_DOUBLE_FOLDER", str(tmp_path))
    return tmp_path
