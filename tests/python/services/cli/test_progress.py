import os
import pty
import subprocess

import pytest
import torch
from support.faults.faulty_storage import Storage
from support.private_stack import BIN

import stoker

ERASE = b"\r\x1b[K"


class OnTerminal:
    def __init__(self, stack, *arguments):
        self._screen, terminal = pty.openpty()
        self._process = subprocess.Popen(
            [BIN / "stoker", *arguments], env=stack.env | {"TERM": "xterm"}, stderr=terminal
        )
        os.close(terminal)
        self.shown = b""

    def await_text(self, text):
        while text not in self.shown:
            self.shown += os.read(self._screen, 4096)

    def finish(self):
        status = self._process.wait()
        while not self.shown.endswith(ERASE):
            self.shown += os.read(self._screen, 4096)
        os.close(self._screen)
        return status


def test_commands_say_what_they_wait_for_on_one_line_and_erase_it(stack, tmp_path):
    storage = Storage(stack)
    storage.hold(".distcp")
    checkpoints = stoker.Checkpointer(tmp_path)
    checkpoints.save(1, {"x": torch.ones(4)})
    storage.await_fault()
    verify = OnTerminal(stack, "checkpoint", "verify", tmp_path)
    verify.await_text(b"waiting for the stager's pending writes")
    down = OnTerminal(stack, "down")
    down.await_text(b"stopping stoker-stager; snapshots to write: 1")
    storage.release()
    checkpoints.close()
    assert (verify.finish(), down.finish()) == (0, 0)
    assert b"\n" not in verify.shown + down.shown
    storage.crash()


def test_a_build_names_its_source_while_it_waits(stack, tmp_path):
    (source := tmp_path / "slow.cpp").write_text("int f() { return 1; }")
    (compiler := tmp_path / "cxx").write_text(
        f'#!/bin/sh\nuntil [ -e "{tmp_path}/go" ]; do sleep 0.05; done\nexec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_CXX", str(compiler))
        build = OnTerminal(stack, "build", source, "-o", tmp_path / "slow.so")
    build.await_text(b"building slow.cpp")
    (tmp_path / "go").touch()
    assert build.finish() == 0
