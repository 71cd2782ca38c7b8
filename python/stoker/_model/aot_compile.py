"""Has AOTInductor compile a program into a package whose weights an agent can share."""

import json
import os
import re
import zipfile
from pathlib import Path

import torch

from stoker._compile import graph_key, toolchain
from stoker._errors import Unsupported
from stoker._model.conditions import CompilerAssumptions, assumed_by_export
from stoker._model.program import arguments, folder_of
from stoker._model.size_one import axes_that_may_be_one
from stoker._native import __version__
from stoker._patches import convolution_guards, model_architecture

_NOTES_VERSION = 1
# It is part of the cache key. Raise it whenever a change here alters the package of a program.
_RECIPE = 4
_VARIABLE = re.compile(r"(TORCHINDUCTOR|AOT_?INDUCTOR|TRITON)_(?!.*CACHE|HOME$|COMPILE_THREADS$).*")


def facts(target: str) -> list[tuple[str, str]]:
    """Returns the fields of a package's cache key, other than the program itself."""
    processor = graph_key.processor(toolchain.vector_isa)
    del processor["threads"]  # The agent chooses the number of threads at run time.
    return [
        ("target", target),
        ("torch", f"{torch.__version__} {torch.version.git_version}"),
        ("machine", os.uname().machine),
        *processor.items(),
        ("stoker", f"{__version__}, recipe {_RECIPE}"),
        ("options", json.dumps(_options())),
        *sorted(item for item in os.environ.items() if _VARIABLE.fullmatch(item[0])),
    ]


def compile_package(program: torch.export.ExportedProgram, target: str, package: Path) -> None:
    from torch._inductor import aoti_compile_and_package
    from torch.export.passes import move_to_device_pass

    device = _device_for(target)
    assumed = assumed_by_export(program)
    may_be_one = axes_that_may_be_one(program)
    assumed_by_compiler = CompilerAssumptions(program, may_be_one)
    options = _options()
    with convolution_guards.suppressed(), model_architecture.taken_from(options):
        # A signature lists what the program writes to only once its graph has been functionalized.
        writes = program.run_decompositions({}).graph_signature
        if parameters := list(writes.parameters_to_mutate.values()):
            raise Unsupported(f"it writes to its parameter {parameters[0]}; make that a buffer")
        if writes.buffers_to_mutate:
            # Constant folding would take a buffer whose elements start out equal for a constant.
            options["joint_graph_constant_folding"] = False
        leaves = arguments(program, writes.user_inputs_to_mutate.values(), may_be_one)
        program = move_to_device_pass(program, device)
        aoti_compile_and_package(program, package_path=str(package), inductor_configs=options)
    notes = {
        "version": _NOTES_VERSION,
        "torch": torch.__version__,
        "conditions": assumed + assumed_by_compiler.conditions(),
        "arguments": leaves,
    }
    with zipfile.ZipFile(package, "a") as archive:
        archive.writestr(folder_of(archive) + "extra/stoker.json", json.dumps(notes))


def _device_for(target: str) -> str:
    if target == "cpu":
        return target
    for index in range(torch.cuda.device_count()):
        if "sm_{}{}".format(*torch.cuda.get_device_capability(index)) == target:
            torch.cuda.set_device(index)
            return f"cuda:{index}"
    raise Unsupported(
        f"AOTInductor compiles for {target} only on a host that has such a GPU, and this one has "
        "none; build it once there, and other hosts will find it in the cache"
    )


def _options() -> dict[str, object]:
    isa = toolchain.vector_isa()
    level = "-v4" if "avx512" in isa else "-v3" if "avx2" in isa else ""
    return {
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.package_constants_on_disk_format": "binary_blob",
        "always_keep_tensor_constants": True,
        # The pool keeps precompiled headers of its own.
        "aot_inductor.precompile_headers": False,
        "aot_inductor.embed_kernel_binary": True,
        # The client reads the inputs' shapes from these assertions in the generated code.
        "size_asserts": True,
        "cpp.dynamic_threads": True,
        # A package records only its vector extensions, so it must need no more than those. The
        # default, `native`, could use any instruction of the builder's processor.
        "cpp.march": f"x86-64{level}",
    }
