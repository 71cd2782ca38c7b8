"""`Model`, which maps a call's nested arguments and results to the native client's flat lists."""

import json
import sys
from typing import Any

from stoker._device.dlpack import capsule_without_copy
from stoker._errors import Corrupt, InvalidArgument
from stoker._model.tree_spec import TreeSpec
from stoker._native import model as native
from stoker._native.device import Tensor


class Model:
    """A loaded model. Call it as the module was called when it was exported. Thread-safe.

    An ONNX model takes its inputs in order or by name, and returns its one output or a tuple.
    Results are PyTorch tensors if any argument is one, and otherwise the device's own.
    """

    def __init__(self, loaded: native.Model) -> None:
        self._native = loaded
        #: The execution provider of an ONNX model, such as "CPUExecutionProvider", or else None.
        self.provider = loaded.provider or None
        #: The listed devices before the one that it runs on, and why each was skipped.
        self.passed_over = loaded.passed_over
        if not self.provider:
            self._read_signature()

    def _read_signature(self) -> None:
        loaded = self._native
        try:
            self._positional, self._named = TreeSpec.parse(loaded.input_tree).children
            self._results = TreeSpec.parse(loaded.output_tree)
            notes = list(enumerate(json.loads(loaded.arguments or b"[]")))
            self._fixed = {
                place: (argument["name"], argument["value"])
                for place, argument in notes
                if "value" in argument
            }
            self._written = {place: each["name"] for place, each in notes if each.get("written")}
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise Corrupt(f"cannot load {loaded.name}: its signature is damaged") from error

    def __repr__(self) -> str:
        return f"<stoker model {self._native.name}({'; '.join(self._native.inputs)})>"

    def __call__(self, /, *arguments: object, **named: object) -> Any:
        if self.provider:
            outputs = self._run(self._in_order_of_inputs(arguments, named), [])
            return outputs[0] if len(outputs) == 1 else tuple(outputs)
        try:
            leaves = [*self._named.flatten(named, "kwargs")]
            leaves[:0] = self._positional.flatten(arguments, "args")
            self._check_fixed_values(leaves)
        except InvalidArgument as error:
            raise InvalidArgument(
                f"cannot run {self._native.name}: {error}; call it as it was when exported"
            ) from None
        values = [leaf for leaf in leaves if isinstance(leaf, bool | int | float | str)]
        if values and not self._native.arguments:
            raise InvalidArgument(
                f"cannot run {self._native.name}: it does not record the value that export fixed "
                f"where it was given {values[0]!r}; pass None there to accept that value, or "
                "build it with `stoker model build`"
            )
        tensors = [each for each in leaves if not isinstance(each, bool | int | float | str | None)]
        for place, name in self._written.items():
            if why := _why_not_writable(leaves[place]):
                raise InvalidArgument(
                    f"cannot run {self._native.name}: it writes to input {name}, which {why}; "
                    "pass a plain copy"
                )
        written = [leaves[place] for place in self._written]
        return self._results.fill(iter(self._run(tensors, written)))

    def _run(self, tensors: list[object], written: list[Any]) -> list[Any]:
        outputs: list[Any] = self._native.run(
            [each if isinstance(each, Tensor) else capsule_without_copy(each) for each in tensors]
        )
        torch = sys.modules.get("torch")
        if torch and any(isinstance(each, torch.Tensor) for each in tensors):
            outputs = [None if each is None else torch.from_dlpack(each) for each in outputs]
            # Autograd must know if a tensor that it has saved for a backward pass was changed.
            torch.autograd.graph.increment_version(filter(torch.is_tensor, written))
        return outputs

    def _in_order_of_inputs(
        self, arguments: tuple[object, ...], named: dict[str, object]
    ) -> list[object]:
        """An ONNX model's inputs are flat, and each may be given by its place or by its name."""
        rest = self._native.input_names[len(arguments) :]
        if named and set(named) != set(rest):
            raise InvalidArgument(
                f"cannot run {self._native.name}: it takes {self._native.input_names}, and was "
                f"given {len(arguments)} by place and {list(named)} by name"
            )
        return [*arguments, *(named[name] for name in rest if named)]

    def _check_fixed_values(self, leaves: list[object]) -> None:
        """Refuses a new value for a non-tensor argument, since export built the old one in."""
        for place, (name, value) in self._fixed.items():
            if (given := repr(leaves[place])) != value:
                raise InvalidArgument(f"{name} was fixed at {value}, and was given {given}")


def _why_not_writable(tensor: Any) -> str | None:
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        if tensor.requires_grad and torch.is_grad_enabled():
            return "needs a gradient"
        return "is a conjugated or negated view" if tensor.is_conj() or tensor.is_neg() else None
    return None if getattr(getattr(tensor, "flags", None), "writeable", True) else "is read-only"
