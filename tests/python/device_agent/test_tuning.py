import json
import re
import runpy

import numpy as np
import pytest
import torch
from support.private_stack import REPOSITORY

import stoker
from stoker._device import guided_search
from stoker._device.search_space import SearchSpace

DOUBLE = """
void twice(float* x, float* y, long n) {
  for (volatile long spin = 0; spin < (HOW == 0 ? 3000000 : 0);) spin = spin + 1;
  for (long i = 0; i < n + (HOW == 5); ++i) y[i] = HOW == 2 ? x[i] = 0 : 2 * x[i];
  if (HOW == 3) *(volatile int*)16 = 0;
  for (volatile bool spin = HOW == 4; spin;) {}
  static_assert(HOW != 6, "no such variant");
}"""


def tune(device, ways, size=5, source=DOUBLE, **options):
    x = np.arange(1, size + 1, dtype=np.float32)
    arguments = [x, np.zeros_like(x), size]
    return stoker.tune(
        device,
        source,
        "twice",
        space={"HOW": ways},
        arguments=arguments,
        expected={1: 2 * x},
        **options,
    )


def test_bad_variants_are_reported_and_the_fastest_right_one_wins(cpu):
    tuning = tune(cpu, [0, 2, 3, 4, 5, 6, 1], timeout=1)
    assert (type(tuning), type(tuning.trials[0])) == (stoker.Tuning, stoker.Trial)
    outcomes = [trial.outcome for trial in tuning.trials]
    assert outcomes == ["ok", "wrong", "crashed", "hung", "crashed", "not built", "ok"]
    assert tuning.parameters == {"HOW": 1}
    assert "no such variant" in str(tuning)
    y = cpu.zeros(1)
    tuning.kernel(cpu.tensor(np.ones(1, np.float32)), y, 1)
    assert np.from_dlpack(y)[0] == 2


def test_winner_is_cached_for_its_shape(stack):
    cpu = stoker.device("cpu")
    assert not tune(cpu, [0, 1]).cached
    again = tune(stoker.device("cpu"), np.arange(2))
    assert (again.cached, again.parameters) == (True, {"HOW": 1})
    assert not tune(cpu, [0, 1], size=6).cached
    assert not tune(cpu, [0, 1], retune=True).cached


def test_cached_winner_that_has_turned_wrong_is_replaced(cpu, tmp_path):
    source = tmp_path / "twice.cpp"
    source.write_text(
        '#include "right.h"\nvoid twice(float* x, float* y, long) { *y = HOW == RIGHT ? 2 : 0; }'
    )
    for right, cached in ((1, False), (20, False), (20, True)):
        (tmp_path / "right.h").write_text(f"#define RIGHT {right}\n")
        tuning = tune(cpu, [1, 20], size=1, source=source)
        assert (tuning.parameters, tuning.cached) == ({"HOW": right}, cached)


@pytest.mark.parametrize(
    ("ways", "text"),
    [
        ([2, 3], "(?s)no variant.*wrong.*crashed"),
        ([], "1 to"),
        (range(10**12), "1 to"),
        (range(5000), "give a budget"),
        (4, "lists"),
    ],
)
def test_hopeless_search_is_an_error(cpu, ways, text):
    with pytest.raises(stoker.InvalidArgument, match=text):
        tune(cpu, ways)


def test_restricted_variants_are_never_built_and_have_their_own_winner(cpu):
    assert tune(cpu, [0, 1], size=7).parameters == {"HOW": 1}
    tuning = tune(cpu, [0, 1], size=7, restrict=lambda variant: variant["HOW"] != 1, budget=9)
    assert (tuning.cached, [trial.parameters for trial in tuning.trials]) == (False, [{"HOW": 0}])
    with pytest.raises(stoker.InvalidArgument, match="allows none of the 2"):
        tune(cpu, [0, 1], restrict=lambda _: False)
    with pytest.raises(stoker.InvalidArgument, match="budget must be"):
        tune(cpu, [0, 1], budget=0)


def test_a_space_of_100000_is_searched_within_the_budget_and_cached(cpu):
    def search(budget):
        return stoker.tune(
            cpu,
            "void sum(int* x) { *x = (A + B + C + D + E) % 2; }",
            "sum",
            space=dict.fromkeys("ABCDE", range(10)),
            arguments=[np.zeros(1, np.int32)],
            expected={0: np.ones(1, np.int32)},
            restrict=lambda variant: sum(variant.values()) % 2,
            budget=budget,
        )

    first, again = search(6), search(6)
    assert [trial.outcome for trial in first.trials] == ["ok"] * 6
    assert (again.cached, again.parameters) == (True, first.parameters)
    assert not search(1).cached


def test_the_search_finds_the_best_of_100000_in_200_trials():
    space = dict.fromkeys("ABCD", (32, 1, 2, 3, 4, 6, 8, 12, 16, 24)) | {"KIND": list("abcdefghij")}
    best = {"A": 3, "B": 16, "C": 6, "D": 8}
    seconds = {}

    def measure(variants):
        for variant in variants:
            assert variant["A"] <= variant["B"] and str(variant) not in seconds
            distance = sum(abs(np.log2(variant[macro] / best[macro])) for macro in best)
            fails = variant["C"] * variant["D"] > 100
            seconds[str(variant)] = None if fails else 10 + distance + (variant["KIND"] != "g")
        return [seconds[str(variant)] for variant in variants]

    guided_search.search(SearchSpace(space, lambda v: v["A"] <= v["B"]), 200, measure)
    assert len(seconds) == 200
    assert min(filter(None, seconds.values())) <= 10.5


def test_tune_command_reads_tensor_files_or_says_what_it_takes(shared_stack, tmp_path):
    (tmp_path / "twice.cpp").write_text(DOUBLE)
    torch.save(torch.nn.Parameter(torch.ones(3)), tmp_path / "x.pt")
    np.savez(tmp_path / "y.npz", y=np.zeros(3, np.float32))
    np.save(tmp_path / "right.npy", np.full(3, 2, np.float32))
    np.savez(tmp_path / "two.npz", x=np.ones(3), y=np.ones(3))
    np.savetxt(tmp_path / "x.csv", np.ones(3))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "right.npy").read_bytes()[:-1])

    def run(x):
        command = ["tune", "twice.cpp", "twice", "--space=HOW=1,2,7,8", "--expect=1=right.npy"]
        options = ["--restrict", "HOW != 2", "--budget=2", "--json", "--arg", x, "--arg=y.npz"]
        return shared_stack.cli(*command, *options, "--arg=3", cwd=tmp_path, check=False)

    assert [trial["outcome"] for trial in json.loads(run("x.pt").stdout)["trials"]] == ["ok", "ok"]
    for file in ("two.npz", "x.csv", "cut.npy"):
        assert re.search(f"{file} is .* .npz or .pt file that holds one tensor", run(file).stderr)


def test_tune_command(shared_stack, tmp_path):
    (tmp_path / "twice.cpp").write_text(DOUBLE)
    for name, value in (("x [a,b]", 1), ("y", 0), ("right", 2)):
        np.save(tmp_path / f"{name}.npy", np.full(3, value, np.float32))
    command = [
        "tune",
        "twice.cpp",
        "twice",
        "--space",
        "HOW=2, 1",
        "--expect",
        "1=right.npy",
        "--json",
    ]
    arguments = ["--arg", "x [a,b].npy", "--arg", "y.npy", "--arg", "3", "--option", "-O1"]
    report = json.loads(shared_stack.cli(*command, *arguments, cwd=tmp_path).stdout)
    assert report["parameters"] == {"HOW": 1}
    assert [trial["outcome"] for trial in report["trials"]] == ["wrong", "ok"]
    missing = shared_stack.cli(*command, "--arg", "absent.npy", cwd=tmp_path, check=False)
    assert (missing.returncode, "absent.npy" in missing.stderr) == (2, True)


def test_every_variant_of_the_examples_is_right_on_ragged_sizes(cpu):
    examples = runpy.run_path(str(REPOSITORY / "examples/kernels/tune.py"))
    for tuning in (
        examples["tune_matmul"](cpu, 13, 85, 131),
        examples["tune_int4_matmul"](cpu, 3, 7, 256),
    ):
        assert {trial.outcome for trial in tuning.trials} == {"ok"}, str(tuning)


def test_the_search_takes_any_values_and_any_number_of_macros():
    choices = {"A": [1, None, 2], "B": [(1, 2), (3, 4)]} | {f"FIXED{i}": [0] for i in range(70)}
    tried = []
    guided_search.search(
        SearchSpace(choices, None), 5, lambda batch: tried.extend(batch) or [1.0] * len(batch)
    )
    assert len({(variant["A"], variant["B"]) for variant in tried}) == 5


def test_a_tensor_that_is_given_twice_stays_one(cpu):
    shift = """void shift(const float* x, float* y) {
      for (int i = 0; i < 3; ++i) { int at = BACKWARDS ? 2 - i : i; y[at + 1] = x[at]; }
    }"""
    x, shifted = torch.arange(4.0), torch.tensor([0.0, 0, 1, 2])
    space = {"BACKWARDS": [0, 1]}
    tuning = stoker.tune(
        cpu, shift, "shift", space=space, arguments=[x, x.detach()], expected={1: shifted}
    )
    assert [trial.outcome for trial in tuning.trials] == ["wrong", "ok"]


def test_an_edit_to_a_header_has_the_kernel_tuned_again(cpu, tmp_path):
    (tmp_path / "my headers").mkdir()
    (tmp_path / "twice.cpp").write_text('#include "beside.h"\n' + DOUBLE)
    (tmp_path / "beside.h").write_text("#pragma once\n#include <far.h>\n")
    options = ["-I", str(tmp_path / "my headers")]
    cached = []
    for text in ("", "", "#define EDITED"):
        (tmp_path / "my headers/far.h").write_text(
            f'#pragma once\n#include "../beside.h"\n{text}\n'
        )
        cached.append(tune(cpu, [1], source=tmp_path / "twice.cpp", options=options).cached)
    assert cached == [False, True, False]
