"""What `Device.load_model` returns."""

import json
import sys
from typing import Any

from stoker._device._dlpack import capsule_as_it_lies
from stoker._errors import Corrupt, InvalidArgument
from stoker._model._nesting import Nesting
from stoker._native import model as native
from stoker._native.device import Tensor


class Model:
    """Call it as the module was called when it was exported. Thread-safe.

    Results are PyTorch tensors if any argument is one, and otherwise the device's own.
    """

    def __init__(self, loaded: native.Model) -> None:
        self._native = loaded
        try:
            self._positional, self._named = Nesting.parse(loaded.input_tree).children
            self._results = Nesting.parse(loaded.output_tree)
            self._fixed = {
                place: (argument["name"], argument["value"])
                for place, argument in enumerate(json.loads(loaded.arguments or b"[]"))
                if "value" in argument
            }
        except (LookupError, RecursionError, TypeError, ValueError) as error:
            raise Corrupt(f"cannot load {loaded.name}: its signature is damaged") from error

    def __repr__(self) -> str:
        return f"<stoker model {self._native.name}({'; '.join(self._native.inputs)})>"

    def __call__(self, /, *arguments: object, **named: object) -> Any:
        try:
            leaves = [*self._named.flatten(named, "kwargs")]
            leaves[:0] = self._positional.flatten(arguments, "args")
            tensors = self._tensors_among(leaves)
        except InvalidArgument as error:
            raise InvalidArgument(
                f"cannot run {self._native.name}: {error}; call it as it was when exported"
            ) from None
        outputs: list[Any] = self._native.run(
            [each if isinstance(each, Tensor) else capsule_as_it_lies(each) for each in tensors]
        )
        torch = sys.modules.get("torch")
        if torch and any(isinstance(each, torch.Tensor) for each in tensors):
            outputs = [None if each is None else torch.from_dlpack(each) for each in outputs]
        return self._results.fill(iter(outputs))

    def _tensors_among(self, leaves: list[object]) -> list[object]:
        """Export builds every other argument into the model, so another value would be ignored."""
        for place, (name, value) in self._fixed.items():
            if (given := repr(leaves[place])) != value:
                raise InvalidArgument(f"{name} was fixed at {value}, and was given {given}")
        return [leaf for leaf in leaves if not isinstance(leaf, bool | int | float | str | None)]
