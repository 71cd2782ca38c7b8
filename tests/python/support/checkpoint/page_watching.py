"""A mark for tests that need the kernel to report which pages of host memory were written."""

import pytest

from stoker._checkpoint.save.page_watch import PageWatch


def _can_watch_pages():
    try:
        PageWatch().close()
    except OSError:
        return False
    return True


needs_page_watch = pytest.mark.skipif(
    not _can_watch_pages(), reason="host memory is overlapped only with userfaultfd of Linux 6.7"
)
