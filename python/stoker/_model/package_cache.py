"""Whole packages in the cache, as an index of pieces that are named by their digests."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from stoker._native import cache

# Small enough to pass between hosts.
_PIECE = 32 << 20
_PATIENCE = 4 * 3600.0


class CachedPackage:
    """`fields` are all that the package depends on."""

    def __init__(self, fields: Sequence[tuple[str, str]]) -> None:
        self._client = cache.Client(timeout=30.0)
        self._fields = fields
        self._key = f"model/{hashlib.sha256(json.dumps(fields).encode()).hexdigest()}"

    @contextmanager
    def fetch_or_lease(self, file: Path) -> Iterator[bool]:
        """Whether it is now in `file`. If not, others wait for this build until the block ends."""
        found, lease = self._client.get_or_lease(self._key, fields=self._fields, patience=_PATIENCE)
        with lease or nullcontext():
            yield found.value is not None and self._assemble(found.value.decode().split(), file)

    def store(self, file: Path, seconds: float) -> None:
        """Raises `stoker.Error`."""
        digests = []
        with file.open("rb") as package:
            while piece := package.read(_PIECE):
                digests.append(hashlib.sha256(piece).hexdigest())
                self._client.put(f"model-piece/{digests[-1]}", piece, replace=True)
        index = " ".join(digests).encode()
        # An index that is there already has lost a piece.
        self._client.put(self._key, index, fields=self._fields, replace=True, cost=seconds)

    def _assemble(self, digests: list[str], file: Path) -> bool:
        with file.open("wb") as package:
            for digest in digests:
                piece = self._client.get(f"model-piece/{digest}").value
                if piece is None or hashlib.sha256(piece).hexdigest() != digest:
                    return False
                package.write(piece)
        return bool(digests)
