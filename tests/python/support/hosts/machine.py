"""A host that runs systemd as process 1, in namespaces of its own and with its root in memory.

Its users, root included, are ids that own nothing outside. Mapping more than one takes root.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from support.host_abilities import require_nested_systemd, require_own_cgroup, require_user_ids
from support.private_stack import BIN, REPOSITORY, eventually, parse_metrics
from support.programs import PROGRAMS

# The machine's user ids start here, above the ranges that useradd and systemd hand out.
FIRST_ID = 1_879_048_192
DEPLOY = REPOSITORY / "deploy/systemd"
PATH = "/usr/sbin:/usr/bin"
PYTHON = [sys.executable, "-u"]
COMMANDS = ["cache", "compile", "stager", "agent", "executor", "nvrtc", "c++"]
FILES = {
    "etc/passwd": "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/machine-id": "5" * 32 + "\n",
    # The default limit is set low, so that a test can tell whether a unit raises it.
    "etc/systemd/system.conf": "[Manager]\nDefaultLimitMEMLOCK=64K\n",
    "etc/systemd/system/machine.target": "[Unit]\nWants=systemd-journald.service\n",
    # The real sysinit.target would set up hardware and the kernel, so an empty one replaces it.
    "etc/systemd/system/sysinit.target": "[Unit]\nDefaultDependencies=no\n",
}
LEND = """
given=$1; cgroup=$2; shift 2
while read -r number path; do
  mount --bind -o ro "$path" "$given/lent/$number"
done <"$given/lent/list"
echo $$ >"$cgroup/cgroup.procs"
exec "$@"
"""


def lay_out(files):
    """Puts in `files` what the .deb would install, and the little else that systemd needs."""
    copies = {
        "usr/lib/sysusers.d/stoker.conf": DEPLOY / "stoker.sysusers",
        "usr/lib/tmpfiles.d/stoker.conf": DEPLOY / "stoker.tmpfiles",
        "etc/stoker/stoker.toml": DEPLOY / "stoker.toml",
        "usr/bin/stoker": BIN / "stoker",
        "usr/libexec/boot.sh": Path(__file__).with_name("boot.sh"),
    }
    copies |= {f"usr/bin/stoker-{name}": BIN / f"stoker-{name}" for name in COMMANDS}
    for unit in [*DEPLOY.glob("*.service"), *DEPLOY.glob("*.target")]:
        copies[f"usr/lib/systemd/system/{unit.name}"] = unit
    for name in [*copies, *FILES]:
        (files / name).parent.mkdir(parents=True, exist_ok=True)
    for name, source in copies.items():
        shutil.copy(source, files / name)
    for name, text in FILES.items():
        (files / name).write_text(text)
    for folder in ("sysinit", "sockets", "timers"):
        for unit in Path(f"/usr/lib/systemd/system/{folder}.target.wants").iterdir():
            if not unit.name.startswith("systemd-journald."):
                (files / "etc/systemd/system" / unit.name).symlink_to("/dev/null")


class Machine:
    def __enter__(self):
        require_nested_systemd()
        require_user_ids(FIRST_ID, 65536)
        parent_cgroup = require_own_cgroup()
        with contextlib.ExitStack() as undo:
            given = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="stoker-machine-")))
            lay_out(given / "files")
            (given / "root").mkdir()
            # The environment may take PyTorch from another, as --system-site-packages does.
            packages = Path(importlib.util.find_spec("torch").origin).parents[1]
            lent = list(enumerate([sys.base_prefix, sys.prefix, packages, PROGRAMS]))
            lent = [(n, path) for n, path in lent if not Path(path).is_relative_to("/usr")]
            for number, _ in lent:
                (given / f"lent/{number}").mkdir(parents=True)
            (given / "lent/list").write_text("".join(f"{n} {path}\n" for n, path in lent))
            cgroup = parent_cgroup / given.name
            cgroup.mkdir()
            undo.callback(self._remove, cgroup)
            subprocess.run(["chown", "-hR", f"{FIRST_ID}:{FIRST_ID}", given, cgroup], check=True)
            self._boot(given, cgroup, undo)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    @staticmethod
    def _remove(cgroup):
        eventually(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(folder)

    def _boot(self, given, cgroup, undo):
        holder = ["unshare", "--user", "sh", "-c", "echo; read _"]
        users = undo.enter_context(
            subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert users.stdout.readline(), "cannot make a user namespace"
        for kind in ("uid", "gid"):
            Path(f"/proc/{users.pid}/{kind}_map").write_text(f"0 {FIRST_ID} 65536")
        # fmt: off
        starter = subprocess.Popen([
            "unshare", "--mount", "sh", "-ec", LEND, "-", given, cgroup,
            "nsenter", "--user", f"--target={users.pid}", "setpriv", "--pdeathsig=KILL",
            "unshare", "--mount", "--pid", "--net", "--cgroup", "--uts", "--ipc", "--kill-child",
            "sh", given / "files/usr/libexec/boot.sh", given,
        ], env={"PATH": PATH}, cwd="/", stdin=subprocess.DEVNULL, start_new_session=True)
        # fmt: on
        undo.callback(starter.wait)
        undo.callback(starter.kill)

        def booted():
            assert starter.poll() is None, "systemd did not start"
            self.init = Path(f"/proc/{starter.pid}/task/{starter.pid}/children").read_text().strip()
            return self.init and self.path("/run/systemd/private").exists()

        eventually(booted)
        self.run("systemctl", "is-system-running", "--wait", check=False)

    def path(self, inside):
        """Returns the path by which a process outside the machine can read a file inside it."""
        return Path(f"/proc/{self.init}/root{inside}")

    def _enter(self, command, user):
        home = "/" if user == "root" else f"/home/{user}"
        # fmt: off
        return [
            "nsenter", "--all", f"--target={self.init}",
            "setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups",
            "env", "-i", f"--chdir={home}", f"PATH={PATH}", f"HOME={home}", f"USER={user}",
            "AWS_EC2_METADATA_DISABLED=true",
            *map(str, command),
        ]
        # fmt: on

    def run(self, *command, user="root", check=True, input=""):
        result = subprocess.run(
            self._enter(command, user), input=input, capture_output=True, text=True, check=False
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def start(self, *command, user):
        return subprocess.Popen(
            self._enter(command, user), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def write(self, path, text, user="root"):
        self.run("tee", path, input=text, user=user)

    def signal(self, pid, number=signal.SIGKILL):
        assert pid > 0, "it is not running"
        self.run("sh", "-c", f"kill -{number:d} {pid}")

    def show(self, unit, name):
        return self.run("systemctl", "show", "--value", "-p", name, unit).stdout.strip()

    def pid(self, unit):
        return int(self.show(unit, "MainPID"))

    def await_successor(self, unit, pid):
        eventually(
            lambda: self.pid(unit) not in (0, pid) and self.show(unit, "SubState") == "running"
        )

    def journal(self, unit):
        return self.run("journalctl", "--output=cat", "--unit", unit).stdout

    def private_daemons(self):
        commands = []
        for file in self.path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                commands.append(file.read_text())
        return [command for command in commands if "\0--private" in command]

    def status(self, user):
        report = self.run("stoker", "status", "--json", user=user, check=False)
        return json.loads(report.stdout)["daemons"]

    def metrics(self, daemon, user):
        fetch = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"
        page = self.run(*PYTHON, "-ISc", fetch, self.status(user)[daemon]["metrics_url"]).stdout
        return parse_metrics(page)
