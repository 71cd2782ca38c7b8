import pytest
from support.faults.faulty_storage import Storage


@pytest.fixture(autouse=True)
def _own_writer():
    """This process's writer is bound to the stack of its first save, which differs by test."""
    yield
    from stoker._adapters.pending import pending

    try:
        pending.writer().close()
    finally:
        pending.__init__()


@pytest.fixture
def storage(stack):
    storage = Storage(stack)
    yield storage
    storage.release()
    from stoker._adapters.pending import pending

    try:
        pending.wait()
    finally:
        pending.writer().close()
        storage.crash()
