"""What the steps of matching a saved tree against a state have in common.

Matching a node changes nothing. It gives a `Build`: a function to call once all tensors have been
read, which makes whatever changes are left and returns the restored value, or MISSING.
"""

import abc
import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils._pytree import tree_map_only

from stoker import Error
from stoker._checkpoint.state.class_labels import kind_of
from stoker._checkpoint.state.module_code import own_code, registered
from stoker._checkpoint.state.modules import StateDicts
from stoker._checkpoint.state.objects import MISSING, Path, class_name, show
from stoker._checkpoint.state.optimizers import ParameterIndex
from stoker._checkpoint.state.origins import Origins
from stoker._checkpoint.state.pickling import Trust, UntrustedError
from stoker._checkpoint.state.shards import ShardFinder, is_dtensor, sharded_dimensions

from .destinations import Destinations
from .fill_policy import Reuse
from .refilling import Refiller
from .tree import Branch, Node, SavedTensor, SavedValue, Source, entries_of

Build: TypeAlias = Callable[[], Any]


class Owner(NamedTuple):
    """The parameter whose optimizer state is being matched."""

    param: torch.Tensor
    saved_dtype: str | None
    saved_device: str | None
    step_on_device: bool
    was_sharded: bool


class Scope(NamedTuple):
    """The rules at one place in the state."""

    in_place: bool = True  # The containers are the caller's own, and not a state dict's.
    strict: bool = True  # A tensor of another shape is a mismatch, and not just an older value.
    detached: bool = False  # New tensors are plain ones, as in a module's state dict.
    device: torch.device | None = None  # Where new tensors go, if not where they were.
    owner: Owner | None = None
    private: bool = False  # It is for the user's loading code, so none of the template is reused.


# The rules for what is handed to `load_state_dict`: a copy of what was saved, whatever its form.
PRIVATE = Scope(in_place=False, strict=False, private=True)


class Matcher(abc.ABC):
    """One attempt to fill one state from one checkpoint."""

    def __init__(
        self,
        source: Source,
        state: Any,
        origins: Origins,
        *,
        weights_only: bool,
        cast: bool,
        partial: bool,
    ) -> None:
        self.source = source
        self.state = state
        self.cast = cast
        self.partial = partial
        self.trust = Trust(weights_only)
        self.trust.vouch(state)
        self.destinations = Destinations(source, ShardFinder())
        self.problems: list[str] = []
        self.missing: list[str] = []  # The keys of the state that are left as they were.
        self.filled_modules = 0
        self.state_dicts = StateDicts()
        self.last: list[Build] = []  # To run after everything else.
        self._refilled: dict[int, Any] = {}
        self.root = source.root(self.trust)
        saved_keys: set[Path] = {(str(key),) for key in entries_of(self.root)}
        self.reuse = Reuse(
            origins, source.changes, saved_keys - origins.root.steps if partial else set()
        )
        self.refiller = Refiller(self._refilled, self.reuse)

    @abc.abstractmethod
    def match(self, node: Node, template: Any, path: Path, scope: Scope) -> Build:
        """Matches any node. `template` is what the state has at `path`, or MISSING."""

    @functools.cached_property
    def index(self) -> ParameterIndex:
        return ParameterIndex(self.state, self.state_dicts)

    def problem(self, path: Path, text: str) -> Build:
        self.problems.append(f"{show(path)}: {text}")
        return constant(MISSING)

    def keep(self, template: Any, scope: Scope) -> Build:
        """For a part of the template that the checkpoint has nothing for."""
        if scope.private:
            template = tree_map_only(torch.Tensor, lambda own: own.detach().clone(), template)
        return constant(template)

    def check_kind(self, saved: str | None, target: Any, path: Path) -> bool:
        """Whether `target` may take the state of the class that `saved` names."""
        if saved is None or self.cast or saved == (own := kind_of(target)):
            return True
        noun = "optimizer" if isinstance(target, torch.optim.Optimizer) else "object"
        self.problem(
            path,
            f"saved by another kind of {noun}: {saved} in the checkpoint, but {own} in the state; "
            "cast=True loads it all the same",
        )
        return False

    @functools.cached_property
    def reshapable(self) -> set[int]:
        """The identities of the parameters that their modules' loading code may yet resize."""
        found = set()
        for _, module in self.index.modules:
            if loading := own_code(module).loading:
                found |= {
                    id(t) for name, t in registered(module).items() if name.startswith(loading)
                }
        return found

    @functools.cached_property
    def _sharded_parameters(self) -> dict[Any, torch.Tensor]:
        found: dict[Any, torch.Tensor] = {}
        for _, module in self.index.modules:
            for param in filter(is_dtensor, module.parameters()):
                dimensions = tuple(sharded_dimensions(param) or ())
                found.setdefault((tuple(param.shape), dimensions), param)
                found.setdefault(len(dimensions), param)
        return found

    def sharded_like(self, saved: SavedTensor) -> torch.Tensor | None:
        """A parameter on whose mesh to put a saved DTensor that has no counterpart in the state."""
        if not (dimensions := saved.about.get("sharded")):
            return None
        alike = self._sharded_parameters.get((saved.shape, tuple(dimensions)))
        return self._sharded_parameters.get(len(dimensions)) if alike is None else alike

    def load(self, saved: SavedValue, path: Path) -> Any:
        """The value, or MISSING and a problem."""
        try:
            return self.source.load(saved, self.trust)
        except Error:
            raise
        except UntrustedError as error:
            return self.problem(path, str(error))()
        except Exception as error:
            return self.problem(path, f"cannot be unpickled: {error!r}")()

    def keys(self, node: Branch, path: Path) -> list[Any] | None:
        """A dict's keys, or None and a problem."""
        if not isinstance(node.keys, SavedValue):
            return node.keys
        keys = self.load(node.keys, path)
        if keys is MISSING:
            return None
        with contextlib.suppress(TypeError):
            if type(keys) is tuple and len(set(keys)) == len(node.children):
                return list(keys)
        self.problem(path, "its saved keys do not fit its saved values")
        return None

    def find_class(self, name: str, template: Any, base: type, path: Path) -> Any:
        """The class called `name`, or None and a problem."""
        if class_name(type(template)) == name:
            return type(template)
        try:
            found = self.trust.find(name)
        except (UntrustedError, ImportError, AttributeError) as error:
            self.problem(path, str(error))
            return None
        if not (isinstance(found, type) and issubclass(found, base)):
            self.problem(path, f"{name} is not a subclass of {base.__name__}")
            return None
        return found

    def may_refill(self, template: Any, path: Path, scope: Scope) -> bool:
        """Whether `template` may be changed in place. That holds once for each object."""
        if not scope.in_place or id(template) in self._refilled or self.reuse.replaces(path):
            return False
        self._refilled[id(template)] = template
        return True


def constant(value: Any) -> Build:
    return lambda: value


def describe(template: Any) -> str:
    return "a tensor" if isinstance(template, torch.Tensor) else f"a {type(template).__qualname__}"
