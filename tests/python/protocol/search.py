"""Runs examples until enough operations have been done."""

import hypothesis
from hypothesis.stateful import run_state_machine_as_test

from .rules import Operations

_RULES = 80
# A rule makes about two operations.
_OPERATIONS = 2 * _RULES


def search(cluster, seed, operations, shrinks=False, before_example=lambda: None):
    """Raises what it finds. The cluster counts the operations, and what they led to."""
    phases = [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrinks]
    while (left := operations - cluster.operations.total()) > 0:
        settings = hypothesis.settings(
            max_examples=left // _OPERATIONS + 2,
            stateful_step_count=_RULES,
            phases=phases,
            deadline=None,
            database=None,
            verbosity=hypothesis.Verbosity.quiet,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        machine = hypothesis.seed(f"{seed} {left}")(lambda: before_example() or Operations(cluster))
        try:
            run_state_machine_as_test(machine, settings=settings)
        except Exception as error:
            # Hypothesis replays a failure, and calls one that depends on timing flaky.
            raise (cluster.failures or [error])[-1 if shrinks else 0] from None


def describe(operations, situations):
    lines = [f"{operations.total()} operations:"]
    lines += [f"  {name:<40}{count:>8}" for name, count in sorted(operations.items())]
    lines += ["What they led to:"]
    lines += [f"  {name:<40}{count:>8}" for name, count in sorted(situations.items())]
    return "\n".join(lines)
