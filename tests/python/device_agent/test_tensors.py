import contextlib
import ctypes
import gc
import json
import os
import sys

import numpy as np
import pytest
import torch
from support.device.agent_probes import SCALE, footprint

import stoker

BLOCK = np.arange(120, dtype=np.float32).reshape(4, 5, 6)


@pytest.mark.parametrize(
    "view",
    [
        BLOCK,
        BLOCK.transpose(2, 0, 1),
        BLOCK[::-1, 1:4, ::-2],
        BLOCK[1:, ::2],
        BLOCK[:, :0],
        BLOCK[:, 2:3, 1:2],
        np.broadcast_to(BLOCK[0, 0], (3, 2, 6)),
        np.array(3.5),
        (BLOCK > 7).T,
        (BLOCK * 1j).astype(np.complex128)[..., ::2],
        BLOCK.astype(np.float16).T,
    ],
)
def test_any_view_arrives_with_its_values(cpu, view):
    np.testing.assert_array_equal(np.from_dlpack(cpu.tensor(view)), view, strict=True)


def test_numpy_takes_a_tensor_for_an_array_and_copies_only_if_asked(cpu):
    x = cpu.tensor(BLOCK)
    np.testing.assert_array_equal(x, BLOCK, strict=True)
    assert np.shares_memory(np.asarray(x), np.from_dlpack(x))
    assert not np.shares_memory(np.array(x), np.from_dlpack(x))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]
)
def test_narrow_types_round_trip_and_reach_kernels_as_unsigned(cpu, dtype):
    raw = torch.arange(8, dtype=torch.uint8)
    x = cpu.tensor(raw.view(dtype))
    assert x.dtype == cpu.empty(1, dtype).dtype == str(dtype).removeprefix("torch.")
    word = "unsigned short" if dtype.itemsize == 2 else "unsigned char"
    cpu.kernel(f"void f({word}* x) {{ ++*x; }}", "f")(x)
    back = torch.from_dlpack(x)
    assert (back.dtype, back.view(torch.uint8).tolist()) == (dtype, [1, 1, 2, 3, 4, 5, 6, 7])


def test_parameters_and_lazily_negated_tensors_give_their_values(cpu):
    negated = torch.tensor([1 + 2j]).conj().imag
    for source in (torch.nn.Parameter(torch.ones(2)), negated, torch.tensor([1j]).conj()):
        assert torch.equal(torch.from_dlpack(cpu.tensor(source)), source)


@pytest.mark.parametrize(
    "source",
    [
        [1, 2],
        np.array(["a"]),
        np.ones(2, ">f4"),
        torch.ones(2).to_sparse(),
        torch.ones(2, device="meta"),
    ],
)
def test_what_dlpack_cannot_carry_is_an_ordinary_error(cpu, source):
    with pytest.raises(stoker.InvalidArgument):
        cpu.tensor(source)


def test_legacy_producers_and_consumers_work(cpu):
    class Legacy:
        def __dlpack__(self, stream=None):
            return BLOCK.__dlpack__()

    x = cpu.tensor(Legacy())
    capsule = x.__dlpack__()
    assert '"dltensor"' in repr(capsule)
    assert torch.from_dlpack(capsule).data_ptr() == torch.from_dlpack(x).data_ptr()
    copy = np.from_dlpack(x, copy=True)
    x.zero()
    assert (copy == BLOCK).all()


def test_copy_from_an_overlapping_view_of_itself(cpu):
    square = np.arange(16.0).reshape(4, 4)
    x = cpu.tensor(square)
    x.copy_from(np.from_dlpack(x).T)
    assert (np.from_dlpack(x) == square.T).all()
    with pytest.raises(stoker.InvalidArgument, match=r"float64\[16\] into float64\[4, 4\]"):
        x.copy_from(square.ravel())
    with pytest.raises(stoker.InvalidArgument, match="does not fit"):
        x.view(16, byte_offset=8)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_deleter_runs_once_whatever_becomes_of_an_import(max_version):
    cpu = stoker.device("cpu", memory_quota=1 << 20)
    for source, fits in ((np.ones(4), True), (np.ones(1 << 20), False)):
        unshared = sys.getrefcount(source)
        capsule = source.__dlpack__(max_version=max_version)
        assert sys.getrefcount(source) == unshared + 1
        with contextlib.nullcontext() if fits else pytest.raises(stoker.OutOfMemory):
            cpu.tensor(capsule)
        assert sys.getrefcount(source) == unshared
        with pytest.raises(stoker.InvalidArgument, match="used already"):
            cpu.tensor(capsule)
        del capsule
        assert sys.getrefcount(source) == unshared

    unused = cpu.zeros(4).__dlpack__(max_version=max_version)
    assert cpu.memory_stats()["buffers"] == 1
    del unused
    assert cpu.memory_stats()["buffers"] == 0


def test_capsule_of_a_later_major_version_is_refused_and_released(cpu):
    source = np.ones(4)
    unshared = sys.getrefcount(source)
    capsule = source.__dlpack__(max_version=(1, 0))
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    ctypes.c_uint32.from_address(address).value = 2
    with pytest.raises(stoker.Unsupported, match="DLPack 2"):
        cpu.tensor(capsule)
    assert sys.getrefcount(source) == unshared


def test_exported_memory_outlives_its_device():
    cpu = stoker.device("cpu")
    x = cpu.tensor(BLOCK)
    shared = torch.from_dlpack(x)
    cpu.close()
    with pytest.raises(stoker.InvalidArgument, match="closed"):
        x.zero()
    del cpu, x
    gc.collect()
    assert (shared.numpy() == BLOCK).all()


def test_many_small_tensors_take_few_descriptors(cpu, shared_stack):
    processes = (os.getpid(), shared_stack.pid("agent"))
    before = [footprint(pid)["descriptors"] for pid in processes]
    tensors = [cpu.empty(1000) for _ in range(2000)]
    assert cpu.memory_stats()["buffers"] == len(tensors)
    assert all(footprint(p)["descriptors"] < n + 10 for p, n in zip(processes, before, strict=True))


def test_out_of_memory_says_what_holds_it(stack):
    stack.configure('[agent]\nmemory_limit = "24 MiB"\nclient_quota = "16 MiB"\n')
    cpu, other = stoker.device("cpu"), stoker.device("cpu")
    held = cpu.empty(12 << 20, "uint8", label="activations")
    with pytest.raises(stoker.OutOfMemory, match=r'quota of 16.*"activations"'):
        cpu.empty(8 << 20, "uint8")
    with pytest.raises(stoker.OutOfMemory, match="all clients together"):
        other.empty(14 << 20, "uint8")
    del held
    cpu.empty(15 << 20, "uint8")
    history = json.loads(json.dumps(cpu.memory_stats()))["history"]
    assert [record["action"] for record in history][:5] == [
        "reserve",
        "allocate",
        "refuse",
        "free",
        "release",
    ]


def test_published_tensor_outlives_its_process_and_cannot_be_changed(stack):
    publish = (
        "import numpy, stoker; d = stoker.device('cpu'); d.publish('w', d.tensor(numpy.ones(3)))"
    )
    stack.run(sys.executable, "-c", publish)
    cpu = stoker.device("cpu")
    weights = cpu.attach("w")
    assert not np.from_dlpack(weights).flags.writeable
    torch.from_dlpack(weights).zero_()
    cpu.kernel("void f(const double* x) { *(double*)x = 0; }", "f")(weights)
    with pytest.raises(stoker.KernelFault, match='byte 0 of argument 0, buffer 1 "w"'):
        cpu.synchronize()
    again = cpu.attach("w")
    cpu.publish("w", np.zeros(1))
    assert np.from_dlpack(again).tolist() == [1, 1, 1]
    assert cpu.attach("w").shape == (1,)


def test_a_legacy_consumer_gets_an_attached_tensor_only_as_a_copy(cpu):
    cpu.publish("frozen", np.ones(3))
    frozen = cpu.attach("frozen")
    cpu.unpublish("frozen")
    for max_version in (None, (0, 8)):
        with pytest.raises(BufferError, match="read-only"):
            frozen.__dlpack__(max_version=max_version)
    assert torch.from_dlpack(frozen.__dlpack__(copy=True)).tolist() == [1, 1, 1]


def test_many_tensors_are_attached_together_or_not_at_all(cpu):
    names = [f"layer{i}" for i in range(150)]
    for i, name in enumerate(names):
        cpu.publish(name, np.full(i, i))
    with pytest.raises(stoker.NotFound, match="absent"):
        cpu.attach_all([*names, "absent"])
    assert cpu.memory_stats()["buffers"] == 0
    attached = cpu.attach_all(names)
    assert [np.from_dlpack(attached[name]).sum() for name in names] == [i * i for i in range(150)]
    for name in names:
        cpu.unpublish(name)


def test_published_memory_is_capped_until_its_last_reader_goes(stack):
    stack.configure('[agent]\npublished_limit = "6 MiB"\n')
    cpu, block = stoker.device("cpu"), np.zeros(4 << 20, np.uint8)
    cpu.publish("a", block)
    reader = cpu.attach("a")
    cpu.unpublish("a")
    with pytest.raises(stoker.OutOfMemory, match="published_limit"):
        cpu.publish("b", block)
    del reader
    cpu.publish("b", block)
    for name in ("a\nb", "b\0c"):
        with pytest.raises(stoker.InvalidArgument, match="control character"):
            cpu.publish(name, block[:1])
    with pytest.raises(stoker.NotFound):
        cpu.attach("b\0c")


def test_debug_mode_catches_reads_past_the_end_and_writes_before_the_start():
    cpu = stoker.device("cpu", debug=True)
    poke = cpu.kernel(
        "void f(volatile int* x, long i, bool w) { if (w) x[i] = 1; else x[i]; }", "f"
    )
    x = cpu.zeros(64, "int32", label="x")
    for index, write, text in [(64, False, "0 bytes past the end"), (-1, True, "before the start")]:
        poke(x, index, write)
        with pytest.raises(stoker.KernelFault, match=f'{text} of argument 0, buffer 1 "x"'):
            cpu.synchronize()
    del x
    assert cpu.memory_stats()["reserved_bytes"] == 0


def test_stager_snapshots_what_queued_kernels_write(cpu, tmp_path):
    source = "#include <unistd.h>\nvoid f(float* x) { usleep(100000); *x += 1; }"
    slow = cpu.kernel(source, "f")
    x = cpu.tensor(BLOCK)
    nibbles = cpu.tensor(np.array([0x21, 0x43], np.uint8)).view(4, "uint4")
    state = {"x": x, "nibbles": [nibbles], "nothing": cpu.empty(0)}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        slow(x)
        saved = checkpoints.save(0, state)
        slow(x)
        nibbles.zero()
        saved.wait()
        slow(x)
        assert checkpoints.restore(state) == 0
    assert state["x"] is x
    assert np.from_dlpack(x).ravel().tolist() == [1, *range(1, 120)]
    assert np.from_dlpack(nibbles.view(2, "uint8")).tolist() == [0x21, 0x43]


def test_kernels_run_on_restored_memory_though_the_stager_cannot_pin(stack, tmp_path):
    script = f"""
import numpy, stoker, torch
cpu = stoker.device("cpu")
x = cpu.tensor(torch.ones(4))
state = {{"x": torch.from_dlpack(x), "nothing": torch.empty(0)}}
with stoker.Checkpointer({str(tmp_path)!r}) as checkpoints:
    checkpoints.save(0, state).wait()
    x.zero()
    checkpoints.restore(state)
cpu.kernel({SCALE!r}, "scale")(x, 2, 4)
print(numpy.from_dlpack(x))"""
    # Root may lock memory whatever the limit.
    unprivileged = ["setpriv", "--bounding-set=-ipc_lock"] if os.geteuid() == 0 else []
    result = stack.run("prlimit", "--memlock=0", *unprivileged, sys.executable, "-c", script)
    assert result.stdout == "[2. 2. 2. 2.]\n"
    assert "memlock" in result.stderr
