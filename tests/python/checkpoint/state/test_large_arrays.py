"""Large NumPy arrays and byte strings cost what tensors do, and come back as pickles would."""

import collections
import dataclasses
import functools
import pickle
import random
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoint.exactness import assert_same, flip_byte_of, round_trip
from support.checkpoint.jobs import run_job

import stoker

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

LARGE = 256 << 10
STOCK_READER = """
import pickle, sys
sys.modules["stoker"] = None
import torch.distributed.checkpoint as dcp

with open(sys.argv[2], "rb") as file:
    state = pickle.load(file)
dcp.load(state, checkpoint_id=sys.argv[1])
# A pickle would change the byte order of an array.
for key, value in state.items():
    if hasattr(value, "dtype"):
        state[key] = type(value), value.dtype.str, value.shape, value.tobytes()
with open(sys.argv[2], "wb") as file:
    pickle.dump(state, file)
"""


@dataclasses.dataclass
class Replay:
    frames: np.ndarray
    first: list
    second: list


class Tagged(np.ndarray):
    pass


class Holder:
    def __init__(self, array):
        self.array = array

    def state_dict(self):
        return {"array": self.array}

    def load_state_dict(self, state):
        self.before, self.array = self.array.copy(), state["array"]


def array_of(dtype, seed, shape=(3, LARGE // 2)):
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return np.frombuffer(bytearray(random.Random(seed).randbytes(size)), dtype).reshape(shape)


def buffers(seed):
    dtypes = ("u1", "<f2", ">f4", ">i8", "<c16", "<M8[ns]", "S3", "V12", np.longdouble)
    packed = array_of([("a", "u1"), ("b", "<f4")], seed)
    return {str(dtype): array_of(dtype, seed) for dtype in dtypes} | {
        "text": np.full(LARGE, f"é{seed}"),
        "columns": np.asfortranarray(array_of("<f4", seed)),
        "strided": array_of("<f8", seed)[:, ::2],
        "reversed": array_of("<i2", seed)[::-1],
        "unaligned": packed["b"],
        "broadcast": np.broadcast_to(np.int64(seed), (LARGE,)),
        "bytes": random.Random(seed).randbytes(LARGE),
        "bytearray": bytearray(random.Random(seed).randbytes(LARGE + 1)),
    }


def peak_bytes(action):
    """The most memory that Python and NumPy allocate during `action`."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("has_template", [False, True])
def test_every_kind_keeps_its_type_dtype_and_bytes(tmp_path, has_template):
    held = buffers(2) if has_template else {}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        restored = round_trip(tmp_path, buffers(1), dict(held))
    assert_same(restored, buffers(1))
    assert restored["columns"].flags.f_contiguous
    assert all(value.flags.writeable for value in restored.values() if type(value) is np.ndarray)
    replaced = {key for key in held if restored[key] is not held[key]}
    assert replaced == ({"broadcast", "bytes"} if has_template else set())
    assert all(np.array_equal(held[key], buffers(2)[key]) for key in replaced)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a: a,
        lambda a: [a],
        lambda a: Replay(a, [np.random.default_rng(1)], [np.random.default_rng(2)]),
        lambda a: collections.deque([(a,)]),
    ],
    ids=["alone", "list", "object", "deque"],
)
def test_an_array_is_saved_and_restored_without_a_copy(tmp_path, wrap):
    array = np.ones(16 << 20, np.uint8)
    state = {"value": wrap(array), "bytes": None}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, state).wait()
        state["bytes"] = bytes(array)
        assert peak_bytes(lambda: checkpoints.save(1, state).wait()) < array.nbytes / 4
        array[:] = 0
        assert peak_bytes(lambda: checkpoints.restore(state)) < len(state["bytes"]) * 1.25
    assert array.all()
    assert state["bytes"] == bytes(array)


def test_stock_dcp_and_stokers_reader_load_the_same_values(tmp_path, shared_stack):
    saved = buffers(1)
    saved["same bytes"] = saved[">f4"].view("<i4")
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, saved)
    file = tmp_path / "state.pickle"
    file.write_bytes(pickle.dumps(buffers(2) | {"same bytes": None}))
    command = sys.executable, "-c", STOCK_READER, tmp_path / "step-0", file
    shared_stack.run(*command, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert pickle.loads(file.read_bytes()) == {
        key: (np.ndarray, v.dtype.str, v.shape, v.tobytes()) if type(v) is np.ndarray else v
        for key, v in saved.items()
    }

    state = {key: buffers(2)[key] for key in (">f4", "columns", "bytes", "bytearray")}
    dcp.load(state, storage_reader=stoker.dcp.StorageReader(tmp_path / "step-0"))
    assert_same(state, {key: saved[key] for key in state})


def test_what_only_a_pickle_describes_is_still_pickled(tmp_path):
    def build(seed):
        return {
            "subclass": array_of("u1", seed).view(Tagged),
            "structured": array_of([("a", "u1"), ("b", "<f4")], seed),
            "masked": np.ma.masked_less(array_of("u1", seed), 100),
        }

    restored = round_trip(tmp_path, build(1), build(2), weights_only=False)
    assert_same(restored, build(1))


def test_an_array_of_another_shape_or_dtype_is_replaced(tmp_path):
    saved = {key: array_of("<f4", 1) for key in ("shape", "order", "small")}
    held = {"shape": array_of("<f4", 2).T.copy(), "order": array_of(">f4", 2), "small": np.zeros(1)}
    assert_same(round_trip(tmp_path, saved, dict(held)), saved)
    assert_same(held["order"], array_of(">f4", 2))


def test_what_was_one_object_stays_one_and_two_stay_two(tmp_path):
    array, log = array_of("u1", 1), [1]
    saved = {
        "a": array,
        "b": [array],
        "c": array_of("u1", 2),
        "object": Replay(array + 1, [log], [log]),
    }
    held = dict.fromkeys("ac", array_of("u1", 3))
    restored = round_trip(tmp_path, saved, held | {"b": None, "object": None}, weights_only=False)
    assert_same({key: restored[key] for key in saved}, saved)
    assert restored["b"][0] is restored["a"]
    assert restored["object"].first[0] is restored["object"].second[0]


def test_what_an_objects_parts_share_through_their_pickles_stays_one(tmp_path):
    rng, array, log = np.random.default_rng(1), array_of("u1", 1), []
    pair = (log,)
    saved = {
        "bits": Replay(array + 1, [rng], [rng.bit_generator]),
        "method": Replay(array + 2, log, [log.append]),
        "argument": Replay(array, [functools.partial(print, array)], []),
        "tuple": Replay(array + 3, [pair], [pair]),
    }
    found = round_trip(tmp_path, saved, {}, weights_only=False)
    assert found["bits"].first[0].bit_generator is found["bits"].second[0]
    assert found["method"].second[0].__self__ is found["method"].first
    assert found["argument"].first[0].args[0] is found["argument"].frames
    assert found["tuple"].first[0][0] is found["tuple"].second[0][0]


def test_an_array_that_the_run_replaced_is_left_alone(tmp_path):
    for _ in range(2):
        start = array_of("u1", 1)
        state = {"x": start}
        with stoker.Checkpointer(tmp_path) as checkpoints:
            if checkpoints.restore(state) is None:
                state["x"] = start + 1
                checkpoints.save(0, state)
    assert_same([start, state["x"]], [array_of("u1", 1), array_of("u1", 1) + 1])


def test_loading_code_gets_a_copy(tmp_path):
    holder = round_trip(
        tmp_path, {"h": Holder(array_of("u1", 1))}, {"h": Holder(array_of("u1", 2))}
    )
    assert_same([holder["h"].before, holder["h"].array], [array_of("u1", 2), array_of("u1", 1)])


def test_a_bytearray_can_be_resized_after_a_save_and_a_restore(tmp_path):
    state = {"data": bytearray(LARGE)}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for step in range(2):
            checkpoints.save(step, state).wait()
            state["data"].append(1)
        for _ in range(2):
            checkpoints.restore(state)
            state["data"].append(2)
            del state["data"][-1]
    assert state["data"] == bytes(LARGE) + b"\1"


def test_damage_is_found_before_a_partial_restore_writes(tmp_path):
    round_trip(tmp_path, {"array": array_of("u1", 1)}, {})
    flip_byte_of(tmp_path / "step-0", torch.from_numpy(array_of("u1", 1)))
    state = {"array": array_of("u1", 2)}
    with stoker.Checkpointer(tmp_path) as checkpoints, pytest.raises(stoker.Corrupt, match="array"):
        checkpoints.restore(state, partial=True)
    assert_same(state["array"], array_of("u1", 2))


def test_an_array_is_neither_exported_nor_searched_for_nans(tmp_path, shared_stack):
    state = {"w": torch.ones(2), "scores": np.zeros(LARGE)}
    with warnings.catch_warnings(record=True) as caught, stoker.Checkpointer(tmp_path) as saver:
        for step in range(3):
            saver.save(step, state).wait()
            state["scores"][:] = np.nan
    assert not [each for each in caught if "NaN" in str(each.message)]
    shared_stack.cli("checkpoint", "export", tmp_path, "-o", tmp_path / "out.safetensors")
    assert b"scores" not in (tmp_path / "out.safetensors").read_bytes()


def test_unchanged_bytes_under_another_dtype_are_not_shared_with_the_old_record(tmp_path):
    array = array_of("<f4", 1, (4 << 20,))
    with stoker.Checkpointer(tmp_path) as checkpoints:
        for step, value in enumerate([array, array, array, array.view(">u4")]):
            checkpoints.save(step, {"array": value}).wait()
    assert any(file.stat().st_nlink > 1 for file in (tmp_path / "step-2").iterdir())
    for step, expected in ((2, array), (3, array.view(">u4"))):
        dcp.load(state := {"array": None}, checkpoint_id=tmp_path / f"step-{step}")
        assert_same(state["array"], expected)


def test_a_modules_extra_state_may_be_an_array(tmp_path):
    class Table(torch.nn.Linear):
        def get_extra_state(self):
            return self.table

        def set_extra_state(self, state):
            self.table = state

    saved, held = Table(1, 1), Table(1, 1)
    saved.table, held.table = array_of("<f4", 1), None
    assert_same(round_trip(tmp_path, {"model": saved}, {"model": held})["model"].table, saved.table)


def state_of_rank(rank):
    """One rank's array is too small to be a tensor."""
    mixed = np.zeros(LARGE * rank)
    return {"equal": array_of("<f4", 1), "own": array_of("<f4", rank), "mixed": mixed}


def save_and_restore_on_ranks(rank, directory):
    assert_same(round_trip(directory, state_of_rank(rank), {}), state_of_rank(rank))


def test_each_rank_gets_its_own_array_and_a_smaller_job_those_that_were_equal(tmp_path):
    run_job(2, save_and_restore_on_ranks, tmp_path)
    state = {key: np.ones(1) for key in state_of_rank(0)}
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.restore(state, per_rank="skip")
    assert checkpoints.missing == ["own", "mixed"]
    assert_same(state["equal"], array_of("<f4", 1))
