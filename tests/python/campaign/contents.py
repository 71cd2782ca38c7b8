"""What each checkpoint, cache key and kernel must hold, as pure functions of its name."""

import hashlib
import struct

RANKS = 2
KEEP = 3
ELEMENTS = 64
_TENSOR_BYTES = {"weights": 24_000, "moments": 9_000, "counts": 40}
# The cache stores or checks a value differently above 512 bytes, 64 KiB and 1 MiB.
_VALUE_BYTES = [100] * 8 + [3_000] * 12 + [90_000] * 11 + [1_100_000]

# The key goes in by the source and by a macro. The idle loop lets faults land inside a launch.
_KERNEL = """
extern "C" void add(long* x, long salt) {
  for (volatile long idle = 0; idle < 300000;) idle = idle + 1;
  for (long i = 0; i < %d; ++i) x[i] += %dL * salt + OFFSET * i;
}
"""


def digest(*parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _noise(name, size):
    return hashlib.shake_128(name.encode()).digest(size)


def tensors(step, rank):
    return {name: _noise(f"{name} {step} {rank}", size) for name, size in _TENSOR_BYTES.items()}


def state_digest(step, rank):
    return digest(*tensors(step, rank).values(), b"%d" % step)


def value(key):
    size = _VALUE_BYTES[key % len(_VALUE_BYTES)]
    repeats = 1 if key % 3 else 4  # A third of the values compress.
    return _noise(f"value {key}", size // repeats) * repeats


def kernel(key):
    """The source and its one option. Neighbouring keys differ in the option alone."""
    return _KERNEL % (ELEMENTS, key // 2 + 1), f"-DOFFSET={key % 2 + 1}"


def kernel_digest(key, salts):
    """Of a zeroed buffer, after one launch with each salt."""
    sums = ((key // 2 + 1) * sum(salts) + (key % 2 + 1) * i * len(salts) for i in range(ELEMENTS))
    return digest(struct.pack(f"{ELEMENTS}l", *sums))
