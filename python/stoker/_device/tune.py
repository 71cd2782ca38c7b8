"""`stoker.tune`, which finds a kernel's fastest correct variant and shares it through the cache."""

import enum
import hashlib
import json
import math
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

from stoker._device import guided_search
from stoker._device.by_value import as_struct
from stoker._device.device import Device, Source, read_source
from stoker._device.included_files import digest_with_headers
from stoker._device.search_space import SearchSpace, Variant
from stoker._device.variant_runner import Trial, VariantRunner, is_tensor
from stoker._errors import Error, InvalidArgument
from stoker._native import cache
from stoker._native.device import Kernel

Extents = int | Sequence[int]
_MOST_TRIALS = 4000
# The version of the cache entry, which is part of its key.
_FORMAT = 1


def describe(variant: Variant) -> str:
    return " ".join(f"{name}={value}" for name, value in variant.items())


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.4g} ms"


def _table(trials: Iterable[Trial]) -> str:
    ranked = sorted(trials, key=lambda trial: math.inf if trial.seconds is None else trial.seconds)
    width = max(len(describe(trial.parameters)) for trial in ranked)
    return "\n".join(
        f"{describe(t.parameters):<{width}}  {t.outcome:<9}  {_duration(t.seconds) or t.detail}"
        for t in ranked
    )


@dataclass(frozen=True)
class Tuning:
    """What `tune` found. Printing it gives the table of results."""

    kernel: Kernel
    parameters: Variant
    #: The winner's `grid` and `block`, as keywords for a launch.
    launch: dict[str, Any]
    seconds: float
    #: Whether the winner came from the cache, in which case it is the only trial.
    cached: bool
    trials: list[Trial]

    def __str__(self) -> str:
        origin = "from the cache" if self.cached else f"of {len(self.trials)} variants"
        best = f"best {origin}: {describe(self.parameters)}, {_duration(self.seconds)}"
        return best if self.cached else f"{_table(self.trials)}\n{best}"


def tune(
    device: Device,
    source: Source,
    name: str,
    *,
    space: Mapping[str, Iterable[int | float | str]],
    arguments: Sequence[Any],
    expected: Mapping[int, object],
    restrict: Callable[[Variant], object] | None = None,
    budget: int | None = None,
    options: Sequence[str] = (),
    headers: Mapping[str, str] | None = None,
    grid: Extents | Callable[[Variant], Extents] | None = None,
    block: Extents | Callable[[Variant], Extents] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float = 10.0,
    retune: bool = False,
    progress: bool | None = None,
) -> Tuning:
    """Tries the combinations of `space`, whose names are macros of the source.

    Those for which `restrict` is false are skipped. If more than `budget` are left, a search with
    Optuna chooses that many.

    `arguments` are copied and never changed. `expected` gives, by index, what tensors among them
    must hold after one launch. Variants that are wrong, crash or run past `timeout` are passed
    over. Progress goes to standard error, by default if that is a terminal.
    """
    variants = SearchSpace(space, restrict)
    count = _count_trials(variants, budget)
    if not isinstance(device, Device):
        raise InvalidArgument(f"tune takes what stoker.device returns, not {device!r}")
    if (
        not isinstance(expected, Mapping)
        or not expected
        or not all(i in range(len(arguments)) and is_tensor(arguments[i]) for i in expected)
    ):
        raise InvalidArgument("expected must map the index of a tensor argument to its right value")
    tolerance = {} if rtol is None and atol is None else {"rtol": rtol or 0.0, "atol": atol or 0.0}

    if not (callable(grid) or callable(block)):
        _warn_of_unused(space, [read_source(source)[0], repr(options).encode()])

    def build(on: Device, variant: Variant) -> Kernel:
        defines = [
            f"-D{macro}={int(v) if isinstance(v, bool) else v}" for macro, v in variant.items()
        ]
        return on.kernel(source, name, options=[*options, *defines], headers=headers)

    def launch(variant: Variant) -> dict[str, Any]:
        given = {"grid": grid, "block": block}
        return {k: v(variant) if callable(v) else v for k, v in given.items() if v is not None}

    facts = {
        "device": [device.model, device.target, device._native.compute_units],
        "source": [digest_with_headers(*read_source(source), options), name, headers],
        "options": list(options),
        "space": _describe_search(variants, count, launch),
        "arguments": [_describe_argument(argument, i) for i, argument in enumerate(arguments)],
        "tolerance": tolerance,
    }
    fields = [(fact, json.dumps(value, default=str)) for fact, value in facts.items()]
    key = f"tune/v{_FORMAT}/{hashlib.sha256(json.dumps(fields).encode()).hexdigest()}"
    fields = [(k, v if len(v) < 256 else hashlib.sha256(v.encode()).hexdigest()) for k, v in fields]

    with closing(VariantRunner(device, build, arguments, expected, tolerance)) as runner:

        def attempt(variant: Variant, built: Kernel | Trial, timed: bool = True) -> Trial:
            if isinstance(built, Trial):
                return built
            return runner.run(variant, built, {**launch(variant), "timeout": timeout}, timed)

        def verified(stored: bytes | None) -> Trial | None:
            """Returns the cached winner if it still passes, with these arguments' contents."""
            winner = _decode(stored, variants)
            if (
                winner is None
                or attempt(winner.parameters, runner.build(winner.parameters), False).detail
            ):
                return None
            return winner

        store = cache.Client()
        lookup, lease = store.get_or_lease(key, fields=fields)
        with lease or nullcontext():
            best = None if retune else verified(lookup.value)
            cached, trials = best is not None, [best] if best else []
            if best is None:
                started = time.monotonic()
                trials = _search(name, variants, count, runner, attempt, progress)
                best = _fastest(name, trials)
                entry = json.dumps(
                    {"parameters": best.parameters, "seconds": best.seconds}
                ).encode()
                try:
                    kept = store.put(
                        key,
                        entry,
                        fields=fields,
                        replace=lookup.value is not None,
                        cost=time.monotonic() - started,
                    )
                except Error as error:
                    warnings.warn(f"the winner for {name} was not cached: {error}", stacklevel=2)
                else:
                    # If another process stored its winner first, use that, so that both agree.
                    best = best if kept == entry else verified(kept) or best
    chosen = best.parameters
    return Tuning(
        build(device, chosen), chosen, launch(chosen), best.seconds or 0.0, cached, trials
    )


def _warn_of_unused(macros: Iterable[str], texts: list[bytes]) -> None:
    """Warns of a macro that the source never mentions, unless a header of the user's might.

    Variants that differ only in a misspelt macro are the same kernel, so noise picks the winner.
    """
    text = b"\n".join(texts)
    if b"include" not in re.sub(rb"include\s*<[a-z_]+(\.h)?>", b"", text):
        for macro in macros:
            if not re.search(rb"\b%s\b" % macro.encode(), text):
                warnings.warn(f"the source does not use {macro}, which space varies", stacklevel=3)


def _describe_argument(value: Any, index: int) -> object:
    """Returns what the cache key needs of an argument, which is all but what tensors hold."""
    if is_tensor(value):
        return [str(value.dtype).removeprefix("torch."), list(value.shape)]
    if struct := as_struct(value, index):
        tensors = {at: _describe_argument(each, index) for at, each in struct.tensors.items()}
        return [struct.raw.hex(), tensors]
    return value.value if isinstance(value, enum.Enum) else value


def _count_trials(variants: SearchSpace, budget: int | None) -> int:
    if budget is None:
        if len(variants) > _MOST_TRIALS:
            raise InvalidArgument(
                f"the space has {len(variants):,} variants, and at most {_MOST_TRIALS:,} can be "
                "tried; give a budget, such as 200, or restrict it"
            )
        return len(variants)
    if type(budget) is not int or not 1 <= budget <= _MOST_TRIALS:
        raise InvalidArgument(f"the budget must be 1 to {_MOST_TRIALS:,} trials, not {budget!r}")
    return min(budget, len(variants))


def _describe_search(
    variants: SearchSpace, count: int, launch: Callable[[Variant], dict[str, Any]]
) -> object:
    """Returns all that the cache key needs of the variants and of how many are tried."""
    if count == len(variants):
        return [[variant, launch(variant)] for variant in variants]
    digest = hashlib.sha256()
    for variant in variants:
        digest.update(repr((variant, launch(variant))).encode())
    return {"digest": digest.hexdigest(), "budget": count}


def _decode(stored: bytes | None, variants: SearchSpace) -> Trial | None:
    try:
        entry = json.loads(stored or b"")
        return Trial(variants.find(entry["parameters"]), "ok", float(entry["seconds"]))
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
        return None


def _search(
    name: str,
    variants: SearchSpace,
    count: int,
    runner: VariantRunner,
    attempt: Callable[[Variant, Kernel | Trial], Trial],
    progress: bool | None,
) -> list[Trial]:
    def show(text: str) -> None:
        if sys.stderr.isatty() if progress is None else progress:
            print(f"{name}: {text}", file=sys.stderr, flush=True)

    trials: list[Trial] = []

    def measure(batch: list[Variant]) -> list[float | None]:
        # Finish every build before timing anything, since running compilers would skew the times.
        builders = ThreadPoolExecutor(min(64, 4 * (os.cpu_count() or 1)))
        try:
            built = list(builders.map(runner.build, batch))
        finally:
            builders.shutdown(wait=False, cancel_futures=True)
        for variant, kernel in zip(batch, built, strict=True):
            trials.append(trial := attempt(variant, kernel))
            result = _duration(trial.seconds) or trial.outcome
            show(f"{len(trials)}/{count} {describe(variant)} {result}")
        return [trial.seconds for trial in trials[-len(batch) :]]

    if count == len(variants):
        show(f"building {count} variants")
        measure(list(variants))
    else:
        show(f"trying {count} of {len(variants):,} variants")
        guided_search.search(variants, count, measure)
    return trials


def _fastest(name: str, trials: list[Trial]) -> Trial:
    right = [trial for trial in trials if trial.outcome == "ok"]
    if not right:
        raise InvalidArgument(f"no variant of {name} gave the expected result:\n{_table(trials)}")
    return min(right, key=lambda trial: trial.seconds or 0.0)
