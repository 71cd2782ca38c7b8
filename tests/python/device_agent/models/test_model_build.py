import json
from typing import NamedTuple

import pytest
import torch
from support.device import networks

import stoker


def test_a_program_is_built_once_and_loads_from_the_cache(cpu, program, package, shared_stack):
    builds = shared_stack.metrics("compile")["stoker_compile_builds_total"]
    assert "model/" in shared_stack.cli("cache", "ls").stdout
    networks.check(cpu.load_model(program))
    assert 0 < builds == shared_stack.metrics("compile")["stoker_compile_builds_total"]


@pytest.mark.full
def test_a_program_saved_under_another_name_is_the_same(program, package, shared_stack, tmp_path):
    exported = torch.export.load(program)
    for name in "one.pt2", "two.pt2":
        torch.export.save(exported, tmp_path / name)
        built = shared_stack.cli("model", "build", name, "-o", f"cpu-{name}", cwd=tmp_path)
    assert built.stdout == "cpu-two.pt2: from the cache\n"
    assert (tmp_path / "cpu-one.pt2").read_bytes() == (tmp_path / "cpu-two.pt2").read_bytes()


def test_a_build_does_not_replace_its_program_or_take_a_package(program, package, shared_stack):
    whole = program.read_bytes()
    for arguments, message in [
        ([program, "-o", program], "would replace it"),
        ([package, "-o", "unused.pt2"], "is a package already"),
        ([program, "--target", "vulkan", "-o", "unused.pt2"], '"cpu" or a GPU'),
    ]:
        refused = shared_stack.cli("model", "build", *arguments, check=False, cwd=program.parent)
        assert refused.returncode != 0 and message in refused.stderr
    assert program.read_bytes() == whole


@pytest.mark.full
def test_one_changed_weight_makes_another_package(cpu, package, shared_stack, tmp_path):
    other = networks.net()
    other.wide.bias[7] += 1
    torch.export.save(networks.export(other), tmp_path / "other.pt2")
    given = networks.inputs()
    result = cpu.load_model(tmp_path / "other.pt2")(*given, scale=2)
    torch.testing.assert_close(result, other(*given), rtol=1e-4, atol=1e-4)
    networks.check(cpu.load_model(package))


@pytest.mark.full
def test_a_package_that_aotinductor_made_by_itself_runs_and_is_checked(cpu, shared_stack, tmp_path):
    file = str(tmp_path / "stock.pt2")
    torch._inductor.aoti_compile_and_package(networks.export(networks.NET), package_path=file)
    found = json.loads(shared_stack.cli("model", "inspect", file, "--json").stdout)
    assert (found["torch"], found["shares_weights"]) == (None, False)
    model = cpu.load_model(file)
    image, row = networks.inputs()
    with pytest.raises(ValueError, match="dimension 1 must be 36"):
        model(image[:, :9].clone(), row, scale=None)
    with pytest.raises(ValueError, match="does not record the value that export fixed"):
        model(image, row, scale=3)
    for given in map(networks.inputs, (1, 5)):
        expected = networks.NET(*given)
        torch.testing.assert_close(model(*given, scale=None), expected, rtol=1e-4, atol=1e-4)


class Diagonal(torch.nn.Module):
    """The compiler, and not export, assumes that the example's shorter side is always shorter."""

    def forward(self, x):
        return x.diagonal() * 2


@pytest.mark.full
def test_sizes_that_the_compiler_assumed_away_are_refused(cpu, tmp_path):
    both = dict.fromkeys([0, 1], torch.export.Dim.AUTO)
    program = torch.export.export(Diagonal(), (torch.ones(8, 12),), dynamic_shapes=[both])
    assert not program._guards_code
    torch.export.save(program, tmp_path / "diagonal.pt2")
    model, wide = cpu.load_model(tmp_path / "diagonal.pt2"), torch.randn(3, 5)
    assert torch.equal(model(wide), Diagonal()(wide))
    with pytest.raises(stoker.InvalidArgument, match=r"x.size\(\)\[0\] <= x.size\(\)\[1\]"):
        model(torch.randn(5, 3))


class Counts(NamedTuple):
    up: torch.Tensor
    down: torch.Tensor
    flat: torch.Tensor


class Counter(torch.nn.Module):
    """Two buffers with the same bytes, as in a cache of keys and values, and an unread input."""

    def __init__(self):
        super().__init__()
        self.register_buffer("up", torch.zeros(1 << 19))
        self.register_buffer("down", torch.zeros(1 << 19))

    def forward(self, x, unread):
        self.up += x.sum()
        self.down -= x.sum() * 3
        return Counts(self.up[-1] * 2, self.down[-1] * 2, unread.flatten())


@pytest.fixture(scope="module")
def counter(shared_stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("counter")
    torch.utils._pytree._register_namedtuple(Counts, serialized_type_name="tests.Counts")
    shapes = [{0: torch.export.Dim("batch", max=16)}] * 2
    program = torch.export.export(
        Counter(), (torch.ones(4), torch.ones(4, 3)), dynamic_shapes=shapes
    )
    torch.export.save(program, folder / "count.pt2")
    shared_stack.cli("model", "build", "count.pt2", "-o", "built.pt2", cwd=folder)
    return folder / "built.pt2"


@pytest.mark.full
def test_each_buffer_that_a_model_writes_is_its_own(cpu, counter):
    first, second = (cpu.load_model(counter) for _ in range(2))
    other = stoker.device("cpu").load_model(counter)
    for model, count in (first, 1), (first, 2), (second, 1), (other, 1), (first, 3):
        up, down, _ = model(torch.ones(2), torch.ones(2, 3))
        assert (up.item(), down.item()) == (4 * count, -12 * count)


@pytest.mark.full
def test_an_input_that_no_kernel_reads_must_agree_with_the_others(cpu, counter):
    model = cpu.load_model(counter)
    unread = torch.randn(5, 3)
    assert torch.equal(model(torch.ones(5), unread)[2], unread.flatten())
    with pytest.raises(stoker.InvalidArgument, match="to agree with the other sizes"):
        model(torch.ones(16), unread)


@pytest.mark.full
def test_a_hugging_face_model_builds_as_it_is_with_a_dynamic_length(cpu, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    module = GPT2LMHeadModel(config).eval()
    length = {"input_ids": {1: torch.export.Dim("length", max=64)}}
    example = {"input_ids": torch.randint(50, (1, 8))}
    program = torch.export.export(module, (), example, dynamic_shapes=length)
    torch.export.save(program, tmp_path / "gpt2.pt2")
    model = cpu.load_model(tmp_path / "gpt2.pt2")
    for tokens in torch.randint(50, (1, 21)), torch.randint(50, (1, 1)):
        torch.testing.assert_close(model(input_ids=tokens)["logits"], module(tokens).logits)


class OddlyNamed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("stoker: count", torch.ones(2))

    def forward(self, x):
        return x + self.get_buffer("stoker: count")


def test_a_failed_build_gives_its_whole_cause_and_none_of_the_progress(cpu, tmp_path):
    """The cause here contains the prefix that the command puts before its own errors."""
    with torch._subclasses.FakeTensorMode():
        program = torch.export.export(OddlyNamed(), (torch.ones(2),))
    torch.export.save(program, tmp_path / "fake.pt2")
    with pytest.raises(stoker.CompileError) as failure:
        cpu.load_model(tmp_path / "fake.pt2")
    assert "its build failed: it holds no values for stoker: count," in str(failure.value)
    assert "Looking in the cache" not in str(failure.value)
