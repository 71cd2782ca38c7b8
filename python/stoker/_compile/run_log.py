"""Tells `stoker run` of each lookup, for its closing report."""

import contextlib
import json
import os
import re


def _open_log(path: str) -> int:
    """Opens the log for appending, as services/client/compile/run_log.h describes.

    On another node, or once the pid is reused, /proc/PID/fd/N is a stranger's file. So it is held,
    without being opened, until it has shown this run's label.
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
        # One appending write, since every rank shares the file. It is gone if the run has ended.
        with contextlib.suppress(OSError):
            log = _open_log(path)
            try:
                os.write(log, f"{json.dumps(event)}\n".encode())
            finally:
                os.close(log)
