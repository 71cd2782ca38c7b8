"""Builds, checks and times one variant of a kernel."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from stoker._device.by_value import Struct, as_struct
from stoker._device.device import Device, device
from stoker._device.dlpack import CPU, identity_of
from stoker._device.search_space import Variant
from stoker._errors import CompileError, InvalidArgument, KernelFault, Timeout
from stoker._native.device import Kernel, Tensor

Outcome = Literal["ok", "wrong", "crashed", "hung", "not built", "refused"]

_TIMING_SECONDS = 0.1
_MOST_SAMPLES = 50


@dataclass(frozen=True)
class Trial:
    """The result of trying one variant."""

    parameters: Variant
    outcome: Outcome
    #: The median time of a launch, if the outcome is "ok".
    seconds: float | None = None
    #: What went wrong, for any other outcome.
    detail: str = ""


def is_tensor(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def _on_host(tensor: Tensor) -> torch.Tensor:
    return torch.from_dlpack(tensor.__dlpack__(max_version=(1, 0), dl_device=CPU, copy=True))


class _PrivateClient:
    """A separate client with copies of the arguments, so that no variant can harm the caller's."""

    def __init__(self, name: str, arguments: Sequence[Any], debug: bool) -> None:
        self.device = device(name, debug=debug)
        #: Each tensor's copy, with its original. One that is given twice is copied once.
        self._tensors: dict[object, tuple[Tensor, Any]] = {}
        self._copies = [self._copy(argument, i) for i, argument in enumerate(arguments)]

    def _copy(self, value: Any, index: int) -> Any:
        if is_tensor(value):
            if (identity := identity_of(value)) not in self._tensors:
                self._tensors[identity] = self.device.tensor(value), value
            return self._tensors[identity][0]
        if struct := as_struct(value, index):
            tensors = {offset: self._copy(each, index) for offset, each in struct.tensors.items()}
            return Struct(struct.raw, tensors)
        return value

    def fresh_arguments(self) -> list[Any]:
        """Resets the copies, which an earlier variant may have changed, and returns them."""
        for copy, original in self._tensors.values():
            copy.copy_from(original)
        return self._copies


class VariantRunner:
    """Tries variants on two private clients of a device, which `close` ends.

    One checks results in debug mode, where a write outside a tensor is a fault. The other does the
    timing, since debug mode slows launches.
    """

    def __init__(
        self,
        on: Device,
        build: Callable[[Device, Variant], Kernel],
        arguments: Sequence[Any],
        expected: Mapping[int, object],
        tolerance: dict[str, float],
    ) -> None:
        self._build = build
        self._tolerance = tolerance
        self._checker = _PrivateClient(on.name, arguments, debug=True)
        self._timer = _PrivateClient(on.name, arguments, debug=False)
        self._expected = {i: _on_host(self._timer.device.tensor(v)) for i, v in expected.items()}
        for i, reference in self._expected.items():
            if reference.shape != tuple(arguments[i].shape):
                raise InvalidArgument(
                    f"argument {i} has the shape {tuple(arguments[i].shape)}, and its expected "
                    f"value has {tuple(reference.shape)}"
                )

    def close(self) -> None:
        self._checker.device.close()
        self._timer.device.close()

    def build(self, variant: Variant) -> Kernel | Trial:
        """Returns the kernel, or a trial that says why it did not build. Thread-safe."""
        try:
            return self._build(self._checker.device, variant)
        except (CompileError, InvalidArgument, KernelFault, Timeout) as error:
            lines = str(error).splitlines()
            return Trial(
                variant, "not built", detail=next((s for s in lines if "error" in s), lines[0])
            )

    def run(self, variant: Variant, kernel: Kernel, launch: dict[str, Any], timed: bool) -> Trial:
        try:
            if difference := self._difference(kernel, launch):
                return Trial(variant, "wrong", detail=difference)
            return Trial(variant, "ok", self._time(variant, launch) if timed else None)
        except KernelFault as error:
            return Trial(variant, "crashed", detail=str(error))
        except Timeout as error:
            return Trial(variant, "hung", detail=str(error))
        except InvalidArgument as error:
            return Trial(variant, "refused", detail=str(error))

    def _difference(self, kernel: Kernel, launch: dict[str, Any]) -> str:
        arguments = self._checker.fresh_arguments()
        kernel(*arguments, **launch)
        self._checker.device.synchronize()
        for i, reference in self._expected.items():
            try:
                torch.testing.assert_close(
                    _on_host(arguments[i]),
                    reference,
                    rtol=self._tolerance.get("rtol"),
                    atol=self._tolerance.get("atol"),
                    equal_nan=True,
                    check_dtype=False,
                )
            except AssertionError as mismatch:
                return f"argument {i}: {' '.join(str(mismatch).split())}"
        return ""

    def _time(self, variant: Variant, launch: dict[str, Any]) -> float:
        kernel = self._build(self._timer.device, variant)
        arguments = self._timer.fresh_arguments()
        stream = self._timer.device.default_stream
        samples: list[float] = []
        with self._timer.device.exclusive():
            kernel(*arguments, **launch)
            while sum(samples) < _TIMING_SECONDS and len(samples) < _MOST_SAMPLES:
                # Queue the timed launch behind another, so that the device is already busy and the
                # time to submit it is not counted.
                kernel(*arguments, **launch)
                start = stream.record()
                kernel(*arguments, **launch)
                samples.append(stream.record().elapsed_since(start))
        return statistics.median(samples)
