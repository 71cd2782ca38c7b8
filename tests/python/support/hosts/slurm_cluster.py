"""A real Slurm on this host, in namespaces of its own. Closing it kills everything in them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from support.host_abilities import TOOLS
from support.private_stack import eventually

NAMESPACES = ["--net", "--mount", "--uts", "--pid"]

# Nothing outside the network namespace can connect, so there is no need of munge.
CONFIG = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthType=auth/none
CredType=cred/none
# A requeued job waits this long before it may start again.
AuthInfo=cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[1-{nodes}] Port=[7001-700{nodes}] CPUs=2
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=300 Default=YES
PartitionName=abrupt Nodes=ALL PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""

# The first process of the namespaces, which lasts until its standard input closes.
INIT = """
set -e
hostname node1
mount --bind hosts /etc/hosts
ip link set lo up
for number in $(seq "$NODES"); do
  # With 127.0.0.1 alone, getaddrinfo takes the host to have no IPv4.
  ip address add "10.0.0.$number/32" dev lo
  # A host name of its own gives the node its own private daemons.
  unshare --uts sh -c "hostname node$number && exec slurmd -D -N node$number" >/dev/null 2>&1 &
done
slurmctld -D >/dev/null 2>&1 &
echo started
read -r
"""

PATH = TOOLS["PATH"]


def why_slurm_cannot_run():
    if os.geteuid() != 0:
        return "only root can run slurmd and make its namespaces"
    if missing := [p for p in ("slurmctld", "slurmd", "ip") if not shutil.which(p, path=PATH)]:
        return f"{', '.join(missing)} not found; install slurm-wlm and iproute2"
    probe = ["unshare", *NAMESPACES, "--fork", "--mount-proc", "true"]
    return subprocess.run(probe, capture_output=True, text=True, check=False).stderr.strip()


class SlurmCluster:
    def __init__(self, folder, stack, nodes):
        self.folder = folder
        self.stack = stack
        self.nodes = nodes
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, nodes=nodes))
        hosts = [f"10.0.0.{number} node{number}\n" for number in range(1, nodes + 1)]
        (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *hosts]))
        (folder / "state").mkdir()

    def __enter__(self):
        self.unshare = subprocess.Popen(
            ["unshare", *NAMESPACES, "--kill-child", "--mount-proc", "bash", "-c", INIT],
            cwd=self.folder,
            env={
                "PATH": PATH,
                "NODES": str(self.nodes),
                "AWS_EC2_METADATA_DISABLED": "true",
                **self.env,
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        try:
            assert self.unshare.stdout.readline() == b"started\n"
            eventually(lambda: self.run("sinfo", "-h", "-o%T", check=False).strip() == "idle")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.unshare.communicate()
        # For pytest to show if the test failed.
        for log in sorted(self.folder.glob("*.log")):
            print(f"--- {log.name}\n{log.read_text()}")

    def run(self, *command, env=None, check=True):
        """Runs a command on the first node, and returns its output."""
        own = Path(f"/proc/{self.unshare.pid}/ns")
        enter = ["nsenter", f"--net={own}/net", f"--mount={own}/mnt", f"--uts={own}/uts"]
        enter += [f"--pid={own}/pid_for_children", f"--wd={self.folder}"]
        return self.stack.run(*enter, *command, env=self.env | (env or {}), check=check).stdout

    def submit(self, *arguments, env=None):
        return self.run("sbatch", "--parsable", "--output=job-%j.log", *arguments, env=env).strip()

    def job(self, job):
        """The fields of `scontrol show job`."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def ended(self, job):
        """Returns the job's fields if it has left the queue for good, and otherwise None."""
        fields = self.job(job)
        return None if fields["JobState"] in ("PENDING", "RUNNING", "COMPLETING") else fields
