"""The benchmarks of the GPU suite. `bench/gpu.py` runs them."""
