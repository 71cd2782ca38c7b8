import ctypes
import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy

from stoker._device.memory_stats import MemoryStats

_Extents: TypeAlias = int | Sequence[int]
_Struct: TypeAlias = ctypes.Structure | ctypes.Union | numpy.void | bytes
_Argument: TypeAlias = Tensor | Temporary | int | float | enum.Enum | _Struct | None

class Tensor:
    """A dense row-major array in the agent's memory."""

    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def read_only(self) -> bool: ...
    def view(self, shape: _Extents, dtype: object = None, byte_offset: int = 0) -> Tensor:
        """Returns part of the same memory, under another shape and type."""

    def copy_from(self, source: object) -> None:
        """Waits for queued work, and copies in a DLPack producer of the same type and shape."""

    def zero(self) -> None:
        """Waits for queued work, and sets every byte to zero."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

class Event:
    """A point in a stream. If a fault discards the work before it, every call raises that."""

    def query(self) -> bool:
        """Whether the stream has reached it."""

    def synchronize(self) -> None:
        """Waits until the stream has reached it."""

    def elapsed_since(self, start: Event) -> float:
        """Waits for both events, and returns the seconds between them."""

class Stream:
    """A queue of work that runs in order, beside that of other streams."""

    def record(self) -> Event:
        """Returns an event that is reached once the work queued so far has ended."""

    def wait(self, event: Event) -> None:
        """Holds back this stream's later work until `event`. It does not block the caller."""

    def query(self) -> bool:
        """Whether the work queued so far has ended."""

    def synchronize(self) -> None:
        """Waits for the work queued so far."""

class Kernel:
    """A compiled function that is loaded on a device."""

    @property
    def name(self) -> str: ...
    @property
    def parameters(self) -> list[str]:
        """The parameters' types, such as ["const float32*", "int64"]."""

    @property
    def parameter_names(self) -> list[str]:
        """The names in the source. It is empty if they are not known, as for a binary."""

    @property
    def log(self) -> str:
        """What the compiler printed, such as warnings, for C, C++ or CUDA built from source."""

    @property
    def _device(self) -> Device: ...
    def __call__(
        self,
        *arguments: _Argument,
        grid: _Extents | None = None,
        block: _Extents | None = None,
        shared_bytes: int | None = None,
        timeout: float | None = None,
        stream: Stream | None = None,
    ) -> None:
        """Checks the arguments and queues a launch. A GPU needs `grid` and `block`."""

class Temporary:
    """A tensor that exists only within one `Graph`."""

class Graph:
    """Launches that are checked once, and then queued together any number of times."""

    def temporary(self, shape: _Extents, dtype: object = "float32") -> Temporary:
        """Adds scratch memory, which lasts from the first node that takes it to the last."""

    def add(
        self,
        kernel: Kernel,
        /,
        *arguments: _Argument,
        grid: _Extents | None = None,
        block: _Extents | None = None,
        shared_bytes: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Adds a launch as the next node, and returns its index."""

    def instantiate(self) -> int:
        """Allocates the temporaries, and returns their bytes. No node can be added afterwards."""

    def set_argument(self, node: int, index: int, value: _Argument) -> None:
        """Replaces a node's argument. Launches that are already queued keep the old one."""

    def launch(self, stream: Stream | None = None) -> None:
        """Queues every node, and first instantiates the graph if need be."""

class Device:
    @property
    def name(self) -> str: ...
    @property
    def model(self) -> str: ...
    @property
    def uuid(self) -> str: ...
    @property
    def target(self) -> str: ...
    @property
    def takes_host_memory(self) -> bool: ...
    @property
    def compute_units(self) -> int: ...
    @property
    def passed_over(self) -> dict[str, str]: ...
    def kernel(
        self, text: bytes, name: str, options: list[str], headers: dict[str, str], path: bytes, /
    ) -> Kernel: ...
    def load(self, binary: bytes, name: str, signature: str, /) -> Kernel: ...
    def empty(self, shape: _Extents, dtype: object, label: str, /) -> Tensor: ...
    def tensor(self, capsule: object, label: str, /) -> Tensor: ...
    def find(self, capsule: object, /) -> Tensor | None: ...
    def publish(self, name: str, capsule: object, /) -> None: ...
    def attach(self, names: list[str], /) -> list[Tensor]: ...
    def unpublish(self, name: str, /) -> None: ...
    def memory_stats(self) -> MemoryStats: ...
    def empty_cache(self) -> None: ...
    def default_stream(self) -> Stream: ...
    def stream(self) -> Stream: ...
    def graph(self) -> Graph: ...
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def hold(self) -> None: ...
    def release(self) -> None: ...
    def close(self) -> None: ...

def await_producer(capsule: object, /) -> None: ...
def let_caller_order_streams(on: bool) -> None: ...
def is_under_mps(uuid: str) -> bool: ...
def open(names: list[str], only: bool, debug: bool, memory_quota: int | None) -> Device: ...
