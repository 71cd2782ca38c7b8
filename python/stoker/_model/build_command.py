"""Builds an exported program into a package: `python -m` this, PROGRAM TARGET OUTPUT [ERROR_FILE].

`stoker model build` and `Device.load_model` both run it once they have checked the archive. It
needs a process of its own, because loading a program changes PyTorch's global state. If the build
fails, the cause goes to ERROR_FILE if that is given, and otherwise to standard error.
"""

import sys
import tempfile
import time
import zipfile
from pathlib import Path

import stoker
from stoker._model import aot_compile, program
from stoker._model.package_cache import CachedPackage


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def build(source: Path, target: str, output: Path) -> None:
    if output.exists() and output.samefile(source):
        raise stoker.InvalidArgument("the package would replace it; choose another -o")
    if output.is_dir() or not output.parent.is_dir():
        raise stoker.InvalidArgument(f"-o must name a file in a folder that exists, not {output}")
    stoker.enable_compile_cache()
    # The file stays open throughout, so that the program which is built is the one in the key, even
    # if another file takes its name meanwhile.
    with (
        source.open("rb") as file,
        tempfile.TemporaryDirectory(dir=output.parent, prefix=".stoker-") as folder,
    ):
        _say(f"Looking in the cache for {source.name} on {target}")
        digest = program.digest(zipfile.ZipFile(file))
        cached = CachedPackage([("program", digest), *aot_compile.facts(target)])
        package = Path(folder).absolute() / "model.pt2"
        with cached.fetch_or_lease(package) as found:
            if not found:
                _say("Compiling it, which takes from half a minute")
                start = time.monotonic()
                aot_compile.compile_package(program.load(file), target, package)
                if program.digest(zipfile.ZipFile(file)) != digest:
                    raise stoker.InvalidArgument("it was rewritten during the build")
                try:
                    cached.store(package, time.monotonic() - start)
                except stoker.Error as error:
                    _say(f"The cache did not keep it: {error}")
        package.replace(output)
    print(f"{output}: {'from the cache' if found else 'built'}")


def main() -> int:
    source, target, output, *error_file = sys.argv[1:]
    try:
        build(Path(source), target, Path(output))
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # PyTorch's compiler can raise any kind of exception.
        kind = "" if isinstance(error, stoker.Error | OSError) else f"{type(error).__name__}: "
        if error_file:
            Path(error_file[0]).write_text(f"{kind}{error}", "utf-8", "backslashreplace")
        else:
            _say(f"stoker: cannot build {source}: {kind}{error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
