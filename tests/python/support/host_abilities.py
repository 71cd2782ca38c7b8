"""What this machine lets a test do.

Each `require_` function skips the test, with the reason, on a machine that lacks something. They
ask only the system, so a fault of Stoker's never causes a skip.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

TOOLS = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}


def require_programs(*programs, remedy="./scripts/setup --tests installs it when run as root"):
    for program in programs:
        if not shutil.which(program, path=TOOLS["PATH"]):
            pytest.skip(f"there is no {program}; {remedy}")


def require_root(purpose):
    if os.geteuid() != 0:
        pytest.skip(f"it takes root to {purpose}")


def _require_in_namespaces(purpose, kinds, *lines):
    require_programs("unshare", "nsenter", remedy="install util-linux")
    command = ["unshare", "--map-root-user", *kinds, "sh", "-ec", "\n".join(lines)]
    tried = subprocess.run(command, env=TOOLS, capture_output=True, text=True, check=False)
    if tried.returncode != 0:
        pytest.skip(f"this machine cannot {purpose}: {tried.stderr.strip()}")


def require_network_namespaces():
    require_programs("ip", "tc")
    _require_in_namespaces(
        "join network namespaces",
        ["--net"],
        "ip link add switch type bridge",
        "ip link add near type veth peer name far",
        "tc qdisc add dev near root tbf rate 1mbit burst 128k latency 1s",
    )


def require_user_ids(first, count):
    """Skips unless these user ids exist here. A container may have been given only a few."""
    ranges = [map(int, row.split()) for row in Path("/proc/self/uid_map").read_text().splitlines()]
    if not any(start <= first and first + count <= start + size for start, _, size in ranges):
        pytest.skip(f"this machine has no user ids from {first} on")


def require_own_cgroup():
    """Returns the folder of this process's cgroup, in which it may make others."""
    listing = ["findmnt", "-nt", "cgroup2", "-o", "TARGET"]
    mounts = subprocess.run(listing, capture_output=True, text=True, check=False).stdout.split("\n")
    path = Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()
    if not (mounts[0] and path and os.access(mounts[0] + path, os.W_OK)):
        pytest.skip("this machine has no version 2 cgroup that the tests may write to")
    return Path(mounts[0] + path)


def require_nested_systemd():
    require_root("give a systemd machine several users")
    require_programs("/lib/systemd/systemd", "useradd")
    _require_in_namespaces(
        "make a root file system in namespaces",
        ["--mount", "--pid", "--net", "--cgroup", "--uts", "--ipc", "--fork", "--mount-proc"],
        "mount -t tmpfs scratch /tmp",
        "cd /tmp && mkdir files usr sys",
        "mount -t overlay -o lowerdir=files:/usr usr usr",
        "mount -t sysfs -o ro sysfs sys",
        "mount -t cgroup2 cgroup2 sys/fs/cgroup",
    )
