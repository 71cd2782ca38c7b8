"""Digests a kernel's source with its own headers, so that an edit to one has it tuned again."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

_INCLUDE = re.compile(rb'^\W*#\s*include\s*[<"](.+?)[>"]', re.MULTILINE)
_FOLDER_OPTION = re.compile(r"^-(?:I|iquote|isystem)\n?(.+)", re.MULTILINE)


def digest_with_headers(text: bytes, path: bytes, options: Sequence[str]) -> str:
    """Covers each header that lies beside its includer or in a folder that `options` names.

    It ignores `#if`, since each variant may include other headers.
    """
    folders = list(map(Path, _FOLDER_OPTION.findall("\n".join(map(str, options)))))
    digest = hashlib.sha256(text)
    pending, seen = [(text, Path(os.fsdecode(path)).parent)], set()
    while pending:
        text, beside = pending.pop()
        for name in _INCLUDE.findall(text):
            for header in (folder / os.fsdecode(name) for folder in (beside, *folders)):
                if os.path.isfile(header) and (real := header.resolve()) not in seen:
                    seen.add(real)
                    pending.append((header.read_bytes(), header.parent))
                    digest.update(hashlib.sha256(pending[-1][0]).digest())
    return digest.hexdigest()
