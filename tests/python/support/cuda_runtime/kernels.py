"""Gives PyTorch's CUDA operators results on the double, where a launched kernel does nothing.

Each operator allocates its results on the device at once, and queues its CPU twin on the current
stream. The twin knows only addresses, as a kernel does, so memory that is freed too soon shows.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import traceback
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .double import library

# These launch no kernel, and neither does any view.
_LEFT_ALONE = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"}
_LEFT_ALONE |= {"_local_scalar_dense", "_efficientzerotensor"}
_HOST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_queued = {}
_tickets = itertools.count(1)


@functools.cache
def install():
    """Call it before the first operator on a GPU. It makes no CUDA call."""
    overrides = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, full_name = name.partition("::")
            base, _, overload = full_name.partition(".")
            if namespace == "aten" and base not in _LEFT_ALONE:
                operator = getattr(getattr(torch.ops.aten, base), overload or "default")
                if not operator.is_view:
                    overrides.impl(operator, functools.partial(_launch, operator), "CUDA")
        # These two are registered for all devices at once, and yet launch kernels themselves.
        conjugate = functools.partial(_launch, torch.ops.aten.conj_physical_.default)
        overrides.impl("conj_physical_", conjugate, "CUDA")
        overrides.impl("copy_", _copy, "CUDA")
    return overrides


def _copy(target, source, non_blocking=False):
    """Leaves to PyTorch each copy that it makes with no kernel, or that leaves a device."""
    copy = torch.ops.aten.copy_.default
    forms = [(t.dtype, t.shape, t.is_conj(), t.is_neg()) for t in (target, source)]
    is_plain = forms[0] == forms[1] and target.is_contiguous() and source.is_contiguous()
    if is_plain or target.device != source.device:
        return copy.redispatch(_HOST_KEYS, target, source, non_blocking)
    return _launch(copy, target, source)


def _launch(operator, *arguments, **options):
    tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.dim()}
    if len(devices) > 1 and "index" not in operator.name() and "fused" not in operator.name():
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices}")
    device = next((each for each in devices if each.type == "cuda"), torch.device("cuda"))
    with torch.cuda.device(device):
        seed = _next_seed(operator, options)
        try:
            results = _allocate_results(operator, device, arguments, options)
        except Exception:  # The results' shapes depend on the values, so a GPU would wait too.
            torch.cuda.current_stream().synchronize()
            results = _compute(operator, seed, *_on_host((arguments, options)))
            return tree_map_only(torch.Tensor, lambda result: result.to(device), results)
        inputs, outputs = _on_host((arguments, options)), tree_leaves(_on_host(results))

        def run():
            computed = tree_leaves(_compute(operator, seed, *inputs))
            for output, value in zip(outputs, computed, strict=True):
                if isinstance(value, torch.Tensor) and value is not output and output.numel():
                    output.copy_(value)

        _enqueue(run)
        return results


def _allocate_results(operator, device, arguments, options):
    schema = operator._schema
    if not schema.returns:
        return None
    if schema.name.endswith("_") and schema.returns[0].alias_info is not None:
        return arguments[0]
    given = {}

    def to_meta(tensor):
        if not tensor.is_cuda:
            return tensor
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        given[id(meta)] = tensor
        return meta

    def to_device(meta):
        if (out := given.get(id(meta))) is not None:
            return out if out.shape == meta.shape else out.resize_(meta.shape)
        return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=device)

    arguments, options = tree_map_only(torch.Tensor, to_meta, (arguments, options))
    return tree_map_only(torch.Tensor, to_device, operator(*arguments, **options))


def _next_seed(operator, options):
    """A seed that the GPU's generator decides, or None if the operator draws no numbers."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return None
    default = torch.cuda.default_generators[torch.cuda.current_device()]
    generator = options.get("generator") or default
    if "generator" in options:
        options["generator"] = None
    generator.set_offset(generator.get_offset() + 4)
    return hash((generator.initial_seed(), generator.get_offset()))


def _compute(operator, seed, arguments, options):
    if seed is None:
        return operator(*arguments, **options)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return operator(*arguments, **options)


def _on_host(tree):
    def alias(tensor):
        if not tensor.is_cuda:
            return tensor.clone()  # A kernel takes a host's scalar by value.
        storage = tensor.untyped_storage()
        address = library().double_bytes_at(storage.data_ptr()) or 0
        memory = torch._C._construct_storage_from_data_pointer(
            address, torch.device("cpu"), storage.nbytes()
        )
        host = torch.empty(0, dtype=tensor.dtype, device="cpu")
        host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
        host = host.conj() if tensor.is_conj() else host
        return host._neg_view() if tensor.is_neg() else host

    return tree_map_only(torch.Tensor, alias, tree)


def _enqueue(work):
    ticket = next(_tickets)
    _queued[ticket] = work, torch.cuda.is_current_stream_capturing()
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    library().cudaLaunchHostFunc(stream, _run_queued, ctypes.c_void_p(ticket))


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run_queued(ticket):
    work, is_in_graph = _queued[ticket]
    if not is_in_graph:
        del _queued[ticket]
    try:
        with _plain_dispatch():
            work()
    except BaseException:  # It cannot be raised through the runtime.
        traceback.print_exc()
        os._exit(70)


@contextlib.contextmanager
def _plain_dispatch():
    """Leaves whatever modes the thread was in when it began to wait."""
    keys = torch._C.DispatchKey
    included = torch._C.DispatchKeySet(keys.BackendSelect)
    excluded = torch._C.DispatchKeySet(keys.AutocastCPU).add(keys.Python)
    dispatch = torch._C._ForceDispatchKeyGuard(included, excluded)
    with dispatch, torch.no_grad(), torch._C.DisableTorchFunction():
        yield
