"""What each release stored still opens.

The stored builds are opened by tests/cpp/compile_worker/releases_test.cpp.
"""

import json
import shutil
import tarfile

import pytest
import tomllib
from support import release_contents as contents
from support.private_stack import BIN

import stoker
from stoker._native import cache


@pytest.fixture(params=sorted(path.name for path in contents.RELEASES.iterdir()))
def release(request):
    return contents.RELEASES / request.param


def report(stack, *arguments):
    return json.loads(stack.cli(*arguments, "--json").stdout)


def assert_serves_the_entries():
    for (namespace, key), entry in contents.ENTRIES.items():
        found = cache.Client(namespace=namespace, timeout=60).get(key)
        assert (found.value, found.cost) == (entry.value, entry.cost), key


def assert_holds_the_entries(stack):
    listed = report(stack, "cache", "ls")["entries"]
    assert {(e["namespace"], e["key"]): e["pinned"] for e in listed} == {
        address: entry.pinned for address, entry in contents.ENTRIES.items()
    }
    assert_serves_the_entries()
    cache.Client(namespace="team", timeout=60).get(
        "fx/b", fields=[("torch", "2.14"), ("isa", "avx2")]
    )
    assert report(stack, "cache", "explain")["misses"][0]["differences"] == [
        {"field": "torch", "wanted": "2.14", "stored": "2.13"}
    ]
    assert report(stack, "cache", "verify") == {"checked": len(listed), "damaged": []}
    stats = report(stack, "cache", "stats")
    assert stats["entries"] == len(listed)
    assert "damaged" not in stack.log("cache")
    assert stats["value_bytes"] == sum(len(entry.value) for entry in contents.ENTRIES.values())


def test_this_release_has_stored_its_formats():
    assert (contents.RELEASES / stoker.__version__).is_dir(), "run make_release.py"


def test_a_cache_store_opens_whole_and_can_be_changed(release, stack, tmp_path):
    with tarfile.open(release / "cache-store.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).parent.mkdir(exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    stack.configure(f'[cache]\ndirectory = "{tmp_path}"\n')
    assert_holds_the_entries(stack)

    stack.cli("cache", "clear", "plain/")
    assert cache.Client(namespace="team", timeout=60).get("fx/a").value == contents.NOISE


def test_a_cache_bundle_imports_whole(release, stack):
    stack.cli("cache", "import", release / "cache.stoker")
    assert_holds_the_entries(stack)


@pytest.mark.full
def test_cache_objects_are_hits(release, stack, tmp_path):
    with contents.object_store(stack, tmp_path) as s3:
        for file in release.glob("objects/*/*"):
            s3.seaweed.put(f"{s3.prefix}/{file.parent.name}/{file.name}", file.read_bytes())
        assert_serves_the_entries()


@pytest.mark.parametrize("daemon", contents.DAEMONS)
def test_every_config_key_keeps_its_meaning(release, shared_stack, daemon):
    def settings(*flags):
        printed = shared_stack.run(BIN / f"stoker-{daemon}", "--print-config", *flags).stdout
        return tomllib.loads(printed)[daemon]

    stored = tomllib.loads((release / "stoker.toml").read_text())[daemon]
    read = settings("--config", release / "stoker.toml")
    assert {key: read[key] for key in stored} == stored


def test_an_identity_and_its_allow_list_give_the_same_keys_and_rights(release, stack):
    shutil.copyfile(release / "throwaway-identity", stack.home / "identity")
    shutil.copyfile(release / "allowed_keys", stack.home / "allowed_keys")
    assert stack.cli("keys", "show").stdout.strip() == contents.PUBLIC_KEY
    assert report(stack, "keys", "ls") == contents.GRANTS


@pytest.mark.full
def test_a_tuning_winner_is_taken_from_the_cache(release, stack):
    contents.tune()  # The key names this processor, so only the value is stored.
    [entry] = report(stack, "cache", "ls", "tune/")["entries"]
    stored = (release / "tuning.json").read_bytes()
    cache.Client(timeout=60).put(entry["key"], stored, replace=True)
    tuning = contents.tune()
    assert (tuning.cached, tuning.parameters) == (True, {"FACTOR": 2})
    assert tuning.seconds == json.loads(stored)["seconds"]


@pytest.mark.parametrize("stored", sorted(contents.RELEASES.glob("*/jobs")))
def test_a_jobs_record_is_shown(stored, stack):
    stack.cli("run", "--", "true")
    (folder,) = stack.home.glob("hosts/*/jobs")
    shutil.copytree(stored, folder, dirs_exist_ok=True)
    job = report(stack, "jobs", "show", "gpt2 é")
    assert [attempt["cause"] for attempt in job["attempts"]] == ["exit", "finished"]
    assert (job["state"], job["command"][:2]) == ("finished", ["sh", "-c"])


def test_a_saved_file_loads(release):
    loaded, saved = (
        stoker.load(release / "trainer/checkpoint-7/optimizer.pt"),
        contents.saved_state(),
    )
    assert loaded.pop("weight").equal(saved.pop("weight"))
    assert loaded == saved


@pytest.mark.full
def test_a_trainers_folder_is_found_and_checked_by_its_list(release, tmp_path):
    from stoker.huggingface import get_last_checkpoint

    folder = shutil.copytree(release / "trainer", tmp_path / "out") / "checkpoint-7"
    assert get_last_checkpoint(folder.parent) == str(folder)
    (folder / "trainer_state.json").write_text('{"global_step": 8}\n')
    with pytest.warns(RuntimeWarning), pytest.raises(stoker.Corrupt, match="trainer_state"):
        get_last_checkpoint(folder.parent)
