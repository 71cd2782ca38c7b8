"""Has the pool do all of a Triton build that follows the front end.

The front end runs the user's Python, so it stays here. The build is keyed on the IR that it made,
and not on Triton's own key, which misses values that a kernel reads from other modules.
"""

import base64
import dataclasses
import functools
import inspect
import json
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.nvidia.compiler import CUDABackend, get_ptxas

from stoker._compile import kernel_source
from stoker._compile.run_log import record
from stoker._errors import CompileError
from stoker._native import compile as pool
from stoker._patches import triton_stages

_Metadata = dict[str, Any]
_Stage = Callable[[Any, _Metadata], Any]

# A variable with such a name makes a build report on itself or names a file, so the build must run
# in this process.
_FOR_THIS_PROCESS = re.compile(
    "DUMP|DEBUG|TIMING|DIAGNOSTICS|STACKTRACE|PATH|PLUGIN|IR_LOC|OVERRIDE$"
)
# Triton reads these too, but leaves them out of the variables that it puts in its own key.
_ALSO_READ = (
    "DISABLE_PTXAS_OPT",
    "LLVM_EXTRACT_DI_LOCAL_VARIABLES",
    "LLVM_OVERRIDE_PRODUCER",
    "TRITON_DISABLE_LINE_INFO",
    "TRITON_DUMP_PTXAS_LOG",
    "TRITON_KERNEL_DUMP",
    "TRITON_KERNEL_OVERRIDE",
    "TRITON_PLUGIN_PATHS",
    "TRITON_REPRODUCER_PATH",
    "USE_IR_LOC",
)
# This is cut from the IR's line information, so that the same kernel hits from any directory.
_DIRECTORY_OF_A_LOCATION = re.compile(r'(?<=")[^"\n]*/(?=[^"/\n]*":\d+:\d+)')


class Pipeline:
    """Stands in for the stages of one build.

    The first stage asks the pool for the output of them all. If it gets none, each stage runs here.
    """

    def __init__(
        self, backend: Any, stages: dict[str, _Stage], options: Any, language: Any
    ) -> None:
        self._backend = backend
        self._stages = stages
        self._options = options
        self._language = language
        self._outputs: dict[str, str | bytes] = {}

    def run(self, stage: str, module: Any, metadata: _Metadata) -> Any:
        # A build that starts from a file of IR skips the first stage.
        if stage == next(iter(self._stages)):
            try:
                self._fetch(module, metadata)
            except CompileError:
                record(kind="triton", result="failed")
                raise
        return self._outputs[stage] if self._outputs else self._stages[stage](module, metadata)

    def _fetch(self, module: Any, metadata: _Metadata) -> None:
        start = time.monotonic()
        variables = _variables()
        if reason := self._why_here(variables):
            record(kind="triton", result="passed", reason=reason)
            return
        artifact = _builder().lower_triton(
            re.sub(r"\W", "_", module.get_entry_func_name())[:150],
            kernel_source.without_hashes(_DIRECTORY_OF_A_LOCATION.sub("", str(module))).encode(),
            self._flags(variables),
            [os.fsencode(path) for _, path in self._options.extern_libs],
            python=_real(sys.executable),
            worker=_real(Path(__file__).with_name("triton_worker.py")),
            package=_real(Path(triton.__file__).parent),
            ptxas=_real(get_ptxas(self._backend.target.arch).path),
        )
        if artifact.origin in (pool.Origin.HIT, pool.Origin.BUILT):
            product = json.loads(artifact.value)
            self._outputs = product["text"] | {
                stage: base64.b64decode(code) for stage, code in product["binary"].items()
            }
            metadata.update(product["metadata"])
            print(artifact.log, end="", file=sys.stderr)
        saved = artifact.compile_seconds - (time.monotonic() - start)
        record(
            kind="triton",
            result=artifact.origin.name.lower(),
            reason=artifact.reason,
            saved_seconds=max(saved, 0.0) if artifact.origin == pool.Origin.HIT else 0.0,
            queue_wait_seconds=artifact.queue_wait_seconds,
            queue_depth=artifact.queue_depth,
        )

    def _why_here(self, variables: dict[str, str]) -> str | None:
        """Says why a worker might build it differently from this process. None if it would not."""
        options = self._options
        for name, value in variables.items():
            if _FOR_THIS_PROCESS.search(name) and value.lower() not in ("", "0", "false", "off"):
                return f"{name} is set"
        if knobs.compilation.always_compile or not knobs.propagate_env:
            return "Triton's knobs ask for it"
        if options.ir_override or re.search(r"[./]", options.ptx_options or ""):
            return "an option names a file"
        if (
            getattr(options, "instrumentation_mode", "")
            or getattr(self._backend, "instrumentation", None)
            or getattr(knobs.runtime, "add_stages_inspection_hook", None)
        ):
            return "Triton's stages have hooks"
        if type(self._backend) is not CUDABackend or _is_patched():
            return "Triton's back end has been changed"
        return None

    def _flags(self, variables: dict[str, str]) -> list[str]:
        """Makes a flag of each setting, so that `stoker cache explain` names any that differs."""
        options = vars(self._options) | {
            "extern_libs": [name for name, _ in self._options.extern_libs]
        }
        settings = {
            "triton": triton.__version__,
            "language": self._language.name,
            "target": dataclasses.astuple(self._backend.target),
            **{f"option.{name}": value for name, value in options.items()},
            **{f"variable.{name}": value for name, value in variables.items()},
        }
        return [f"{name}={json.dumps(value, default=repr)}" for name, value in settings.items()]


def _variables() -> dict[str, str]:
    names = sorted({*get_cache_invalidating_env_vars(), *_ALSO_READ})
    return {name: os.environ[name] for name in names if name in os.environ}


def _is_patched() -> bool:
    """Whether the back end has a method from a file that is neither Triton's nor Stoker's."""
    own = (inspect.getfile(CUDABackend), triton_stages.__file__)
    methods = (getattr(member, "__func__", member) for member in vars(CUDABackend).values())
    return any(inspect.isfunction(m) and m.__code__.co_filename not in own for m in methods)


def _real(path: str | Path) -> bytes:
    return os.fsencode(os.path.realpath(path))


@functools.cache
def _builder() -> pool.Builder:
    return pool.Builder()
