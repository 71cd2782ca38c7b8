"""Finds the global switches of the installed torch, and ways to flip each.

It searches in a different way from Stoker, so that it can find what Stoker overlooks. Stoker reads
getters and loaded modules. This reads torch's source files, and looks for what can be set.
"""

import functools
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import torch

PRECISIONS = ["ieee", "tf32", "bf16"]


def find():
    """Maps each switch to functions that each set it. At most one of them leaves it unchanged."""
    switches = {}
    for name in config_modules():
        module = importlib.import_module(name)
        for setting, entry in module._config.items():
            owner = functools.reduce(getattr, setting.split(".")[:-1], module)
            if not entry.alias:
                add_attribute(switches, f"{name}.{setting}", owner, setting.split(".")[-1])
    add_setters(switches, "torch", torch)
    add_back_end(switches, "torch.backends", torch.backends)
    for found in pkgutil.iter_modules(torch.backends.__path__, "torch.backends."):
        if found.name in map("torch.backends.{}".format, dir(torch.backends)):
            add_back_end(switches, found.name, importlib.import_module(found.name))
    return switches


def config_modules():
    root = Path(torch.__file__).parent
    for file in sorted(root.rglob("*config*.py")):
        parts = file.relative_to(root.parent).with_suffix("").parts
        if "testing" not in parts and re.search(
            r"^install_config_module\(", file.read_text(), re.M
        ):
            yield ".".join(parts)


def add_back_end(switches, path, owner):
    add_setters(switches, path, owner)
    names = {*dir(owner), *dir(type(owner)), *dir(getattr(owner, "m", None))}
    if inspect.isfunction(setter := type(owner).__setattr__):
        names |= set(re.findall(r'name == "(\w+)"', inspect.getsource(setter)))
    for name in sorted(name for name in names if name.islower() and name[0] != "_"):
        value = getattr(owner, name, None)
        if isinstance(value, bool | int | str):
            add_attribute(switches, f"{path}.{name}", owner, name)
        elif inspect.ismodule(value) or callable(value) or "cufft" in name:
            continue  # Reading cuFFT's plan cache would need a GPU.
        elif type(value).__module__.startswith("torch.backends"):
            add_back_end(switches, f"{path}.{name}", value)


def add_setters(switches, path, owner):
    for name in dir(owner):
        if re.match(r"(set|enable|allow|use)_", name) and callable(setter := getattr(owner, name)):
            switches[f"{path}.{name}()"] = [functools.partial(setter, v) for v in (False, True)]


def add_attribute(switches, path, owner, name):
    values = PRECISIONS if name == "fp32_precision" else [other_than(getattr(owner, name))]
    switches[path] = [functools.partial(setattr, owner, name, value) for value in values]


def other_than(value):
    if isinstance(value, bool) or value is None:
        return not value
    if isinstance(value, int | float):
        return value * 2 + 1 if abs(value) not in (1, float("inf")) else 3
    if isinstance(value, dict):
        return {**value, "other": {}}
    if isinstance(value, list | tuple | set):
        return type(value)([*value, "other"])
    return f"{value}other"
