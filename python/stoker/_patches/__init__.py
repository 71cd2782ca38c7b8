"""Every change that Stoker makes to another library, each in a file of its own.

A file's docstring says why the change is needed. Its `PATCH` says what is lost without it and which
versions it was tested with, and its installer begins by checking that the library is as expected.
`patch.py` says what happens when it is not.

Python imports this package as it starts under `stoker run`, so only names are listed here.
"""

from importlib import import_module

from stoker._patches.patch import Patch

# Patches of one module are installed in this order.
TORCH_COMPILE = [
    "kernels.inductor_compiler",
    "kernels.compiler_flags",
    "kernels.kernel_names",
    "kernels.extension_builds",
    "kernels.isa_probes",
    "kernels.early_builds",
    "graphs.operator_kernels",
    "graphs.keys",
    "graphs.autograd_functions",
    "graphs.lookups",
    "graphs.stores",
    "graphs.lazy_backward",
    "graphs.ddp_pieces",
    "graphs.remote_graphs",
    "graphs.remote_profiles",
    "graphs.partition_collectives",
    "autotune.remote_winners",
    "autotune.any_gpu_index",
    "autotune.local_winner",
    "autotune.running_winner",
    "autotune.template_timings",
]
TRITON = ["triton_stages", "triton_cache_manager"]
JOB = ["compile_timing", "rendezvous_delay"]
CHECKPOINTS = [
    "checkpoints.accelerator_methods",
    "checkpoints.lightning_methods",
    "checkpoints.pytorch_lightning_methods",
    "checkpoints.trainer_methods",
]
# The code that needs one of these applies it, and only for as long as it needs it.
ON_DEMAND = [
    "checkpoints.deepspeed_methods",
    "checkpoints.file_access",
    "checkpoints.file_writers",
    "checkpoints.titan_methods",
    "convolution_guards",
    "export_guards",
    "dcp_arguments",
    "dcp_future",
    "model_architecture",
    "os_exit",
    "standby.argument_reads",
    "standby.import_statements",
    "standby.interpreter_start",
    "standby.no_device",
    "standby.parent_pid",
    "standby.variable_reads",
    "stateful_dataloader",
]


def load(names: list[str]) -> list[Patch]:
    return [import_module(f"{__name__}.{name}").PATCH for name in names]


def watch(names: list[str]) -> None:
    """Has each of these patches installed once the process imports the module that it changes."""
    for patch in load(names):
        patch.watch()
