"""Puts Stoker behind Triton, in whichever process comes to import it."""

import functools
import warnings

from stoker._compile.import_hook import after_import


@functools.cache
def watch() -> None:
    after_import("triton", _attach)


def _attach() -> None:
    try:
        from stoker._compile import triton_files, triton_stages

        triton_stages.attach()
        triton_files.attach()
    except Exception as difference:  # Anything raised here would break `import triton`.
        warnings.warn(
            f"Stoker does not cache kernels on this version of Triton ({difference!r})",
            stacklevel=1,
        )
