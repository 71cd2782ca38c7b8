"""The cache client. Every call that waits releases the GIL."""

import enum
from collections.abc import Sequence
from types import TracebackType

class Outcome(enum.Enum):
    HIT = 0
    MISS = 1
    ERROR = 2
    TIMEOUT = 3

class Lookup:
    @property
    def outcome(self) -> Outcome: ...
    @property
    def value(self) -> bytes | None:
        """The verified value on a hit, else None."""
    @property
    def cost(self) -> float:
        """The seconds that the value took to build, as its writer gave them."""
    @property
    def error(self) -> str | None:
        """What went wrong, on an error or a timeout."""

class Lease:
    """The duty to build a key. Ends at a put of the key, release, collection or process death."""

    def release(self) -> None: ...
    def __enter__(self) -> Lease: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...

class Client:
    """Thread-safe and usable after fork.

    Keys are `KIND/ID`. `fields` are the (name, value) pairs behind a key; given to lookups and
    puts alike, they let `stoker cache explain` say why a lookup missed. Lookups never raise for
    cache trouble.
    """

    def __init__(self, *, namespace: str = "", timeout: float = 2.0) -> None: ...
    def get(self, key: str, *, fields: Sequence[tuple[str, str]] = ()) -> Lookup: ...
    def get_many(self, keys: Sequence[str]) -> list[Lookup]: ...
    def get_or_lease(
        self, key: str, *, fields: Sequence[tuple[str, str]] = (), max_wait: float = 600.0
    ) -> tuple[Lookup, Lease | None]:
        """A hit, or a miss with the lease. Waits up to `max_wait` seconds for a live builder."""
    def put(
        self,
        key: str,
        value: bytes,
        *,
        fields: Sequence[tuple[str, str]] = (),
        replace: bool = False,
        cost: float = 0.0,
    ) -> bytes:
        """Returns the key's value: the first writer's, unless `replace`. Raises `stoker.Error`."""
    def put_many(self, items: Sequence[tuple[str, bytes]], *, replace: bool = False) -> list[bytes]:
        """`put` for each item, in few round trips."""
    def counters(self) -> dict[str, int]:
        """This client's lookups: `hits`, `misses`, `errors` and `timeouts`."""
