"""Tells `stoker run` of each lookup, for its closing report."""

import contextlib
import json
import os
import re


def _open_log(path: str) -> int:
    """Opens the log for appending, as services/client/compile/run_log.h describes.

    The path is usually /proc/PID/fd/N. On another node, or once the pid is reused, that names some
    other process's file. So it is first taken with O_PATH, which opens nothing, and is opened only
    if it has this run's label.
    """
    if not re.match("/proc/[0-9]", path):
        return os.open(path, os.O_WRONLY | os.O_APPEND)
    held = os.open(path, os.O_PATH)
    try:
        link = f"/proc/self/fd/{held}"
        label = f"stoker-run-log-{os.environ.get('STOKER_RUN_ID', '')}"
        if os.readlink(link) != f"/memfd:{label} (deleted)":
            raise FileNotFoundError(path)
        return os.open(link, os.O_WRONLY | os.O_APPEND)
    finally:
        os.close(held)


def record(**event: object) -> None:
    if path := os.environ.get("STOKER_RUN_LOG"):
        # Every rank shares the file, so an event is one appending write. The file is gone if the
        # run has ended.
        with contextlib.suppress(OSError):
            log = _open_log(path)
            try:
                os.write(log, f"{json.dumps(event)}\n".encode())
            finally:
                os.close(log)
