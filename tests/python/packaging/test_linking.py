"""What the installed binaries link, and what they leave to be loaded at run time."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.private_stack import BIN

from stoker import _native

PLUGINS = Path(sys.prefix, "libexec/stoker")


@pytest.fixture(scope="module")
def needs():
    """By each binary's name, all that the loader would look for."""
    libraries = [Path(sys.prefix, "lib/libstoker.so"), Path(_native.__file__)]
    files = [*BIN.glob("stoker*"), *PLUGINS.rglob("*.so"), *libraries]
    listings = {file.name: subprocess.check_output(["ldd", file], text=True) for file in files}
    return {name: set(re.findall(r"\t(\S+)\.so\S* =>", text)) for name, text in listings.items()}


def test_only_the_runtime_of_models_links_libtorch(needs):
    linking = {name for name, found in needs.items() if re.search("torch|c10", " ".join(found))}
    assert linking == {"torch-runtime.so"}


def test_the_vulkan_back_end_links_neither_stoker_nor_the_loader(needs):
    assert {"libc"} <= needs["vulkan.so"] <= {"libc", "libm", "libgcc_s", "libstdc++"}
    assert not [name for name, found in needs.items() if "libvulkan" in found]
