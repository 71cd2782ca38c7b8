"""Has Inductor generate Triton kernels, and its own workers build them for sm_90.

With no GPU to trace for, the kernels are generated for CPU tensors and given an H100's properties.
The argument is that GPU's index.
"""

import functools
import re
import sys
from unittest import mock

import torch
from torch._inductor import async_compile
from torch._inductor.runtime import compile_tasks, hints

H100 = hints.DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, 1024, 32)


class Generated(BaseException):
    pass


def generate(device):
    sources = {}

    def keep(_, name, source, **__):
        sources[name] = re.sub(r"DeviceProperties\(.*?\)", repr(device), source)
        sources[name] = sources[name].replace("set_driver_to_cpu", "set_driver_to_gpu")

    def model(x, y):
        # The scan calls a function, whose name in Triton's IR has the file's name in it.
        return torch.nn.functional.gelu(x).softmax(1), y.sin() + 1, x.cumsum(1)

    with (
        mock.patch.object(async_compile.AsyncCompile, "triton", keep),
        mock.patch.object(async_compile.AsyncCompile, "wait", side_effect=Generated),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="H100"),
        mock.patch("torch._inductor.scheduler.has_triton", return_value=True),
        torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False),
    ):
        try:
            torch.compile(model)(torch.ones(32, 128), torch.ones(16))
        except Generated:
            return sources
    raise AssertionError("Inductor generated nothing")


if __name__ == "__main__":
    workers = async_compile.AsyncCompile.process_pool()
    tasks = [
        workers.submit(
            compile_tasks._worker_compile_triton,
            functools.partial(async_compile._load_triton_kernel_from_source, name, source),
            {},
            {},
        )
        for name, source in generate(H100._replace(index=int(sys.argv[1]))).items()
    ]
    for task in tasks:
        for result in task.result()[0].compile_results:
            print(result.kernel.name, result.kernel.hash)
