"""A name that users can reach must work in every later release, so none is added by accident."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.private_stack import REPOSITORY

import stoker

ERRORS = """AlreadyExists Cancelled CompileError Corrupt DeviceLost Error Internal InvalidArgument
KernelFault NotFound OutOfMemory Overloaded PermissionDenied StorageError Timeout Unavailable
Unsupported Outage"""
FUNCTIONS = "custom_op device enable_compile_cache follow heartbeat list_steps load save tune"
TYPES = "Checkpointer FileSaveHandle RngState SaveHandle StepInfo Trial Tuning"
TYPES_WITHOUT_TORCH = "Device Event Graph Kernel MemoryStats Model Stream Temporary Tensor"
HEADERS = [
    *REPOSITORY.glob("common/include/stoker/*"),
    *REPOSITORY.glob("services/client/include/stoker/*"),
]


def public(value, besides=()):
    inherited = {name for base in besides for name in dir(base)}
    return " ".join(name for name in dir(value) if name[0] != "_" and name not in inherited)


def test_the_package():
    names = f"{ERRORS} {FUNCTIONS} {TYPES} {TYPES_WITHOUT_TORCH}".split()
    assert public(stoker).split() == sorted(names)
    modules = sorted(path.stem for path in (REPOSITORY / "python/stoker").glob("[!_]*"))
    assert modules == sorted({*stoker._ADAPTERS, "py"})


def test_type_checkers_are_shown_the_objects_that_are_loaded_at_first_use():
    source = ast.parse(Path(stoker.__file__).read_text())
    (for_type_checkers,) = [node for node in source.body if isinstance(node, ast.If)]
    shown = {}
    exec(ast.unparse(for_type_checkers.body), {}, shown)
    assert shown == {n: getattr(stoker, n) for n in stoker.__all__ if n not in ERRORS.split()}


def test_the_import_is_light_and_the_devices_types_need_no_torch(shared_stack):
    script = f"""
import sys, stoker
assert not {{"torch", "numpy", "stoker._native"}} & set(sys.modules)
from stoker import {", ".join(TYPES_WITHOUT_TORCH.split())}
assert "torch" not in sys.modules
"""
    shared_stack.run(sys.executable, "-c", script)


def test_calls_return_the_exported_types(tmp_path):
    with stoker.Checkpointer(tmp_path / "run") as checkpoints:
        assert type(checkpoints.save(0, {})) is stoker.SaveHandle
    assert type(stoker.save({}, tmp_path / "file.pt")) is stoker.FileSaveHandle
    with stoker.device("cpu") as device:
        assert type(device) is stoker.Device
        assert type(device.kernel('extern "C" void f() {}', "f")) is stoker.Kernel
        assert type(device.empty(1)) is stoker.Tensor
        assert type(device.stream()) is stoker.Stream
        assert type(device.stream().record()) is stoker.Event
        assert type(device.graph()) is stoker.Graph
        assert type(device.graph().temporary(1)) is stoker.Temporary
        stats = device.memory_stats()
    assert stats.keys() == stoker.MemoryStats.__required_keys__
    (event_type,) = stoker.MemoryStats.__annotations__["history"].__args__
    assert stats["history"][0].keys() == event_type.__required_keys__


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("dcp", "StorageReader StorageWriter async_save"),
        ("huggingface", "Trainer get_last_checkpoint"),
        ("accelerate", "stage_saves"),
        ("lightning", "CheckpointIO"),
        ("pytorch_lightning", "CheckpointIO"),
    ],
)
def test_the_adapters(module, names):
    assert public(getattr(stoker, module)) == names


def test_the_adapters_classes_add_next_to_nothing_to_their_bases():
    classes = [stoker.dcp.StorageReader, stoker.dcp.StorageWriter]
    classes += [stoker.huggingface.Trainer, stoker.lightning.CheckpointIO]
    added = [public(each, besides=each.__bases__) for each in classes]
    assert added == ["exists", "checkpoint_id path save_id", "", ""]


def test_checkpoints(tmp_path):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        assert public(checkpoints) == "close missing report restore restored_from save steps"
        assert public(checkpoints.save(0, {})) == "done skipped step wait"
    assert public(stoker.RngState()) == "load_state_dict state_dict"
    handle = stoker.save({}, tmp_path / "file.pt")
    handle.wait()
    assert public(handle) == "done path skipped wait"


def test_kernels():
    with stoker.device("cpu") as device:
        assert public(device) == (
            "attach attach_all close default_stream empty empty_cache exclusive graph kernel "
            "load_model memory_stats model name passed_over publish query stream synchronize "
            "target tensor unpublish uuid zeros"
        )
        assert public(device.empty(1)) == (
            "copy_from dtype load_state_dict nbytes read_only shape state_dict view zero"
        )
        assert (
            public(device.kernel('extern "C" void f() {}', "f"))
            == "log name parameter_names parameters"
        )
        assert public(device.default_stream) == "query record synchronize wait"
        assert public(device.default_stream.record()) == "elapsed_since query synchronize"
        assert public(device.graph()) == "add instantiate launch set_argument temporary"


def functions_in(library, *options):
    """By qualified name, each once, without those that the compiler may emit anywhere."""
    command = ["nm", "--demangle", "--defined-only", *options, library]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return set(re.findall(r" T (stoker::[^(\[]+)", listing))


def test_the_shared_library_exports_just_what_the_public_headers_declare():
    classes, functions = set(), set()
    for header in HEADERS:
        text = header.read_text()
        space = re.search(r"^namespace (\S+) \{", text, re.M)[1]
        classes |= {f"{space}::{n}" for n in re.findall(r"^(?:class|struct) (\w+) \{", text, re.M)}
        functions |= {f"{space}::{n}" for n in re.findall(r"^\w[^=(\n]* (\w+)\(", text, re.M)}

    built = functions_in(REPOSITORY / "build/release/services/client/libstoker_client.a")
    built |= functions_in(REPOSITORY / "build/release/services/contracts/libstoker_contracts.a")
    built |= functions_in(REPOSITORY / "build/release/common/libstoker_common.a")
    declared = {name for name in built if name in functions or name.rpartition("::")[0] in classes}
    assert "stoker::Device::open" in declared
    assert functions_in(Path(sys.prefix, "lib/libstoker.so"), "--dynamic") == declared
