"""Reading a whole file that may be far larger than it should be."""

import os

from stoker._errors import InvalidArgument

_CHUNK_BYTES = 1 << 20


def read_limited(path: str | os.PathLike[str], mebibytes: int) -> bytes:
    """Returns the file's contents, or raises `InvalidArgument` if they pass the limit.

    A pipe or a device reports no size, so the limit is also checked while reading.
    """
    limit = mebibytes << 20
    chunks: list[bytes] = []
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= limit:
            chunks.append(file.read(size))
            while size <= limit and (chunk := file.read(_CHUNK_BYTES)):
                chunks.append(chunk)
                size += len(chunk)
    if size > limit:
        raise InvalidArgument(f"{os.fspath(path)} is over the limit of {mebibytes} MiB")
    return b"".join(chunks)
