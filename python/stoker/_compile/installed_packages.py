"""Finds the installed package that a file belongs to, and digests that package's files."""

import csv
import functools
import hashlib
import os
import re
from pathlib import Path

# A larger file is a library, of up to gigabytes. It is read only if it has changed since the
# installer hashed it.
_ALWAYS_READ_BYTES = 4 << 20
# Bytecode follows from the sources. Scripts and the installer's notes name paths of this host.
_NOT_CODE = re.compile(r"\.\./.*|.*\.pyc|[^/]*\.dist-info/.*")


def identity(file: str) -> str | None:
    """Returns the package's name and version, and a digest of its files as they are on disk.

    Returns None if no installer lists the file, as for a script or an editable install.
    """
    path = Path(os.path.abspath(file))
    for folder in path.parents:
        if record := _record_that_lists(folder, path.relative_to(folder).as_posix()):
            return _identity(record)
    return None


@functools.cache
def _record_that_lists(folder: Path, name: str) -> Path | None:
    records = sorted(folder.glob("*.dist-info/RECORD"))
    # A package is usually named like its module, so few other lists need be read.
    records.sort(key=lambda record: not record.parent.name.startswith(name.partition("/")[0]))
    line = b"\n" + os.fsencode(name) + b","
    return next((record for record in records if line in b"\n" + record.read_bytes()), None)


@functools.cache
def _identity(record: Path) -> str:
    installed_at = record.stat().st_mtime_ns
    digest = hashlib.sha256()
    rows = csv.reader(record.read_text(errors="surrogateescape").splitlines())
    for name, recorded_hash, size in sorted(row for row in rows if len(row) == 3):
        if _NOT_CODE.fullmatch(name):
            continue
        path = record.parent.parent / name
        try:
            status = path.stat()
        except FileNotFoundError:  # Container images often leave out a package's tests.
            continue
        is_as_installed = status.st_mtime_ns <= installed_at and str(status.st_size) == size
        is_trusted = recorded_hash and is_as_installed and status.st_size > _ALWAYS_READ_BYTES
        digest.update(repr((name, recorded_hash if is_trusted else _hash(path))).encode())
    return f"{record.parent.stem} {digest.hexdigest()[:32]}"


def _hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
