"""Stores this release's formats for later ones to open. Files that exist are left alone.

PYTHONPATH=tests/python .venv/bin/python tests/python/formats/make_release.py
"""

import io
import json
import os
import re
import shutil
import socket
import tarfile
import tempfile
from pathlib import Path

import test_stored_formats as checkpoints
import test_stored_runs as runs
import tomllib
from support import release_contents as contents
from support.checkpoint.jobs import run_job
from support.private_stack import BIN, REPOSITORY, PrivateStack

import stoker
from stoker._adapters.folders import file_list
from stoker._native import cache

REMOTE = f"{contents.PUBLIC_KEY}@hub.invalid:7470"

#: A value other than the default for every key. Nothing is started with them.
SETTINGS = {
    "log_level": "warning",
    "metrics_address": "127.0.0.1:9470",
    "listen": "127.0.0.1:7470",
    "idle_exit": "7 min",
    "directory": "/srv/stoker/the cache é",
    "size_cap": "3 GiB",
    "lease_timeout": "45 s",
    "upstream": REMOTE,
    "object_store": "s3://bucket/prefix",
    "workers": 3,
    "queue_limit": 77,
    "job_time_limit": "11 min",
    "job_memory_limit": "5 GiB",
    "job_output_limit": "9 MiB",
    "warm_time": "13 s",
    "join": REMOTE,
    "allow_unconfined": True,
    "memory_budget": "6 GiB",
    "snapshot_lifetime": "17 min",
    "lease_time": "11 s",
    "stop_timeout": "45 s",
    "peer": REMOTE,
    "share_unchanged": False,
    "peer_rate": "19 MiB",
    "launch_timeout": "21 s",
    "hold_limit": "23 s",
    "memory_limit": "7 GiB",
    "client_quota": "2 GiB",
    "cache_limit": "25 MiB",
    "published_limit": "27 MiB",
    "executor_memory": "9 GiB",
    "threads": 5,
    "max_clients": 29,
    "plugins": "/opt/a.so:/opt/b.so",
    "libtorch": "/opt/torch/lib",
}


def listed(stack, prefix):
    return json.loads(stack.cli("cache", "ls", prefix, "--json").stdout)["entries"]


def fill(stack, entries):
    for (namespace, key), entry in entries:
        client = cache.Client(namespace=namespace, timeout=60)
        client.put(key, entry.value, fields=entry.fields, cost=entry.cost)
        if entry.pinned:
            stack.cli("cache", "pin", key)


def check_anonymous(name, data):
    for private in (socket.gethostname(), tempfile.gettempdir() + "/", str(REPOSITORY)):
        if re.search(rb"(?<!\w)" + re.escape(private.encode()) + rb"(?!\B)", data):
            raise SystemExit(f"{name} holds {private}")


def make_store(stack, path):
    """Entries in tables and blob files, and the last only in the log."""
    stack.configure(f'[cache]\ndirectory = "{stack.home / "cache"}"\n')
    *flushed, logged = contents.ENTRIES.items()
    fill(stack, flushed)
    stack.cli("down")
    fill(stack, [logged])
    stack.cli("down")
    with tarfile.open(path, "w:xz") as archive:
        for file in sorted((stack.home / "cache").glob("*/*")):
            member = tarfile.TarInfo(str(file.relative_to(stack.home / "cache")))
            member.size = len(data := file.read_bytes())
            check_anonymous(member.name, data)
            archive.addfile(member, io.BytesIO(data))


def make_bundle(stack, path):
    fill(stack, contents.ENTRIES.items())
    stack.cli("cache", "export", path)


def make_objects(stack, path):
    with tempfile.TemporaryDirectory() as folder, contents.object_store(stack, Path(folder)) as s3:
        fill(stack, contents.ENTRIES.items())
        stack.cli("down")
        for key in s3.seaweed.keys(s3.prefix):
            file = path / Path(key).relative_to(s3.prefix)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(s3.seaweed.get(key))


def make_config(stack, path):
    sections = []
    for daemon in contents.DAEMONS:
        keys = tomllib.loads(stack.run(BIN / f"stoker-{daemon}", "--print-config").stdout)[daemon]
        lines = (f"{key} = {json.dumps(SETTINGS[key], ensure_ascii=False)}\n" for key in keys)
        sections.append(f"[{daemon}]\n{''.join(lines)}")
    path.write_text("\n".join(sections))


def make_identity(stack, path):
    stack.cli("keys", "show")
    made = (stack.home / "identity").read_text()
    path.write_text(re.sub("[0-9a-f]{64}", contents.SECRET_KEY, made))


def make_allowed_keys(stack, path):
    (stack.home / "allowed_keys").write_text("# Throwaway keys for tests. Never allow them.\n")
    for grant in contents.GRANTS:
        lists = [",".join(grant[name]) for name in ("rights", "namespaces") if name in grant]
        stack.cli("keys", "allow", grant["key"], grant["name"], *lists)
    shutil.copyfile(stack.home / "allowed_keys", path)


def build(stack, target, path):
    (stack.home / "twice.cu").write_text(contents.KERNEL)
    options = ["--target", target, "--name", "twice<float>", "-o", path]
    stack.cli("build", "twice.cu", *options, cwd=stack.home)


def make_kernel_bundle(stack, path):
    build(stack, "sm_80,compute_90", path)


def make_product(stack, path):
    build(stack, "compute_90", stack.home / "twice.ptx")
    [entry] = listed(stack, "nvrtc/")
    path.write_bytes(cache.Client(timeout=60).get(entry["key"]).value)


def make_tuning(stack, path):
    contents.tune()
    [entry] = listed(stack, "tune/")
    path.write_bytes(cache.Client(timeout=60).get(entry["key"]).value)


def make_trainer_folder(_, path):
    (folder := path / "checkpoint-7").mkdir(parents=True)
    (folder / "trainer_state.json").write_text('{"global_step": 7}\n')
    state = file_list.describe(folder / "trainer_state.json")
    file_list.write(folder, {"optimizer.pt": {}, "trainer_state.json": state})
    stoker.save(contents.saved_state(), folder / "optimizer.pt").wait()


def make_checkpoint(_, path):
    with stoker.Checkpointer(path) as checkpointer:
        checkpointer.save(0, checkpoints.release_state(1))
    shutil.rmtree(path / ".stoker")


def make_run(stack, path):
    run_job(2, runs.store_run, directory := stack.home / "run")
    stack.cli("checkpoint", "rewind", directory, str(runs.REWOUND_TO))
    stack.cli("down")
    with tarfile.open(path, "w:xz") as archive:
        for file in sorted(filter(Path.is_file, directory.rglob("*"))):
            check_anonymous(file.name, file.read_bytes())
            archive.add(file, file.relative_to(directory))


def make_job_record(stack, path):
    fails_once = '[ "$STOKER_ATTEMPT" = 2 ]'
    stack.cli("run", "--name=gpt2 é", "--restarts=1", "--", "sh", "-c", fails_once)
    (folder,) = stack.home.glob("hosts/*/jobs")
    shutil.copytree(folder, path)


def main():
    release = contents.RELEASES / stoker.__version__
    release.mkdir(parents=True, exist_ok=True)
    makers = {
        release / "cache-store.tar.xz": make_store,
        release / "cache.stoker": make_bundle,
        release / "stoker.toml": make_config,
        release / "throwaway-identity": make_identity,
        release / "allowed_keys": make_allowed_keys,
        release / "twice.bundle": make_kernel_bundle,
        release / "twice.product": make_product,
        release / "tuning.json": make_tuning,
        release / "trainer": make_trainer_folder,
        checkpoints.RELEASES / stoker.__version__: make_checkpoint,
        runs.RUNS / f"{stoker.__version__}.tar.xz": make_run,
        release / "jobs": make_job_record,
        release / "objects": make_objects,
    }
    for path, make in makers.items():
        if not path.exists():
            with tempfile.TemporaryDirectory() as home, PrivateStack(home) as stack:
                os.environ.update(stack.env)
                made = Path(home) / "made"
                make(stack, made)
                # An archive's members were checked, and its compressed bytes may spell anything.
                files = [] if path.suffix == ".xz" else [made, *made.rglob("*")]
                for file in filter(Path.is_file, files):
                    check_anonymous(path, file.read_bytes())
                shutil.move(made, path)
            print(path)


if __name__ == "__main__":
    main()
