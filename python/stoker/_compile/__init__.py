"""Puts Stoker's cache and compile pool behind `torch.compile`."""

import functools
import os
import shutil

from stoker import _programs
from stoker._autoload import SWITCH
from stoker._compile import triton_hook
from stoker._errors import NotFound


@functools.cache
def enable_compile_cache() -> None:
    """Does for this process and its children what `stoker run` does.

    Call it before the first `torch.compile`. Calling it again does nothing.
    """
    # It imports torch, and `stoker.pth` imports this package as Python starts.
    from stoker._compile import seams

    _route_compiler(seams.WRAPPER)
    os.environ[SWITCH] = "1"
    seams.attach()
    triton_hook.watch()


def _route_compiler(wrapper: str) -> None:
    if shutil.which(wrapper) is None:
        programs = os.fsdecode(_programs.directory())
        if shutil.which(wrapper, path=programs) is None:
            raise NotFound(f"{wrapper} is neither on PATH nor installed beside this package")
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), programs])
    compiler = os.environ.get("CXX")
    if compiler and os.path.basename(compiler) != wrapper:
        os.environ["STOKER_CXX"] = compiler
    # The bare name, because PyTorch puts this value in its graph keys.
    os.environ["CXX"] = wrapper
    # The pool keeps precompiled headers of its own.
    os.environ["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"
