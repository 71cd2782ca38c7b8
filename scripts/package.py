"""Packs the release build as a .deb, and as a wheel that brings its own libraries."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from binaries import BUILD, ROOT, bundle_libraries, install, move_plugins, run

# The libraries are packed as the wheel's data, which pip puts in the prefix, so their path from
# `bin` is the same wherever site-packages is. The folder is not named `lib`, because `pip install
# --target` would drop it.
LIBRARIES = "libexec/stoker"
# These lead from the Python package to the prefix: the first after `pip install --target`, and the
# second after an ordinary install. In this order the loader never looks outside the prefix.
PREFIXES = ["..", "../../../.."]


def make_deb(folder: Path) -> Path:
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    return next(folder.glob("*.deb"))


def copy_licenses(libraries: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    owners = run("dpkg-query", "--search", *(f"*/{library.name}" for library in libraries))
    for package in {line.partition(":")[0] for line in owners.splitlines()}:
        shutil.copyfile(f"/usr/share/doc/{package}/copyright", folder / package)
    # Debian's copyright files refer to the common licenses without quoting them.
    shutil.copytree("/usr/share/common-licenses", folder / "common-licenses")


def make_wheel(folder: Path) -> Path:
    programs, site = install(folder / "prefix")
    binaries = {program: [f"../{LIBRARIES}"] for program in programs.iterdir()}
    binaries[next(site.glob("stoker/*.so"))] = [f"{prefix}/{LIBRARIES}" for prefix in PREFIXES]
    libraries = folder / "data" / LIBRARIES
    for plugin in move_plugins(programs.parent, folder / "data"):
        binaries[plugin] = [os.path.relpath(libraries, plugin.parent)]
    originals = bundle_libraries(binaries, libraries)
    copy_licenses(originals, folder / "metadata/licenses")

    trees = {
        programs: "SCRIPTS",
        site: "PLATLIB",
        folder / "data": "DATA",
        folder / "metadata": "METADATA",
    }
    settings = {
        "SKBUILD_WHEEL_CMAKE": "false",
        "SKBUILD_WHEEL_PLATLIB": "true",
        "SKBUILD_WHEEL_FORCE_INCLUDE": ";".join(
            f"{source}=${{SKBUILD_{tree}_DIR}}" for source, tree in trees.items()
        ),
    }
    pip = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
    run(*pip, "--wheel-dir", folder, ROOT, env=os.environ | settings)
    return next(folder.glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/package", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "dist", metavar="FOLDER")
    output = parser.parse_args().output
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {output}: {error.strerror}")

    os.umask(0o022)
    for make in (make_deb, make_wheel):
        with tempfile.TemporaryDirectory() as folder:
            made = make(Path(folder))
            package = shutil.copyfile(made, output / made.name)
        print(f"{package}: {package.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
