"""Makes this process's reads of chosen files fail, as a bad disk would."""

import builtins
import errno
import io
import os


def fail_reads(monkeypatch, name, times, number=errno.EIO, after=0):
    """Makes reads fail for the next `times` opens of a file whose path has `name`.

    The first `after` reads of each such open succeed.
    """
    real_open, left = builtins.open, [times]

    class Failing(io.FileIO):
        reads = 0

        def _count(self):
            self.reads += 1
            if self.reads > after:
                raise OSError(number, os.strerror(number))

        def read(self, *size):
            self._count()
            return super().read(*size)

        def readinto(self, buffer):
            self._count()
            return super().readinto(buffer)

    def faulty_open(path, mode="r", *arguments, **options):
        if mode == "rb" and name in str(path) and left[0] > 0:
            left[0] -= 1
            return Failing(path)
        return real_open(path, mode, *arguments, **options)

    monkeypatch.setattr(builtins, "open", faulty_open)
    monkeypatch.setattr(io, "open", faulty_open)
    monkeypatch.setattr("stoker._checkpoint.read_retries._PAUSES", (0, 0, 0))
