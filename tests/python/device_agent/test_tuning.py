import json
import runpy

import numpy as np
import pytest
from support.private_stack import REPOSITORY

import stoker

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
        (4, "lists"),
    ],
)
def test_hopeless_search_is_an_error(cpu, ways, text):
    with pytest.raises(stoker.InvalidArgument, match=text):
        tune(cpu, ways)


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
    arguments = ["--arg", "x [a,b].npy", "--arg", "y.npy", "--arg", "3"]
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
