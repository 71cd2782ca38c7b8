"""Does one part of a save or a restore for each line of its input, and answers in JSON."""

import ctypes
import json
import os
import random
import sys

import stoker
from stoker._native import checkpoint as native

SIZE = 1 << 20


def contents(step):
    return random.Random(step).randbytes(SIZE)


class Saver:
    def __init__(self, directory, rank, ranks):
        self.directory = os.path.abspath(directory)
        self.plan = native.Plan(
            [native.Item("weights", dtype="uint8", shape=[SIZE], per_rank=True)]
        )
        self.writer = native.Writer(self.directory, attempt="a" * 16, rank=rank, world_size=ranks)

    def pid(self):
        return os.getpid()

    def _fill(self, start, end):
        at = self.plan.offsets[0]
        self.save.slot.view()[at + start : at + end] = contents(self.save.step)[start:end]

    def begin(self, step, durable):
        self.save = self.writer.begin(step, self.plan, durable=durable)
        self._fill(0, SIZE // 2)

    def finish(self):
        self._fill(SIZE // 2, SIZE)
        self.save.seal()

    def wait(self):
        """Returns why the save failed, if it did."""
        try:
            return self.save.wait()
        except stoker.Error as error:
            return str(error)

    def close(self):
        self.writer.close()

    def steps(self):
        return {step.step: step.status for step in native.list_steps(self.directory)}

    def restore(self, number, memory):
        """Returns where the step came from, and whether every byte is right."""
        step = next(step for step in native.list_steps(self.directory) if step.step == number)
        snapshot = native.Snapshot(step, memory)
        weights = ctypes.create_string_buffer(SIZE)
        snapshot.read([("weights", ctypes.addressof(weights), None, None, None)], 0)
        source = snapshot.source
        snapshot.close()
        return source, weights.raw == contents(number)


if __name__ == "__main__":
    saver = Saver(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(saver, name)(*arguments)))
