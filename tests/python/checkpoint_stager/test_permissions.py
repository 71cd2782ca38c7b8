"""A checkpoint is no more readable than `torch.save`'s file would be."""

import os
import stat
import struct

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoint.numbered_steps import save_steps, script, state_of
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


@pytest.mark.usefixtures("umask")
@pytest.mark.parametrize("first", ["stoker", "stock"])
def test_a_step_that_is_saved_again_keeps_the_modes_that_its_user_set(tmp_path, first):
    step = tmp_path / "step-1"
    if first == "stoker":
        save_steps(tmp_path, [1])
    else:
        dcp.save(state_of(1), checkpoint_id=step)
    for file in step.iterdir():
        file.chmod(0o400 if file.suffix == ".distcp" else 0o640)
    save_steps(tmp_path, [1, 1, 2], overwrite=True)

    def modes(folder):
        return {file.suffix or file.name: file.stat().st_mode & 0o777 for file in folder.iterdir()}

    assert (modes(step)[".distcp"], modes(step)[".metadata"]) == (0o400, 0o640)
    if first == "stoker":
        assert {file.stat().st_mode & 0o777 for file in step.glob("*.json")} == {0o640}
    assert set(modes(tmp_path / "step-2").values()) == {0o644}


@pytest.mark.usefixtures("umask")
def test_a_step_that_is_moved_aside_for_nans_keeps_its_folders_mode(tmp_path):
    save_steps(tmp_path, [1])
    (tmp_path / "step-1").chmod(0o700)
    checkpoints = stoker.Checkpointer(tmp_path, overwrite=True)
    with pytest.warns(RuntimeWarning, match="has NaNs"), checkpoints:
        checkpoints.save(1, {"w": torch.full([4096], torch.nan)})
    folders = [path for path in tmp_path.iterdir() if path.name != ".stoker"]
    assert [stat.filemode(path.stat().st_mode) for path in folders] == ["drwx------"] * 2


def test_a_file_is_saved_in_a_folder_that_cannot_be_read(tmp_path, stack):
    (folder := tmp_path / "drop box").mkdir(0o300)
    job = script("""
        stoker.save(state_of(1), sys.argv[1] + "/new.pt")
        stoker.save(state_of(1), sys.argv[1] + "/old.pt", _use_new_zipfile_serialization=False)
    """)
    # Without its capabilities, root is held to permissions like anyone else.
    stack.run(*["setpriv", "--bounding-set=-all"] * (os.getuid() == 0), *job, folder)
    folder.chmod(0o700)
    for name in ("new.pt", "old.pt"):
        assert torch.equal(torch.load(folder / name)["w"], state_of(1)["w"])
