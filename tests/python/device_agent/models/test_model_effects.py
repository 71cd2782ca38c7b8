"""What a model writes, and what export assumed of its inputs: as in eager, or refused."""

import json

import numpy
import pytest
import torch
from support.device import networks

import stoker
from stoker._model import conditions


class Stateful(torch.nn.Module):
    """Counters of one element and of none, a write to an input, and two assumptions on sizes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.ones(1))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, scale, doubled, rows):
        self.calls.add_(1)
        self.steps += 2
        self.total.add_(rows.view(-1, 4)[0])
        doubled.mul_(2)
        sign = 1 if rows.shape[0] > doubled.shape[0] else -1
        return rows * self.calls * sign * scale + self.steps, self.total


def inputs(doubled=5, rows=16):
    return 3, torch.arange(float(doubled)), torch.arange(float(rows))


def export(module, example):
    auto = {0: torch.export.Dim.AUTO}
    shapes = [auto if torch.is_tensor(each) else None for each in example]
    return torch.export.export(module, example, dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def stateful(shared_stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stateful")
    torch.export.save(export(Stateful(), inputs()), folder / "program.pt2")
    shared_stack.cli("model", "build", "program.pt2", "-o", "built.pt2", cwd=folder)
    return folder / "built.pt2"


def test_counters_advance_and_inputs_are_written_as_in_eager(cpu, stateful):
    model, eager = cpu.load_model(stateful), Stateful()
    results, expected = [], []
    for sizes in (5, 16), (3, 8), (11, 12):
        given, copies = inputs(*sizes), inputs(*sizes)
        results.append([*model(*given), given[1]])
        expected.append([*map(torch.clone, eager(*copies)), copies[1]])
    torch.testing.assert_close(results, expected)


def test_every_kind_of_input_shows_the_write(cpu, stateful):
    model = cpu.load_model(stateful)
    array, own, whole = numpy.ones(5, "float32"), cpu.tensor(torch.ones(5)), torch.ones(7)
    for doubled in array, own, whole[1:6]:
        model(3, doubled, torch.ones(8))
    assert array.tolist() == torch.from_dlpack(own).tolist() == [2] * 5
    assert whole.tolist() == [1, 2, 2, 2, 2, 2, 1]


def test_a_write_that_could_not_be_as_in_eager_is_refused(cpu, stateful):
    model, rows = cpu.load_model(stateful), torch.ones(8)
    for doubled, why in [
        (numpy.frombuffer(bytes(20), "float32"), "is read-only"),
        (torch.ones(5, requires_grad=True) * 1, "needs a gradient"),
        (rows[2:7], "shares memory with input rows"),
    ]:
        with pytest.raises(stoker.InvalidArgument, match=f"writes to input doubled, which {why}"):
            model(3, doubled, rows)


def test_autograd_notices_the_write(cpu, stateful):
    doubled = torch.ones(5)
    loss = (torch.ones(5, requires_grad=True) * doubled).sum()
    cpu.load_model(stateful)(3, doubled, torch.ones(8))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("sizes", "condition"),
    [((9, 8), r"rows.size\(\)\[0\] > doubled.size\(\)\[0\]"), ((5, 14), "% 4")],
)
def test_sizes_that_export_assumed_away_are_refused(cpu, stateful, sizes, condition):
    with pytest.raises(stoker.InvalidArgument, match=f"exported for inputs where .*{condition}"):
        cpu.load_model(stateful)(*inputs(*sizes))


def with_notes(package, folder, **fields):
    change = networks.with_fields(**fields)
    return networks.rewritten(package, folder / "edited.pt2", "stoker.json", change)


@pytest.mark.parametrize(
    "guard",
    [
        "{rows} // 3 - {doubled} % 3 == 2",
        "not ({rows} / 8 >= 2 or -{doubled} < -4) and {doubled} != 2",
        "math.trunc(({doubled} - 5) / 2) * torch.sym_float({rows}) <= math.ceil(-{doubled} / 4)",
        "max(1, abs({doubled} - 4)) ** 2 + math.floor({rows} * 0.3) > min({doubled}, 4) + 1",
    ],
)
def test_a_condition_means_what_it_does_in_python(cpu, stateful, tmp_path, guard):
    program = export(Stateful(), inputs())
    names = {name: f"L['{name}'].size()[0]" for name in ("doubled", "rows")}
    program._guards_code = [guard.format(**names)]
    edited = with_notes(stateful, tmp_path, conditions=conditions.assumed_by_export(program))
    model, eager, outcomes = cpu.load_model(edited), program.module(), set()
    for sizes in [(doubled, rows) for doubled in range(2, 8) for rows in (8, 12, 16)]:
        outcomes.add(accepted := accepts(eager, sizes, AssertionError))
        assert accepts(model, sizes, stoker.InvalidArgument) == accepted, sizes
    assert outcomes == {True, False}


def accepts(model, sizes, refusal):
    try:
        model(*inputs(*sizes))
    except refusal:
        return False
    return True


def test_a_condition_of_an_unknown_kind_stops_the_build():
    program = export(Stateful(), inputs())
    program._guards_code = ["math.sqrt(L['rows'].size()[0]) > 2"]
    with pytest.raises(stoker.Unsupported, match="which Stoker cannot check"):
        conditions.assumed_by_export(program)


@pytest.mark.parametrize("steps", [[], [1, "+"], [1, 2], [[2, 0]], [[0, 1]], [1, 2, "^"], [None]])
def test_a_damaged_condition_is_corrupt(cpu, stateful, tmp_path, steps):
    with pytest.raises(stoker.Corrupt):
        cpu.load_model(with_notes(stateful, tmp_path, conditions=[{"text": "", "steps": steps}]))


def test_a_package_that_does_not_say_what_it_writes_never_loses_a_write(cpu, stateful, tmp_path):
    def forget_writes(data):
        notes = json.loads(data)
        for argument in notes["arguments"]:
            argument.pop("written", None)
        return json.dumps(notes)

    older = networks.rewritten(stateful, tmp_path / "older.pt2", "stoker.json", forget_writes)
    model = cpu.load_model(older)
    with pytest.raises(stoker.InvalidArgument, match="wrote to a copy of input doubled"):
        model(*inputs())
    own = cpu.tensor(torch.ones(5))
    model(3, own, torch.ones(8))
    assert torch.from_dlpack(own).tolist() == [2] * 5


@pytest.mark.parametrize(
    ("known", "unknown"),
    [
        (b"_size[0] < 2)", b"_size[0] % 2)"),
        (b"_size[0] < 2)", b"_size[0] < 2 || other)"),
        (b"if (1 != ", b"if (s0 != "),
        (b', {1L, }, "input"', b', {std::max(1L, s0), }, "input"'),
        (b', {1L, }, "input"', b', {1L, }, 16, "input"'),
    ],
)
def test_a_check_that_the_reader_does_not_know_is_not_skipped(
    cpu, stateful, tmp_path, known, unknown
):
    def change(code):
        assert known in code
        return code.replace(known, unknown)

    edited = networks.rewritten(stateful, tmp_path / "edited.pt2", "wrapper.cpp", change)
    with pytest.raises(stoker.Corrupt, match="of an unknown kind"):
        cpu.load_model(edited)
