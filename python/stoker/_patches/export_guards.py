"""Learns which input each of an exported program's guards refers to.

PyTorch works that out only while it makes the program into a module, and does not return it. A
model that was built without its guards could give wrong results, so then it is not built.
"""

from typing import Any

import torch

from stoker._errors import Unsupported
from stoker._patches.patch import Patch, expect, replaced

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="cannot build a model that has conditions on its sizes",
)


@PATCH.installer("torch.export._unlift")
def check(unlift: Any) -> None:
    expect(unlift._convert_guards_code_to_fn, "guards_code", "paths_of_placeholders")


def module_and_guards(
    program: torch.export.ExportedProgram,
) -> tuple[torch.fx.GraphModule, list[str], list[Any]]:
    """Returns the module, its guards as Python text, and the path by which they name each input."""
    if not PATCH.is_on():
        raise Unsupported(PATCH.failure)
    from torch.export import _unlift

    convert = _unlift._convert_guards_code_to_fn
    calls = []

    def note_and_convert(guards: list[str], paths: list[Any]) -> object:
        calls.append((guards, paths))
        return convert(guards, paths)

    with replaced(_unlift, "_convert_guards_code_to_fn", note_and_convert):
        module = program.module()
    if not calls:
        raise Unsupported("it has conditions on its sizes, but no example inputs; export it again")
    return module, *calls[-1]
