"""The check that the sources of one batch do not share a name that each means to keep private."""

import subprocess
import sys

import pytest
from support.private_stack import REPOSITORY


def check(folder, **files):
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text)
    command = [sys.executable, REPOSITORY / "scripts/private_names.py", folder / "a.cpp"]
    result = subprocess.run(command, check=False, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def private(code):
    return f"namespace {{\n{code}\n}}  // namespace\n"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("int twice(int n) { return 2 * n; }", "Result<long> twice(long n) { return n + n; }"),
        ("constexpr int twice = 2;", "const std::string twice{'2'};"),
        ("struct twice {};", "class twice final : public Base {};"),
    ],
)
def test_two_sources_may_not_keep_the_same_name(tmp_path, first, second):
    status, output = check(tmp_path, a_cpp=private(first), b_cpp=private(second))
    assert status == 1
    assert "b.cpp: twice means something else in a.cpp" in output


def test_a_private_function_may_not_take_over_a_neighbours_call(tmp_path):
    status, output = check(
        tmp_path,
        a_cpp=private("int twice(int n) { return 0; }"),
        b_cpp='#include "b.h"\nlong four() { return twice(2); }\n',
        b_h="long twice(long n);\n",
    )
    assert status == 1
    assert "a.cpp: twice means something else in b.cpp" in output


def test_members_comments_and_programs_do_not_clash(tmp_path):
    twice = private("int twice(int n) { return 2 * n; }")
    other = private("// twice(1)\nstruct Doubler {\n  int twice(int n);\n};")
    assert check(tmp_path, a_cpp=twice, b_cpp=other, main_cpp=twice + "int main() {}\n") == (0, "")
