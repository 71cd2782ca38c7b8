"""A throw-away copy of this host: an overlay in memory, with its own processes and network."""

import os
import subprocess
import sys
from pathlib import Path

NAMESPACES = ["--mount", "--pid", "--net", "--ipc", "--uts"]
PATH = "/usr/sbin:/usr/bin"

# Process 1, which lasts until its standard input closes. Its arguments are the folders to lend.
INIT = """
mount -t tmpfs layers "$PWD"
cd "$PWD"
mkdir upper work root
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work root root
cd root
mount -t proc proc proc
mount --rbind /dev dev
mount -t tmpfs -o mode=755 run run
mount -t tmpfs tmp tmp
for folder; do
  mkdir -p ".$folder"
  mount --bind -o ro "$folder" ".$folder"
done
mkdir old
pivot_root . old
umount --lazy /old
ip link set lo up
echo started
read -r _
"""


class ScratchRoot:
    """The folders in `lent`, and Python's own, can be read there by every user."""

    def __init__(self, folder, lent):
        assert os.geteuid() == 0, "these tests run dpkg and add users, which takes root"
        self.folder = folder
        pythons = map(Path, (sys.base_prefix, sys.prefix))
        self.lent = [path for path in (*pythons, *lent) if not path.is_relative_to("/usr")]
        self.started = []

    def __enter__(self):
        self.unshare = subprocess.Popen(
            ["unshare", *NAMESPACES, "--kill-child", "sh", "-ec", INIT, "-", *self.lent],
            cwd=self.folder,
            env={"PATH": PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            umask=0o022,
        )
        assert self.unshare.stdout.readline(), "cannot make the root"
        pid = self.unshare.pid
        self.init = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        self.run("chmod", "o+x", "/", *(parent for path in self.lent for parent in path.parents))
        return self

    def __exit__(self, *_):
        self.unshare.communicate()
        for process in self.started:
            process.wait()

    def path(self, inside):
        return Path(f"/proc/{self.init}/root{inside}")

    def _enter(self, command, user):
        enter = ["nsenter", f"--target={self.init}", *NAMESPACES]
        become = ["runuser", "--user", user, "--"]
        # The user's home, or "/" for one who has none.
        shell = ["sh", "-c", 'cd 2>/dev/null; exec "$@"', "-"]
        variables = [f"PATH={PATH}", "LANG=C.UTF-8", "AWS_EC2_METADATA_DISABLED=true"]
        return [*enter, *become, "env", *variables, *shell, *command]

    def run(self, *command, user="root", check=True, input=""):
        result = subprocess.run(
            self._enter(command, user),
            env={"PATH": PATH},
            input=input,
            capture_output=True,
            text=True,
            check=False,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def start(self, *command, user):
        """Starts a command that runs until the root is closed."""
        self.started.append(subprocess.Popen(self._enter(command, user), env={"PATH": PATH}))
