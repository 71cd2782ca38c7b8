"""Asks the kernel whether host memory has been written to, by whatever code of this process.

This is the asynchronous write protection of userfaultfd, which Linux has had since 6.7. A write to
a watched page goes through as usual, and only clears a mark that `PAGEMAP_SCAN` reads.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import struct

_USERFAULTFD_CALL = 323  # Its number on x86-64.
# From linux/userfaultfd.h.
_USER_MODE_ONLY = 1
_API = 0xAA
_FEATURE_WP_UNPOPULATED, _FEATURE_WP_ASYNC = 1 << 13, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_UNREGISTER = 0xC018AA3F, 0xC020AA00, 0x8010AA01
_REGISTER_MODE_WP = 2
# From linux/fs.h.
_PAGEMAP_SCAN = 0xC0606610
_SCAN_WP_MATCHING, _SCAN_CHECK_WPASYNC = 1, 2
_PAGE_IS_WRITTEN = 2
_SCAN_ARGUMENT_BYTES = 96

_libc = ctypes.CDLL(None, use_errno=True)
# Unlike `fcntl.ioctl` this keeps the GIL, which a busy training loop would be slow to give back.
_ioctl = ctypes.PyDLL(None, use_errno=True).ioctl
_ioctl.argtypes = ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p


def _control(descriptor: int, request: int, *fields: int) -> int:
    arguments = (ctypes.c_uint64 * len(fields))(*fields)
    if (result := _ioctl(descriptor, request, arguments)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def whole_pages(address: int, size: int) -> range:
    """The addresses in a piece of memory whose pages hold nothing else."""
    end = address + size
    return range(address + -address % mmap.PAGESIZE, end - end % mmap.PAGESIZE)


class PageWatch:
    """Watches ranges of whole pages until `close`. Raises `OSError` if the kernel will not."""

    def __init__(self) -> None:
        self._watched: list[range] = []
        with contextlib.ExitStack() as opened:
            flags = os.O_CLOEXEC | _USER_MODE_ONLY
            self._faults = _libc.syscall(ctypes.c_long(_USERFAULTFD_CALL), flags)
            if self._faults < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            opened.callback(os.close, self._faults)
            features = _FEATURE_WP_ASYNC | _FEATURE_WP_UNPOPULATED
            _control(self._faults, _UFFDIO_API, _API, features, 0)
            self._page_map = os.open("/proc/self/pagemap", os.O_RDONLY)
            opened.callback(os.close, self._page_map)
            self._opened = opened.pop_all()

    def add(self, pages: range) -> None:
        _control(self._faults, _UFFDIO_REGISTER, pages.start, len(pages), _REGISTER_MODE_WP, 0)
        self._watched.append(pages)
        # A scan that lists nothing protects pages much faster than `UFFDIO_WRITEPROTECT` does.
        self._scan(pages, _SCAN_WP_MATCHING, (0, 0, 0))

    def _scan(self, pages: range, flags: int, answer: tuple[int, int, int]) -> int:
        """`answer` is the address of a list of regions, its length, and a limit on the pages."""
        head = _SCAN_ARGUMENT_BYTES, flags | _SCAN_CHECK_WPASYNC, pages.start, pages.stop, 0
        categories = 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN
        return _control(self._page_map, _PAGEMAP_SCAN, *head, *answer, *categories)

    def was_written(self, pages: range) -> bool:
        """Whether any of `pages` has been written to since `add`."""
        found = (ctypes.c_uint64 * 3)()
        try:
            return self._scan(pages, 0, (ctypes.addressof(found), 1, 1)) > 0
        except PermissionError:  # The memory was freed, and other memory has taken its place.
            return True

    def close(self) -> None:
        # Closing the descriptor is not enough, since a forked child may have it too.
        for pages in self._watched:
            # This takes a while, and so lets go of the GIL.
            with contextlib.suppress(OSError):
                fcntl.ioctl(
                    self._faults, _UFFDIO_UNREGISTER, struct.pack("2Q", pages.start, len(pages))
                )
        self._opened.close()
