"""Runs a job as on a new node, with empty local caches, and asks its stack what happened."""

import json
import sys
import tempfile

from support.programs import PROGRAMS

SCRIPT = PROGRAMS / "compiled_script.py"
PARTS = ["training", "custom_gradient", "two_sets_of_guards", "changing_shapes"]
STOOD_DOWN = "Stoker does not cache graphs"


def on_node(stack, *command, node=None, **environment):
    with tempfile.TemporaryDirectory() as new:
        local = {"TORCHINDUCTOR_CACHE_DIR": str(node or new), "TMPDIR": new}
        return stack.run(*command, env={**local, **environment})


def under_stoker(stack, *parts, script=SCRIPT, **settings):
    """Runs the script under `stoker run`. Returns its results, and the command's report."""
    command = ["stoker", "run", "--json", "--", sys.executable, script, *parts]
    result = on_node(stack, *command, **settings)
    assert STOOD_DOWN not in result.stderr
    return json.loads(result.stdout or "null"), json.loads(result.stderr.splitlines()[-1])


def builds(stack):
    return stack.metrics("compile")["stoker_compile_builds_total"]


def keys(stack, prefix):
    entries = json.loads(stack.cli("cache", "ls", prefix, "--json").stdout)["entries"]
    return [entry["key"] for entry in entries]


def misses(stack, prefix):
    """Returns, for each miss, the parts of its key that differed from the nearest entry's.

    The newest miss is first.
    """
    explained = json.loads(stack.cli("cache", "explain", prefix, "--json").stdout)["misses"]
    return [{part["field"]: part["wanted"] for part in miss["differences"]} for miss in explained]
