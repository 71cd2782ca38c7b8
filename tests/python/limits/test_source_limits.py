"""Sources past what the pool takes go to the real compiler, whose answer stands."""

import pytest
from support.faults.memory_cap import MIB, refusal, run_capped, write_sparse_file


def why_not_cached(stack, folder):
    result = run_capped(stack, "stoker-c++", "--stoker-key", "-c", "k.cpp", cwd=folder, check=False)
    return result.stdout + result.stderr


@pytest.mark.parametrize("huge", ["k.cpp", "table.h"])
def test_a_huge_input_is_left_unread(capped_stack, tmp_path, huge):
    (tmp_path / "k.cpp").write_text('#include "table.h"\n')
    write_sparse_file(tmp_path / huge, 8 << 30)
    assert f"{huge} is 8 GiB, over the limit of 48 MiB" in why_not_cached(capped_stack, tmp_path)


@pytest.mark.full
def test_a_source_over_the_limit_is_still_built(capped_stack, tmp_path):
    (tmp_path / "k.cpp").write_text("int built;" + " " * (48 * MIB))
    result = run_capped(capped_stack, "stoker", "build", "k.cpp", "-o", "k.so", cwd=tmp_path)
    assert "not cached" in result.stdout
    assert b"built\0" in (tmp_path / "k.so").read_bytes()


def test_a_header_that_includes_itself_gets_the_compilers_error(capped_stack, tmp_path):
    (tmp_path / "k.cpp").write_text('#include "loop.h"\n')
    (tmp_path / "loop.h").write_text('#include "loop.h"\n')
    message = refusal(capped_stack, "stoker", "build", "k.cpp", "-o", "k.so", cwd=tmp_path)
    assert "loop.h:1" in message
    assert "exceeds maximum of 200" in message


@pytest.mark.full
def test_includes_that_branch_without_end_are_not_followed(capped_stack, tmp_path):
    for name in "ab":
        (tmp_path / name).symlink_to(".")
    (tmp_path / "k.cpp").write_text('#include "h.h"\n')
    (tmp_path / "h.h").write_text('#if 0\n#include "a/h.h"\n#include "b/h.h"\n#endif\n')
    assert "more than 50000 files" in why_not_cached(capped_stack, tmp_path)
