"""Follows the tutorial with its own script and commands."""

import os
import shlex
import signal

import pytest
from support.docs.manual import examples_of
from support.supervised_job import SupervisedJob, causes


def printed(language, section):
    examples = examples_of("docs/tutorial.md")
    return [each.code for each in examples if each.language == language and section in each.place]


@pytest.mark.full
def test_the_killed_and_hung_job_ends_as_the_plain_one_does(stack, tmp_path):
    (plain,), (loop,) = printed("python", "#1-"), printed("python", "#2-")
    (tmp_path / "train.py").write_text(plain.replace("time.sleep(0.1)", "pass"))
    last_line = stack.run("python", "train.py", cwd=tmp_path).stdout.splitlines()[-1]

    loop = loop.replace("    ...\n", "")
    (tmp_path / "train.py").write_text(plain.replace("for step in range(600):\n", loop))
    options, command = printed("sh", "#2-")[0].removeprefix("stoker run").split(" -- ")
    with SupervisedJob(stack, shlex.split(options), shlex.split(command), cwd=tmp_path) as job:
        for step, number in ((149, signal.SIGKILL), (349, signal.SIGSTOP)):
            job.await_lines(f"step {step}:")
            os.kill(int(job.lines("training in process")[-1]), number)
        assert causes(job.finish()) == [("signal", 0), ("hang", 0), ("finished", None)]
        assert job.output.splitlines()[-1] == last_line
    for commands in printed("sh", "#5-"):
        stack.run("bash", "-ec", commands, cwd=tmp_path)
