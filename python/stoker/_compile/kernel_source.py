"""Takes the GPU's index out of what names one of Inductor's Triton kernels.

Inductor writes the index into a kernel's metadata, and names the kernel's file by a hash of all its
text. The index changes neither the machine code nor which configuration is best, but would give
each GPU of a node its own entries.
"""

import hashlib
import re
from pathlib import Path

_INDEX = re.compile(rb"(DeviceProperties\(type='\w+', index=)\d+")
# Triton's IR has the hash in line information, and in the names of the functions that are called.
_HASH_IN_IR = re.compile(r'(?<=")c[a-z2-7]{51}(?=\.py":\d)|(?<=compile_tasks\.)c[a-z2-7]{51}(?=\.)')


def digest(file: str) -> str | None:
    """Digests a kernel's text, less the index. Returns None if the file cannot be read."""
    try:
        return hashlib.sha256(_INDEX.sub(rb"\1", Path(file).read_bytes())).hexdigest()
    except OSError:
        return None


def without_hashes(ir: str) -> str:
    """Numbers Inductor's files in the order in which the IR names them."""
    names: dict[str, str] = {}
    return _HASH_IN_IR.sub(lambda found: names.setdefault(found[0], f"inductor_{len(names)}"), ir)
