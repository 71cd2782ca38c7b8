"""Backs Triton's cache folder with Stoker's cache."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import subprocess
import sys
import time
import uuid
from pathlib import Path

import triton
from triton.runtime.cache import FileCacheManager

from stoker._errors import Error
from stoker._native import cache

_VISIBLE_WITHIN_SECONDS = 5


class SharedFiles(FileCacheManager):  # type: ignore[misc]
    """Shares the files that stand alone: compiled launchers and autotuning results.

    A kernel's own files come as a group, and are not shared here. The pool shares them, under a key
    that covers more than Triton's does.
    """

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        super().__init__(key, override=override, dump=dump)
        self._shared = not (override or dump)

    def get_group(self, filename: str) -> dict[str, str] | None:
        self._shared = False
        group: dict[str, str] | None = super().get_group(filename)
        return group

    def get_file(self, filename: str) -> str | None:
        path: str | None = super().get_file(filename)
        if path is None and self._shared:
            name, fields = self._key(filename)
            with contextlib.suppress(Error):
                if (value := _client().get(name, fields=fields).value) is not None:
                    return self._write(filename, value)
        return path

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        value = data if isinstance(data, bytes) else str(data).encode()
        if self._shared:
            name, fields = self._key(filename)
            # The first autotuning result stays, and becomes this process's too. A launcher replaces
            # the one before, since Triton builds one only if that was missing or did not load.
            with contextlib.suppress(Error):
                value = _client().put(name, value, fields=fields, replace=filename.endswith(".so"))
        return self._write(filename, value)

    def _write(self, filename: str, value: bytes) -> str:
        """Writes a file whole. Triton's own way removes a folder after, which can fail on NFS."""
        path = Path(self.cache_dir, filename)
        draft = path.with_name(f"tmp.{uuid.uuid4().hex}")
        draft.write_bytes(value)
        draft.replace(path)
        deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return str(path)

    def _key(self, filename: str) -> tuple[str, list[tuple[str, str]]]:
        fields = [("key", self.key), ("file", filename), ("triton", triton.__version__)]
        if filename.endswith(".so"):
            fields += [
                ("python", sys.version),
                ("C library", " ".join(platform.libc_ver())),
                ("C compiler", _compiler_version(os.environ.get("CC", "gcc"))),
            ]
        return f"triton-file/{hashlib.sha256(json.dumps(fields).encode()).hexdigest()}", fields


@functools.cache
def _client() -> cache.Client:
    return cache.Client()


@functools.cache
def _compiler_version(compiler: str) -> str:
    try:
        report = subprocess.run([compiler, "--version"], capture_output=True, check=False).stdout
    except OSError:
        return "none"
    return report.decode(errors="replace").partition("\n")[0]
