"""A stager for tests of slow and failing storage."""

import subprocess

from support.private_stack import REPOSITORY, eventually


class Storage:
    """Runs the real stager over a file system that stalls or fails on request."""

    def __init__(self, stack):
        self._stack = stack
        self._fault = stack.home / "fault"
        self._held = stack.home / "held"
        self._process = subprocess.Popen(
            [REPOSITORY / "build/release/bin/faulty/stoker-stager"],
            env=stack.env,
            stderr=subprocess.DEVNULL,
        )
        eventually(lambda: stack.status()["stager"]["healthy"])

    def __getstate__(self):
        return {"_fault": self._fault, "_held": self._held}

    def _inject(self, text):
        self._held.unlink(missing_ok=True)
        (draft := self._fault.with_suffix(".new")).write_text(text)
        draft.replace(self._fault)

    def hold(self, name):
        """Stalls the rename that would make a file appear, for each file whose path has `name`."""
        self._inject(f"hold rename {name}")

    def hold_creation(self, name):
        """Stalls each file whose path has `name` earlier, before any of its bytes are read."""
        self._inject(f"hold create {name}")

    def hold_sync(self, name):
        """Stalls each such file once all its bytes have been written."""
        self._inject(f"hold sync {name}")

    def fail(self, name):
        """Fails the rename that would make a file appear, for each file whose path has `name`."""
        self._inject(f"fail rename {name}")

    def refuse_links(self):
        self._inject("fail link /")

    def await_fault(self):
        """Waits until the stager has met the fault that was last injected."""
        eventually(self._held.exists)

    def release(self):
        self._fault.unlink(missing_ok=True)

    def crash(self):
        self._process.kill()
        self._process.wait()
        self.release()
