"""An environment outside the checkout, which has the checkout's packages except for Stoker."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from support.private_stack import PrivateStack

PACKAGES = Path(sysconfig.get_path("platlib"))


class VirtualEnvironment:
    def __init__(self, prefix):
        venv.create(prefix, symlinks=True)
        self.prefix = prefix
        self.bin = prefix / "bin"
        self.python = self.bin / "python"
        self.packages = prefix / PACKAGES.relative_to(sys.prefix)
        for package in PACKAGES.iterdir():
            if not package.name.startswith("stoker"):
                (self.packages / package.name).symlink_to(package)

    def pip(self, *arguments):
        command = [self.python, "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments]
        subprocess.run(command, cwd=self.prefix, check=True)


class InstalledStack(PrivateStack):
    """Runs the programs in `programs`, with no variable that leads back to the checkout."""

    def __init__(self, folder, programs):
        super().__init__(folder / "stoker hôme")
        self.folder = folder
        self.programs = programs

    @property
    def env(self):
        return {
            "PATH": f"{self.programs}:/usr/bin:/bin",
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "STOKER_HOME": str(self.home),
        }

    def run(self, *command, **options):
        return super().run(*command, cwd=self.folder, **options)

    def cli(self, *arguments, **options):
        return self.run("stoker", *arguments, **options)

    def programs_running(self):
        return {Path(f"/proc/{row['pid']}/exe").readlink() for row in self.status().values()}
