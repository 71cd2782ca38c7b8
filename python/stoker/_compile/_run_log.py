"""Tells `stoker run` of each lookup, for its closing report."""

import contextlib
import json
import os


def record(**event: object) -> None:
    if path := os.environ.get("STOKER_RUN_LOG"):
        # One appending write, since every rank shares the file. It is gone if the run has ended.
        with contextlib.suppress(OSError):
            log = os.open(path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(log, f"{json.dumps(event)}\n".encode())
            finally:
                os.close(log)
