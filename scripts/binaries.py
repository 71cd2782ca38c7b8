"""Takes Stoker out of the release build, with the shared libraries that it needs elsewhere."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/release"
# The plug-ins' folder is given relative to the prefix, whose `bin` has the programs.
PLUGINS = "libexec/stoker"
# These are not bundled: the host's own are at least as new, and PyTorch loads them anyway.
SYSTEM_LIBRARY = re.compile(r"(libc|libm|libdl|librt|libpthread|libresolv|libgcc_s|libstdc\+\+)\.")
# These are not bundled either. The executor loads them from the user's PyTorch before it loads the
# plug-in that needs them.
TORCH_LIBRARIES = {"libtorch_cpu.so", "libc10.so"}


def run(*command: str | Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}{Path(sys.argv[0]).name}: {command[0]} failed")
    return done.stdout


def install(prefix: Path) -> tuple[Path, Path]:
    """Returns the folder of the programs, and the one that holds the Python package."""
    for component in ("programs", "python"):
        run("cmake", "--install", BUILD, "--prefix", prefix, "--component", component)
    return prefix / "bin", next(prefix.glob("lib/python*/site-packages"))


def move_plugins(prefix: Path, new_prefix: Path) -> list[Path]:
    """Moves the back ends, and the models' runtime if it was built. Returns their new paths."""
    (new_prefix / PLUGINS).parent.mkdir(parents=True)
    return sorted((prefix / PLUGINS).rename(new_prefix / PLUGINS).rglob("*.so"))


def _unique_name(library: Path) -> str:
    """Adds a digest to the name, so that it cannot clash with a build that PyTorch brings."""
    stem, suffix, version = library.name.partition(".so")
    return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:8]}{suffix}{version}"


def bundle_libraries(binaries: dict[Path, list[str]], folder: Path) -> list[Path]:
    """Copies the libraries that the binaries need into `folder`, and returns the originals.

    `binaries` maps each binary to the paths, relative to itself, at which it should look for them.
    """
    # LD_LIBRARY_PATH is cleared, or `ldd` might find libtorch and list all that it needs.
    listing = run("ldd", *binaries, env=os.environ | {"LD_LIBRARY_PATH": ""})
    if (
        missing := set(re.findall(r"^\t(\S+) => not found", listing, re.MULTILINE))
        - TORCH_LIBRARIES
    ):
        sys.exit(f"cannot find {', '.join(sorted(missing))}; run ./scripts/setup")
    originals = {
        name: Path(path)
        for name, path in re.findall(r"^\t(\S+) => (/.*) \(0x", listing, re.MULTILINE)
        if not SYSTEM_LIBRARY.match(name)
    }
    names = {name: _unique_name(path) for name, path in originals.items()}
    renames = [word for pair in names.items() for word in ("--replace-needed", *pair)]

    run("strip", *binaries)
    folder.mkdir(exist_ok=True)
    for name, path in originals.items():
        shutil.copyfile(path, folder / names[name])
        run("patchelf", "--set-soname", names[name], folder / names[name])
    # patchelf is run once for each kind of change, since version 0.14 garbles a mixture.
    for binary, paths in (binaries | {folder / name: ["."] for name in names.values()}).items():
        run("patchelf", *renames, binary)
        search = ":".join(f"$ORIGIN/{path}".removesuffix("/.") for path in paths)
        run("patchelf", "--force-rpath", "--set-rpath", search, binary)
    return sorted(originals.values())
