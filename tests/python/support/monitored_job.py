"""What the monitoring tests watch: a job, a build, and GPUs that can be lost."""

import contextlib
import subprocess
import sys

from support.private_stack import BIN, REPOSITORY
from support.programs import PROGRAMS

JOB = [sys.executable, PROGRAMS / "interactive_job.py"]


@contextlib.contextmanager
def running_job(stack, folder):
    """Starts a job. Yields a function that has it do one action, and returns the seconds taken."""
    with subprocess.Popen(
        [BIN / "stoker", "run", "--", *JOB, folder / "steps"],
        env={**stack.env, "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as job:

        def order(action):
            print(action, file=job.stdin, flush=True)
            return float(job.stdout.readline())

        assert job.stdout.readline()
        yield order
    assert job.returncode == 0


def build_command(folder):
    source = folder / "één.cpp"
    source.write_text("int one() { return 1; }\n")
    return [BIN / "stoker", "build", source, "--target", "cpu", "-o", folder / "one.so"]


def driver_double(folder):
    """The variables that give a process two GPUs, until `folder` has a file named "lost"."""
    libraries = REPOSITORY / "build/release/cuda-double"
    assert (libraries / "libcuda.so.1").exists(), "run ./scripts/setup --tests"
    return {
        "LD_LIBRARY_PATH": str(libraries),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "CUDA_DOUBLE_FOLDER": str(folder),
        # This hides the Vulkan devices, so that the two GPUs are the only ones.
        "VK_DRIVER_FILES": "/no/such.json",
    }
