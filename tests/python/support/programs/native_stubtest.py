"""Runs `mypy.stubtest` on `stoker._native`, with this script's arguments.

`inspect` cannot read the signature of a nanobind function, so stubtest would check only that each
name exists. It is therefore shown a mirror of the module: plain Python classes and functions with
the members and the signatures that nanobind records.
"""

import enum
import re
import string
import sys
import types

import mypy.stubtest

import stoker._native


def mirror_function(function):
    ((header, _, defaults),) = function.__nb_signature__
    # nanobind calls unnamed parameters arg0, arg1 and so on. They can only be passed by position,
    # so a stub may name them freely, which stubtest allows if the real name is a single letter.
    header = re.sub(r"\barg(\d*)(?=:)", lambda arg: string.ascii_letters[int(arg[1] or 0)], header)
    # nanobind writes the default value with index N as \N, or as \=N if it has a text of its own.
    header = re.sub(r"\\=?(\d+)", r"defaults[\1]", header)
    namespace = {"defaults": defaults}
    exec(f"from __future__ import annotations\n{header}: ...", namespace)
    return namespace[function.__name__]


def mirror_class(cls):
    members = {}
    for name, member in vars(cls).items():
        if name == "__new__":
            continue  # nanobind gives `__init__` the same parameters, and the stubs declare that.
        if type(member).__name__ == "nb_func":
            members[name] = staticmethod(mirror_function(member))
        elif type(member).__name__ == "nb_method":
            members[name] = mirror_function(member)
        elif not name.startswith("__"):
            members[name] = member
    return type(cls.__name__, (), members | {"__module__": cls.__module__})


def mirror_module(module):
    """Replaces the members of the module, and of its submodules, with their mirrors."""
    for name, member in list(vars(module).items()):
        if isinstance(member, types.ModuleType):
            mirror_module(member)
        elif isinstance(member, enum.EnumMeta):
            values = {each.name: each.value for each in member}
            setattr(module, name, enum.Enum(name, values, module=module.__name__))
        elif isinstance(member, type):
            setattr(module, name, mirror_class(member))
        elif type(member).__name__ == "nb_func":
            function = mirror_function(member)
            function.__module__ = module.__name__
            setattr(module, name, function)


if __name__ == "__main__":
    mirror_module(stoker._native)
    sys.argv.append("stoker._native")
    sys.exit(mypy.stubtest.main())
