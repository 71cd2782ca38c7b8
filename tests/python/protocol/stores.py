"""A run's directory in either store, read and damaged behind Stoker's back.

They know only what docs/formats.md says: a step is committed once it has `stoker.json`.
"""

import contextlib
import json
import os
import re
import shutil
import stat

from . import contents

_STEP = re.compile(r"(?:before-nans-\w+-\d+-|replaced-)?step-(\d+)")


class Store:
    def __init__(self):
        # By the bytes of each manifest that was ever seen: the save's number, and its data file.
        self._known = {}

    def look(self):
        """Each committed step with the number of its save, which is None if its data is missing."""
        # The stagers go on working, so only two equal readings in a row are the state at a moment.
        last = None
        while (reading := self._read_steps()) != last:
            last = reading
        return reading

    def _read_steps(self):
        found = set()
        for name in self._names():
            step = _STEP.fullmatch(name)
            if step and (manifest := self._read(f"{name}/stoker.json")):
                found.add((int(step[1]), self._identify(name, manifest)))
        return found

    def _identify(self, name, manifest):
        if manifest not in self._known:
            file = "{attempt}-{sequence}-0.distcp".format_map(json.loads(manifest))
            if (number := contents.number_in(self._read(f"{name}/{file}") or b"")) is None:
                return None
            self._known[manifest] = number, file
        number, file = self._known[manifest]
        return number if self._exists(f"{name}/{file}") else None

    def damage(self, step, number, part):
        """Flips a bit of that save's "data" or "manifest". False if the save has just gone."""
        name = f"step-{step}/stoker.json"
        found, file = self._known.get(data := self._read(name), (None, None))
        if found != number:
            return False
        if part == "data":
            data = self._read(name := f"step-{step}/{file}")
            if data is None:
                return False
        at = data.index(contents.mark(number) if part == "data" else b"saved_at")
        damaged = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        self._known[damaged] = number, file
        return self._replace(name, data, damaged)


class Directory(Store):
    def __init__(self, path):
        super().__init__()
        self._path = path
        self.location = str(path)

    def _names(self):
        return os.listdir(self._path) if self._path.exists() else []

    def _read(self, name):
        with contextlib.suppress(FileNotFoundError), open(f"{self._path}/{name}", "rb", 0) as file:
            return file.read()
        return None

    def _exists(self, name):
        return os.path.exists(f"{self._path}/{name}")

    def _replace(self, name, old, new):
        with contextlib.suppress(FileNotFoundError), open(self._path / name, "r+b") as file:
            if file.read() == old:
                file.seek(0)
                return file.write(new)
        return False

    def link(self, step, target):
        """False if the name is taken, or the run has no directory yet."""
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            (self._path / f"step-{step}").symlink_to(target)
            return True
        return False

    def permissions(self, step):
        """The permission bits that the step's folder or any of its files has."""
        bits = 0
        with contextlib.suppress(FileNotFoundError):
            for path in [folder := self._path / f"step-{step}", *folder.iterdir()]:
                bits |= stat.S_IMODE(path.stat().st_mode)
        return bits

    def files(self):
        return {path: path.is_file() and path.read_bytes() for path in self._path.rglob("step-*/*")}

    def remove(self):
        shutil.rmtree(self._path, ignore_errors=True)


class Bucket(Store):
    def __init__(self, server, prefix):
        super().__init__()
        self._server = server
        self._prefix = f"bucket/{prefix}/"
        self.location = f"s3://bucket/{prefix}"

    def look(self):
        with self._server.lock:
            return self._read_steps()

    def _names(self):
        keys = (key for key in self._server.objects if key.startswith(self._prefix))
        return {key.removeprefix(self._prefix).partition("/")[0] for key in keys}

    def _read(self, name):
        return self._server.objects.get(self._prefix + name)

    def _exists(self, name):
        return self._prefix + name in self._server.objects

    def _replace(self, name, old, new):
        with self._server.lock:
            if is_there := self._read(name) == old:
                self._server.objects[self._prefix + name] = new
            return is_there

    def permissions(self, step):
        return 0

    def remove(self):
        with self._server.lock:
            self._server.objects.clear()
