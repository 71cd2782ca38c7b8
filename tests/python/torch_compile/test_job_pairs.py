"""Two jobs share a cache and differ in one fact. The second must equal its cold compile."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.compile.differing_facts import FACTS
from support.compile.operator_package import install
from support.programs import PROGRAMS, WITH_SUPPORT

# The only switches that may leave a hit a hit. Even then the result is compared.
MAY_HIT = re.compile(
    r"""
    .*config\.(
        # Logs, reproductions and folders.
        trace\..* | \w+\.cutlass_dir | base_dir | debug_dir_root | log_file_name | verbose
        | \w+_logg(ing_functions|er_methods) | pt2_compile_id_prefix
        # Caches, profiles and workers.
        | \w*(local|remote|graph|remote_autograd)_cache | job_id | \w*pgo\w* | compile_threads
        | worker_start_method | _save_config_ignore | _cache_config_\w+
        # What Dynamo traces, and when.
        | \w*traceable_tensor_subclasses | skipfiles_inline_module_allowlist | \w*recompile_limit
        # What PyTorch itself keys, overrides, or applies after a hit.
        | selective_decompose | unlift_effect_tokens
        | \w*custom_pass | \w*_custom_(pre|post)_pass | pre_grad_pass_timing | cudagraph_policy
        | _fuse_ddp_communication_passes | force_disable_cudagraph_TESTING_ONLY
    )
    # Called with a bool, these change nothing.
    | torch\.enable_grad\(\) | torch\.backends\.python_native\.enable_\w+\(\)
    | torch\.set_(printoptions|warn_always|vital|num_interop_threads)\(\)
    """,
    re.VERBOSE,
)


class Jobs:
    def __init__(self, process):
        self.process = process
        self.switches = json.loads(process.stdout.readline())

    def run(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@pytest.fixture(scope="module")
def jobs(warm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    settings = {"TMPDIR": str(folder), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", PROGRAMS / "forking_jobs.py"],
        env=warm.env | WITH_SUPPORT | settings | {"STOKER_TORCH_COMPILE": "1"},
        cwd=folder,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield Jobs(process)


# These build kernels that no other pair shares.
SLOW = ["precision_of_attention", "overlap", "tensor_that_is_assumed_constant"]


@pytest.mark.parametrize(
    "fact", [pytest.param(name, marks=[pytest.mark.full] * (name in SLOW)) for name in FACTS]
)
def test_the_second_job_equals_its_own_cold_compile(jobs, fact):
    if fact == "offset" and torch.__version__ < (2, 12):
        pytest.skip("this torch compiles the same code for every offset")
    first = jobs.run(fact=fact)
    second = jobs.run(fact=fact, second=True)
    cold = jobs.run(fact=fact, second=True, cold=True)
    for job in (first, second, cold):
        assert "traceback" not in job, job["traceback"]
    assert cold["autograd_hits"] == cold["code_hits"] == 0
    assert first["result"] != cold["result"], "the fact makes no difference"
    assert second["result"] == cold["result"]


@pytest.mark.parametrize(
    ("fact", "autograd_hits", "code_hits"),
    [
        ("shared_memory", 1, 1),
        ("rank", 1, 1),
        ("lowering_swapped_for_another_of_torchs", 1, 1),
        ("scheduled_float", 2, 2),
        ("float_that_is_specialised_late", 1, 2),  # The second graph is traced again.
        ("frozen_scalar", 0, 1),
        ("patched_decomposition", 0, 1),
        ("patched_lowering", 0, 0),
    ],
)
def test_a_job_that_is_run_again_hits_all_that_the_key_understands(
    jobs, fact, autograd_hits, code_hits
):
    first, again = jobs.run(fact=fact), jobs.run(fact=fact)
    assert again == first | {"autograd_hits": autograd_hits, "code_hits": code_hits}


def train(jobs, site, **options):
    """Returns the gradient that the package's operator gave, and whether the traced graph hit."""
    job = jobs.run(package={"site": site, **options})
    assert "traceback" not in job, job["traceback"]
    return job["result"], bool(job["autograd_hits"])


@pytest.mark.parametrize("operator", ["copy", "by_parts", "in_function"])
def test_an_installed_operator_hits_until_its_package_is_upgraded(jobs, tmp_path, operator):
    assert train(jobs, install(tmp_path / "a"), operator=operator) == (1, False)
    assert train(jobs, install(tmp_path / "b"), operator=operator) == (1, True)
    upgraded = install(tmp_path / "c", "3", version="1.1")
    assert train(jobs, upgraded, operator=operator) == (3, False)


def test_an_edit_of_an_installed_package_misses_though_no_code_names_the_value(jobs, tmp_path):
    site = install(tmp_path, "getattr(table, 'two')")
    assert [train(jobs, site) for _ in range(2)] == [(2, False), (2, True)]
    (tmp_path / "fastops/table.py").write_text("two = 5\n")
    assert train(jobs, site) == (5, False)


def test_a_package_that_is_edited_after_its_import_leaves_no_stale_entry(jobs, tmp_path):
    site = install(tmp_path, "6")
    edit = (
        "import pathlib; file = pathlib.Path(fastops.helpers.__file__)\n"
        "file.write_text(file.read_text().replace('6', '7'))"
    )
    assert train(jobs, site, first=edit) == (6, False)
    assert train(jobs, site) == (7, False)


@pytest.mark.parametrize(
    "change",
    [
        "fastops.helpers.FACTOR = 4",
        "fastops.helpers.gradient = lambda x: fastops.times(x, 4)",
        "torch.library.impl('fastops::by_parts', 'AutogradCPU', lambda x: x * 4)",
        "from torch._inductor.decomposition import decompositions\n"
        "times = torch.ops.fastops.times.default\n"
        "decompositions[times] = lambda x, n: NotImplemented if n == 4 else times(x, 4)\n"
        "torch._inductor.decomposition.fast_random_decomps.cache_clear()",
    ],
    ids=["setting", "function", "gradient", "decomposition"],
)
def test_what_a_job_changes_of_an_installed_operator_misses(jobs, tmp_path, change):
    site = install(tmp_path, version="2.0")
    assert train(jobs, site, operator="by_parts")[0] == 1
    assert train(jobs, site, operator="by_parts", first=change) == (4, False)


def test_a_scripts_operator_that_an_installed_gradient_calls_is_traced_again(jobs, tmp_path):
    site = install(tmp_path, "torch.ops.script.factor()")
    define = (
        "torch.library.define('script::factor', '() -> int')\n"
        "torch.library.impl('script::factor', 'CompositeImplicitAutograd', lambda: {})"
    )
    assert [train(jobs, site, first=define.format(n)) for n in (2, 3)] == [(2, False), (3, False)]


def test_the_backward_of_an_autograd_function_is_in_the_key(jobs, tmp_path):
    site, change = install(tmp_path, version="3.0"), "fastops.helpers.FACTOR = 4"
    assert train(jobs, site, operator="in_function") == (1, False)
    assert train(jobs, site, operator="in_function", first=change) == (4, False)


@pytest.mark.parametrize(
    "package",
    [{"listed": False}, {"factor": "int(os.environ.get('FACTOR', 1))"}],
    ids=["editable", "reads a variable"],
)
def test_an_operator_that_no_key_can_cover_is_traced_again(jobs, tmp_path, package):
    site = install(tmp_path, **package)
    assert [train(jobs, site) for _ in range(2)] == [(1, False)] * 2


NATIVE = """
#include <torch/library.h>
#include <ATen/core/Tensor.h>
TORCH_LIBRARY(native, library) {
  library.def("scale(Tensor x) -> Tensor");
  library.impl("scale", c10::kCPU, [](const at::Tensor& x) { return x.mul(FACTOR); });
}
TORCH_LIBRARY(traced, library) {
  library.def("scale", [](const at::Tensor& x) { return x.mul(std::atoi(std::getenv("SCALE"))); });
}
"""

WITH_NATIVE_KERNEL = """
fastops.f = torch.ops.native.scale
torch.library.register_fake("native::scale", torch.empty_like)
torch.library.register_autograd("native::scale", fastops.helpers.native_gradient)
"""


@pytest.mark.full
def test_a_native_kernel_is_keyed_by_its_library_unless_tracing_runs_it(jobs, tmp_path):
    def build(factor):
        root = Path(torch.__file__).parent
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-DFACTOR={factor}", "native.cpp"]
        command += [f"-I{root}/include", f"-L{root}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run(command, cwd=tmp_path, check=True)
        return (tmp_path / "a.out").read_bytes()

    def train_with(library, setup=WITH_NATIVE_KERNEL):
        first = f"torch.ops.load_library({str(library)!r})\n{setup}"
        return train(jobs, site, operator="f", first=first)

    (tmp_path / "native.cpp").write_text(NATIVE)
    helpers = b"import torch\ndef native_gradient(_, x): return torch.ops.native.scale(x)"
    files = {"fastops/native.so": build(2), "fastops/helpers.py": helpers}
    site = install(tmp_path / "site", more=files)
    installed = Path(site, "fastops/native.so")
    assert [train_with(installed) for _ in range(2)] == [(2, False), (2, True)]
    for scale in 4, 5:
        setup = f"import os; os.environ['SCALE'] = '{scale}'; fastops.f = torch.ops.traced.scale"
        assert train_with(installed, setup) == (scale, False)
    installed.write_bytes(build(3))
    assert train_with(installed) == (3, False)
    assert [train_with(tmp_path / "a.out") for _ in range(2)] == [(3, False)] * 2


def flip(jobs, names):
    """Returns how many of the switches were seen to make a miss."""
    assert jobs.run()["autograd_hits"] == 1, "with nothing flipped, the job hits"
    unkeyed, missed = [], 0
    for name in names:
        choices = range(jobs.switches[name])
        outcomes = {choice: jobs.run(switch=name, choice=choice) for choice in choices}
        hits = {
            choice: outcome
            for choice, outcome in outcomes.items()
            if outcome.get("autograd_hits") or outcome.get("code_hits")
        }
        for choice, outcome in hits.items():
            cold = jobs.run(switch=name, choice=choice, cold=True)
            # The value may be one that the switch does not take, as only compiling finds out.
            assert outcome["result"] in (cold["result"], "missed") or "traceback" in cold, name
        # Of several choices, one may be the value that the switch had. Generated code may hit
        # after a new trace, since autograd sets some switches itself while Inductor runs.
        untraced = [outcome for outcome in hits.values() if outcome["autograd_hits"]]
        if len(untraced) >= min(len(choices), 2) and not MAY_HIT.fullmatch(name):
            unkeyed.append(name)
        missed += any(outcome["result"] == "missed" for outcome in outcomes.values())
    assert unkeyed == []
    return missed


def test_a_flipped_switch_makes_a_miss_in_a_sample_from_each_module(jobs):
    by_module = {}
    for name in random.Random(0).sample(sorted(jobs.switches), len(jobs.switches)):
        by_module.setdefault(".".join(name.split(".")[:3]) if name.count(".") > 1 else "", name)
    assert flip(jobs, by_module.values()) > len(by_module) / 2


@pytest.mark.full
@pytest.mark.parametrize("share", range(8))
def test_every_flipped_switch_makes_a_miss(jobs, share):
    names = sorted(jobs.switches)[share::8]
    assert len(names) > 100
    assert flip(jobs, names) > len(names) * 3 / 4
