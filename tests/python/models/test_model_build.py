import json

import networks
import pytest
import torch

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
        model(image[:, :9].clone(), row, scale=2)
    networks.check(model, batch=5)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += x
        return self.total * 2


@pytest.mark.full
def test_each_client_has_its_own_copy_of_the_buffers_that_a_model_writes(shared_stack, tmp_path):
    torch.export.save(torch.export.export(Counter(), (torch.ones(4),)), tmp_path / "count.pt2")
    shared_stack.cli("model", "build", "count.pt2", "-o", "built.pt2", cwd=tmp_path)
    first, second = (stoker.device("cpu").load_model(tmp_path / "built.pt2") for _ in range(2))
    calls = [model(torch.ones(4))[0].item() for model in (first, first, second, first)]
    assert calls == [2, 4, 2, 6]


@pytest.mark.full
def test_a_hugging_face_model_builds_as_it_is_with_a_dynamic_length(cpu, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    module = GPT2LMHeadModel(config).eval()
    length = {"input_ids": {1: torch.export.Dim("length", max=64)}}
    example = {"input_ids": torch.randint(50, (1, 8))}
    program = torch.export.export(module, (), example, dynamic_shapes=length)
    torch.export.save(program, tmp_path / "gpt2.pt2")
    tokens = torch.randint(50, (1, 21))
    result = cpu.load_model(tmp_path / "gpt2.pt2")(input_ids=tokens)
    torch.testing.assert_close(result["logits"], module(tokens).logits)
