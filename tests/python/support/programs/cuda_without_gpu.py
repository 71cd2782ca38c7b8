"""Takes a CUDA model as far as it goes with no GPU, and prints what stops it."""

import sys
import types
from unittest import mock

import torch
import triton
from torch._inductor.runtime import triton_helpers
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget

H100 = types.SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    gcnArchName="",
)


def export_with_fake_tensors():
    with FakeTensorMode(), torch.device("cuda"):
        module = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Softmax(-1))
        x = torch.empty(4, 64)
    with torch.no_grad():
        return torch.export.export(module, (x,))


def attempt(program):
    """The error with which AOTInductor stops."""
    with next(iter(program.graph.nodes)).meta["val"].fake_mode:
        x = torch.empty(4, 64, device="cuda")
        for name, weight in program.state_dict.items():
            program.state_dict[name] = torch.nn.Parameter(torch.empty(weight.shape, device="cuda"))
    options = {
        "aot_inductor.package_constants_in_so": False,
        "always_keep_tensor_constants": True,
        "compile_threads": 1,
    }
    try:
        with torch.no_grad():
            torch._inductor.aot_compile(program.module(check_guards=False), (x,), options=options)
    except Exception as error:
        return str(error)
    return "built"


def describe_an_h100():
    """Answers questions about a GPU, and can neither allocate nor launch."""
    answers = {"_get_device_properties": H100, "device_count": 1, "_lazy_init": None}
    # Importing Lightning sets a variable that would make this one follow `device_count`.
    answers["is_available"] = False
    answers |= dict.fromkeys(
        ["current_device", "_get_device_index", "_exchange_device", "_maybe_exchange_device"], 0
    )
    for name, answer in answers.items():
        setattr(torch.cuda, name, mock.Mock(return_value=answer))
    interface = torch._dynamo.device_interface.CudaInterface
    interface.current_device = staticmethod(lambda: 0)
    interface.is_available = staticmethod(lambda: True)
    triton.runtime.driver.set_active(
        mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    )
    triton_helpers.set_driver_to_gpu = lambda: None


if __name__ == "__main__":
    program = export_with_fake_tensors()
    if "--h100" in sys.argv:
        describe_an_h100()
    print(attempt(program))
