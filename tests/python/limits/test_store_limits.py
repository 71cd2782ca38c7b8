"""An object store that answers too much, to a command with little memory."""

import itertools

import pytest
from support.faults.memory_cap import MIB, refusal, write_sparse_file
from support.stores.scripted_store import listing

LS = ["stoker", "checkpoint", "ls", "s3://bucket/run"]


@pytest.mark.parametrize("name", ["config", "credentials"])
def test_a_huge_aws_file_is_refused_unread(shared_stack, store, tmp_path, name):
    file = write_sparse_file(tmp_path / name, 8 << 30)
    assert f"{file} is 8 GiB, over the limit of 1 MiB" in refusal(shared_stack, *LS)
    assert store.signature is None


def test_a_long_url_is_refused(shared_stack, store):
    assert "at most 1024 bytes" in refusal(shared_stack, *LS[:-1], "s3://bucket/" + "a" * 1025)


def test_a_huge_reply_is_cut_off(shared_stack, store):
    store.list = lambda: (200, bytes(300 * MIB))
    assert "the reply is over the limit of 16 MiB" in refusal(shared_stack, *LS)


def test_a_reply_nested_a_million_deep_is_no_listing(shared_stack, store):
    store.list = lambda: (200, b"<a>" * 1_000_000 + b"</a>" * 1_000_000)
    assert "is the endpoint an S3 store?" in refusal(shared_stack, *LS)


@pytest.mark.parametrize("names", [pytest.param(0, marks=pytest.mark.full), 10_000])
def test_an_endless_listing_ends(shared_stack, store, names):
    pages = itertools.cycle([listing(["run/" + "a" * 1000] * names, token) for token in "AB"])
    store.list = lambda: next(pages)
    assert "the limit of 10000 pages or 128 MiB of names" in refusal(shared_stack, *LS)
