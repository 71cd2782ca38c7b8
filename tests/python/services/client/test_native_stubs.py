"""The hand-written stubs in python/stoker/_native describe the module that was compiled."""

import shutil
import sys

import pytest
from support.private_stack import REPOSITORY
from support.programs import PROGRAMS


@pytest.fixture
def stubs(tmp_path):
    """A copy in an otherwise empty package, or mypy would spend a minute on reading PyTorch."""
    copy = shutil.copytree(REPOSITORY / "python/stoker/_native", tmp_path / "stoker/_native")
    (tmp_path / "stoker/__init__.pyi").touch()
    (tmp_path / "mypy.ini").write_text("[mypy]\nignore_missing_imports = True\n")
    return copy


def stubtest(stack, folder):
    command = [sys.executable, PROGRAMS / "native_stubtest.py", "--mypy-config-file=mypy.ini"]
    return stack.run(*command, "--concise", env={"MYPYPATH": str(folder)}, cwd=folder, check=False)


def test_the_stubs_match_the_module(shared_stack, stubs, tmp_path):
    result = stubtest(shared_stack, tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_kind_of_mistake_in_a_stub_is_found(shared_stack, stubs, tmp_path):
    mistakes = [
        ("def zero(self)", "def clear(self)"),
        ("def elapsed_since(self, start: Event)", "def elapsed_since(self, begin: Event)"),
        ("byte_offset: int = 0", "byte_offset: int = 1"),
        ("def unpublish(self, name: str, /)", "def unpublish(self, name: str, other: str, /)"),
        ("    @property\n    def nbytes", "    def nbytes"),
    ]
    text = (stubs / "device.pyi").read_text()
    for right, wrong in mistakes:
        assert right in text
        text = text.replace(right, wrong)
    (stubs / "device.pyi").write_text(text)

    result = stubtest(shared_stack, tmp_path)
    assert result.returncode == 1
    named = {line.split()[0] for line in result.stdout.splitlines()}
    wrong = (
        "Tensor.zero Tensor.clear Event.elapsed_since Tensor.view Device.unpublish Tensor.nbytes"
    )
    assert named >= {f"stoker._native.device.{name}" for name in wrong.split()}, result.stdout
