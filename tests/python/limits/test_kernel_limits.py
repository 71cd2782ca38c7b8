"""Kernels, tensors and names past each limit, with the client and the agent short of memory."""

from pathlib import Path

import numpy as np
import pytest
from support.faults.memory_cap import MIB, write_sparse_file

import stoker

STORE = 'extern "C" void store(int* x, int value) { *x = value; }'


@pytest.fixture
def cpu(capped_stack):
    """A device that must still run a kernel when the test is over."""
    with stoker.device("cpu") as device:
        store = device.kernel(STORE, "store")
        yield device
        store(x := device.zeros(1, "int32"), 7)
        assert np.from_dlpack(x)[0] == 7


@pytest.fixture
def binary(capped_stack, tmp_path):
    (tmp_path / "store.cpp").write_text(STORE)
    capped_stack.cli("build", "store.cpp", "-o", "store.so", cwd=tmp_path)
    return (tmp_path / "store.so").read_bytes()


@pytest.mark.parametrize("signature", [None, "int*, int"], ids=["source", "binary"])
def test_a_huge_or_endless_file_is_refused(cpu, tmp_path, signature):
    for file in (write_sparse_file(tmp_path / "huge", 8 << 30), Path("/dev/zero")):
        with pytest.raises(stoker.InvalidArgument, match=f"{file} is over the limit of 64 MiB"):
            cpu.kernel(file, "store", signature=signature)


def test_a_binary_its_name_and_its_signature_have_limits(cpu, binary):
    for image, name, signature, message in [
        (binary + bytes(64 * MIB), "store", "int*, int", "limit of 64 MiB"),
        (binary, "f" * 1024, "int*, int", "name of 1 to 1023 bytes"),
        (binary, "store", "int, " * 1_000_000 + "int", "limit is 32"),
    ]:
        with pytest.raises(stoker.InvalidArgument, match=message):
            cpu.kernel(image, name, signature=signature)


def test_a_launch_with_a_million_arguments_is_refused(cpu):
    with pytest.raises(stoker.InvalidArgument, match="takes 2 arguments"):
        cpu.kernel(STORE, "store")(*[0] * 1_000_000)


def test_a_tensor_has_limits(cpu):
    assert len(cpu.empty([1] * 64).shape) == 64
    with pytest.raises(stoker.InvalidArgument, match=r"65 dimensions.*64"):
        cpu.empty([1] * 65)
    with pytest.raises(stoker.OutOfMemory, match="4 PiB"):
        cpu.empty(1 << 50)
    with pytest.raises(stoker.InvalidArgument, match="too large"):
        cpu.empty([1 << 40] * 2)


def test_an_event_past_the_limit_needs_another_to_be_dropped(cpu):
    events = [cpu.default_stream.record() for _ in range(4096)]
    with pytest.raises(stoker.Overloaded, match="4096"):
        cpu.default_stream.record()
    cpu.synchronize()
    events.pop()
    cpu.default_stream.record().synchronize()


def test_a_published_name_has_a_limit(cpu):
    cpu.publish("n" * 512, np.ones(1))
    cpu.unpublish("n" * 512)
    with pytest.raises(stoker.InvalidArgument, match="512 bytes"):
        cpu.publish("n" * 513, np.ones(1))


@pytest.mark.full
def test_a_name_past_the_limit_needs_another_to_be_unpublished(cpu):
    for number in range(16384):
        cpu.publish(str(number), np.ones(1))
    with pytest.raises(stoker.Overloaded, match="16384 names"):
        cpu.publish("more", np.ones(1))
    cpu.unpublish("0")
    cpu.publish("more", np.ones(1))
    for name in ["more", *range(1, 16384)]:
        cpu.unpublish(str(name))


@pytest.mark.full
@pytest.mark.parametrize(("padding", "most"), [(0, 4096), (60 * MIB, 17)], ids=["count", "bytes"])
def test_a_kernel_past_the_limit_needs_another_to_be_dropped(capped_stack, binary, padding, most):
    image = binary + bytes(padding)
    with stoker.device("cpu") as cpu:
        held = [cpu.kernel(image, "store", signature="int*, int") for _ in range(most)]
        with pytest.raises(stoker.Overloaded, match="4096 kernels or 1 GiB"):
            cpu.kernel(image, "store", signature="int*, int")
        held.pop()
        cpu.kernel(image, "store", signature="int*, int")(x := cpu.zeros(1, "int32"), 7)
        assert np.from_dlpack(x)[0] == 7


def test_a_space_of_too_many_variants_is_not_expanded(cpu):
    space = {f"M{n}": range(10**9) for n in range(100)}
    x = np.zeros(1, np.int32)
    with pytest.raises(stoker.InvalidArgument, match="1 to 1,000,000 variants"):
        stoker.tune(cpu, STORE, "store", space=space, arguments=[x, 1], expected={0: x})
