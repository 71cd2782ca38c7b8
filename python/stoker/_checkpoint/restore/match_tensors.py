"""Matches saved tensors of every kind."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from stoker._checkpoint.state import tensors
from stoker._checkpoint.state.objects import MISSING, Path, beside, class_name
from stoker._checkpoint.state.shards import is_dtensor, is_sharded

from .aliasing import Firmness
from .destinations import Request
from .scope import Build, Owner, Scope, constant
from .tree import Branch, SavedTensor

if TYPE_CHECKING:
    from .matcher import Matcher

# PyTorch's fused optimizers take this state to lie in memory just as its parameter does.
_FUSED_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "sum")


def dense(matcher: Matcher, saved: SavedTensor, template: Any, path: Path, scope: Scope) -> Build:
    """Matches an ordinary tensor. It is read into the template if that fits, or into new memory."""
    dtype = tensors.dtype_named(saved.dtype)
    usable = tensors.is_dense(template)
    if usable and scope.strict and template.dtype is dtype and template.shape == saved.shape:
        if scope.in_place and (firmness := matcher.policy.firmness(path)) is not Firmness.FIRM:
            fallback = Request(saved, path, template.device, dtype, detached=scope.detached)
            return matcher.destinations.fill_or_replace(fallback, template, firmness)
        matcher.destinations.add_fill(saved, template, path)
        return constant(template)
    if usable and scope.in_place and matcher.policy.may_have_outgrown(path, saved, template):
        return matcher.destinations.request(Request(saved, path, template.device, dtype))
    if usable and scope.strict and not scope.in_place and _is_retyped(matcher, saved, template):
        return _retyped_buffer(matcher, saved, template, path)

    request = Request(saved, path, device_for(saved.device, template, scope), dtype)
    request.detached, request.private = scope.detached, scope.private
    if scope.owner is not None:
        _follow_parameter(matcher, request, scope.owner)
    elif scope.private:
        _follow_template(matcher, request, template)
    if scope.private:
        return matcher.destinations.request(request)
    if not isinstance(template, torch.Tensor) or torch.nn.parameter.is_lazy(template):
        return matcher.destinations.request(request)
    if not is_sharded(template) and template.is_nested:
        return matcher.problem(
            path, "a dense tensor in the checkpoint, but a nested one in the state"
        )

    fits = tuple(template.shape) == saved.shape
    # An object's counter may start as tensor(0), and its history as tensor([]).
    is_placeholder = len(template.shape) == 0 or 0 in template.shape
    if scope.strict or (fits and scope.owner is None and not is_placeholder):
        if not _agrees(matcher, saved.shape, saved.dtype, template, path):
            return constant(MISSING)
        request.dtype = template.dtype
    memory = template if usable or is_sharded(template) else _memory_of(template)
    if memory is not None and scope.strict:
        matcher.destinations.add_fill(saved, memory, path)
        return constant(template)
    if memory is template and fits and template.dtype is request.dtype:
        if scope.owner is None or _may_take_layout(matcher, request, scope.owner, template):
            request.offered = request.like = template
    elif scope.strict and not _is_meta(template):
        return _into_wrapper(matcher, request, template, path)
    return matcher.destinations.request(request)


def _is_retyped(matcher: Matcher, saved: SavedTensor, buffer: torch.Tensor) -> bool:
    """Whether a module's buffer is one that arithmetic may have given a wider dtype.

    A count that starts as `tensor(0)` does that. Any other difference in dtype is the model's.
    """
    if type(buffer) is torch.nn.Parameter or buffer.requires_grad or buffer.shape != saved.shape:
        return False
    if not torch.can_cast(tensors.dtype_named(saved.dtype), buffer.dtype):
        return True
    return buffer.ndim == 0 and not matcher.cast


def _retyped_buffer(
    matcher: Matcher, saved: SavedTensor, buffer: torch.Tensor, path: Path
) -> Build:
    """Converts the value as `load_state_dict` does, unless that would change it."""
    request = Request(saved, path, buffer.device, tensors.dtype_named(saved.dtype))
    request.detached = request.private = True
    loaded = matcher.destinations.request(request)

    def build() -> Any:
        value = loaded()
        if not value.is_complex() and torch.equal(value.to(buffer.dtype).to(value.dtype), value):
            return buffer.copy_(value)
        buffer.data = value
        return buffer

    return build


def _is_meta(template: Any) -> bool:
    return isinstance(template, torch.Tensor) and template.device.type == "meta"


def _memory_of(template: Any) -> torch.Tensor | None:
    if tensors.kind_of(template) != "subclass":
        return None
    memory = tensors.own_memory(template)
    return memory if tensors.is_dense(memory) else None


def _into_wrapper(matcher: Matcher, request: Request, template: Any, path: Path) -> Build:
    """Copies a dense tensor into a subclass that has no memory of its own to read into."""
    kind = tensors.kind_of(template)
    if kind != "subclass":
        return matcher.problem(path, f"a dense tensor in the checkpoint, but {kind} in the state")
    request.detached = True
    loaded = matcher.destinations.request(request)
    return lambda: template.copy_(loaded())


def _agrees(matcher: Matcher, shape: Any, dtype: str, template: Any, path: Path) -> bool:
    """Whether `template` can take this shape and dtype. If not, a problem is recorded."""
    before = len(matcher.problems)
    if shape is not None and tuple(shape) != tuple(template.shape):
        matcher.problem(
            path, f"shape {list(shape)} in the checkpoint, but {list(template.shape)} in the state"
        )
    if dtype != (wanted := tensors.dtype_name(template.dtype)):
        text = f"{dtype} in the checkpoint, but {wanted} in the state"
        if not torch.can_cast(tensors.dtype_named(dtype), template.dtype):
            matcher.problem(path, f"{text}, which would truncate it; give it the saved dtype")
        elif not matcher.cast:
            matcher.problem(path, f"{text}; cast=True converts it")
    return len(matcher.problems) == before


def device_for(recorded: str, template: Any, scope: Scope) -> torch.device:
    """The template's device; without one, the recorded device if this process has it."""
    if isinstance(template, torch.Tensor) and not is_sharded(template) and not _is_meta(template):
        return template.device
    if is_dtensor(template):
        device: torch.device = template.device
        return device
    if scope.device is not None:
        return scope.device
    device = torch.device(recorded)
    if device.type == "cpu":
        return device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        return torch.device("cpu")
    # The recorded index may be that of whichever rank staged it.
    several_ranks = dist.is_available() and dist.is_initialized()
    if several_ranks or (device.index or 0) >= torch.accelerator.device_count():
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def _follow_template(matcher: Matcher, request: Request, template: Any) -> None:
    """Shards a private copy as the object's own tensor is sharded, and casts it if asked to."""
    is_tensor = isinstance(template, torch.Tensor) and not torch.nn.parameter.is_lazy(template)
    if not is_tensor or (not is_sharded(template) and template.is_nested):
        request.like = matcher.sharded_like(request.saved)
    elif tuple(template.shape) == request.saved.shape:
        request.like = template if is_sharded(template) else None
        if matcher.cast and request.dtype.is_floating_point and template.dtype.is_floating_point:
            request.dtype = template.dtype
    elif "sharded" in request.saved.about:
        request.like = template if is_dtensor(template) else matcher.sharded_like(request.saved)


def _follow_parameter(matcher: Matcher, request: Request, owner: Owner) -> None:
    """Places optimizer state as the optimizer would have: mostly, like its parameter."""
    saved, param = request.saved, owner.param
    if request.path[-1] == "step" and not saved.shape and "sharded" not in saved.about:
        if owner.step_on_device:
            request.device = param.device
        elif owner.saved_device in (None, "cpu"):
            request.device = torch.device("cpu")
        return
    # State that was kept off the parameter's device stays off it.
    if owner.saved_device in (None, saved.device.partition(":")[0]):
        request.device = param.device
    # A plain tensor that was kept for a sharded parameter is this rank's own, and stays plain.
    is_alike = len(saved.shape) == param.ndim and not owner.was_sharded
    if "sharded" in saved.about or (is_alike and _may_take_layout(matcher, request, owner, param)):
        request.like = param
    if (
        matcher.cast
        and request.dtype.is_floating_point
        and owner.saved_dtype in (None, saved.dtype)
    ):
        request.dtype = param.dtype


def _may_take_layout(matcher: Matcher, request: Request, owner: Owner, other: Any) -> bool:
    """Whether optimizer state may have the strides of `other`, instead of those that were saved.

    Strides decide how sums and matrix products round, and `torch.load` keeps them.
    """
    about = request.saved.about
    if not (matcher.source.exact and tensors.is_dense(other)) or "sharded" in about:
        return True
    if owner.step_on_device and request.path[-1] in _FUSED_STATE:
        return True
    if "strides" in about:
        return bool(tuple(about["strides"]) == other.stride())
    return bool(other.is_contiguous())


def composite(matcher: Matcher, node: Branch, template: Any, path: Path, scope: Scope) -> Build:
    """Matches a sparse, quantized, nested, MKL-DNN or meta tensor, which was saved in parts."""
    about, kind = node.about, node.about["kind"]
    in_place = isinstance(template, torch.Tensor) and scope.strict and not _is_meta(template)
    if in_place and (own := tensors.kind_of(template)) != kind:
        own = "dense" if own == "strided" else own
        return matcher.problem(path, f"{kind} in the checkpoint, but {own} in the state")
    if in_place and not _agrees(matcher, about["shape"], about["dtype"], template, path):
        return constant(MISSING)
    if kind == "meta" and _is_meta(template):
        return constant(template)
    device = device_for(about["device"], template, scope)
    inner = Scope(in_place=False, strict=False, detached=True, device=device, private=scope.private)
    parts = matcher.match(node.children[0], MISSING, path, inner)

    def build() -> Any:
        tensor = tensors.put_together(about, parts(), None, device)
        if in_place and tensors.can_assign(template, tensor):
            tensors.assign(template, tensor)
            return template
        if about["parameter"] and not scope.detached:
            return torch.nn.Parameter(tensor, about["requires_grad"])
        return tensor.requires_grad_() if about["requires_grad"] and not scope.detached else tensor

    return build


def subclass(matcher: Matcher, node: Branch, template: Any, path: Path, scope: Scope) -> Build:
    """Matches a tensor subclass, which was saved as its attributes and any memory of its own."""
    about = node.about
    attributes, *data = node.children
    is_tensor = isinstance(template, torch.Tensor)
    same = is_tensor and class_name(type(template)) == node.cls and not _is_meta(template)
    if is_tensor and not same and data and not scope.private:
        return matcher.match(data[0], template, path, scope)
    if is_tensor and scope.strict:
        if not same and not _is_meta(template):
            own = type(template).__qualname__
            return matcher.problem(
                path, f"a {node.cls} in the checkpoint, but a {own} in the state"
            )
        if not _agrees(matcher, about["shape"], about["dtype"], template, path):
            return constant(MISSING)
    in_place = same and not scope.private and tuple(template.shape) == tuple(about["shape"])
    cls = matcher.find_class(about["class"], template, torch.Tensor, path)
    device = device_for(about["device"], template, scope)
    inner = Scope(in_place=False, strict=scope.strict, device=device, private=scope.private)
    old = tensors.subclass_attributes(template) if in_place else MISSING
    new = matcher.match(attributes, old, path, inner._replace(strict=False))
    memory = tensors.own_memory(template) if in_place and data else MISSING
    own_data = matcher.match(data[0], memory, path, inner) if data else constant(None)

    def build() -> Any:
        parts = {"data": own_data(), "attributes": new()}
        if in_place and (not data or parts["data"] is memory):
            tensors.set_subclass_attributes(template, parts["attributes"])
            return template
        tensor = tensors.put_together(about, parts, cls, device)
        return tensor.requires_grad_() if about["requires_grad"] and not scope.detached else tensor

    return build


def attributed(matcher: Matcher, node: Branch, template: Any, path: Path, scope: Scope) -> Build:
    """Matches a plain tensor with Python attributes. Those that only the template has stay."""
    tensor = matcher.match(node.children[0], template, path, scope)
    if scope.detached and not scope.private:  # A module copies only the values.
        return tensor
    own = dict(vars(template)) if isinstance(template, torch.Tensor) else MISSING
    inner = Scope(in_place=False, strict=False, private=scope.private)
    attributes = matcher.match(node.children[1], own, beside(path, "attributes"), inner)

    def build() -> Any:
        if isinstance(result := tensor(), torch.Tensor):
            vars(result).update(attributes())
        return result

    return build
