"""However an installed package's code comes by a value, the key has that value or gives up."""

import importlib
import sys

import pytest
from support.compile.operator_package import install

from stoker._compile.reachable_code import ReachableCode

CONFIG_MODULE = """
import sys, torch.utils._config_module
two = 2
torch.utils._config_module.install_config_module(sys.modules[__name__])
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Installs and imports a module that defines `read`, beside the module `table`."""

    def load(source, table):
        files = {"fastops/__init__.py": "", "fastops/table.py": table}
        files["fastops/reader.py"] = f"from fastops import table\n{source}"
        monkeypatch.syspath_prepend(
            install(tmp_path, more={k: v.encode() for k, v in files.items()})
        )
        return importlib.import_module("fastops.reader")

    yield load
    for name in [each for each in sys.modules if each.partition(".")[0] == "fastops"]:
        del sys.modules[name]


def key_of(function):
    code = ReachableCode()
    code.add("read", function)
    return None if code.foreign_code or code.unknown else code.digest()


@pytest.mark.parametrize(
    "source",
    [
        "def read(): return getattr(table, 'two', 1)",
        "def read(): return getattr(table, 'TWO'.lower())",
        "def of(module): return module.two\ndef read(): return of(table)",
        "class Holder: module = table\ndef read(): return Holder.module.two",
    ],
)
def test_a_modules_value_is_in_the_key_however_it_is_read(load, source):
    reader = load(source, "two = 2")
    before = key_of(reader.read)
    assert before == key_of(reader.read) is not None
    reader.table.two = 3
    assert key_of(reader.read) not in (before, None)


@pytest.mark.parametrize(
    ("source", "table"),
    [
        ("def read(): return table.two", CONFIG_MODULE),
        (
            "def read(): return table.HOME",
            "import os\ndef __getattr__(name): return os.getenv(name)",
        ),
        ("from os import getenv as get\ndef read(): return get('HOME')", ""),
        ("import pathlib\ndef read(): return pathlib.Path('file').read_text()", ""),
        ("from time import time\ndef read(): return time()", ""),
        ("import functools\n@functools.cache\ndef read(): return {}\nread()", ""),
        ("from markupsafe import _speedups as c\ndef read(): return c._escape_inner('')", ""),
        ("from markupsafe._speedups import _escape_inner as f\ndef read(): return f('')", ""),
    ],
    ids=[
        "config module",
        "lazy attribute",
        "variable",
        "file",
        "clock",
        "cached result",
        "native module",
        "native function",
    ],
)
def test_code_that_reads_what_no_key_holds_has_no_key(load, source, table):
    assert key_of(load(source, table).read) is None
