"""Chooses which variants to try within a budget, with Optuna's tree-structured Parzen estimator."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from stoker._device.search_space import SearchSpace, Value, Variant
from stoker._errors import Unsupported

#: Builds and times some variants, and returns the seconds of each, or None for one that failed.
Measure = Callable[[list[Variant]], list[float | None]]

# The first trials are random, to give the estimator something to go on.
_RANDOM_SHARE = 0.25
# The last go to the neighbours of the best, since the estimator finds a good region sooner than the
# best point in it.
_NEIGHBOUR_SHARE = 0.25
# A round's variants are built in parallel, and each round learns from the earlier ones.
_ROUNDS = 25


def search(space: SearchSpace, budget: int, measure: Measure) -> None:
    """Measures `budget` different variants of a space that has more."""
    grid = _Grid(space)
    seconds: dict[int, float] = {}
    random_trials = math.ceil(budget * _RANDOM_SHARE)
    with _quiet_optuna() as optuna:
        estimator = _Estimator(optuna, grid)

        def choose(made: int) -> int:
            if made < random_trials or math.isinf(min(seconds.values(), default=math.inf)):
                return grid.take_any()
            if made < budget * (1 - _NEIGHBOUR_SHARE):
                return grid.take_nearest(estimator.suggest())
            return grid.take_nearest(grid.places[min(seconds, key=seconds.__getitem__)])

        while (made := len(seconds)) < budget:
            count = min(math.ceil(budget / _ROUNDS), budget - made) if made else random_trials
            rows = [choose(made + i) for i in range(count)]
            results = measure([space.variant(space.numbers[row]) for row in rows])
            for row, result in zip(rows, results, strict=True):
                seconds[row] = math.inf if result is None else result
                estimator.learn(grid.places[row], seconds[row])


def _is_ordered(values: list[Value]) -> bool:
    return all(isinstance(value, int | float) for value in values)


class _Grid:
    """The allowed variants as points, of which each can be taken once.

    A point has a coordinate for each macro: the rank of a number among that macro's values, or the
    index of any other value.
    """

    def __init__(self, space: SearchSpace) -> None:
        choices = list(space.choices.values())
        self.sizes = [len(values) for values in choices]
        self.ordered = [_is_ordered(values) for values in choices]
        columns: list[Any] = []
        numbers = np.array(space.numbers)
        for values in reversed(choices):
            numbers, indices = np.divmod(numbers, len(values))
            ranks = np.argsort(np.argsort(values))[indices] if _is_ordered(values) else indices
            columns.insert(0, ranks)
        #: A row for each of the space's numbers.
        self.places = np.stack(columns, axis=1, dtype=np.int32)
        # A random priority below 1 breaks ties. It is infinite once its point is taken.
        self._priority = np.random.default_rng(0).random(len(space))

    def take_any(self) -> int:
        return self._take(0)

    def take_nearest(self, place: Any) -> int:
        """Takes the free point that is the fewest steps away. Unordered values are all adjacent."""
        steps = np.abs(self.places - place)
        return self._take(np.where(self.ordered, steps, steps != 0).sum(axis=1))

    def _take(self, distances: Any) -> int:
        row = int(np.argmin(distances + self._priority))
        self._priority[row] = math.inf
        return row


class _Estimator:
    """An Optuna study over the grid's coordinates. It knows nothing of the restriction."""

    def __init__(self, optuna: Any, grid: _Grid) -> None:
        self._optuna = optuna
        sampler = optuna.samplers.TPESampler(n_startup_trials=0, multivariate=True, seed=0)
        self._study = optuna.create_study(sampler=sampler)
        self._axes = {
            str(axis): optuna.distributions.IntDistribution(0, size - 1)
            if ordered
            else optuna.distributions.CategoricalDistribution(range(size))
            for axis, (size, ordered) in enumerate(zip(grid.sizes, grid.ordered, strict=True))
        }

    def suggest(self) -> list[int]:
        # The point may be forbidden or tried already, so this trial is dropped, and `learn` adds
        # the one that was made in its place.
        trial = self._study.ask(self._axes)
        self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)
        return [trial.params[axis] for axis in self._axes]

    def learn(self, place: Any, seconds: float) -> None:
        params = dict(zip(self._axes, place.tolist(), strict=True))
        self._study.add_trial(
            self._optuna.trial.create_trial(params=params, distributions=self._axes, value=seconds)
        )


@contextmanager
def _quiet_optuna() -> Iterator[Any]:
    """Imports Optuna, and keeps it from logging each trial while the search runs."""
    try:
        import optuna
    except ImportError as error:
        raise Unsupported(
            f"searching within a budget needs Optuna; run `pip install optuna` ({error})"
        ) from error
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield optuna
    finally:
        optuna.logging.set_verbosity(verbosity)
