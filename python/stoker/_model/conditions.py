"""What export and the compiler assumed of the inputs' sizes, such as that one is a multiple of 4.

AOTInductor checks only each size's range, and its code can give a wrong result for other sizes. So
each assumption goes in the package's notes as a condition, for the client to check. A condition's
`steps` are in postfix order: a number, a pair that names a tensor and an axis, or an operator on
two values.
"""

import ast
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from stoker._errors import Unsupported
from stoker._patches import export_guards

Condition = dict[str, object]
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


def assumed_by_export(program: torch.export.ExportedProgram) -> list[Condition]:
    if not program._guards_code:
        return []
    module, guards, paths = export_guards.module_and_guards(program)
    leaves = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    tensors = [
        f"L{pytree.keystr(path)}"
        for path, leaf in zip(paths, leaves, strict=True)
        if isinstance(leaf, torch.Tensor)
    ]
    # The guards before these give the sizes' ranges, which the package has already.
    return [_condition(guard, tensors, "export") for guard in guards[-len(program._guards_code) :]]


class CompilerAssumptions:
    """Collects the guards that compiling adds to a program's sizes. Make it before compiling."""

    def __init__(
        self, program: torch.export.ExportedProgram, may_be_one: Mapping[str, list[int]]
    ) -> None:
        # Tracing asks whether sizes are 1 to simplify strides, also where the code serves 1.
        self._not_assumptions = {"True"} | {
            f"L[{name!r}].size()[{axis}] {test}"
            for name, axes in may_be_one.items()
            for axis in axes
            for test in ("!= 1", ">= 2")
        }
        placeholders = program.graph.find_nodes(op="placeholder")
        inputs = {
            node.name: node.meta["val"]
            for node in placeholders
            if node.name in program.graph_signature.user_inputs
            and isinstance(node.meta.get("val"), torch.Tensor)
        }
        self._tensors = [f"L[{name!r}]" for name in inputs]
        self._shapes: Any = None
        # Each symbol of the guards, as Python text that computes it from an input's size.
        self._symbols: dict[str, str] = {}
        for tensor, example in zip(self._tensors, inputs.values(), strict=True):
            for axis, size in enumerate(example.shape):
                if isinstance(size, torch.SymInt):
                    self._shapes = size.node.shape_env
                    self._solve(size.node.expr, f"{tensor}.size()[{axis}]")
        self._guards_before = len(self._shapes.guards) if self._shapes else 0

    def _solve(self, expression: Any, size: str) -> None:
        """Export lets a size be a symbol, or a multiple of one plus a number."""
        addend, term = expression.as_coeff_Add()
        factor, symbol = term.as_coeff_Mul()
        if expression.is_Symbol:
            self._symbols[symbol.name] = size
        elif symbol.is_Symbol:
            self._symbols.setdefault(symbol.name, f"(({size} - {addend}) // {factor})")

    def conditions(self) -> list[Condition]:
        guards = self._shapes.guards[self._guards_before :] if self._shapes else []
        texts = dict.fromkeys(self._in_sizes(guard.expr) for guard in guards)
        assumed = [text for text in texts if text not in self._not_assumptions]
        return [_condition(text, self._tensors, "the compiler") for text in assumed]

    def _in_sizes(self, expression: Any) -> str:
        # Tracing an operator's insides makes symbols of its own, and then finds what they equal.
        inner = [each for each in expression.free_symbols if each.name not in self._symbols]
        resolved = expression.xreplace({each: self._shapes.replace(each) for each in inner})
        text = PythonPrinter().doprint(resolved)
        return re.sub(r"\w+", lambda word: self._symbols.get(word[0], word[0]), text)


def _condition(guard: str, tensors: list[str], assumed_by: str) -> Condition:
    """`guard` is Python text, and `tensors` are its names for the tensors among the inputs."""
    text = re.sub(r"L\['(\w+)'\]", r"\1", guard)
    try:
        return {"text": text, "steps": _steps(ast.parse(guard, mode="eval").body, tensors)}
    except (LookupError, ValueError):
        raise Unsupported(
            f"{assumed_by} assumed that {text}, which Stoker cannot check; make those sizes static"
        ) from None


def _steps(node: Any, tensors: list[str]) -> Steps:
    """Converts an expression to postfix. Raises `LookupError` or `ValueError` if it cannot."""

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
    """Rewrites a function of `x` with binary operators, which are all that the client has."""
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
