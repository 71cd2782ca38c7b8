"""Has the pool run the stages of a Triton build for an NVIDIA GPU.

Triton has no public way to build elsewhere. `_compile/triton_pipeline.py` does the work.
"""

import functools
import inspect
from typing import Any

from stoker._patches.patch import Mismatch, Patch

PATCH = Patch(__name__, tested_with="Triton 3.8", without_it="does not cache kernels of Triton")


@PATCH.installer("triton")
def install(_triton: Any) -> None:
    from triton.backends.nvidia.compiler import CUDABackend

    from stoker._compile.triton_pipeline import Pipeline

    add_stages = CUDABackend.add_stages
    if list(inspect.signature(add_stages).parameters) != ["self", "stages", "options", "language"]:
        raise Mismatch("add_stages takes other parameters")

    @functools.wraps(add_stages)
    def add_pooled_stages(self: Any, stages: dict[str, Any], options: Any, language: Any) -> None:
        add_stages(self, stages, options, language)
        pipeline = Pipeline(self, dict(stages), options, language)
        stages.update({name: functools.partial(pipeline.run, name) for name in stages})

    CUDABackend.add_stages = add_pooled_stages
