"""A warm worker of the compile pool: PYTHON -I -S triton_worker.py TRITON PTXAS [--survey]

It loads Triton once, and forks for each build, whose folder is named by a line of its input. It
runs in the pool's sandbox, where Stoker cannot be imported. This file is part of every Triton key,
so what it reads and writes needs no version.
"""

import base64
import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

_DONE = b"\0done\n"


def _load_triton(package: Path, ptxas: str) -> None:
    os.environ["TRITON_BACKENDS_IN_TREE"] = "1"
    os.environ["TRITON_PTXAS_PATH"] = os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = ptxas
    # Triton's folder goes last, so that no package beside it can hide the standard library.
    sys.path.append(str(package.parent))
    importlib.import_module("triton")


def _tuples(value: Any) -> Any:
    """Turns JSON's lists back into tuples, since Triton hashes its options."""
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _read_settings() -> dict[str, Any]:
    pairs = (line.split("=", 1) for line in Path("flags").read_text().split("\n"))
    return {name: _tuples(json.loads(value)) for name, value in pairs}


def _section(settings: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in settings.items() if k.startswith(prefix)}


def _lower() -> None:
    import triton
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget, Language
    from triton.backends.nvidia.compiler import CUDABackend, CUDAOptions

    settings = _read_settings()
    if settings["triton"] != triton.__version__:
        raise RuntimeError(f"the client has Triton {settings['triton']} loaded")
    os.environ.update(_section(settings, "variable."))
    fields = _section(settings, "option.")
    fields["extern_libs"] = {name: f"libraries/{i}" for i, name in enumerate(fields["extern_libs"])}
    options = CUDAOptions(**fields)
    backend = CUDABackend(GPUTarget(*settings["target"]))
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, Language[settings["language"]])

    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = ir.parse_mlir_module("source", context)
    module.context = context
    product: dict[str, dict[str, Any]] = {"text": {}, "binary": {}, "metadata": {}}
    for name, stage in stages.items():
        module = stage(module, product["metadata"])
        if isinstance(module, bytes):
            product["binary"][name] = base64.b64encode(module).decode()
        else:
            product["text"][name] = str(module)
    Path("output").write_text(json.dumps(product, default=vars))


def _run_build(folder: str) -> int:
    """Runs the build in a child, and returns the child's exit status as a shell would give it."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return status if status >= 0 else 128 - status
    status = 1
    try:
        os.chdir(folder)
        _lower()
        status = 0
    except Exception as error:
        # If ptxas was killed, pass its signal on, so that the pool tries the build again.
        if getattr(error.__context__, "returncode", 0) < 0:
            status = 128 - error.__context__.returncode  # type: ignore[union-attr]
        print(*traceback.format_exception_only(error), file=sys.stderr)
    finally:
        sys.stdout.flush()
        os._exit(status)


def _main(package: str, ptxas: str, *survey: str) -> int:
    _load_triton(Path(package), ptxas)
    if survey:
        sys.stdout.buffer.write(os.fsencode(Path(os.__file__).parent) + b"\n")
        return 0
    for line in sys.stdin:
        if status := _run_build(line.strip()):
            return status
        os.write(1, _DONE)
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
