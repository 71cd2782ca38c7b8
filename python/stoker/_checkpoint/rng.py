"""The process's global random number generators as one stateful object."""

import importlib.util
import random
from typing import Any

import torch


class RngState:
    """The global generators of Python, NumPy, torch and CUDA. Put one in the state.

    It holds nothing itself. `Checkpointer.restore` loads it last, so that random numbers drawn
    while other objects load do not change the run.
    """

    def state_dict(self) -> dict[str, Any]:
        numpy = _numpy_random()
        return {
            "python": random.getstate(),
            "numpy": None if numpy is None else (numpy.get_state(legacy=False),),
            "torch": torch.get_rng_state(),
            "cuda": [torch.cuda.get_rng_state(device) for device in _cuda_devices()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        if state["numpy"] is not None and (numpy := _numpy_random()) is not None:
            numpy.set_state(*state["numpy"])
        torch.set_rng_state(state["torch"])
        if state["cuda"] and torch.cuda.is_available():
            # Otherwise a manual_seed that is still queued would be applied afterwards.
            torch.cuda.init()
            for device, generator in zip(_cuda_devices(), state["cuda"], strict=False):
                torch.cuda.set_rng_state(generator, device)


def _numpy_random() -> Any:
    return importlib.util.find_spec("numpy") and importlib.import_module("numpy.random")


def _cuda_devices() -> list[int]:
    """The current device first, since a rank may be given another device after a restart."""
    if not torch.cuda.is_initialized():
        return []
    current = torch.cuda.current_device()
    return [current, *(other for other in range(torch.cuda.device_count()) if other != current)]
