"""Judges the record, event by event. It asks the product nothing."""

import collections

from . import contents
from .promises import Promises

BOUND = 60.0
_AWAY = {"Unavailable", "Timeout"}
_DEVICE = _AWAY | {"KernelFault", "DeviceLost"}
# A save also raises what befell an earlier one: a full disk, a flipped index, a lost rank or
# a rival.
_SAVE = _AWAY | {"StorageError", "Corrupt", "Cancelled", "AlreadyExists"}
# How a fault may make each call fail. A lookup or a build has to succeed whatever happens.
_MAY_RAISE = {
    "join": {"RuntimeError", "DistNetworkError", "DistStoreError"},
    "meet": {"RuntimeError"},
    "open": _AWAY | {"RuntimeError", "DistNetworkError"},
    "restore": _AWAY | {"Corrupt", "StorageError"},
    "save": _SAVE,
    "wait": _SAVE,
    "close": _SAVE,
    "lookup": set(),
    "put": _AWAY | {"StorageError", "Overloaded", "Corrupt"},
    "build": set(),
    "device": _DEVICE,
    "kernel": _DEVICE,
    "launch": _DEVICE,
}
# These must work again within so many calls of the last fault's end, without a new process.
_RECOVERING = {"save", "wait", "launch"}
_CALLS_TO_RECOVER = 16
# What shows that each workload, and the daemon behind it, is working.
PROGRESS = (
    "save durable",
    "lookup hit",
    "put stored",
    "build from pool",
    "build from cache",
    "launch right",
)


class Judge:
    def __init__(self):
        self.violations = []
        self.faults = collections.Counter()
        self.checked = collections.Counter()
        self.errors = collections.Counter()
        self.longest_call = 0.0
        # The calls under way by pid, and when the latest call with each result began.
        self.open_calls = {}
        self.latest = {}
        self._promises = collections.defaultdict(Promises)
        self._restores = {}
        # By pid, the run and number of each job that is alive, and the jobs that have had a rival.
        self._living = {}
        self._rivals = set()
        self._active = {}
        self._continued = 0.0
        self._calls_since_fault = collections.Counter()
        self._line = 0

    def hear(self, event):
        self._line += 1
        getattr(self, f"_on_{event['event']}")(event)

    def _violation(self, kind, text):
        self.violations.append({"kind": kind, "line": self._line, "text": text})

    def _under(self, effect):
        return any(fault.get(effect) for fault in self._active.values())

    def _on_fault(self, event):
        self._active[event["number"]] = event
        self.faults[event["kind"]] += 1
        if event.get("exposes"):
            for promises in self._promises.values():
                promises.expose()
        if "step" in event:
            self._promises[event["run"]].flip(event["step"])
        if event.get("stops"):
            self._time_calls(event["time"], stopping=event["number"])
        if event.get("errs"):
            for call in self.open_calls.values():
                call["met_errors"] = True

    def _on_errors(self, event):
        self.checked["I/O errors given"] += event["count"]

    def _on_healed(self, event):
        self._calls_since_fault.clear()
        if self._active.pop(event["number"]).get("stops"):
            self._continued = event["time"]

    def _on_exit(self, event):
        self._calls_since_fault.pop(event["process"], None)
        self._living.pop(event["process"], None)
        if call := self.open_calls.pop(event["process"], None):
            self._time(call, event["time"])
        if event["status"] != 0 and not (event["status"] == -9 and event["killed"]):
            self._violation("crash", f"{event['name']} ended with status {event['status']}")

    def _on_stall(self, event):
        self._time_calls(event["time"])
        self._violation("no progress", f"with no fault, there was still no {event['awaited']}")

    def _on_end(self, event):
        self._time_calls(event["time"])
        for result in PROGRESS:
            if not self.checked[result]:
                self._violation("no progress", f"there was never a {result}")

    def _time_calls(self, now, stopping=None):
        for call in self.open_calls.values():
            self._time(call, now, stopping)

    def _time(self, call, now, stopping=None):
        """A call's clock starts again whenever the last stopped process is continued."""
        if any(f.get("stops") and number != stopping for number, f in self._active.items()):
            return
        took = now - max(call["time"], self._continued)
        self.longest_call = max(self.longest_call, took)
        if took > BOUND and not call.get("hung"):
            self._violation("hang", f"{call} took {took:.0f} s with nothing stopped")
            call["hung"] = True

    def _on_call(self, call):
        self.open_calls[call["pid"]] = call
        self._calls_since_fault[call["pid"]] += 1
        call["met_errors"] = self._under("errs")
        if "run" not in call:
            return
        promises = self._promises[call["run"]]
        self._living[call["pid"]] = call["run"], call["job"]
        if len(jobs := {job for job in self._living.values() if job[0] == call["run"]}) > 1:
            self._rivals |= jobs
        if call["call"] == "restore":
            promises.begin_restore(call["job"], living={job for _, job in jobs})
        if call["call"] == "save":
            promises.begin(_name(call), call["rank"], self._under("exposes"))

    def _on_return(self, result):
        call = self.open_calls.pop(result["pid"])
        self._time(call, result["time"])
        name, error = call["call"], result.get("error")
        if error:
            self.errors[f"{name} {error}"] += 1
            if error not in _MAY_RAISE[name] or not self._has_cause(call, error):
                self._violation("wrong error", f"{call} raised {error}: {result['message']}")
            if (name, error) == ("restore", "Corrupt"):
                self._refusal(call, result)
            if (name, error) == ("save", "AlreadyExists"):
                self._count(call, "save refused for a rival")
        elif check := getattr(self, f"_check_{name}", None):
            self._count(call, f"{name} {check(call, result)}")

    def _has_cause(self, call, error):
        if error == "AlreadyExists":
            return (call["run"], call["job"]) in self._rivals
        if (call["call"], error) == ("restore", "StorageError"):
            return call["met_errors"]
        if self._active or call["call"] not in _RECOVERING:
            return bool(self.faults)
        return bool(self.faults) and self._calls_since_fault[call["pid"]] <= _CALLS_TO_RECOVER

    def _count(self, call, outcome):
        self.checked[outcome] += 1
        self.latest[outcome] = max(call["time"], self.latest.get(outcome, 0))

    def _check_save(self, call, _):
        self._promises[call["run"]].staged(_name(call), call["rank"])
        return "staged"

    def _check_wait(self, call, _):
        self._promises[call["run"]].durable(_name(call))
        self._check_writer(call, _name(call))
        self._count(call, "save durable")
        return "returned"

    def _check_close(self, call, _):
        if call["step"] is not None:
            self._promises[call["run"]].durable(_name(call))
            self._check_writer(call, _name(call))
        return "returned"

    def _check_writer(self, call, name):
        if clash := self._promises[call["run"]].clash(name):
            self._violation(
                "two writers", f"{name} and {clash} were stored, one unseen by the other"
            )

    def _check_restore(self, call, result):
        promises = self._promises[call["run"]]
        name = None if result["step"] is None else _name(result)
        self._hold_to_promises(call, name)
        promises.end_restore(call["job"])
        if call["met_errors"]:
            self._count(call, "restore right amid I/O errors")
        if name is None:
            return "found nothing"
        if not promises.was_saved(name):
            self._violation("wrong restore", f"{call} gave {name}, which was never saved whole")
        elif result["digest"] != contents.state_digest(result["step"], call["rank"]):
            self._violation("wrong restore", f"{call} gave {name} with other contents")
        else:
            promises.restored(name, by=call["job"])
        if promises.flipped_after(name):
            self._count(call, "restore passed over damage")
        return f"from {result['origin']}"

    def _refusal(self, call, result):
        self._hold_to_promises(call, None)
        self._count(call, "restore refused damage")
        if not self._promises[call["run"]].flipped_after(None):
            self._violation("lost checkpoint", f"nothing was flipped, yet {result['message']}")

    def _hold_to_promises(self, call, name):
        """The first rank to return is held to the promises, and the others to its answer."""
        job = call["run"], call["job"]
        if job in self._restores:
            if (first := self._restores[job]) != name:
                self._violation("wrong restore", f"{call} gave {name}, and another rank {first}")
            return
        self._restores[job] = name
        promises = self._promises[call["run"]]
        owed, promise = promises.owed(call["job"])
        if owed is not None:
            self._count(call, f"restore owed a {promise} step")
            if promises.is_older(name, owed):
                self._violation("lost checkpoint", f"{call} gave {name}, but {owed} was {promise}")

    def _check_lookup(self, call, result):
        if result["outcome"] == "hit":
            self._compare("wrong hit", call, result, contents.digest(contents.value(call["key"])))
        return result["outcome"]

    def _check_put(self, call, result):
        self._compare("wrong hit", call, result, contents.digest(contents.value(call["key"])))
        return "stored"

    def _check_build(self, call, result):
        self._compare("wrong hit", call, result, contents.kernel_digest(call["key"], call["salts"]))
        return f"from {result['origin']}"

    def _check_launch(self, call, result):
        expected = contents.kernel_digest(call["key"], call["salts"])
        return "right" if self._compare("wrong launch", call, result, expected) else "wrong"

    def _compare(self, kind, call, result, expected):
        if result["digest"] != expected:
            self._violation(kind, f"{call} gave {result}, and not {expected}")
        return result["digest"] == expected


def _name(event):
    return event["job"], event["step"]
