"""Files that are too large or too deep, each given to a command with little memory."""

import hashlib
import struct

import pytest
from support.faults.memory_cap import MIB, refusal, run_capped, write_sparse_file

import stoker

KEY = "a" * 64
DOTTED = "a." * 255 + "a"


@pytest.mark.parametrize(
    ("name", "command", "limit"),
    [
        ("stoker.toml", ["stoker-cache", "--check-config"], "1 MiB"),
        ("allowed_keys", ["stoker", "keys", "ls"], "16 MiB"),
        ("identity", ["stoker", "keys", "show"], "1 KiB"),
    ],
    ids=["config", "allowed_keys", "identity"],
)
def test_a_huge_file_in_the_home_is_refused_unread(stack, name, command, limit):
    file = write_sparse_file(stack.home / name, 8 << 30)
    assert f"{file} is 8 GiB, over the limit of {limit}" in refusal(stack, *command)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a." * 100_000 + "b = 1", "a line has more than 256 dots"),
        ("a = " + "[" * 500_000, "maximum nested value depth of 256"),
        ("a = " + "{a = " * 100_000, "maximum nested value depth of 256"),
        ("a = " + f"[\n{{{DOTTED} = " * 127 + "1" + "}]" * 127, '"a" must be under one of'),
        ("".join(f"[{n}.{DOTTED}]\n" for n in range(2000)), 'unknown section "0"'),
    ],
    ids=["dots", "arrays", "tables", "dots within arrays", "half a million tables"],
)
def test_a_config_of_any_depth_gets_an_error(stack, text, expected):
    stack.configure(text)
    assert expected in refusal(stack, "stoker-cache", "--check-config")


def test_a_full_allow_list_is_read_and_takes_no_more(stack):
    file = stack.home / "allowed_keys"
    keys = "".join(f"{number:064x} node read,write\n" for number in range(20_000))
    file.write_text(keys.ljust(16 * MIB, "\n"))
    assert run_capped(stack, "stoker", "keys", "ls").stdout.count("node") == 20_000
    assert "its limit of 16 MiB" in refusal(stack, "stoker", "keys", "allow", KEY, "new", "read")
    assert file.stat().st_size == 16 * MIB


def test_an_endless_line_of_an_allow_list_is_named(stack):
    (stack.home / "allowed_keys").write_text(f"\n{KEY} node read {'a,' * 8_000_000}a")
    message = refusal(stack, "stoker", "keys", "ls")
    assert "allowed_keys:2: the line is over the limit of 64 KiB" in message


@pytest.mark.parametrize(
    ("pattern", "size", "expected"),
    [
        ("stoker.json", 8 << 30, "is 8 GiB, over the limit of 1 MiB"),
        ("*-0.json", 8 << 30, "is 8 GiB, over the limit of 1 GiB"),
        ("*-0.json", 1 << 30, "is 1 GiB, more than this process has memory for"),
        (".metadata", 8 << 30, "is 8 GiB, over the limit of 4 GiB"),
    ],
    ids=["manifest", "index", "index within its limit", "metadata"],
)
def test_a_huge_file_of_a_checkpoint_is_named(shared_stack, tmp_path, pattern, size, expected):
    with stoker.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, {"epoch": 0})
    (file,) = tmp_path.glob(f"step-0/{pattern}")
    write_sparse_file(file, size)
    assert f"{file} {expected}" in refusal(shared_stack, "stoker", "checkpoint", "verify", tmp_path)


def bundle_that_claims(size):
    """Its one chunk passes its digest, and says that it unpacks to `size` bytes."""
    header = b"STOKERCB" + struct.pack(">I", 1)
    chunk = struct.pack(">BQ", 1, size) + bytes(16)
    chain = hashlib.blake2b(header, digest_size=32).digest()
    chain = hashlib.blake2b(chain + chunk, digest_size=32).digest()
    return header + struct.pack(">I", len(chunk)) + chain + chunk


@pytest.mark.parametrize("size", [1 << 40, 1 << 30])
def test_a_bundle_that_claims_too_much_is_refused(capped_stack, tmp_path, size):
    expected = "is damaged in the chunk at byte 12"
    (tmp_path / "bundle").write_bytes(bundle_that_claims(size))
    assert expected in refusal(capped_stack, "stoker", "cache", "import", tmp_path / "bundle")
