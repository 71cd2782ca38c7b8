"""The process's global random number generators as one stateful object."""

import importlib.util
import random
from typing import Any

import torch

from .accelerator import streams


class RngState:
    """The global generators of Python, NumPy, torch and its accelerator. Put one in the state.

    It holds nothing itself. `Checkpointer.restore` loads it last, so that random numbers drawn
    while other objects load do not change the run.
    """

    def state_dict(self) -> dict[str, Any]:
        numpy = _numpy_random()
        state: dict[str, Any] = {
            "python": random.getstate(),
            "numpy": None if numpy is None else (numpy.get_state(legacy=False),),
            "torch": torch.get_rng_state(),
            "cuda": [],  # Earlier releases need this key.
        }
        accelerator = streams.in_use()
        if accelerator and hasattr(module := torch.get_device_module(accelerator), "get_rng_state"):
            state[accelerator.type] = list(map(module.get_rng_state, _devices(accelerator)))
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        if state["numpy"] is not None and (numpy := _numpy_random()) is not None:
            numpy.set_state(*state["numpy"])
        torch.set_rng_state(state["torch"])
        accelerator = torch.accelerator.current_accelerator()
        if accelerator and state.get(accelerator.type) and torch.accelerator.is_available():
            module = torch.get_device_module(accelerator)
            # Otherwise a manual_seed that is still queued would be applied afterwards.
            if hasattr(module, "init"):
                module.init()
            for device, saved in zip(_devices(accelerator), state[accelerator.type], strict=False):
                module.set_rng_state(saved, device)


def _numpy_random() -> Any:
    return importlib.util.find_spec("numpy") and importlib.import_module("numpy.random")


def _devices(accelerator: torch.device) -> list[torch.device]:
    """The current device first, since a rank may be given another device after a restart."""
    current = torch.accelerator.current_device_index()
    others = [index for index in range(torch.accelerator.device_count()) if index != current]
    return [torch.device(accelerator.type, index) for index in (current, *others)]
