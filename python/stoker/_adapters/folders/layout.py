"""What an adapter says of its library's folders."""

from collections.abc import Callable
from typing import NamedTuple


class Layout(NamedTuple):
    """Names are relative to the folder."""

    is_small: Callable[[str], object] = lambda _: False
    """Whether a file is so small that staging it would cost more than writing it."""

    owns: Callable[[str], object] = lambda _: True
    """Whether an entry at the top of the folder is the checkpoint's. A staged file always is."""

    last_file: str | None = None
    """The file that the library writes last, and without which it loads nothing."""
