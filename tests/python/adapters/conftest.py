import contextlib

import pytest
from support.faults.faulty_storage import Storage


def close_writers():
    """This process's writers are bound to the stack of their first save, which differs by test."""
    from stoker._adapters import readers
    from stoker._adapters.folders import slots
    from stoker._adapters.pending import pending

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(readers._watches.clear)
        cleanup.callback(slots._writers.clear)
        cleanup.callback(pending.__init__)
        for files in (pending, *slots._writers.values()):
            cleanup.callback(files.writer().close)
            cleanup.callback(files.wait)


@pytest.fixture(autouse=True)
def _own_writers():
    yield
    close_writers()


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Has this process act as the attempt with the number that the returned function is given."""
    monkeypatch.setenv("STOKER_CHECKPOINTS", str(tmp_path / "log"))
    return lambda number: monkeypatch.setenv("STOKER_ATTEMPT", str(number))


@pytest.fixture
def storage(stack):
    close_writers()  # A fixture of a whole module may have saved already.
    storage = Storage(stack)
    yield storage
    storage.release()
    try:
        close_writers()
    finally:
        storage.crash()
