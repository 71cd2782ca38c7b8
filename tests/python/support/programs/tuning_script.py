"""Two clients that tune at once and disagree, through Inductor's own tuners. Prints who ran what.

Each client has a GPU of another index. Compiling, timing and launching a kernel are stand-ins.
"""

import hashlib
import json
import os
import sys
import tempfile
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch  # noqa: F401
import triton
import triton.language as tl
from torch._inductor import codecache, config, select_algorithm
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
    has_rival = False

    def _precompile_config(self, cfg):
        return Launcher(cfg)

    def benchmark_all_configs(self, *arguments):
        if self.has_rival:
            both.wait()
        return super().benchmark_all_configs(*arguments)

    def bench(self, launcher, *arguments):
        block = launcher.config.kwargs["XBLOCK"]
        return 1 + abs(block.bit_length() - self.favourite.bit_length())


def properties(index, processors=132):
    return DeviceProperties("cuda", index, processors, 90, max_threads_per_block=1024, warp_size=32)


def write_kernel(node, name, device):
    """Like Inductor, it puts the device in the kernel's text, and names the file by that text."""
    text = f"{name} {device!r}"
    file = Path(node, "ab", f"{hashlib.sha256(text.encode()).hexdigest()}.py")
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)
    return file


def tuner_on(node, device, name, descend, favourite):
    meta = {
        "autotune_remote_cache": config.autotune_remote_cache,
        "backend_hash": "test",
        "coordinate_descent_tuning": descend,
        "kernel_name": name,
    }
    file = str(write_kernel(node, name, device))
    configs = [triton.Config({"XBLOCK": block}) for block in (32, 64)]
    configs, cache, _ = triton_heuristics.check_autotune_cache(configs, file, meta)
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
    tuners = [tuner_on(nodes[i], properties(i), name, descend, favourites[i]) for i in range(2)]
    tuners[0].has_rival = tuners[1].has_rival = True
    # With no favourite, a tuner that timed anything would fail.
    slow = tuner_on(nodes[0], properties(2), name, descend, None)
    with ThreadPoolExecutor(2) as pool:
        now = list(pool.map(launch_twice, tuners))
    later = [tuner_on(node, properties(i), name, descend, None) for i, node in enumerate(nodes)]
    return [block for blocks in [*now, *map(launch_twice, [slow, *later])] for block in blocks]


def blocks_on_two_models():
    node = tempfile.mkdtemp(dir=sys.argv[1])
    return [
        tuner_on(node, properties(0, processors), "models", False, favourite).run(stream=None)
        for processors, favourite in [(132, 32), (108, 64)]
    ]


def block_without_the_file():
    """A graph that hits brings its tuners, but not their files."""
    nodes = [tempfile.mkdtemp(dir=sys.argv[1]) for _ in range(2)]
    cached = tuner_on(nodes[0], properties(0), "cached", False, None)
    tuner_on(nodes[1], properties(1), "cached", False, 64).run(stream=None)
    os.remove(cached.filename)
    configs, _, _ = triton_heuristics.check_autotune_cache(
        cached.configs, cached.filename, cached.inductor_meta
    )
    return [each.kwargs["XBLOCK"] for each in configs]


class Choice(types.SimpleNamespace):
    __hash__ = object.__hash__

    hash_key = select_algorithm.TritonTemplateCaller.hash_key


def template(name, index):
    file = write_kernel(sys.argv[1], name, properties(index))
    request = types.SimpleNamespace(module_path=str(file), module_cache_key=file.stem)
    return Choice(name=name, description="", bmreq=request)


def template_choice(favourite, index):
    def benchmark(choices):
        both.wait()
        return {choice: 1.0 if choice.name == favourite else 2.0 for choice in choices}

    choices = [template(name, index) for name in "ab"]
    with config.patch(autotune_local_cache=False):
        timings = codecache.PersistentCache().lookup(choices, "mm", "f32", favourite and benchmark)
    return min(timings, key=timings.get).name


with ThreadPoolExecutor(2) as pool:
    templates = [*pool.map(template_choice, "ab", range(2)), template_choice(None, 2)]
results = {
    "plain": triton_blocks("plain", False, (32, 64)),
    "descent": triton_blocks("descent", True, (8, 256)),
    "templates": templates,
    "models": blocks_on_two_models(),
    "without the file": block_without_the_file(),
}
print(json.dumps(results))
