"""Matches saved dicts, sequences and plain objects."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stoker._checkpoint.state.objects import (
    MISSING,
    Path,
    class_name,
    get_state,
    holds_live_state,
    holds_stateful,
    is_frozen,
    is_module_state_dict,
    is_stateful,
    object_state,
    set_object_state,
    show,
)

from .scope import PRIVATE, Build, Scope, constant
from .tree import Branch, Node

if TYPE_CHECKING:
    from .matcher import Matcher

NOTHING_FILLED = "none of its weights is in the checkpoint under the name that it has in the state"
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "deque": collections.deque}


class _Attributes(dict[str, Any]):
    """A copy of an object's attributes, whose type tells `mapping` that they may come and go."""


def saved_items(
    matcher: Matcher, node: Branch, own: Mapping[Any, Any], path: Path
) -> dict[Any, Node]:
    """A saved dict's children by key.

    Stock DCP and the C++ client record only dotted strings. Those are grouped, and given their
    types, by the keys of `own`.
    """
    keys = matcher.keys(node, path)
    items = {} if keys is None else dict(zip(keys, node.children, strict=True))
    if matcher.source.exact:
        return items
    labels = {str(key): key for key in own}
    regrouped: dict[Any, Node] = {}
    for name, child in items.items():
        head, _, rest = str(name).partition(".")
        if name in labels or not rest or head not in labels or head in items:
            regrouped[labels.get(name, name)] = child
            continue
        group = regrouped.setdefault(labels[head], Branch("dict", [], keys=[]))
        assert isinstance(group, Branch) and isinstance(group.keys, list)
        group.keys.append(rest)
        group.children.append(child)
    return regrouped


def check_keys(
    matcher: Matcher, saved: Mapping[Any, Node], own: Mapping[Any, Any], path: Path
) -> None:
    """Records a problem for each key that only one side has, unless the restore is partial."""
    if saved.keys() == own.keys():
        return
    for key, value in own.items():
        if key not in saved and (matcher.source.exact or not _leaves_no_key(value)):
            if matcher.partial:
                matcher.missing.append(show((*path, str(key))))
            else:
                matcher.problem((*path, str(key)), "in the state, but not in the checkpoint")
    for key in () if matcher.partial else saved:
        if key not in own:
            matcher.problem((*path, str(key)), "in the checkpoint, but not in the state")


def _with_keys_of_the_run(
    matcher: Matcher, saved: Mapping[Any, Node], own: Mapping[Any, Any], path: Path
) -> dict[Any, Any]:
    """`own` with a blank for each key that the run added, and without those that it dropped."""
    may_gain = not (matcher.partial or is_module_state_dict(own))
    added = {
        key: MISSING
        for key, child in saved.items()
        if key not in own
        and (
            matcher.policy.is_optional((*path, str(key)))
            or (may_gain and matcher.policy.may_gain(path, child))
        )
    }
    return added | {
        key: value
        for key, value in own.items()
        if key in saved or not matcher.policy.is_optional((*path, str(key)))
    }


def _leaves_no_key(value: Any) -> bool:
    """Whether DCP would have written nothing for it."""
    value = get_state(value) if is_stateful(value) else value
    return isinstance(value, dict) and all(map(_leaves_no_key, value.values()))


def mapping(matcher: Matcher, node: Branch, template: Any, path: Path, scope: Scope) -> Build:
    """Matches a saved dict. Its keys must be the template's if `fixed`, and else replace them."""
    own = template if isinstance(template, dict) else {}
    saved = saved_items(matcher, node, own, path)
    if is_module_state_dict(own):
        # A module's state dict is as strict as a module, unless loading code is to judge it.
        scope = scope._replace(strict=not scope.private)
        fixed = bool(own) and (not scope.private or matcher.partial or not matcher.source.exact)
        if matcher.partial and own and own.keys().isdisjoint(saved):
            matcher.problem(path, NOTHING_FILLED)
        matcher.filled_modules += 1
    elif type(own) is _Attributes:
        # An object may set an attribute only when it first needs it.
        fixed = scope.in_place and holds_stateful(own)
    else:
        # Other dicts may gain and lose keys as a run goes on, unless they lay out live state.
        fixed = bool(own) and scope.in_place and (not path or holds_live_state(own))
    if fixed and scope.in_place and saved.keys() != own.keys():
        own = _with_keys_of_the_run(matcher, saved, own, path)
    if fixed:
        check_keys(matcher, saved, own, path)
    builds = {
        key: matcher.match(child, own.get(key, MISSING), (*path, str(key)), scope)
        for key, child in saved.items()
        if key in own or not fixed
    }
    if fixed or not matcher.source.exact:
        kept = (key for key in own if key not in builds and (fixed or _leaves_no_key(own[key])))
        builds |= {key: matcher.keep(own[key], scope) for key in kept}

    own = template if isinstance(template, dict) else {}
    alike = own is template and (
        not matcher.source.exact or node.cls in (None, class_name(type(own)))
    )
    in_place = (
        own is template and (fixed or alike or not path) and matcher.may_refill(own, path, scope)
    )
    cls: Any = dict
    if own is template and (in_place or not matcher.source.exact):
        cls = type(own)
    elif node.cls is not None:
        cls = matcher.find_class(node.cls, template, dict, path)
    extras = constant({})
    if node.extras is not None and class_name(cls or dict) == node.cls:
        extras = matcher.match(node.extras, MISSING, (*path, "__dict__"), scope)

    def build() -> Any:
        values = [(key, value) for key, make in builds.items() if (value := make()) is not MISSING]
        result = own if in_place else _empty_dict(cls, template)
        if [key for key, _ in values] != list(result):
            result.clear()
        for key, value in values:
            if dict.get(result, key, MISSING) is not value:
                result[key] = value
        for name, value in extras().items():
            object.__setattr__(result, name, value)
        if node.about is not None and isinstance(result, collections.OrderedDict):
            vars(result)["_metadata"] = collections.OrderedDict(
                (layer, {"version": version}) for layer, version in node.about.items()
            )
        return result

    return build


def _empty_dict(cls: Any, template: Any) -> Any:
    try:
        result = cls()
        result.clear()
    except TypeError:
        result = cls.__new__(cls)
    if isinstance(result, collections.defaultdict) and type(template) is cls:
        result.default_factory = template.default_factory
    return result


def sequence(matcher: Matcher, node: Branch, template: Any, path: Path, scope: Scope) -> Build:
    """Matches a saved list, tuple or deque, item by item."""
    is_sequence = isinstance(template, list | tuple | collections.deque)
    own = list(template) if is_sequence else []
    if scope.in_place and matcher.policy.is_optional((*path, min(len(own), len(node.children)))):
        del own[len(node.children) :]  # The run itself changed the length.
    elif len(own) != len(node.children) and holds_stateful(own) and not matcher.partial:
        matcher.problem(
            path, f"{len(node.children)} items in the checkpoint, but {len(own)} in the state"
        )
    surplus = own[len(node.children) :] if matcher.partial and holds_stateful(own) else []
    own += [MISSING] * (len(node.children) - len(own))
    builds = [
        matcher.match(child, own[at], (*path, at), scope) for at, child in enumerate(node.children)
    ]
    for item in surplus:
        matcher.missing.append(show((*path, len(builds))))
        builds.append(matcher.keep(item, scope))

    base = _SEQUENCES[node.kind]
    cls: Any = base if node.cls is None else matcher.find_class(node.cls, template, base, path)
    if is_sequence and not matcher.source.exact:
        cls = type(template)
    in_place = (
        is_sequence
        and not isinstance(template, tuple)
        and (type(template) is cls or not path)
        and getattr(template, "maxlen", None) == node.about
        and matcher.may_refill(template, path, scope)
    )

    extras = constant({})
    if node.extras is not None and class_name(cls or base) == node.cls:
        extras = matcher.match(node.extras, MISSING, (*path, "__dict__"), scope)

    def build() -> Any:
        values = [None if (value := make()) is MISSING else value for make in builds]
        if in_place:
            result = template
            _refill_sequence(result, values, node.about)
        else:
            result = _new_sequence(cls, values, node.about)
        for name, value in extras().items():
            object.__setattr__(result, name, value)
        return result

    return build


def _new_sequence(cls: Any, values: list[Any], maxlen: int | None) -> Any:
    """Makes a `cls` without calling a subclass's constructor, whose arguments are unknown."""
    if hasattr(cls, "n_sequence_fields"):  # A tuple that is defined in C, as torch.max returns.
        return cls(values)
    if issubclass(cls, tuple):
        return tuple.__new__(cls, values)
    result = (list if issubclass(cls, list) else collections.deque).__new__(cls)
    _refill_sequence(result, values, maxlen)
    return result


def _refill_sequence(target: Any, values: list[Any], maxlen: int | None) -> None:
    if isinstance(target, list):
        list.__init__(target, values)
    else:
        collections.deque.__init__(target, values, maxlen)


def plain_object(matcher: Matcher, node: Branch, template: Any, path: Path, scope: Scope) -> Build:
    """Matches an object that holds tensors, and was saved as the state that pickle would store."""
    assert node.cls is not None
    cls = matcher.find_class(node.cls, template, object, path)
    own = object_state(template) if type(template) is cls else MISSING
    if own is MISSING and holds_stateful(template):
        own_class = type(template).__qualname__
        return matcher.problem(
            path, f"a {node.cls} in the checkpoint, but a {own_class} in the state"
        )
    in_place = (
        type(template) is cls
        and (not path or not is_frozen(template))
        and matcher.may_refill(template, path, scope)
    )
    if type(own) is dict:
        own = _Attributes(own)
    elif type(own) is tuple and not hasattr(cls, "__setstate__"):  # Its attributes, and its slots.
        own = tuple(part and _Attributes(part) for part in own)
    if hasattr(cls, "__setstate__") and not holds_stateful(own):
        scope = PRIVATE  # That method is loading code, and expects what pickle would give it.
    state = matcher.match(node.children[0], own, path, scope)

    def build() -> Any:
        result = template if in_place else cls.__new__(cls)
        restored = state()
        set_object_state(result, dict(restored) if type(restored) is _Attributes else restored)
        return result

    return build
