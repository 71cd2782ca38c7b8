"""Switches a process that lost the race to tune a Triton kernel over to the winner.

That happens before the kernel's first launch, so ranks that tune at once still run the same code. A
process that finds a winner by the time that it would start to tune times nothing.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from stoker._patches.autotune.remote_winners import rival_winner
from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__,
    tested_with="torch 2.14",
    without_it="lets ranks that tune a kernel at once run different configurations",
)

# The methods that tune a kernel, in the order in which they run, each with the option that enables
# it. The first always runs, and older versions lack the second.
_STAGES = {
    "autotune_to_one_config": "",
    "_combo_sequential_autotune": "combo_tuning_groups",
    "coordinate_descent_tuning": "coordinate_descent_tuning",
}


@PATCH.installer("torch._inductor.runtime.triton_heuristics")
def install(triton_heuristics: Any) -> None:
    tuner = triton_heuristics.CachingAutotuner
    expect(tuner._precompile_config, "self", "cfg")
    expect(tuner.autotune_to_one_config, "self")
    expect(tuner.coordinate_descent_tuning, "self", "launcher")
    stages = {name: option for name, option in _STAGES.items() if hasattr(tuner, name)}
    for number, name in enumerate(stages):
        later_options = list(stages.values())[number + 1 :]
        setattr(tuner, name, _adopting_winner(getattr(tuner, name), later_options))


def _adopting_winner(stage: Callable[..., Any], later_options: list[str]) -> Callable[..., Any]:
    """Every stage saves its result, but only the final result may become everyone's winner.

    So a stage's save is held back, and made only if no later stage is enabled.
    """

    @functools.wraps(stage)
    def tune(self: Any, *arguments: Any, **named: Any) -> Any:
        save = getattr(self, "save_cache_hook", None)
        if not PATCH.is_on() or not inspect.ismethod(save):
            return stage(self, *arguments, **named)
        configs = [launcher.config for launcher in self.launchers]
        with PATCH.guard():
            # Inductor asked the cache when it built the kernel, which may be long ago.
            is_first = stage.__name__ == next(iter(_STAGES))
            if is_first and _adopt(self, save.__self__, configs, own=None):
                return None
        self.save_cache_hook = lambda *result, **more: setattr(self, "_unsaved", (result, more))
        try:
            launcher = stage(self, *arguments, **named)
        finally:
            self.save_cache_hook = save
        if any(map(self.inductor_meta.get, later_options)) or "_unsaved" not in vars(self):
            return launcher
        result, more = vars(self).pop("_unsaved")
        save(*result, **more)
        with PATCH.guard():
            if rival_winner(save.__self__) and _adopt(self, save.__self__, configs, result[0]):
                return launcher and self.launchers[0]  # Only some stages return their launcher.
        return launcher

    return tune


def _adopt(tuner: Any, cache: Any, configs: list[Any], own: Any) -> bool:
    """Makes the winner the tuner's only launcher, unless the tuner has chosen the same itself."""
    config = cache.read_best(tuner.inductor_meta, configs)
    if config is None or (own and config.all_kwargs() == own.all_kwargs()):
        return False
    if own:
        # These marks tell Inductor that a stage has run. Without them it would run the stage again.
        vars(config).update({k: v for k, v in vars(own).items() if k.startswith("found_by_")})
    if tuner.fn.fn is None:  # A kernel that was compiled in a worker comes back without its source.
        tuner.fn = tuner._reload_kernel().fn
    with tuner.lock:
        # Inductor has closed the launchers that lost here, but Triton still has their binaries.
        compiled = tuner._precompile_config(config)
        tuner.launchers, tuner.compile_results = [compiled.make_launcher()], [compiled]
    return True
