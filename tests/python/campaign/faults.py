"""The faults. Each is recorded before it strikes, and again once it is over."""

import contextlib
import functools
import os
import select
import signal
import stat
import time

from support.faults.failing_disk import FOREVER, FailingDisk

from . import processes

_PAGE = 4096


class Faults:
    def __init__(self, fleet):
        self.count = 0
        self._fleet = fleet
        self._disk = FailingDisk(fleet.folder / "orders")
        # By what is stopped, full or failing: when that ends, the fault's number, and its cure.
        self._lasting = {}
        targets = {
            "trainer": lambda: fleet.pids("train"),
            "client": lambda: fleet.pids("look_up", "build", "launch"),
            **{name: functools.partial(processes.daemon, name) for name in processes.DAEMONS},
            "worker": processes.workers,
            "executor": processes.executors,
        }
        self._kinds = {
            **{f"kill {name}": (self._kill, find) for name, find in targets.items()},
            **{f"stop {name}": (self._stop, find) for name, find in targets.items()},
            **{f"fill {name}": (self._fill, name) for name in ("checkpoints", "cache", "home")},
            "kill job and stager": (self._kill_node, False),
            "kill job and stager, flip newest": (self._kill_node, True),
            "flip checkpoint": (self._flip, "checkpoints/*/step-*/*"),
            "flip cache": (self._flip, "cache/store/store-v*/*"),
            "flip memo": (self._flip, "home/hosts/*/compile/memo/**/*"),
            "fail reads": (self._fail, "read"),
            "fail reads in a restore": (self._fail_restore, None),
            "fail writes": (self._fail, "write"),
            "start rival": (self._start_rival, 0),
            "start stale rival": (self._start_rival, 3),
        }

    def deck(self, random):
        """Every kind in a shuffled order, and more of those that lead to a restore."""
        kinds = [*self._kinds, "kill trainer", "kill trainer", "kill trainer", "flip cache"]
        random.shuffle(kinds)
        return kinds

    def strike(self, kind, random):
        """False if there is nothing to strike just now."""
        action, argument = self._kinds[kind]
        return action(kind, random, argument)

    def heal(self, everything=False):
        for what, (due, number, undo) in list(self._lasting.items()):
            if everything or time.monotonic() >= due:
                undo()
                del self._lasting[what]
                self._fleet.record.write("healed", number=number)

    def _announce(self, kind, **effects):
        self.count += 1
        self._fleet.record.write("fault", number=self.count, kind=kind, **effects)

    @contextlib.contextmanager
    def _brief(self, kind, **effects):
        self._announce(kind, **effects)
        yield
        self._fleet.record.write("healed", number=self.count)

    def _kill(self, kind, random, find):
        if not (pids := find()):
            return False
        pid = random.choice(pids)
        if (process := _hold(pid)) is None:
            return False
        with self._brief(kind, target=pid, exposes=kind == "kill stager"):
            self._end(pid, process)
        return True

    def _end(self, pid, process):
        with contextlib.suppress(ProcessLookupError):
            self._fleet.kill(pid)
        # A sandbox's first process does not finish dying while one of the others is unreaped.
        while not select.select([process], [], [], 0.01)[0]:
            self._fleet.reap()
        os.close(process)

    def _kill_node(self, kind, random, flips):
        """What is restored next has to come from storage."""
        trainers, stagers = self._fleet.pids("train"), processes.daemon("stager")
        manifests = list(self._fleet.folder.glob("checkpoints/*/step-*/stoker.json"))
        if not (trainers and stagers and manifests):
            return False
        pids = random.sample(trainers + stagers, len(trainers + stagers))
        with self._brief("kill job and stager", exposes=True):
            for pid, process in [(pid, _hold(pid)) for pid in pids]:
                if process is not None:
                    self._end(pid, process)
        if flips:
            manifests = self._fleet.folder.glob("checkpoints/*/step-*/stoker.json")
            with contextlib.suppress(FileNotFoundError):
                newest = max(manifests, key=lambda path: path.stat().st_mtime_ns).parent
                self._flip("flip checkpoint", random, f"checkpoints/*/{newest.name}/*")
        return True

    def _stop(self, kind, random, find):
        if not (pids := [pid for pid in find() if pid not in self._lasting]):
            return False
        pid = random.choice(pids)
        if (process := _hold(pid)) is None:
            return False

        def resume():
            _signal(process, signal.SIGCONT)
            os.close(process)

        self._announce(kind, target=pid, stops=True)
        _signal(process, signal.SIGSTOP)
        # A few outlast the 2 s and 3 s after which clients give up on the cache and the pool.
        seconds = 3.5 if random.random() < 0.04 else random.uniform(0.02, 0.4)
        self._lasting[pid] = time.monotonic() + seconds, self.count, resume
        return True

    def _fill(self, kind, random, name):
        volume = self._fleet.folder / name
        if name in self._lasting:
            return False
        assert volume.is_mount(), f"{volume} is not a volume of the campaign's"
        self._announce(kind, exposes=name == "checkpoints")
        # What is left decides which write is the first to fail.
        left = random.choice([0, 0, random.randrange(24) * _PAGE])
        with open(volume / "ballast", "wb") as ballast:
            while (free := os.statvfs(volume).f_bavail * _PAGE - left) > 0:
                with contextlib.suppress(OSError):  # Someone else took part of it first.
                    size = os.fstat(ballast.fileno()).st_size
                    os.posix_fallocate(ballast.fileno(), size, min(free, 8 << 20))
        due = time.monotonic() + random.uniform(0.05, 0.5)
        self._lasting[name] = due, self.count, (volume / "ballast").unlink
        return True

    def _fail(self, kind, random, operation):
        """Some calls on the checkpoints' volume give EIO, in whichever process makes them."""
        if "disk" in self._lasting:
            return False

        def mend():
            self._disk.heal()
            self._fleet.record.write("errors", count=self._disk.struck)

        self._announce(kind, exposes=True, errs=True)
        self._disk.fail(operation, random.randrange(40), random.choice([1, 1, 2, 5, FOREVER]))
        self._lasting["disk"] = time.monotonic() + random.uniform(0.2, 1), self.count, mend
        return True

    def _fail_restore(self, kind, random, _):
        """The errors meet a restart, which has to read from storage."""
        if "disk" in self._lasting or not self._kill_node(kind, random, False):
            return False
        return self._fail("fail reads", random, "read")

    def _start_rival(self, kind, random, longest_delay):
        """A second job restores from a trainer's directory, and after a delay saves there too."""
        with self._brief(kind):
            self._fleet.start_rival(random.uniform(longest_delay / 6, longest_delay))
        return True

    def _flip(self, kind, random, pattern):
        with contextlib.suppress(FileNotFoundError):  # The daemons remove files all the time.
            sizes = {
                path: found.st_size
                for path in sorted(self._fleet.folder.glob(pattern))
                if stat.S_ISREG((found := path.lstat()).st_mode) and found.st_size
            }
            if not sizes:
                return False
            # Large files are hit more often, but not to the exclusion of the small ones.
            [path] = random.choices(list(sizes), [size**0.5 for size in sizes.values()])
            effects = {"path": str(path), "offset": random.randrange(sizes[path])}
            if kind == "flip checkpoint":
                step = int(path.parent.name.removeprefix("step-"))
                effects |= {"run": path.parent.parent.name, "step": step}
            with open(path, "r+b") as file:
                if byte := os.pread(file.fileno(), 1, effects["offset"]):
                    flipped = bytes([byte[0] ^ 1 << random.randrange(8)])
                    with self._brief(kind, **effects):
                        os.pwrite(file.fileno(), flipped, effects["offset"])
                    return True
        return False

    def lasting(self):
        return bool(self._lasting)


def _hold(pid):
    """A descriptor for the process, or None if it has ended."""
    try:
        process = os.pidfd_open(pid)
    except ProcessLookupError:
        return None
    if select.select([process], [], [], 0)[0]:
        os.close(process)
        return None
    return process


def _signal(process, number):
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(process, number)
