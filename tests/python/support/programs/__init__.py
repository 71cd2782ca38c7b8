"""Scripts that tests run as processes of their own."""

from pathlib import Path

PROGRAMS = Path(__file__).parent
# The variables to give a process that imports the `support` package.
WITH_SUPPORT = {"PYTHONPATH": str(PROGRAMS.parents[1])}
