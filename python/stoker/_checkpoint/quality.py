"""Checks the metrics that a script gives with its steps, and how it wants them ranked."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

from stoker import InvalidArgument
from stoker._native import checkpoint as native

from . import arguments

Metrics = dict[str, bool | int | float | str]


def plain_metrics(given: Any) -> Metrics:
    """Returns the metrics with each tensor or NumPy value of one element as a Python number."""
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"metrics must be a dict, not {type(given).__name__}")
    metrics = {name: _plain(name, value) for name, value in given.items()}
    native.check_metrics(metrics)
    return metrics


def _plain(name: Any, value: Any) -> bool | int | float | str:
    if not isinstance(name, str):
        raise InvalidArgument(f"a metric's name must be a string, not {name!r}")
    try:
        plain = value.item() if hasattr(value, "item") else value
        f"{name}{plain if isinstance(plain, str) else ''}".encode()  # It must be valid Unicode.
    except (RuntimeError, ValueError) as error:
        raise InvalidArgument(f"the metric {name!r} cannot be stored: {error}") from None
    if isinstance(plain, bool | str):
        return plain
    if isinstance(plain, int) and -(2**63) <= plain < 2**63:
        return int(plain)
    if isinstance(plain, float):
        return float(plain)
    raise InvalidArgument(
        f"the metric {name!r} must be a float, a 64-bit integer or a string; put this "
        f"{type(plain).__name__} in the state instead"
    )


class Ranking:
    """A checkpointer's choice of which steps are the best, and how many of them it keeps."""

    def __init__(self, keep_best: Any, metric: Any, mode: Any) -> None:
        self.keep_best = 0 if keep_best is None else arguments.integer("keep_best", keep_best, 1)
        arguments.choice("mode", mode, ("min", "max", None))
        if not (isinstance(metric, str) and metric) and (metric is not None or self.keep_best):
            raise InvalidArgument(f"metric must name the one to rank steps by, not be {metric!r}")
        self.metric: str | None = metric
        self.mode: Literal["min", "max"] | None = mode
        self.prefers_high = None if mode is None else mode == "max"
        self._has_checked_name = False

    def check_name(self, metrics: Metrics) -> None:
        """Warns if the first metrics lack the one that ranks steps, which may be misspelt."""
        if self.metric is None or not metrics or self._has_checked_name:
            return
        self._has_checked_name = True
        if type(metrics.get(self.metric)) not in (int, float):
            warnings.warn(
                f"steps are ranked by {self.metric!r}, but that is not a number among this step's "
                f"metrics: {', '.join(map(repr, metrics))}",
                UserWarning,
                stacklevel=3,
            )
