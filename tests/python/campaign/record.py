"""The outside record: a line of JSON for each event, in one file that no fault touches.

A line is one append, so the file orders the events of all processes. A call or a fault is announced
before it starts and reported after it ends, so its two lines enclose what really happened.
"""

import contextlib
import json
import os
import time


class Record:
    """Forked children write through their parent's."""

    def __init__(self, path):
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        self._path = path
        self._read = 0

    def write(self, event, **fields):
        line = {"event": event, "time": round(time.monotonic(), 4), "pid": os.getpid(), **fields}
        os.write(self._descriptor, json.dumps(line).encode() + b"\n")

    @contextlib.contextmanager
    def call(self, name, **arguments):
        """Records the block as a call, with the results that it puts in the yielded dict."""
        self.write("call", call=name, **arguments)
        results = {}
        try:
            yield results
        except Exception as error:
            self.write("return", error=type(error).__name__, message=str(error))
            raise
        self.write("return", **results)

    def news(self):
        """The events since this was last called."""
        with open(self._path, "rb") as file:
            file.seek(self._read)
            *lines, _ = file.read().split(b"\n")
        self._read += sum(len(line) + 1 for line in lines)
        # SIGKILL can cut an append at a page boundary, and the next line then continues it.
        return [json.loads(line[line.rindex(b'{"event"') :]) for line in lines]
