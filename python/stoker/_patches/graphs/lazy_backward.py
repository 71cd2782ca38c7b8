"""Makes a cached backward graph follow the switches that are set when it first runs.

PyTorch looks a graph up when its forward runs, but usually compiles the backward only when that
first runs. A job may change a global switch in between, so the key cannot say what the backward was
compiled under. The entry therefore records that. A job that hits compares the record with its own
switches at its first backward, and compiles the entry's backward graph again if they differ.

`retain_graph` is found out as late. A backward that was compiled without it may overwrite saved
tensors, which PyTorch calls donated buffers, and so is compiled again for a job that retains them.
"""

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from stoker._compile.graph_key import present_settings
from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__, tested_with="torch 2.14", without_it="traces graphs again, and caches only their code"
)

# The attribute that holds the record. It has no type of Stoker's, so stock PyTorch can unpickle it.
_RECORD = "stoker_settings_and_graph"

# A boxed function takes its arguments as one list, which it may empty to free them early.
Boxed = Callable[[list[Any]], Any]


class _Forward(threading.local):
    """While this thread looks up or compiles a forward graph, the compiler for its backward."""

    backward_compiler: Callable[..., Boxed] | None = None
    metadata: Any = None  # Of the entry that has hit, while it is being loaded.


_forward = _Forward()


@PATCH.installer("torch._dynamo.backends.common")
def install_around_forward(common: Any) -> None:
    compile_graph = expect(
        common.aot_module_simplified, "mod", "args", "fw_compiler", "bw_compiler"
    )

    @functools.wraps(compile_graph)
    def compile_and_note(*arguments: Any, **named: Any) -> Any:
        outer, _forward.backward_compiler = _forward.backward_compiler, named.get("bw_compiler")
        try:
            return compile_graph(*arguments, **named)
        finally:
            _forward.backward_compiler = outer

    common.aot_module_simplified = compile_and_note


@PATCH.installer("torch._functorch._aot_autograd.autograd_cache")
def install_at_store(autograd_cache: Any) -> None:
    save = expect(autograd_cache.AOTAutogradCache.save, "key", "entry")

    @functools.wraps(save)
    def record_and_save(key: str, entry: Any, *rest: Any, **named: Any) -> None:
        with PATCH.guard():
            # A backward that was compiled along with its forward is covered by the key.
            if entry.compiled_bw is not None and _forward.backward_compiler is None:
                record = present_settings(), entry.serialized_bw_module
                setattr(entry.compiled_bw, _RECORD, record)
        if PATCH.is_on():
            save(key, entry, *rest, **named)

    autograd_cache.AOTAutogradCache.save = staticmethod(record_and_save)


@PATCH.installer("torch._functorch._aot_autograd.aot_autograd_result")
def install_at_hit(results: Any) -> None:
    entries = results.GenericAOTAutogradResult
    load = expect(entries.wrap_post_compile, "self")

    @functools.wraps(load)
    def load_and_note(entry: Any, *arguments: Any, **named: Any) -> Any:
        # `_CheckedBackward` changes the metadata, which must stay true to the entry's own code.
        entry = copy.copy(entry)
        _forward.metadata = entry.runtime_metadata = copy.copy(entry.runtime_metadata)
        try:
            return load(entry, *arguments, **named)
        finally:
            _forward.metadata = None

    entries.wrap_post_compile = load_and_note
    for backward in (results.CompiledBackward, results.BundledCompiledBackward):
        backward.post_compile = _checking(expect(backward.post_compile, "self", "result"))


def _checking(post_compile: Callable[..., Boxed]) -> Callable[..., Boxed]:
    """Wraps the method that turns a cached backward into the function that autograd calls."""

    @functools.wraps(post_compile)
    def post_compile_with_check(self: Any, *arguments: Any, **named: Any) -> Boxed:
        cached = post_compile(self, *arguments, **named)
        if not hasattr(self, _RECORD) or _forward.backward_compiler is None:
            return cached
        settings, graph = getattr(self, _RECORD)
        compiler, metadata = _forward.backward_compiler, _forward.metadata
        checked = _CheckedBackward(cached, settings, graph, compiler, metadata)
        run: Any = torch.compiler.disable(checked.run)
        run._boxed_call = True
        return run  # type: ignore[no-any-return]

    return post_compile_with_check


class _CheckedBackward:
    """Runs the cached backward, or one of its own if its first call shows that it does not fit."""

    def __init__(
        self,
        cached: Boxed,
        settings: dict[str, str],
        graph: Any,
        compiler: Callable[..., Boxed],
        metadata: Any,
    ) -> None:
        self._cached = cached
        self._unchecked_settings: dict[str, str] | None = settings
        self._graph = graph
        self._compiler = compiler
        # Autograd refuses `retain_graph` while its metadata lists donated buffers. So they are
        # listed only once the first call has settled on the code that overwrites them.
        self._metadata = metadata
        self._donated, metadata.bw_donated_idxs = metadata.bw_donated_idxs, []
        self._is_stale = False
        self._by_layout: dict[object, Boxed] = {}

    def run(self, arguments: list[Any]) -> Any:
        if (recorded := self._unchecked_settings) is not None:
            # Compiling imports config modules that a job which hits may never load.
            present = present_settings()
            self._is_stale = any(present.get(name, was) != was for name, was in recorded.items())
            if self._donated and torch._C._autograd._get_current_graph_task_keep_graph():
                self._is_stale = True
            if not self._is_stale:
                self._metadata.bw_donated_idxs = self._donated
            self._unchecked_settings = None
        if not self._is_stale:
            return self._cached(arguments)
        # The stored graph has lost its symbolic sizes, so it is compiled for each set of real ones.
        layout = tuple(map(_layout, arguments))
        if layout not in self._by_layout:
            self._by_layout[layout] = self._compile(arguments)
        return self._by_layout[layout](arguments)

    def _compile(self, arguments: list[Any]) -> Boxed:
        from torch._dynamo.utils import get_metrics_context
        from torch._guards import TracingContext, tracing
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        examples = [
            mode.from_tensor(each.detach(), static_shapes=True) if torch.is_tensor(each) else each
            for each in arguments
        ]
        graph = _restore(self._graph)
        with tracing(TracingContext(mode)), get_metrics_context():
            return self._compiler(graph, examples)


def _restore(stored: Any) -> torch.fx.GraphModule:
    """Rebuilds a graph that PyTorch stored as Python code, by tracing that code."""
    attributes, *rest = stored.args
    graph: torch.fx.GraphModule = stored.fn(attributes | {"_tracer_cls": _OperatorTracer}, *rest)
    return graph


class _OperatorTracer(torch.fx.Tracer):
    """Keeps every operator. The default would run one that has no inputs, and store its result."""

    def trace(self, *arguments: Any, **named: Any) -> torch.fx.Graph:
        with _RecordOperators(self):
            return super().trace(*arguments, **named)


class _RecordOperators(torch.overrides.TorchFunctionMode):
    def __init__(self, tracer: torch.fx.Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.OpOverload):
            return self._tracer.create_proxy("call_function", func, args, kwargs or {})
        return func(*args, **kwargs or {})


def _layout(value: Any) -> object:
    if torch.is_tensor(value):
        return value.shape, value.stride()
    return value if isinstance(value, int | float) else None
