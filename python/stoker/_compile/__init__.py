"""Puts Stoker's cache and compile pool behind `torch.compile`."""

import functools
import os
import shutil

from stoker import _patches, _programs
from stoker._autoload import SWITCH
from stoker._errors import NotFound


@functools.cache
def enable_compile_cache() -> None:
    """Does for this process and its children what `stoker run` does.

    Call it before the first `torch.compile`. Calling it again does nothing.
    """
    # These import torch, which a process that uses only Triton does not need.
    from stoker._compile import constants, toolchain

    _route_compiler(toolchain.WRAPPER)
    os.environ[SWITCH] = "1"
    constants.watch()
    _patches.watch(_patches.TORCH_COMPILE + _patches.TRITON)


def _route_compiler(wrapper: str) -> None:
    """Sets `CXX` to the wrapper, and moves the compiler that it named to `STOKER_CXX`."""
    if shutil.which(wrapper) is None:
        programs = os.fsdecode(_programs.directory())
        if shutil.which(wrapper, path=programs) is None:
            raise NotFound(f"{wrapper} is neither on PATH nor installed beside this package")
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), programs])
    compiler = os.environ.get("CXX")
    if compiler and os.path.basename(compiler) != wrapper:
        os.environ["STOKER_CXX"] = compiler
    # PyTorch puts this value in its graph keys, where a path would differ from node to node.
    os.environ["CXX"] = wrapper
    # The pool keeps precompiled headers of its own.
    os.environ["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"
