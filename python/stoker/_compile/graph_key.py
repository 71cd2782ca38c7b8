"""What a compiled graph depends on beyond PyTorch's own key, and when no key can cover it.

The key fails closed: a graph that has anything which cannot be described skips the cache.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch

from stoker._compile import code_identity, constants, custom_operators, foreign_patches, toolchain
from stoker._compile.description import Describer
from stoker._compile.switches import switches

# These variables change what Triton builds. Those that name its cache, home and libdevice are left
# out, since Inductor sets them itself and checks libdevice on a hit.
_TRITON_VARIABLE = re.compile(
    r"TRITON_(?!.*CACHE|HOME$|LIBDEVICE_PATH$).*|DISABLE_.*_OPT|PTXAS_OPTIONS"
)
_COLLECTIVE = re.compile(r"_?(c10d|dtensor|symm_mem|fsdp)\w*\.|torch\.distributed\.")

# A node's notes are its `meta`. These only say where it came from, or repeat what the key has.
_IRRELEVANT_NOTES = frozenset(
    [
        "creation_timestamp",
        "example_value",
        "from_node",
        "grapharg",
        "nn_module_stack",
        "seq_nr",
        "source_fn_stack",
        "stack_trace",
        "tensor_meta",
        "unbacked_bindings",
        "val",
    ]
)
# Tracing leaves these notes for Inductor. Its others name sources, or count a process's work.
_NOTES_FOR_INDUCTOR = (
    "custom",
    "dislike_padding",
    "inductor_realize_to_strides",
    "low_precision_pointwise_barrier",
    "user_visible_output_idxs",
)


class GraphKey:
    """Stoker's part of the key of one graph, for the autograd cache or else the FX graph cache.

    `inputs` and `facts` are what the key is made of. `decompositions` is the table that autograd
    has been given, and `compilers` are the functions that it hands its graphs to.
    """

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        inputs: Sequence[object],
        vector_isa: Callable[[], str],
        *,
        for_autograd: bool,
        decompositions: Mapping[Any, object] | None = None,
        compilers: Sequence[object] = (),
    ) -> None:
        self._for_autograd = for_autograd
        # The FX graph cache is given the outcome of tracing. So a value that only tracing acts on
        # goes through `_tracing`, and if it cannot be described only the autograd cache is skipped.
        self._tracing, self._lowering = Describer(), Describer()
        self.inputs = [self._tracing(value) for value in inputs]
        self.facts: dict[str, str] = {}
        # The search for patches is slow, so it goes first, while the processor is still being
        # probed. What probing might change is read after `_host` has waited for that.
        patches = foreign_patches.foreign(decompositions) + foreign_patches.among(compilers)
        self.facts |= foreign_patches.arrangement(decompositions)
        self._add_patches([patch for patch in patches if not patch.operator])
        self.facts |= _host(graph, inputs, vector_isa) | constants.facts()
        self._add_switches()
        self._add_nodes(graph)
        if for_autograd:
            self._add_custom_operators(graph, patches, decompositions)
        self._add_ranks(graph)
        if not for_autograd:
            # A backward graph may overwrite these saved tensors. Under `retain_graph` it has none.
            self.facts["donated buffers"] = str(torch._inductor.utils.get_donated_idxs() or [])
        self.assumptions = Assumptions(inputs, self._tracing.symbols)
        self.facts["assumptions"] = self.assumptions.at_lookup

    def digest(self) -> str:
        return code_identity.digest(repr([self.inputs, self.facts]))

    def why_unsound(self) -> str | None:
        """Says why two graphs with this key might compile differently. None if they cannot."""
        for describer in (
            [self._lowering, self._tracing] if self._for_autograd else [self._lowering]
        ):
            if describer.unknown:
                return f"the key cannot describe a {describer.unknown[0]}"
            # With a tag, the user vouches that it changes whenever such code does.
            if describer.foreign_code and not torch.compiler.config.cache_key_tag:
                return f"the key cannot see the code of {describer.foreign_code[0]}"
        return None

    def _add_switches(self) -> None:
        for name, value in switches():
            describe = self._lowering if name.startswith("torch._inductor.") else self._tracing
            self.facts[name] = describe(value)

    def _add_patches(self, patches: Sequence[foreign_patches.ForeignPatch]) -> None:
        for patch in patches:
            describe = self._lowering if patch.is_in_inductor else self._tracing
            describe.foreign_code.append(patch.place)
            name = f"patch of {patch.place}"
            self.facts[name] = self.facts.get(name, "") + code_identity.signature(patch.code)

    def _add_nodes(self, graph: torch.fx.GraphModule) -> None:
        """Adds what PyTorch's key misses by having the graph only as Python code.

        That code has the names of constants and operators but not their contents, and has no notes.
        """
        hidden = []
        for number, node in enumerate(nodes(graph)):
            for candidate in (node.target, *node.args[:1]):
                # Inductor wraps an operator that writes to its inputs, and makes it an argument.
                if name := code_identity.foreign_operator_name(candidate):
                    self.facts[f"call {number} of {name}"] = self._foreign_call(node, candidate)
            if self._for_autograd:
                notes = {k: v for k, v in node.meta.items() if k not in _IRRELEVANT_NOTES}
                hidden.append(self._named_by(node, graph) + self._tracing(notes))
            else:
                hints = list(map(node.meta.get, _NOTES_FOR_INDUCTOR))
                hidden.append(self._frozen_weight(node) + self._lowering(hints))
        self.facts["constants and notes"] = code_identity.digest(repr(hidden))

    def _add_custom_operators(
        self,
        graph: torch.fx.GraphModule,
        patches: Sequence[foreign_patches.ForeignPatch],
        decompositions: Mapping[Any, object] | None,
    ) -> None:
        """Adds the code that tracing runs for them, and the installed packages that own it."""
        candidates = (each for node in nodes(graph) for each in (node.target, *node.args[:1]))
        if names := set(filter(None, map(code_identity.foreign_operator_name, candidates))):
            code = custom_operators.describe(names, patches, decompositions)
            self._tracing.foreign_code += code.foreign_code
            self._tracing.foreign_code += [f"an operator that reads a {x}" for x in code.unknown]
            self._tracing.names_ranks |= code.names_ranks or code.may_ask_for_rank
            self.facts["packages of operators"] = ", ".join(sorted(code.packages))
            # A tag lets such a graph be cached, and a partial description may vary by process.
            is_whole = not (code.foreign_code or code.unknown)
            self.facts["code of operators"] = code.digest() if is_whole else "unknown"

    def _frozen_weight(self, node: torch.fx.Node) -> str:
        """Describes the weight that a node reads under `freezing`. PyTorch keys only its form.

        Yet Inductor builds scalars into the code, merges weights that are one tensor, and stores
        those that it has packed for a template with the entry.
        """
        if node.op != "get_attr" or not torch._inductor.config.freezing:
            return ""
        value = attrgetter(str(node.target))(node.graph.owning_module)
        if not isinstance(value, torch.Tensor):
            return ""
        return self._lowering(value) + self._lowering.contents(value)

    def _foreign_call(self, node: torch.fx.Node, operator: Any) -> str:
        """Describes a call of a custom operator. The code depends on what it says it returns."""
        from torch._inductor.lowering import fallbacks, lowerings

        if operator in lowerings and operator not in fallbacks:
            self._lowering.foreign_code.append(f"the lowering of {operator}")
        declared = f"{getattr(operator, '_schema', '')} {getattr(operator, '_tags', '')}"
        return f"{declared}: {Describer()(list(_tensors([_value(node)])))}"

    def _named_by(self, node: torch.fx.Node, graph: torch.fx.GraphModule) -> str:
        """Describes the function, module or constant that one of Dynamo's nodes refers to."""
        describe = self._tracing
        if node.op == "call_function":
            if not _is_vouched_for(node):
                describe.foreign_code += code_identity.foreign_parts(node.target)
                if node.graph is not graph.graph and not _is_cacheable_call(node):
                    describe.foreign_code.append(str(node.target))
            return ""
        if node.op not in ("get_attr", "call_module"):
            return ""
        *path, name = str(node.target).split(".")
        owner: Any = functools.reduce(getattr, path, node.graph.owning_module)
        if name in owner._parameters or name in owner._buffers:
            return ""  # Autograd makes it an input.
        value = getattr(owner, name)
        if isinstance(value, torch.fx.GraphModule):
            return ""  # `nodes` visits nested graphs too.
        if isinstance(value, torch.nn.Module):  # Its settings and hooks are not in the graph.
            describe.unknown.append(type(value).__qualname__)
            return ""
        if isinstance(value, torch.Tensor):
            return describe(value) + describe.contents(value)
        return describe(value)

    def _add_ranks(self, graph: torch.fx.GraphModule) -> None:
        """Tracing and Inductor's passes ask for the rank, and build the answer into the graph."""
        distributed = torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            return
        collectives = [node for node in nodes(graph) if _is_collective(node)]
        if collectives or self._tracing.names_ranks:
            self.facts["rank"] = f"{distributed.get_rank()} of {distributed.get_world_size()}"
        arguments = [each for node in collectives for each in (*node.args, *node.kwargs.values())]
        names = {each for each in arguments if isinstance(each, str)}
        for group, name in distributed.distributed_c10d._world.pg_names.items():
            if name in names:
                self.facts[f"group {name}"] = self._tracing(group)


class Assumptions:
    """What is assumed of the symbols that an entry cannot guard.

    PyTorch stores with an entry only the guards on whole numbers that are inputs of the graph. A
    Python float, or the value of a scalar tensor, is a symbol too. What Dynamo has assumed of such
    a symbol goes in the key. If compiling assumes more, the entry must not be stored: a job that
    hit it would get that value built in, with no guard to notice when its own changes.
    """

    def __init__(self, inputs: Sequence[object], symbols: set[Any]) -> None:
        context = torch._guards.TracingContext.try_get()
        shapes = context and context.fake_mode and context.fake_mode.shape_env
        self._shapes = weakref.ref(shapes) if shapes else lambda: None
        guarded = {
            value.node.expr
            for value in inputs
            if isinstance(value, torch.SymInt) and getattr(value.node, "hint", None) is not None
        }
        self._symbols = symbols - guarded if shapes else set()
        self.at_lookup = self._describe()

    def __bool__(self) -> bool:
        return bool(self._symbols)

    def still_hold(self) -> bool:
        return self._describe() == self.at_lookup

    def _describe(self) -> str:
        shapes = self._shapes()
        if not self._symbols or shapes is None:
            return ""
        known = [f"{shapes.replace(s)} in {shapes.var_to_range.get(s)}" for s in self._symbols]
        guards = {str(g.expr) for g in shapes.guards if g.expr.free_symbols & self._symbols}
        return "; ".join(sorted([*known, *guards]))


def present_settings() -> dict[str, str]:
    """Describes the settings that a job may change between a graph's forward and its backward."""
    describe = Describer()
    return {
        **{name: describe(value) for name, value in switches()},
        **_triton_variables(),
        "default dtype": str(torch.get_default_dtype()),
        "threads": str(torch.get_num_threads()),
    }


def _is_vouched_for(node: torch.fx.Node) -> bool:
    """Whether the user has given PyTorch a hash of the function that the node calls."""
    name = f"{getattr(node.target, '__module__', '')}.{getattr(node.target, '__name__', '')}"
    marked = torch._inductor.config.unsafe_marked_cacheable_functions
    return bool(node.meta.get("user_cache_hash")) or name in marked


def _is_cacheable_call(node: torch.fx.Node) -> bool:
    """Applies PyTorch's own check of a call, which it makes only in the outermost graph."""
    from torch._functorch._aot_autograd import autograd_cache

    try:
        if inspect.isfunction(node.target):
            autograd_cache.check_node_safe(node)
    except autograd_cache.BypassAOTAutogradCache:
        return False
    return True


def _is_collective(node: torch.fx.Node) -> bool:
    if node.op != "call_function":
        return False
    # Inductor wraps an operator that writes to its inputs, and makes it an argument.
    names = [
        str(each)
        for each in (node.target, *node.args[:1])
        if isinstance(each, code_identity.OPERATORS)
    ]
    return any(map(_COLLECTIVE.match, names or [f"{getattr(node.target, '__module__', '')}."]))


def _host(
    graph: torch.nn.Module, inputs: Sequence[object], vector_isa: Callable[[], str]
) -> dict[str, str]:
    facts = {
        "machine": f"{os.uname().machine} {torch.backends.cpu.get_cpu_capability()}",
        "autocast": " ".join(
            f"{device}={torch.get_autocast_dtype(device)}"
            for device in ("cpu", "cuda", "xpu")
            if torch.is_autocast_enabled(device)
        ),
        "default dtype": str(torch.get_default_dtype()),
    }
    # Finding the vector ISA builds probes, which a graph that is all on a GPU should not wait for.
    kinds = devices(graph, inputs)
    if "cpu" in kinds:
        facts |= processor(vector_isa)
    if kinds - {"cpu"}:  # The entry of a GPU graph carries kernels that Triton has built.
        facts |= _triton_variables()
    return facts


def devices(graph: torch.nn.Module, inputs: Sequence[object]) -> set[str]:
    values = [*inputs, *(_value(node) for node in nodes(graph))]
    return {tensor.device.type for tensor in _tensors(values)}


def processor(vector_isa: Callable[[], str]) -> dict[str, str]:
    """Describes what C++ kernels are generated for."""
    return {
        "vector ISA": vector_isa(),
        "threads": str(torch.get_num_threads()),
        "toolchain": toolchain.digest(),
    }


def _triton_variables() -> dict[str, str]:
    # Inductor points Triton at the tools that ship with torch, but only once it has compiled.
    own = os.path.dirname(torch.__file__)
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if _TRITON_VARIABLE.fullmatch(name) and not value.startswith(own)
    }


def nodes(graph: torch.nn.Module) -> Iterator[torch.fx.Node]:
    """Yields the nodes of a graph and of the graphs that are nested in it."""
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def _value(node: torch.fx.Node) -> object:
    return node.meta.get("val", node.meta.get("example_value"))


def _tensors(values: Sequence[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
