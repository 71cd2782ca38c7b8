"""`stoker model build`, which the command line runs as a module once it has checked the archive."""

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
    # One open file throughout, so that what is built is what the key was made from.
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
    source, target, output = sys.argv[1:]
    try:
        build(Path(source), target, Path(output))
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # PyTorch's compiler raises every kind.
        kind = "" if isinstance(error, stoker.Error | OSError) else f"{type(error).__name__}: "
        _say(f"stoker: cannot build {source}: {kind}{error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
