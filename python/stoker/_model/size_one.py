"""Finds the dynamic sizes of a program at which its compiled code also serves a size of 1.

PyTorch compiles for dynamic sizes of 2 or more, and keeps no record of where it relied on that. At
a size of 1, the code for `x[1]` or `x[:2]` reads past the input, and that for `x.squeeze()` keeps
an axis. So each operator is tried at 1 on fake tensors, and must give the shapes that the compiler
expects of it.
"""

import contextlib
import logging
import re
from collections.abc import Collection
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols
from torch.utils import _pytree as pytree

from stoker._compile import graph_key

# These divide by one less than a length, so at 1 they have the right shape but wrong values.
_DIVIDES_BY_LENGTH = re.compile(r"upsample|grid_sampler|affine_grid|linspace|logspace|_window")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def axes_that_may_be_one(program: torch.export.ExportedProgram) -> dict[str, list[int]]:
    """Returns those axes for each tensor among the program's inputs, by its name."""
    sizes: dict[str, list[Any]] = {
        node.name: [size.node.expr if isinstance(size, torch.SymInt) else None for size in x.shape]
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in program.graph_signature.user_inputs
        and isinstance(x := node.meta.get("val"), torch.Tensor)
    }
    symbols = (size for shape in sizes.values() for size in shape if size is not None)
    served: list[Any] = []
    for symbol in dict.fromkeys(each for each in symbols if each.is_Symbol):
        # Sizes may be 1 together, as a batch and a length often are.
        if _serves(program, [symbol]) and (not served or _serves(program, [*served, symbol])):
            served.append(symbol)
    return {
        name: [axis for axis, size in enumerate(shape) if size in served]
        for name, shape in sizes.items()
    }


def _serves(program: torch.export.ExportedProgram, ones: Collection[Any]) -> bool:
    """Whether each operator does what it was traced to do, when the symbols in `ones` are 1."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    with contextlib.ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)  # It would print each failure, which is an answer here.
        stack.enter_context(FakeTensorMode(shape_env=ShapeEnv()))
        stack.enter_context(torch.no_grad())
        return all(
            _agrees(node, ones)
            for node in graph_key.nodes(program.graph_module)
            if isinstance(node.target, torch._ops.OpOverload)
        )


def _agrees(node: torch.fx.Node, ones: Collection[Any]) -> bool:
    call = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    traced = _tensors(node.meta.get("val"))
    values = [each for each in pytree.tree_leaves(call) if isinstance(each, _SYMBOLIC)]
    if not traced or set(free_symbols([*values, *_tensors(call)])).isdisjoint(ones):
        return True
    if _DIVIDES_BY_LENGTH.search(str(node.target)):
        lengths = (size for each in (*_tensors(call), *traced) for size in _lengths(each))
        if any(isinstance(size, torch.SymInt) and _concrete(size, ones) == 1 for size in lengths):
            return False
    operator: Any = node.target
    try:
        arguments, named = pytree.tree_map(lambda each: _concrete(each, ones), call)
        found = _tensors(operator(*arguments, **named))
        # A size that depends on the data is not known here, and the code finds it at run time.
        return all(
            isinstance(size, torch.SymInt) or size == _concrete(expected, ones)
            for result, example in zip(found, traced, strict=True)
            for size, expected in zip(result.shape, example.shape, strict=True)
        )
    except Exception:  # An operator may refuse a size with any error, and `zip` another rank.
        return False


def _lengths(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Its sizes, other than that of a batch."""
    return tuple(tensor.shape[1:] or tensor.shape)


def _concrete(value: Any, ones: Collection[Any]) -> Any:
    """The value when the symbols in `ones` are 1, and the others are as in the example."""
    if isinstance(value, torch.Tensor):
        sizes = [_concrete(size, ones) for size in value.shape]
        strides = [_concrete(stride, ones) for stride in value.stride()]
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)
    if not isinstance(value, _SYMBOLIC):
        return value
    expression, shapes = value.node.expr, value.node.shape_env
    known = {
        each: 1 if each in ones else _example(each, shapes) for each in expression.free_symbols
    }
    return value.node.pytype(expression.subs(known))


def _example(symbol: Any, shapes: Any) -> Any:
    """The symbol's value at export or, if it depends on the data, one that it could have."""
    examples = getattr(shapes, "backed_var_to_val", None) or shapes.var_to_val
    bounds = shapes.var_to_range[symbol]
    return examples.get(symbol, min(max(2, bounds.lower), bounds.upper))


def _tensors(values: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor)]
