"""What export assumed of the inputs' sizes, such as that one is a multiple of 4.

An exported module checks these, but AOTInductor drops them, and its code then gives a wrong result
for other sizes. So each goes in the package's notes, for the client to check. Its `steps` are in
postfix order: a number, a pair that names a tensor and an axis, or an operator on two values.
"""

import ast
import re
from typing import Any
from unittest.mock import patch

import torch
from torch.export import _unlift
from torch.utils import _pytree as pytree

from stoker._errors import Unsupported

Steps = list[object]

_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.And: "min",
    ast.Or: "max",
}


def conditions(program: torch.export.ExportedProgram) -> list[dict[str, object]]:
    if not program._guards_code:
        return []
    # PyTorch works out which input each guard means only as it makes the module.
    convert = _unlift._convert_guards_code_to_fn
    with patch.object(_unlift, convert.__name__, side_effect=convert) as converted:
        module = program.module()
    if not converted.called:
        raise Unsupported("it has conditions on its sizes, but no example inputs; export it again")
    guards, paths = converted.call_args.args
    leaves = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    tensors = [
        f"L{pytree.keystr(path)}"
        for path, leaf in zip(paths, leaves, strict=True)
        if isinstance(leaf, torch.Tensor)
    ]
    found: list[dict[str, object]] = []
    for guard in guards[-len(program._guards_code) :]:  # Before these come the sizes' ranges.
        text = re.sub(r"L\['(\w+)'\]", r"\1", guard)
        try:
            found.append(
                {"text": text, "steps": _steps(ast.parse(guard, mode="eval").body, tensors)}
            )
        except (LookupError, ValueError):
            raise Unsupported(
                f"export assumed that {text}, which Stoker cannot check; make those sizes static"
            ) from None
    return found


def _steps(node: Any, tensors: list[str]) -> Steps:
    """Raises `LookupError` or `ValueError` for an expression of any other kind."""

    def chain(operator: str, operands: list[Any]) -> Steps:
        first, *rest = (_steps(operand, tensors) for operand in operands)
        return first + [step for steps in rest for step in (*steps, operator)]

    match node:
        case ast.Constant(value=int() | float() as number):
            return [number + 0]  # A bool becomes a number.
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size"), []), ast.Constant(int(axis))):
            return [[tensors.index(ast.unparse(tensor)), axis]]
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            return chain(_OPERATORS[type(operator)], [left, right])
        case ast.BoolOp(operator, operands):
            return chain(_OPERATORS[type(operator)], operands)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands, []) if (
            name := name.removeprefix("sym_")
        ) in ("min", "max"):
            return chain(name, operands)
        case ast.UnaryOp(operator, operand):
            return _unary(type(operator).__name__.lower(), _steps(operand, tensors))
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [operand], []):
            return _unary(name.removeprefix("sym_"), _steps(operand, tensors))
    raise ValueError(ast.unparse(node))


def _unary(function: str, x: Steps) -> Steps:
    ceiling = [-1, "//", -1, "*"]
    return {
        "usub": [*x, -1, "*"],
        "not": [*x, 0, "=="],
        "float": x,
        "abs": [*x, *x, -1, "*", "max"],
        "floor": [*x, 1, "//"],
        "ceil": [*x, *ceiling],
        "trunc": [*x, 0, "max", 1, "//", *x, 0, "min", *ceiling, "+"],
    }[function]
