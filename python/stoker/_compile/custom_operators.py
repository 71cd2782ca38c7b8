"""Describes all that tracing would run of a graph's custom operators.

That is whatever is registered for them: kernels, fakes, gradients, decompositions and sharding
rules. Those may call other operators, whose registrations then count too.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from stoker._compile import code_identity
from stoker._compile.foreign_patches import ForeignPatch
from stoker._compile.reachable_code import ReachableCode
from stoker._patches.graphs import operator_kernels

# Tracing runs a kernel under one of these keys only to fold a constant.
_DEVICE_KEY = re.compile(r"CPU|CUDA|XPU|MPS|MTIA|PrivateUse1")
# The dispatcher says where each registration was made. For Python it gives a placeholder or a file.
# A line starts with the kernel's key, or with "debug" for the schema.
_REGISTERED_AT = re.compile(r"^(\w+).*?registered at (.+?):\d+", re.MULTILINE)
_PYTHON_PLACE = re.compile(r"/dev/null|.*\.py|<.*>")


def describe(
    names: Iterable[str],
    patches: Sequence[ForeignPatch],
    decompositions: Mapping[Any, object] | None,
) -> ReachableCode:
    """`patches` are all the foreign code in the compiler's tables, for whichever operator."""
    code = ReachableCode()
    code.operators.update(names)
    try:
        _add_all_reached(code, patches, decompositions)
    except Exception as error:  # Foreign code may refuse any question, in any way.
        code.foreign_code.append(f"an operator that could not be examined ({error!r})")
    return code


def _add_all_reached(
    code: ReachableCode,
    patches: Sequence[ForeignPatch],
    decompositions: Mapping[Any, object] | None,
) -> None:
    defined: dict[str, list[str]] = {}
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        if not code_identity.is_own_namespace(namespace := name.partition("::")[0]):
            defined.setdefault(namespace, []).append(name)
    done: set[str] = set()
    # Native code and `getattr` reach an operator unseen, so a namespace is taken whole.
    while pending := sorted(_namespaces_reached(code, defined) - done):
        for namespace in pending:
            _add_kernels(code, namespace)
            for name in defined.get(namespace, ()):
                _add_operator(code, name, decompositions)
        for patch in patches:
            if (patch.operator or "").partition("::")[0] in pending:
                code.add(patch.place, patch.code)
        done.update(pending)


def _namespaces_reached(code: ReachableCode, defined: Mapping[str, list[str]]) -> set[str]:
    """Code reaches an operator by holding it, or by naming it, as in `torch.ops.mylib.scale`."""
    return {name.partition("::")[0] for name in code.operators} | (code.names & defined.keys())


def _add_kernels(code: ReachableCode, namespace: str) -> None:
    kernels = operator_kernels.registered(namespace)
    for name in sorted(each for each in torch.library._impls if each.startswith(f"{namespace}/")):
        if name not in kernels:
            code.foreign_code.append(f"{name}, which was registered before Stoker was turned on")
    for name, functions in sorted(kernels.items()):
        code.add(name, functions, is_traced=not _DEVICE_KEY.fullmatch(name.rpartition("/")[2]))


def _add_operator(
    code: ReachableCode, name: str, decompositions: Mapping[Any, object] | None
) -> None:
    from torch._inductor.lowering import fallbacks, lowerings
    from torch.utils.flop_counter import flop_registry

    operator = torch._library.utils.lookup_op(name)
    code.add(f"{operator._schema} {operator._tags}", None)
    tables = (decompositions or {}, torch._decomp.decomposition_table, flop_registry)
    registered = [
        torch._library.simple_registry.singleton.find(name),
        torch._library.custom_ops.OPDEFS.get(name),
        *(operator.py_kernels, operator.python_key_table, operator.functorch_table),
        *(table.get(key) for table in tables for key in (operator, operator.overloadpacket)),
    ]
    code.add(name, registered)
    if operator in lowerings and operator not in fallbacks:
        code.foreign_code.append(f"the lowering of {operator}")
    for key, place in sorted(set(_REGISTERED_AT.findall(torch._C._dispatch_dump(name)))):
        if _PYTHON_PLACE.fullmatch(place):
            continue
        if key != "debug" and not _DEVICE_KEY.fullmatch(key):
            code.add_native(f"the {key} kernel of {name}")
        for library in _libraries_built_from(place) or [place]:
            code.add_file(library)


@functools.cache
def _libraries_built_from(source: str) -> list[str]:
    """Finds the loaded libraries that register operators from this source, by its name in them."""
    found = []
    for library in _extensions():
        with (
            open(library, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
        ):
            if contents.find(os.fsencode(source) + b"\0") >= 0:
                found.append(library)
    return found


def _extensions() -> Iterator[str]:
    """Yields the loaded libraries that link with torch, but are not part of it.

    One that has been replaced since it was loaded is left out, so its operators have no owner.
    """
    own = os.path.realpath(os.path.dirname(torch.__file__)) + os.sep
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    for path in sorted(set(re.findall(r" r-xp .*? (/.*)", maps))):
        if not path.startswith(own) and os.path.isfile(path):
            try:
                library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            except OSError:  # It is the program itself.
                continue
            # The search for a symbol goes on into the libraries that this one needs.
            if hasattr(library, "aoti_torch_abi_version"):
                yield path
