"""A checkpoint is no more readable than `torch.save`'s file would be."""

import os
import stat
import struct

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoint.numbered_steps import save_steps, state_of
from support.host_abilities import require_root

import stoker
from stoker.dcp import StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:.*(lock|torch.distributed)")


@pytest.fixture
def umask():
    former = os.umask(0o022)
    yield os.umask
    os.umask(former)


def access_of(path):
    lists = [name for name in os.listxattr(path) if name == "system.posix_acl_access"]
    status = path.stat()
    return stat.filemode(status.st_mode), status.st_gid, [os.getxattr(path, name) for name in lists]


def access_list(user):
    """Lets the owner and `user` in, and nobody else, in the kernel's encoding."""
    entries = [(0x01, 7, -1), (0x02, 5, user), (0x04, 0, -1), (0x10, 5, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def set_list(path, kind):
    try:
        os.setxattr(path, f"system.posix_acl_{kind}", access_list(os.getuid()))
    except OSError as error:
        pytest.skip(f"this file system has no access lists: {error}")


def assert_like_stock(folder):
    torch.save(0, folder / "stock.pt")
    (folder / "stock").mkdir()
    stoker.save(0, folder / "model.pt")
    dcp.save(state_of(1), storage_writer=StorageWriter(folder / "latest"))
    save_steps(folder / "runs/first", [1])
    made = list(folder.rglob("*"))
    assert len(made) > 15
    for path in made:
        assert access_of(path) == access_of(folder / ("stock" if path.is_dir() else "stock.pt")), (
            path
        )


@pytest.mark.parametrize(("stagers", "jobs"), [(0o022, 0o077), (0o077, 0o002)], ids=oct)
def test_modes_follow_the_jobs_umask_and_not_the_stagers(tmp_path, stack, umask, stagers, jobs):
    umask(stagers)
    stack.cli("up")
    umask(jobs)
    assert_like_stock(tmp_path)


def test_a_default_access_list_decides_as_it_does_for_the_job(tmp_path):
    set_list(tmp_path, "default")
    assert_like_stock(tmp_path)


@pytest.mark.parametrize("inherits", [False, True], ids=["the job's group", "the folder's"])
def test_files_belong_to_the_group_that_the_jobs_own_would(tmp_path, stack, inherits):
    require_root("change its group")
    stack.cli("up")
    os.chown(tmp_path, -1, 54321)
    tmp_path.chmod(0o2770 if inherits else 0o770)
    former = os.getegid()
    os.setegid(54322)
    try:
        assert_like_stock(tmp_path)
    finally:
        os.setegid(former)


def test_a_file_that_is_replaced_keeps_its_access_list(tmp_path):
    torch.save(0, path := tmp_path / "model.pt")
    set_list(path, "access")
    before = access_of(path)
    stoker.save(1, path)
    assert access_of(path) == before
