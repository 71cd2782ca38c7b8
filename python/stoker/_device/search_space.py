"""The variants that `stoker.tune` may try."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from stoker._errors import InvalidArgument

Value = int | float | str
Variant = dict[str, Value]

MOST_COMBINATIONS = 1_000_000


class SearchSpace:
    """The combinations of some macros' values that a restriction allows.

    Each is held as its number among all the combinations, in which the last macro varies fastest.
    """

    def __init__(
        self, space: Mapping[str, Iterable[Value]], restrict: Callable[[Variant], object] | None
    ) -> None:
        self.choices: dict[str, list[Value]] = {}
        total = 1
        for macro in sorted(space):
            self.choices[macro] = _list_values(macro, space[macro])
            total *= len(self.choices[macro])
            if not 0 < total <= MOST_COMBINATIONS:
                raise InvalidArgument(f"the space must have 1 to {MOST_COMBINATIONS:,} variants")
        if restrict is not None and not callable(restrict):
            raise InvalidArgument(f"restrict must be a function of a variant, not {restrict!r}")
        #: The numbers of the allowed combinations, in order.
        self.numbers = [
            number
            for number, values in enumerate(itertools.product(*self.choices.values()))
            if restrict is None or restrict(dict(zip(self.choices, values, strict=True)))
        ]
        if not self.numbers:
            raise InvalidArgument(f"restrict allows none of the {total:,} variants")

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Variant]:
        return map(self.variant, self.numbers)

    def variant(self, number: int) -> Variant:
        backwards = []
        for macro, values in reversed(self.choices.items()):
            number, place = divmod(number, len(values))
            backwards.append((macro, values[place]))
        return dict(reversed(backwards))

    def find(self, wanted: Any) -> Variant:
        """Returns the allowed variant that equals `wanted`, or raises `ValueError`."""
        number = 0
        for macro, values in self.choices.items():
            number = number * len(values) + values.index(wanted[macro])
        if number not in self.numbers or (variant := self.variant(number)) != wanted:
            raise ValueError(wanted)
        return variant


def _list_values(macro: str, values: Any) -> list[Value]:
    if not macro.isidentifier() or isinstance(values, str) or not isinstance(values, Iterable):
        raise InvalidArgument(
            f"space must map names of macros to lists, not {macro!r} to {values!r}"
        )
    listed = itertools.islice(values, MOST_COMBINATIONS + 1)
    return [value.item() if hasattr(value, "item") else value for value in listed]
