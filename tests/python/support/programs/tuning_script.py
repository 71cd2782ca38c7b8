"""Two clients that tune at once and disagree, through Inductor's own tuners. Prints who ran what.

With no GPU, compiling, timing and launching a Triton kernel are stand-ins.
"""

import json
import os
import sys
import tempfile
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import torch  # noqa: F401
import triton
import triton.language as tl
from torch._inductor import codecache, config
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties, HeuristicType

both = threading.Barrier(2)


@triton.jit
def kernel(x, XBLOCK: tl.constexpr):
    pass


class Launcher:
    cache_hash = "hash"
    store_cubin = False
    n_regs = n_spills = shared = 0

    def __init__(self, config):
        self.config = config

    def make_launcher(self):
        return self

    def __call__(self, *arguments, stream):
        return self.config.kwargs["XBLOCK"]


class Tuner(triton_heuristics.CachingAutotuner):
    favourite = None

    def _precompile_config(self, cfg):
        return Launcher(cfg)

    def bench(self, launcher, *arguments):
        block = launcher.config.kwargs["XBLOCK"]
        return 1 + abs(block.bit_length() - self.favourite.bit_length())


def tuner_on(node, name, descend, favourite):
    meta = {
        "autotune_remote_cache": config.autotune_remote_cache,
        "backend_hash": "test",
        "coordinate_descent_tuning": descend,
        "kernel_name": name,
    }
    file = os.path.join(node, "ab", f"{name}.py")
    configs = [triton.Config({"XBLOCK": block}) for block in (32, 64)]
    configs, cache, _ = triton_heuristics.check_autotune_cache(configs, file, meta)
    device = DeviceProperties("cuda", 0, 132, 90, max_threads_per_block=1024, warp_size=32)
    tuner = Tuner(
        kernel,
        {"device": device, "signature": {}},
        configs,
        cache.save,
        [],
        False,
        HeuristicType.POINTWISE,
        size_hints={"x": 4096},
        inductor_meta=meta,
        filename=file,
    )
    tuner.favourite = favourite
    tuner.compile_results = [Launcher(one) for one in configs]
    tuner.launchers = list(tuner.compile_results)
    return tuner


def launch_twice(tuner):
    return [tuner.run(stream=None) for _ in range(2)]


def triton_blocks(name, descend, favourites):
    nodes = [tempfile.mkdtemp(dir=sys.argv[1]) for _ in range(3)]
    tuners = [tuner_on(nodes[i], name, descend, favourites[i]) for i in range(2)]
    with ThreadPoolExecutor(2) as pool:
        now = list(pool.map(launch_twice, tuners))
    # With no favourite, a tuner that timed anything would fail.
    later = [launch_twice(tuner_on(node, name, descend, None)) for node in nodes]
    return [block for blocks in now + later for block in blocks]


class Choice(types.SimpleNamespace):
    __hash__ = object.__hash__

    def hash_key(self):
        return self.name


def template_choice(favourite):
    def benchmark(choices):
        both.wait()
        return {choice: 1.0 if choice.name == favourite else 2.0 for choice in choices}

    choices = [Choice(name="a"), Choice(name="b")]
    with config.patch(autotune_local_cache=False):
        timings = codecache.PersistentCache().lookup(choices, "mm", "f32", favourite and benchmark)
    return min(timings, key=timings.get).name


with ThreadPoolExecutor(2) as pool:
    templates = [*pool.map(template_choice, "ab"), template_choice(None)]
results = {
    "plain": triton_blocks("plain", False, (32, 64)),
    "descent": triton_blocks("descent", True, (8, 256)),
    "templates": templates,
}
print(json.dumps(results))
