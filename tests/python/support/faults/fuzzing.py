"""Ways to damage a valid document, for Hypothesis to choose from."""

import copy
import json
import pickle
import pickletools

import hypothesis
import pytest
from hypothesis import strategies as st

# Damaged documents name the function and the class below, which record here that they were called.
# A loader must never call them, so this list must stay empty.
CALLS = []


def record_call(*arguments):
    CALLS.append(arguments)


class RecordsConstruction(dict):
    def __new__(cls, *arguments):
        record_call(cls)
        return super().__new__(cls)


class CallsOnUnpickling:
    def __reduce__(self):
        return record_call, ("unpickled",)


EXAMPLES = [100, pytest.param(3000, marks=pytest.mark.full)]


def fuzz(examples, strategy, check):
    """Calls `check` with `examples` values of the strategy, which are the same at every run."""

    @hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],
    )
    @hypothesis.given(strategy)
    def run(value):
        check(value)
        assert not CALLS

    run()


_SCALARS = st.sampled_from(
    [
        *(None, True, False, -1, 0, 1, 2, 3, 7, 2**31, 2**45, 2**64, 0.5, float("nan")),
        *("", ".", "..", "../x", "/", "\0", "\ud800", "x" * 5000, "meta", "cuda:9", "qint8"),
        *(
            f"{__name__}:record_call",
            f"{__name__}:RecordsConstruction",
            "builtins:eval",
            "builtins:object",
        ),
    ]
)
_VALUES = st.recursive(
    _SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


def _places(value):
    """Every container in `value`, with each of its keys."""
    if isinstance(value, list | dict):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@st.composite
def _edited_json(draw, text):
    document, choose = json.loads(text), draw(st.randoms(use_true_random=True))
    for _ in range(choose.choice([1, 1, 1, 2, 3])):
        if not (places := list(_places(document))):
            break
        holder, key = choose.choice(places)
        alike = [h[k] for h, k in places if type(h[k]) is type(holder[key])]
        match choose.randrange(5):
            case 0:
                del holder[key]
            case 1:
                holder[key] = draw(_VALUES)
            case 2 if isinstance(holder, dict):
                holder[str(draw(_SCALARS))] = holder.pop(key)
            case _:
                holder[key] = copy.deepcopy(choose.choice(alike))
    return json.dumps(document).encode()


@st.composite
def _edited_bytes(draw, data):
    choose = draw(st.randoms(use_true_random=True))
    at = choose.randrange(len(data))
    return data[:at] + draw(st.binary(max_size=4)) + data[at + choose.choice([0, 1, 1, 4, 9999]) :]


def damaged_json(text):
    edited = _edited_json(text)
    deep = st.sampled_from([b"[" * 100_000, b'{"version":1,"files":' + b"9" * 10_000 + b"}"])
    return st.integers(0, 19).flatmap(lambda n: edited if n < 17 else _edited_bytes(text) | deep)


def _fragment(value):
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


@st.composite
def _edited_pickle(draw, data):
    """Puts another value, or a call, in place of one instruction or before it."""
    choose = draw(st.randoms(use_true_random=True))
    operations = [(op, at) for op, _, at in pickletools.genops(data)]
    ends = [at for _, at in operations[1:]] + [len(data)]
    pieces = [(op, data[at:end]) for (op, at), end in zip(operations, ends, strict=True)]
    pieces = [(op, piece) for op, piece in pieces if op.name != "FRAME"]
    pushes = [at for at, (op, _) in enumerate(pieces) if op.stack_after and not op.stack_before]
    at = choose.choice(pushes)
    new = choose.choice(
        [
            _fragment(draw(_SCALARS)),
            _fragment(choose.choice([0, 1, 2, 3, 5])),
            pieces[choose.choice(pushes)][1],
            pieces[choose.choice(pushes)][1],
            _fragment(CallsOnUnpickling()) + pickle.POP + pieces[at][1],
            pieces[at][1] + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f",
            pickle.BYTEARRAY8 + (1 << 40).to_bytes(8, "little"),
        ]
    )
    return b"".join(new if place == at else piece for place, (_, piece) in enumerate(pieces))


def damaged_pickle(data):
    return _edited_pickle(data) | _edited_bytes(data)
