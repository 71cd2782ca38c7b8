"""Every change that Stoker makes to PyTorch's private graph and autotune caches.

Each module is changed just after it is imported, since Inductor takes seconds to import and a
process that never compiles should not pay that. If anything there is not as expected, all of
the changes to caches stand down, with one warning. Kernels still come through `stoker-c++`.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import importlib
import inspect
import json
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from stoker._compile import early_builds, explanation, graph_key
from stoker._compile.entries import Entries, Graphs
from stoker._compile.import_hook import after_import

WRAPPER = "stoker-c++"

_INDUCTOR = "torch._inductor.config"
_FUNCTORCH = "torch._functorch.config"
_DYNAMO = "torch._dynamo.config"

# Settings under which ranks wait for each other while they compile. A rank that hit would leave
# one that missed waiting for ever, so all of them miss. Not every version has each setting.
_RANKS_PARTITION_TOGETHER = [(_FUNCTORCH, "_sync_decision_cross_ranks")]
_RANKS_LOWER_TOGETHER = [
    (_INDUCTOR, "distributed_max_autotune_gemm"),
    (_INDUCTOR, "aten_distributed_optimizations.enable_overlap_scheduling"),
    (_INDUCTOR, "aten_distributed_optimizations.spmd_check"),
    ("torch._inductor.config_comms", "runtime_estimations_align_across_all_distributed_ranks"),
]
_RANKS_RECOMPILE_TOGETHER = [
    (_DYNAMO, "enable_compiler_collectives"),
    (_FUNCTORCH, "_sync_cache_decision_cross_ranks"),
    *_RANKS_PARTITION_TOGETHER,
    *_RANKS_LOWER_TOGETHER,
]

_stood_down = False
# PyTorch's and Stoker's parts of the key that this thread made last, until its lookup takes them.
_latest = threading.local()
# By key, for the graphs that have any. A backward graph is stored long after its lookup.
_assumptions: dict[str, graph_key.Assumptions] = {}


class _Differs(Exception):
    pass


def changes() -> list[tuple[str, Callable[[Any], None]]]:
    """Each with the module that it is made to."""
    return [
        (_INDUCTOR, _use_wrapper),
        ("torch._inductor.cpp_builder", _see_through_wrapper),
        ("torch._inductor.codecache", _name_kernels_by_real_compiler),
        ("torch.utils.cpp_extension", _name_real_compiler_to_ninja),
        ("torch._inductor.cpu_vec_isa", _load_probes_here),
        ("torch._inductor.remote_cache", _serve_remote_caches),
        ("torch._inductor.codecache", _complete_graph_keys),
        ("torch._inductor.codecache", _check_fx_graph_entries),
        ("torch._functorch._aot_autograd.autograd_cache", _check_autograd_entries),
        ("torch._functorch.partitioners", _partition_without_deadlock),
        ("torch._inductor.codecache", _offer_every_variant),
        ("torch._inductor.codecache", _share_template_timings),
        ("torch._inductor.codegen.wrapper", early_builds.build_kernels_as_written),
        ("torch._inductor.runtime.autotune_cache", _keep_winner_locally),
        ("torch._inductor.runtime.triton_heuristics", _run_winner),
    ]


def attach() -> None:
    for name, change in changes():
        after_import(name, functools.partial(_apply, change, name))


def _apply(change: Callable[[Any], None], module: str) -> None:
    with _or_stand_down():
        change(sys.modules[module])


@contextlib.contextmanager
def _or_stand_down() -> Iterator[None]:
    global _stood_down  # noqa: PLW0603
    try:
        yield
    except (AttributeError, ImportError, LookupError, OSError, TypeError, _Differs) as difference:
        if not _stood_down:
            _stood_down = True
            warnings.warn(
                f"Stoker does not cache graphs on torch {torch.__version__}, whose compiler differs"
                f" from those it knows ({difference!r}). Kernels are still cached.",
                stacklevel=1,
            )


def _expect(function: Callable[..., Any], *parameters: str) -> Callable[..., Any]:
    if tuple(inspect.signature(function).parameters)[: len(parameters)] != parameters:
        raise _Differs(f"{function.__qualname__} takes other parameters")
    return function


def _setting(module: str, name: str) -> Any:
    """Its default is what Stoker changes: a setting that is merely set holds for one thread."""
    entry = importlib.import_module(module)._config[name]
    if not hasattr(entry, "default"):
        raise _Differs(f"{module}.{name} has no default")
    return entry


def _ranks_wait(settings: list[tuple[str, str]]) -> bool:
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return False
    return distributed.get_world_size() > 1 and any(
        getattr(importlib.import_module(module), name, False) for module, name in settings
    )


@functools.cache
def _probe_processor() -> None:
    """Inductor would build and load its probes one after another. It remembers their outcomes."""
    from torch._inductor.cpu_vec_isa import supported_vec_isa_list, x86_isa_checker

    features = set(x86_isa_checker())
    with ThreadPoolExecutor() as threads:
        for isa in supported_vec_isa_list:
            if features.issuperset(str(isa).split()):
                threads.submit(contextvars.copy_context().run, bool, isa)


def vector_isa() -> str:
    from torch._inductor.cpu_vec_isa import pick_vec_isa
    from torch._inductor.exc import InvalidCxxCompiler

    _probe_processor()
    try:
        isa = pick_vec_isa()
    except InvalidCxxCompiler:
        return "no compiler"
    return f"{isa} {isa.build_arch_flags()}" if isa else "none"


# The compiler


def _real_compiler() -> str:
    return os.environ.get("STOKER_CXX") or "g++"


def _use_wrapper(_: Any) -> None:
    """Inductor may have read its environment before Stoker had set it."""
    _setting(_INDUCTOR, "cpp.cxx").default = (None, WRAPPER)
    _setting(_INDUCTOR, "cpp_cache_precompile_headers").default = False


def _see_through_wrapper(cpp_builder: Any) -> None:
    """Inductor may choose flags, floating-point ones among them, by the compiler's name."""

    def ask_of_real_compiler(question: Callable[[str], bool], compiler: str) -> bool:
        return question(_real_compiler() if compiler == WRAPPER else compiler)

    for name in ("_is_gcc", "_is_clang"):
        question = _expect(getattr(cpp_builder, name), "cpp_compiler")
        setattr(cpp_builder, name, functools.partial(ask_of_real_compiler, question))


def _name_kernels_by_real_compiler(codecache: Any) -> None:
    """Inductor's local cache knows a kernel's compiler by its command, which is now always ours."""
    write = _expect(codecache.write, "content", "extension", "extra")

    @functools.wraps(write)
    def write_for_compiler(
        content: Any, extension: str, extra: str = "", *rest: Any, **named: Any
    ) -> Any:
        if WRAPPER in extra:
            extra += graph_key.toolchain()
        return write(content, extension, extra, *rest, **named)

    codecache.write = write_for_compiler


def _name_real_compiler_to_ninja(cpp_extension: Any) -> None:
    """Ninja, and the ccache or sccache that PyTorch adds, know a compiler by its command too."""
    if not hasattr(cpp_extension, "_wrap_compiler"):
        return
    wrap = _expect(cpp_extension._wrap_compiler, "compiler")

    def command(compiler: str | list[str]) -> Any:
        if compiler in (WRAPPER, [WRAPPER]):
            return ["env", f"STOKER_CXX={_real_compiler()}", WRAPPER]
        return wrap(compiler)

    cpp_extension._wrap_compiler = command


def _load_probes_here(cpu_vec_isa: Any) -> None:
    """Inductor loads each probe, and so libtorch, in a new Python: seconds on every new node.

    It probes only for what the processor says it has, and loading a probe does not run it.
    """
    isa = cpu_vec_isa.VecISA
    if not hasattr(isa, "_probe_load"):  # Older versions, which lose only time by it.
        return
    in_new_process = _expect(isa._probe_load, "self", "output_path")

    def load(self: Any, output_path: str) -> Any:
        try:
            ctypes.CDLL(output_path)
        except OSError:
            return in_new_process(self, output_path)
        return True

    isa._probe_load = load


# Remote caches


class _Profiles(Entries):
    """A profile decides when a rank recompiles, so ranks that recompile together get none."""

    def __init__(self) -> None:
        super().__init__("pgo", mutable=True)

    def get(self, key: str, fields: Any = None) -> bytes | None:
        return None if _ranks_wait(_RANKS_RECOMPILE_TOGETHER) else super().get(key, fields)


def _serve_remote_caches(remote_cache: Any) -> None:
    if "backend_override_cls" not in inspect.getsource(remote_cache.RedisRemoteCache):
        raise _Differs("RedisRemoteCache takes no other back end")
    fx_graphs = Graphs("fx-graph", counts_time=True)
    # An autograd entry's time includes that of its FX graphs, which count for themselves.
    autograd_graphs = Graphs("autograd", counts_time=False)
    caches: list[tuple[Any, Callable[[], object], Any]] = [
        (
            remote_cache.RemoteFxGraphCache,
            lambda: fx_graphs,
            _setting(_INDUCTOR, "fx_graph_remote_cache"),
        ),
        (
            remote_cache.RemoteAOTAutogradCache,
            lambda: autograd_graphs,
            _setting(_FUNCTORCH, "enable_remote_autograd_cache"),
        ),
        (
            remote_cache.RemoteAutotuneCache,
            lambda: Entries("autotune"),
            _setting(_INDUCTOR, "autotune_remote_cache"),
        ),
        (
            remote_cache.RemoteDynamoPGOCache,
            _Profiles,
            _setting(_DYNAMO, "automatic_dynamic_remote_pgo"),
        ),
    ]
    nothing = types.SimpleNamespace(get=lambda key: None, put=lambda key, data: None)
    for cache, backend, switch in caches:
        cache.backend_override_cls = lambda backend=backend: nothing if _stood_down else backend()
        if switch.default is None:  # One that the user has turned off stays off.
            switch.default = True


# Graphs


def _complete_graph_keys(codecache: Any) -> None:
    """Adds to the object that PyTorch hashes, so its local caches get the right keys too."""
    details, bypass = codecache.FxGraphHashDetails, codecache.BypassFxGraphCache
    gather = _expect(details.__init__, "self", "gm", "example_inputs")
    if details.__name__ not in inspect.getsource(codecache.compiled_fx_graph_hash):
        raise _Differs(f"graph keys are not made from {details.__name__}")

    def gather_more(self: Any, gm: Any, example_inputs: Any, *rest: Any, **named: Any) -> None:
        gather(self, gm, example_inputs, *rest, **named)
        if _stood_down or gm is None:
            return
        for_autograd = type(self) is not details
        reason: str | None = "this torch differs from those that Stoker knows"
        with _or_stand_down():
            reason = _add_to_key(self, gm, example_inputs, for_autograd)
        if reason:
            if not for_autograd:
                early_builds.expect_kernels(gm)
            raise bypass(reason)

    details.__init__ = gather_more


def _add_to_key(details: Any, graph: Any, inputs: Any, for_autograd: bool) -> str | None:
    """Returns why the graph must skip the cache, if it must."""
    if _ranks_wait(_RANKS_LOWER_TOGETHER + (_RANKS_PARTITION_TOGETHER if for_autograd else [])):
        return "ranks compile this graph together"
    decompositions = details.aot_config.decompositions if for_autograd else None
    try:
        key = graph_key.GraphKey(
            graph, inputs, vector_isa, for_autograd=for_autograd, decompositions=decompositions
        )
    except (RuntimeError, ValueError) as error:  # An unusual tensor may refuse any question.
        return f"the key cannot describe this graph: {error}"
    if reason := key.why_unsound():
        return reason
    details.stoker = key.digest()
    _latest.key = vars(details), key
    return None


def _store_only_what_was_keyed(cache: Any, method: str) -> None:
    """Drops an entry if compiling it assumed something that neither its key nor its guards say."""
    save = _expect(getattr(cache, method), "key")

    @functools.wraps(save)
    def save_if_sound(key: str, *arguments: Any, **named: Any) -> None:
        with _or_stand_down():
            if key in _assumptions and not _assumptions[key].still_hold():
                return
        save(key, *arguments, **named)

    setattr(cache, method, staticmethod(save_if_sound))


def _check_fx_graph_entries(codecache: Any) -> None:
    _store_only_what_was_keyed(codecache.FxGraphCache, "_save_graph")


def _check_autograd_entries(autograd_cache: Any) -> None:
    _store_only_what_was_keyed(autograd_cache.AOTAutogradCache, "save")


def _partition_without_deadlock(partitioners: Any) -> None:
    """Ranks that partition together never hit, so they make these collectives at every start.

    Under the Python dispatcher a collective holds the GIL while it waits for the lock on gloo's
    queue. Gloo's worker holds that lock while it waits for the GIL, to free the last one's tensors.
    """
    from torch._dispatch.python import no_python_dispatcher

    agree = partitioners._sync_decision_cross_ranks

    def agree_outside_dispatcher(*arguments: Any, **named: Any) -> Any:
        with no_python_dispatcher():
            return agree(*arguments, **named)

    partitioners._sync_decision_cross_ranks = agree_outside_dispatcher


def _offer_every_variant(codecache: Any) -> None:
    guarded = codecache.GuardedCache
    load = _expect(guarded.iterate_over_candidates.__func__, "cls", "local", "remote_cache", "key")

    def candidates(cls: Any, local: bool, remote_cache: Any, key: str) -> Iterator[Any]:
        parts, ours = vars(_latest).pop("key", ({}, None))
        if ours and ours.assumptions:
            _assumptions[key] = ours.assumptions
        graphs = getattr(remote_cache, "backend", None)
        if not isinstance(graphs, Graphs):
            yield from load(cls, local, remote_cache, key)
            return
        yield from load(cls, local, None, key)
        variants: Iterator[bytes] = iter(())
        with _or_stand_down():
            if not _stood_down:
                fields = explanation.fields(parts, ours) if ours else []
                variants = graphs.variants(remote_cache._get_key(key), fields)
        for data in variants:
            # PyTorch's own code unpickles it, and passes over one that will not load.
            entry = types.SimpleNamespace(get=lambda _, data=data: remote_cache.serde.decode(data))
            yield from load(cls, False, entry, key)
        early_builds.expect_kernels(parts.get("gm"))

    guarded.iterate_over_candidates = classmethod(candidates)


# Autotuning


def _share_template_timings(codecache: Any) -> None:
    """Under max-autotune, everyone chooses among templates by the first timings of them."""
    cache = codecache.PersistentCache
    lookup = _expect(cache.lookup, "self", "choices", "op", "inputs", "benchmark")

    def shared_lookup(
        self: Any, choices: Any, op: str, inputs: str, benchmark: Any, *rest: Any, **named: Any
    ) -> Any:
        fields = None
        with _or_stand_down():
            fields = _template_fields(self, choices, op, inputs, [*rest, *named.values()])
        if fields is None:
            return lookup(self, choices, op, inputs, benchmark, *rest, **named)
        entries, key = Entries("timings"), json.dumps(fields)
        if (first := entries.get(key, fields)) is None:
            timings = lookup(self, choices, op, inputs, benchmark, *rest, **named)
            if len(timings) < len(choices) or min(timings.values()) == float("inf"):
                return timings
            entries.put(key, json.dumps([timings[choice] for choice in choices]).encode(), fields)
            if (first := entries.winner) is None:
                return timings
        return dict(zip(choices, json.loads(first), strict=True))

    cache.lookup = shared_lookup


def _template_fields(
    cache: Any, choices: Any, op: str, inputs: str, hints: list[object]
) -> list[tuple[str, str]] | None:
    """None if these timings are not to be shared."""
    config = importlib.import_module(_INDUCTOR)
    if _stood_down or not choices or config.force_disable_caches:
        return None
    # Ranks time collectives together.
    together = any("c10d" in getattr(getattr(c, "gm", None), "code", "") for c in choices)
    if together or not config.autotune_remote_cache:
        return None
    return [
        ("operator", op),
        ("inputs", f"{inputs} {[hint for hint in hints if hint is not None]}"),
        ("precision", torch.get_float32_matmul_precision()),
        ("device", json.dumps(cache.system)),
        ("tag", torch.compiler.config.cache_key_tag),
        *(graph_key.processor(vector_isa).items() if "cpu" in inputs else ()),
        *(("choice", choice.hash_key()) for choice in choices),
    ]


def _winner(cache: Any) -> bytes | None:
    """What beat the Triton configuration that this AutotuneCache saved last."""
    backend = cache.remote_cache and cache.remote_cache[0].backend
    return backend.winner if isinstance(backend, Entries) else None


def _keep_winner_locally(autotune_cache: Any) -> None:
    """A later run on this node reads the local cache first."""
    save = _expect(autotune_cache.AutotuneCache.save, "self", "config")

    @functools.wraps(save)
    def save_winner(self: Any, *arguments: Any, **named: Any) -> None:
        save(self, *arguments, **named)
        with _or_stand_down():
            if (winner := _winner(self)) and self.local_cache:
                cache, key = self.local_cache
                cache.put(key, json.loads(winner))

    autotune_cache.AutotuneCache.save = save_winner


# The stages of tuning a Triton kernel, in order, each with the option that brings it on.
_STAGES = {
    "autotune_to_one_config": "",
    "_combo_sequential_autotune": "combo_tuning_groups",
    "coordinate_descent_tuning": "coordinate_descent_tuning",
}


def _run_winner(triton_heuristics: Any) -> None:
    tuner = triton_heuristics.CachingAutotuner
    _expect(tuner._precompile_config, "self", "cfg")
    _expect(tuner.autotune_to_one_config, "self")
    _expect(tuner.coordinate_descent_tuning, "self", "launcher")
    stages = {name: option for name, option in _STAGES.items() if hasattr(tuner, name)}
    for number, name in enumerate(stages):
        setattr(tuner, name, _agreeing(getattr(tuner, name), list(stages.values())[number + 1 :]))


def _agreeing(stage: Callable[..., Any], later_options: list[str]) -> Callable[..., Any]:
    """Every stage saves its result. Only the last one's may compete to be the first winner."""

    @functools.wraps(stage)
    def tune(self: Any, *arguments: Any, **named: Any) -> Any:
        save = getattr(self, "save_cache_hook", None)
        if _stood_down or not inspect.ismethod(save):
            return stage(self, *arguments, **named)
        configs = [launcher.config for launcher in self.launchers]
        self.save_cache_hook = lambda *result, **more: setattr(self, "_unsaved", (result, more))
        try:
            launcher = stage(self, *arguments, **named)
        finally:
            self.save_cache_hook = save
        if any(map(self.inductor_meta.get, later_options)) or "_unsaved" not in vars(self):
            return launcher
        result, more = vars(self).pop("_unsaved")
        save(*result, **more)
        with _or_stand_down():
            if _winner(save.__self__) and _adopt(self, save.__self__, configs, result[0]):
                return launcher and self.launchers[0]
        return launcher

    return tune


def _adopt(tuner: Any, cache: Any, configs: list[Any], own: Any) -> bool:
    """Makes the winner the tuner's one launcher, if it differs from the tuner's own choice."""
    config = cache.read_best(tuner.inductor_meta, configs)
    if config is None or config.all_kwargs() == own.all_kwargs():
        return False
    # Without these marks the stage would be run again.
    vars(config).update({k: v for k, v in vars(own).items() if k.startswith("found_by_")})
    if tuner.fn.fn is None:  # The kernel was compiled in a worker.
        tuner.fn = tuner._reload_kernel().fn
    with tuner.lock:
        # The launchers that lost here have been closed, but Triton has the binary in its cache.
        compiled = tuner._precompile_config(config)
        tuner.launchers, tuner.compile_results = [compiled.make_launcher()], [compiled]
    return True
