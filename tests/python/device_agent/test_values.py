"""Structs and enums as a kernel's arguments."""

import ctypes
import enum

import numpy as np
import pytest

import stoker

SOURCE = """
enum class Mode : signed char { kAdd = -1, kScale = 1 };
struct Pair { float a, b; };
struct Mixed { short count; double weight; };
struct Views { const float* from; struct { float* to[2]; } nested; int n; };

void mix(Pair p, int i, Mixed m, Mode mode, float f, double* out) {
  double all[] = {p.a, p.b, double(i), double(m.count), m.weight, double(mode), f};
  for (double value : all) *out++ = value;
}
void spread(Views v, float* last) {
  for (int i = 0; i < v.n; ++i) v.nested.to[1][i] = v.from[i];
  last[v.n - 1] = v.nested.to[0] == nullptr;
}"""


class Mode(enum.Enum):
    ADD = -1
    UNKNOWN = 200


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_float), ("b", ctypes.c_float))


class Mixed(ctypes.Structure):
    _fields_ = (("count", ctypes.c_short), ("weight", ctypes.c_double))


class Views(ctypes.Structure):
    _fields_ = (("source", ctypes.py_object), ("to", ctypes.py_object * 2), ("n", ctypes.c_int))


class RawViews(ctypes.Structure):
    _fields_ = (("source", ctypes.c_void_p), ("to", ctypes.c_void_p * 2), ("n", ctypes.c_int))


def test_structs_and_enums_arrive_in_whatever_registers_they_need(cpu):
    mix, out = cpu.kernel(SOURCE, "mix"), cpu.zeros(7, "float64")
    assert mix.parameters[:4] == ["struct of 8 bytes", "int32", "struct of 16 bytes", "int8"]
    record = np.array((4, 5.5), np.dtype([("count", "i2"), ("weight", "f8")], align=True))[()]
    for mixed in (Mixed(4, 5.5), record, bytes(Mixed(4, 5.5))):
        out.zero()
        mix(Pair(1, 2), 3, mixed, Mode.ADD, 7, out)
        assert np.from_dlpack(out).tolist() == [1, 2, 3, 4, 5.5, -1, 7]


def test_a_structs_pointers_take_tensors_and_keep_them_alive(cpu):
    to, last = cpu.zeros(3), cpu.zeros(3)
    graph = cpu.graph()
    source = np.array([1, 2, 3], np.float32)
    graph.add(cpu.kernel(SOURCE, "spread"), Views(cpu.tensor(source), (None, to), 3), last)
    cpu.zeros(3)
    graph.launch()
    assert (np.from_dlpack(to).tolist(), np.from_dlpack(last)[2]) == ([1, 2, 3], 1)


def test_debug_mode_counts_a_struct_as_one_argument():
    with stoker.device("cpu", debug=True) as device:
        spread = device.kernel(SOURCE, "spread")
        long, short = device.zeros(4), device.zeros(3, label="short")
        for to, last, index in ((short, long, 0), (long, short, 1)):
            spread(Views(long, (None, to), 4), last)
            with pytest.raises(stoker.KernelFault, match=f'end of argument {index}, .*"short"'):
                device.synchronize()


def test_values_that_do_not_fit_are_refused(cpu):
    mix, spread, x = cpu.kernel(SOURCE, "mix"), cpu.kernel(SOURCE, "spread"), cpu.zeros(1)
    for kernel, arguments, text in [
        (spread, (Pair(), x), "struct of 32 bytes, but it was given one of 8"),
        (spread, (1, x), "not given a struct"),
        (spread, ((x, x, x, 1), x), "argument 0 is a tuple.*ctypes.Structure"),
        (spread, (Views(), Pair()), "given a struct and not a tensor"),
        (spread, (Views(np.ones(1)), x), "holds a .*ndarray where a pointer goes"),
        (spread, (Views(stoker.device("cpu").zeros(1)), x), "argument 0 .*another"),
        (spread, (RawViews(4096), x), "address of this process"),
        (mix, (Pair(), 1, Mixed(), Mode.UNKNOWN, 1, None), "200 does not fit"),
    ]:
        with pytest.raises(stoker.InvalidArgument, match=text):
            kernel(*arguments)
    with pytest.raises(stoker.InvalidArgument, match="takes a struct"):
        stoker.custom_op("stoker_test::spread", spread)


@pytest.mark.parametrize("pointer", [ctypes.py_object, ctypes.c_void_p])
def test_a_union_that_could_hold_a_pointer_passes_its_number(cpu, pointer):
    class Either(ctypes.Union):
        _fields_ = (("data", pointer), ("number", ctypes.c_long))

    class Tagged(ctypes.Structure):
        _fields_ = (("is_data", ctypes.c_bool), ("either", Either))

    source = """struct Tagged { bool is_data; union { long* data; long number; }; };
    void read(Tagged t, long* out) { *out = t.is_data ? *t.data : t.number; }"""
    read, out = cpu.kernel(source, "read"), cpu.zeros(1, "int64")
    read(Tagged(False, Either(number=5)), out)
    assert np.from_dlpack(out)[0] == 5
    if pointer is ctypes.py_object:
        read(Tagged(True, Either(data=cpu.tensor(np.array([6])))), out)
        assert np.from_dlpack(out)[0] == 6


def test_a_copy_of_a_structs_bytes_does_not_hold_its_tensors(cpu):
    x = cpu.zeros(1)
    copied = Views.from_buffer_copy(Views(cpu.zeros(1), (None, x), 1))
    with pytest.raises(stoker.InvalidArgument, match="address of this process"):
        cpu.kernel(SOURCE, "spread")(copied, x)


def test_a_struct_in_the_other_byte_order_is_refused(cpu):
    class Swapped(ctypes.BigEndianStructure):
        _fields_ = Pair._fields_

    mix = cpu.kernel(SOURCE, "mix")
    for pair in Swapped(1, 2), np.ones(1, [("a", "f4"), ("b", ">f4", (1,))])[0]:
        with pytest.raises(stoker.InvalidArgument, match=r"argument 0 .*byte order"):
            mix(pair, 3, Mixed(), Mode.ADD, 7, cpu.zeros(7, "float64"))


def test_the_tuner_copies_a_structs_tensors_and_keys_it_by_its_contents(cpu):
    def tune(count):
        views = Views(cpu.tensor(np.ones(3, np.float32)), (None, to), count)
        return stoker.tune(
            cpu,
            SOURCE + "// WAY",
            "spread",
            space={"WAY": [1]},
            arguments=[views, np.ones(3, np.float32)],
            expected={1: np.ones(3, np.float32)},
        )

    to = cpu.zeros(3)
    assert [tune(count).cached for count in (3, 2, 3)] == [False, False, True]
    assert not np.from_dlpack(to).any()
