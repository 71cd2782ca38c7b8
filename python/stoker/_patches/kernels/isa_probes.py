"""Loads Inductor's probes of the vector extensions in this process.

Inductor loads each one, and libtorch with it, in a new Python, which takes seconds on every new
node. Loading one here is safe: Inductor probes only for extensions that the processor says it has,
and loading a probe does not run it.
"""

import ctypes
from typing import Any

from stoker._patches.patch import Patch, expect

PATCH = Patch(
    __name__, tested_with="torch 2.14", without_it="starts seconds later on a new node", minor=True
)


@PATCH.installer("torch._inductor.cpu_vec_isa")
def install(cpu_vec_isa: Any) -> None:
    in_new_process = expect(cpu_vec_isa.VecISA._probe_load, "self", "output_path")

    def load(self: Any, output_path: str) -> Any:
        try:
            ctypes.CDLL(output_path)
        except OSError:
            return in_new_process(self, output_path)
        return True

    cpu_vec_isa.VecISA._probe_load = load
