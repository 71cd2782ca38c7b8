import os

from stoker._native.device import Device, Tensor

class Model:
    @property
    def name(self) -> str: ...
    @property
    def inputs(self) -> list[str]:
        """The inputs' descriptions, such as ["x: float32[s0 (1 to 16), 36]"]."""

    @property
    def input_tree(self) -> bytes: ...
    @property
    def output_tree(self) -> bytes: ...
    @property
    def arguments(self) -> bytes: ...
    def run(self, inputs: list[object], /) -> list[Tensor | None]: ...

def load(device: Device, path: str | os.PathLike[str], timeout: float | None, /) -> Model: ...
