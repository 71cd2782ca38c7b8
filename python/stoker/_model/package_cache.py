"""Stores built packages in the cache.

A package can take gigabytes, so it is cut into pieces that are stored under their digests. The
package's own key holds the list of those digests.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from stoker._native import cache

# Each piece must fit in one message between hosts.
_PIECE = 32 << 20
# How long to wait for another host that is building the same package.
_WAIT_SECONDS = 4 * 3600.0


class CachedPackage:
    """One package's place in the cache. `fields` must cover all that the package depends on."""

    def __init__(self, fields: Sequence[tuple[str, str]]) -> None:
        self._client = cache.Client(timeout=30.0)
        self._fields = fields
        self._key = f"model/{hashlib.sha256(json.dumps(fields).encode()).hexdigest()}"

    @contextmanager
    def fetch_or_lease(self, file: Path) -> Iterator[bool]:
        """Fetches the package into `file`, and yields whether that worked.

        If the cache has no entry, this takes the lease on it, so that others who want the package
        wait until the block ends.
        """
        found, lease = self._client.get_or_lease(
            self._key, fields=self._fields, max_wait=_WAIT_SECONDS
        )
        with lease or nullcontext():
            yield found.value is not None and self._assemble(found.value.decode().split(), file)

    def store(self, file: Path, seconds: float) -> None:
        """Stores a package that took `seconds` to build. Raises `stoker.Error` if it cannot."""
        digests = []
        with file.open("rb") as package:
            while piece := package.read(_PIECE):
                digests.append(hashlib.sha256(piece).hexdigest())
                self._client.put(f"model-piece/{digests[-1]}", piece, replace=True)
        index = " ".join(digests).encode()
        # Replace any existing index: had all its pieces been there, nothing would have been built.
        self._client.put(self._key, index, fields=self._fields, replace=True, cost=seconds)

    def _assemble(self, digests: list[str], file: Path) -> bool:
        with file.open("wb") as package:
            for digest in digests:
                piece = self._client.get(f"model-piece/{digest}").value
                if piece is None or hashlib.sha256(piece).hexdigest() != digest:
                    return False
                package.write(piece)
        return bool(digests)
