"""The compile pool's client. Every call that waits releases the GIL."""

import enum
from collections.abc import Sequence

class Origin(enum.Enum):
    HIT = 0
    BUILT = 1
    LOCAL = 2
    PASSED = 3

class Artifact:
    @property
    def origin(self) -> Origin:
        """After LOCAL or PASSED there is no value, and the caller should build it."""
    @property
    def value(self) -> bytes: ...
    @property
    def reason(self) -> str: ...
    @property
    def log(self) -> str: ...
    @property
    def compile_seconds(self) -> float: ...
    @property
    def queue_wait_seconds(self) -> float: ...
    @property
    def queue_depth(self) -> int: ...

class Builder:
    """Thread-safe and usable after fork."""

    def __init__(self) -> None: ...
    def lower_triton(
        self,
        name: str,
        ir: bytes,
        flags: Sequence[str],
        libraries: Sequence[bytes],
        *,
        python: bytes,
        worker: bytes,
        package: bytes,
        ptxas: bytes,
    ) -> Artifact:
        """Raises `CompileError` only if the build passed one of the pool's limits."""
