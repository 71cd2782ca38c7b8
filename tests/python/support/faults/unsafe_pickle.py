"""A value that shows whether a loader ran the code in a pickle."""

import os


class MakesDirectory:
    """Unpickling this makes a directory at `path`."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
