"""The demo and its training script, on a small model."""

import re
import sys

import pytest
from support.private_stack import REPOSITORY
from tokenizers import Tokenizer, models, pre_tokenizers

DEMO = REPOSITORY / "examples" / "demo.py"


@pytest.fixture
def small_model(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    config = GPT2Config(
        vocab_size=256,
        n_positions=64,
        n_embd=32,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_run_resumes_from_a_kill_and_a_hang_bit_for_bit_and_a_new_node_runs_no_compiler(
    shared_stack, small_model, tmp_path
):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    output = shared_stack.run(
        sys.executable, DEMO, "--model", small_model, env={"TMPDIR": str(scratch)}
    ).stdout
    assert "All 16 losses equal the uninterrupted run's, bit for bit." in output
    assert re.search(r"compiler runs +[1-9]\d* +0\n", output)
    assert re.search(r"cause +signal +hang\n", output)
    assert re.search(r"state came from +memory +memory\n", output)
    noticing_the_hang = re.search(r"in noticing it +\S+ +(\S+)\n", output)[1]
    assert float(noticing_the_hang) >= 5
    assert not list(scratch.glob("stoker-demo-*"))
    for pid in re.findall(r"pid (\d+)", output):
        assert not is_running(pid)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(") ")[2][0] != "Z"
    except FileNotFoundError:
        return False


def test_an_unreadable_text_is_named_before_any_work(shared_stack, tmp_path):
    text = tmp_path / "notes é.txt"
    text.write_bytes("naïve".encode("utf-16"))
    result = shared_stack.run(sys.executable, DEMO, "--text", text, check=False)
    assert result.returncode == 2
    assert f"cannot read {text} as UTF-8 text" in result.stderr
