"""Lets the autograd cache hold the pieces into which Dynamo splits a graph for DDP.

Dynamo compiles each piece for the outputs of the piece before it, whose strides Inductor has
chosen. To find those, it has the first call of a compiled piece return fake tensors. An entry of
PyTorch's cannot do that, so PyTorch traces every piece again in every process.

Here the entry records what its first call returns, and a hit returns the same. A piece with
anything but plain tensors of fixed sizes skips the cache, as before.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import TracingContext
from torch._subclasses import FakeTensor

from stoker._patches.patch import Patch, expect, replaced

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="traces a graph that is split for DDP again, and caches only its code",
    minor=True,
)

# The attribute of an entry's metadata that holds the record, which has no type of Stoker's.
_RECORD = "stoker_first_outputs"


class _Piece(threading.local):
    """What has become of the piece that this thread is compiling."""

    may_be_cached = False
    has_hit = False


_piece = _Piece()


def is_compiling_piece() -> bool:
    context = TracingContext.try_get()
    return context is not None and bool(context.fakify_first_call)


@PATCH.installer("torch._dynamo.backends.distributed")
def install_around_piece(distributed: Any) -> None:
    compiler = distributed.SubmodCompiler
    run_node = expect(compiler.run_node, "self", "n")
    compile_piece = expect(compiler.compile_submod, "self", "input_mod", "args")

    @functools.wraps(compile_piece)
    def note_inputs(self: Any, input_mod: Any, args: Any, *rest: Any) -> Any:
        _piece.may_be_cached = all(map(_is_plain, args)) and PATCH.is_on()
        return compile_piece(self, input_mod, args, *rest)

    @functools.wraps(run_node)
    def run_and_tidy(self: Any, n: Any) -> Any:
        try:
            outputs = run_node(self, n)
            if _piece.has_hit:
                # Each backward that is still to be compiled takes the next metadata from this list.
                waiting: Any = TracingContext.get().ddp_optimizer_ctx
                waiting.metadata_per_bucket.pop()
                waiting.curr_bucket -= 1
            return outputs
        finally:
            _piece.may_be_cached = _piece.has_hit = False

    compiler.compile_submod, compiler.run_node = note_inputs, run_and_tidy


@PATCH.installer("torch._functorch._aot_autograd.autograd_cache")
def install_in_cache(autograd_cache: Any) -> None:
    check = expect(autograd_cache.check_cacheable, "gm")
    save = expect(autograd_cache.AOTAutogradCache.save, "key", "entry")

    @functools.wraps(check)
    def check_as_whole_graph(gm: Any) -> None:
        if not (_piece.may_be_cached and is_compiling_piece()):
            check(gm)
            return
        with replaced(TracingContext.get(), "fakify_first_call", False):
            check(gm)

    @functools.wraps(save)
    def save_if_repeatable(key: str, entry: Any, *rest: Any, **named: Any) -> None:
        if not hasattr(entry.runtime_metadata, _RECORD) or _is_repeatable(entry):
            save(key, entry, *rest, **named)

    autograd_cache.check_cacheable = check_as_whole_graph
    autograd_cache.AOTAutogradCache.save = staticmethod(save_if_repeatable)


def _is_repeatable(entry: Any) -> bool:
    record = getattr(entry.runtime_metadata, _RECORD)
    # PyTorch finds a backward's metadata by counting, and may have taken another piece's.
    compiled_with = getattr(TracingContext.try_get(), "fw_metadata", None)
    return record is not None and getattr(compiled_with, _RECORD, None) is record


@PATCH.installer("torch._functorch._aot_autograd.runtime_wrappers")
def install_at_miss(wrappers: Any) -> None:
    fakifier = wrappers.FakifiedOutWrapper
    wrap = expect(fakifier.post_compile, "self", "compiled_fn", "aot_config", "runtime_metadata")

    @functools.wraps(wrap)
    def wrap_and_record(self: Any, *arguments: Any, runtime_metadata: Any) -> Any:
        wrapped = wrap(self, *arguments, runtime_metadata=runtime_metadata)
        if self.needs_post_compile:
            _piece.has_hit = False  # An entry may have been loaded, and then have failed a guard.
            setattr(runtime_metadata, _RECORD, None)
            with PATCH.guard():
                if not (runtime_metadata.tokens or runtime_metadata.is_rng_op_functionalized):
                    setattr(runtime_metadata, _RECORD, _record(self.out_metas))
        return wrapped

    fakifier.post_compile = wrap_and_record


@PATCH.installer("torch._functorch._aot_autograd.aot_autograd_result")
def install_at_hit(results: Any) -> None:
    entries = results.GenericAOTAutogradResult
    wrap = expect(entries._apply_runtime_wrappers, "self", "compiled_fw_func")

    @functools.wraps(wrap)
    def wrap_with_first_outputs(entry: Any, forward: Any, *rest: Any) -> Any:
        if not (_piece.may_be_cached and is_compiling_piece()):
            return wrap(entry, forward, *rest)
        # If this raises, PyTorch compiles the piece as though there were no entry.
        context: Any = TracingContext.get()
        with context.fake_mode:
            outputs = _rebuild(getattr(entry.runtime_metadata, _RECORD))
        wrapped = wrap(entry, _returning_first(outputs, forward), *rest)
        context.fw_metadata, _piece.has_hit = entry.runtime_metadata, True
        return wrapped

    entries._apply_runtime_wrappers = wrap_with_first_outputs


def _returning_first(outputs: list[Any], forward: Callable[..., Any]) -> Callable[..., Any]:
    pending = [outputs]

    def run(arguments: list[Any]) -> Any:
        return pending.pop() if pending else forward(arguments)

    vars(run)["_boxed_call"] = True
    return run


def _is_plain(value: Any) -> bool:
    if type(value) is not FakeTensor:
        return False
    if value.layout != torch.strided or value.is_conj() or value.is_neg():
        return False
    numbers = *value.shape, *value.stride(), value.storage_offset()
    return all(type(each) is int for each in (*numbers, value.untyped_storage().nbytes()))


def _is_only_layout(value: Any) -> bool:
    if not _is_plain(value) or value.constant is not None:
        return False
    return value._base is None or (_is_plain(value._base) and value._base.dtype == value.dtype)


def _record(outputs: list[Any]) -> tuple[list[Any], list[int]] | None:
    """Describes the distinct tensors, bases before their views, and says which each output is."""
    if not all(map(_is_only_layout, outputs)):
        return None
    tensors: list[Any] = []
    places: dict[int, int] = {}
    storages: dict[int, int] = {}

    def place_of(tensor: Any) -> int:
        if id(tensor) not in places:
            base = None if tensor._base is None else place_of(tensor._base)
            storage = tensor.untyped_storage()
            number = storages.setdefault(storage._cdata, len(storages))
            layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
            places[id(tensor)] = len(tensors)
            tensors.append((base, number, storage.nbytes(), tensor.device, tensor.dtype, layout))
        return places[id(tensor)]

    return tensors, list(map(place_of, outputs))


def _rebuild(record: tuple[list[Any], list[int]]) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    storages: dict[int, Any] = {}
    for base, number, size, device, dtype, (shape, strides, offset) in record[0]:
        if base is not None:
            tensors.append(tensors[base].as_strided(shape, strides, offset))
            continue
        if number not in storages:
            storages[number] = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        empty = torch.empty(0, dtype=dtype, device=device)
        tensors.append(empty.set_(storages[number], offset, shape, strides))
    return [tensors[place] for place in record[1]]
