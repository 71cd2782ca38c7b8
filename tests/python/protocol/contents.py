"""What each save holds. Saves are numbered, and their bytes follow from the number alone."""

import re
import struct

PARAMETERS = ("a", "b", "c")
KEYS = (*PARAMETERS, "statistics")
ELEMENTS = 4
_MARK = re.compile(rb"save number (\d{8})")


def mark(number):
    return b"save number %08d" % number


def tensors(number, nans=()):
    """The bytes of each tensor. Those in `nans` start with a NaN."""
    found = {"mark": mark(number)}
    for place, key in enumerate(KEYS):
        first = float("nan") if key in nans else place
        found[key] = struct.pack(f"{ELEMENTS}f", first, *[number] * (ELEMENTS - 1))
    return found


def number_in(data):
    """The number of the save that these bytes, a tensor's or a whole file's, belong to."""
    found = _MARK.search(data)
    return int(found[1]) if found else None


def has_diverged(nans):
    return 2 * len(set(nans) & set(PARAMETERS)) > len(PARAMETERS)
