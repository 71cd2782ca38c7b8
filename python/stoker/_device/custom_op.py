"""`stoker.custom_op`, which registers a kernel as a PyTorch operator."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from stoker._device.dlpack import CPU, capsule_of, identity_of
from stoker._errors import InvalidArgument
from stoker._native.device import Kernel, Tensor, let_caller_order_streams

Extents = int | Sequence[int]
_STRIDE_NAME = re.compile(r"stride|pitch|^(ld|inc)_?[a-z]?$|^s_?[0-9xy]$", re.IGNORECASE)


def custom_op(
    name: str,
    kernel: Kernel,
    *,
    mutates: Sequence[str | int] | None = None,
    grid: Extents | Callable[..., Extents] | None = None,
    block: Extents | Callable[..., Extents] | None = None,
    timeout: float | None = None,
) -> Callable[..., None]:
    """Registers the kernel as the operator `name`, such as "mylib::scale", and returns it.

    It takes the kernel's arguments, with PyTorch tensors for pointers. It changes those that
    `mutates` lists by name or by index, or else all whose pointers are not const. `grid` and
    `block` may be functions of the arguments. It has no gradient, so a tensor that needs one is
    `InvalidArgument`. The kernel sees each tensor as dense and row-major, whatever its strides.
    """
    namespace, _, operator = name.partition("::")
    if not (name.isascii() and namespace.isidentifier() and operator.isidentifier()):
        raise InvalidArgument(f'an operator is named like "mylib::scale", not {name!r}')
    if not isinstance(kernel, Kernel):
        raise InvalidArgument(
            f"custom_op takes what device.kernel returns, not a {type(kernel).__name__}"
        )
    types = kernel.parameters
    if any(kind.startswith("struct") for kind in types):
        raise InvalidArgument(f"{kernel!r} takes a struct, which a PyTorch operator cannot")
    written = _written_parameters(kernel, mutates)
    stride_parameters = [
        i for i, each in enumerate(kernel.parameter_names) if _STRIDE_NAME.search(each)
    ]

    def run(*values: Any) -> None:
        blocks, threads = (each(*values) if callable(each) else each for each in (grid, block))
        if blocks == 0 or (isinstance(blocks, Sequence) and 0 in blocks):
            return  # An empty batch gives a grid with no work.
        _refuse_outdated_strides(kernel, values, stride_parameters)
        with _in_order_of_current_streams(values):
            placed = _place(kernel, values, written)
            kernel(
                *(placed[i][0] if i in placed else value for i, value in enumerate(values)),
                grid=blocks,
                block=threads,
                timeout=timeout,
            )
            kernel._device.synchronize()
            for i in written:
                tensor, is_copy = placed[i]
                if is_copy:
                    _copy_back(tensor, values[i])

    schema = ", ".join(
        f"{_schema_type(kind, i in written, i)} arg{i}" for i, kind in enumerate(types)
    )
    definition = torch.library.custom_op(
        name, run, mutates_args=[f"arg{i}" for i in written], schema=f"({schema}) -> ()"
    )
    _refuse_gradients(definition, name)
    return definition


def _written_parameters(kernel: Kernel, mutates: Sequence[str | int] | None) -> list[int]:
    types, names = kernel.parameters, kernel.parameter_names
    writable = [i for i, kind in enumerate(types) if kind.endswith("*") and "const" not in kind]
    if not writable:
        raise InvalidArgument(f"{kernel!r} has no pointer to write through, and so no effect")
    if mutates is None:
        return writable
    if not isinstance(mutates, list | tuple | set) or not mutates:
        raise InvalidArgument(f"mutates must list one or more parameters, and is {mutates!r}")
    by_name = {names[i]: i for i in writable if names and names[i]}
    for each in mutates:
        if each not in [*by_name, *writable]:
            choices = f"{list(by_name)}" if by_name else f"{writable}, whose names are not known"
            raise InvalidArgument(
                f"mutates lists {each!r}, and kernel {kernel.name} can write only to {choices}"
            )
    return sorted({by_name[each] if isinstance(each, str) else int(each) for each in mutates})


def _refuse_outdated_strides(kernel: Kernel, values: Sequence[Any], named: list[int]) -> None:
    """Raises if the kernel seems to be given strides that a tensor will not have once it is dense.

    Only the parameters that are `named` like strides count, since a size may equal one by chance.
    """
    given = tuple(values[at] for at in named if type(values[at]) is int)
    for i, tensor in enumerate(values if given else ()):
        if not isinstance(tensor, torch.Tensor) or tensor.is_contiguous():
            continue
        own = tensor.stride()
        dense = {math.prod(tensor.shape[at + 1 :]) for at in range(tensor.ndim)}
        in_a_row = any(given[at : at + len(own)] == own for at in range(len(given)))
        if in_a_row or not (set(own) - dense).isdisjoint(given):
            raise InvalidArgument(
                f"kernel {kernel.name} seems to be given the strides of its argument {i}, but sees "
                "a dense copy of that; call contiguous() on it first"
            )


@contextmanager
def _in_order_of_current_streams(values: Sequence[Any]) -> Iterator[None]:
    """Like PyTorch's own operators, one of Stoker's comes after the current stream's work only.

    The client would otherwise wait for every stream, and so for collectives and checkpoint copies.
    """
    for gpu in {each.device for each in values if isinstance(each, torch.Tensor) and each.is_cuda}:
        torch.cuda.current_stream(gpu).synchronize()
    let_caller_order_streams(True)
    try:
        yield
    finally:
        let_caller_order_streams(False)


def _copy_back(copy: Tensor, value: torch.Tensor) -> None:
    if value.is_cuda:
        value.copy_(torch.from_dlpack(copy))
        torch.cuda.current_stream(value.device).synchronize()  # The copy's memory is freed next.
    else:
        value.copy_(torch.from_dlpack(copy.__dlpack__(dl_device=CPU)))


def _refuse_gradients(definition: Any, name: str) -> None:
    """Makes the operator raise if an argument needs a gradient.

    An operator that returns nothing is not recorded in autograd's graph, so a backward pass would
    otherwise go on as if it had changed nothing, and give wrong gradients.
    """

    def run_unless_differentiated(*values: Any) -> None:
        for i, value in enumerate(values):
            if isinstance(value, torch.Tensor) and _needs_gradient(value):
                raise InvalidArgument(
                    f"{name} has no gradient, and its argument {i} needs one; detach that, or call "
                    "the operator under torch.no_grad() or inside a torch.autograd.Function"
                )
        with torch._C._AutoDispatchBelowAutograd():
            definition._opoverload(*values)

    # Register in the operator's own library, so that redefining the name removes this too.
    for key in ("AutogradCPU", "AutogradCUDA"):
        torch.library.impl(name, key, run_unless_differentiated, lib=definition._lib)


def _needs_gradient(tensor: torch.Tensor) -> bool:
    is_dual = torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    return is_dual or (tensor.requires_grad and torch.is_grad_enabled())


def _schema_type(kind: str, written: bool, index: int) -> str:
    if kind.endswith("*"):
        return f"Tensor(a{index}!)" if written else "Tensor"
    return "float" if kind.startswith("float") else "bool" if kind == "bool" else "SymInt"


def _place(
    kernel: Kernel, values: Sequence[Any], written: list[int]
) -> dict[int, tuple[Tensor, bool]]:
    """Puts the tensor arguments in the agent's memory, copying those that are not there already.

    Returns each by its index, with whether it is a copy. A tensor passed twice is copied once.
    """
    device = kernel._device
    on_host = device.takes_host_memory
    placed: dict[int, tuple[Tensor, bool]] = {}
    for i, value in enumerate(values):
        if not isinstance(value, torch.Tensor):
            continue
        same = next((j for j in placed if identity_of(values[j]) == identity_of(value)), None)
        if same is not None:
            placed[i] = placed[same]
        elif (found := device.find(capsule_of(value, on_host))) is not None:
            placed[i] = found, False
        else:
            placed[i] = device.tensor(capsule_of(value, on_host), f"arg{i}"), True
    for i in written:
        for j, (other, _) in placed.items():
            if (
                other is not placed[i][0]
                and (placed[i][1] or placed[j][1])
                and _overlap(values[i], values[j])
            ):
                raise InvalidArgument(
                    f"arguments {i} and {j} of kernel {kernel.name} overlap in part, and would be "
                    "copied apart; clone one"
                )
    return placed


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors share bytes. Like PyTorch's own check, it sees only contiguous ones."""
    return (
        a.is_contiguous()
        and b.is_contiguous()
        and max(a.data_ptr(), b.data_ptr()) < min(a.data_ptr() + a.nbytes, b.data_ptr() + b.nbytes)
    )
