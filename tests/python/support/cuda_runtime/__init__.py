"""Runs PyTorch's CUDA code with no GPU, on tests/cpp/device_agent/cuda/runtime_double/.

`launch` starts tests, jobs and scripts on the double. Inside them, `double` counts and refuses
calls, and `kernels` has PyTorch's operators compute on the host, in stream order.
"""
