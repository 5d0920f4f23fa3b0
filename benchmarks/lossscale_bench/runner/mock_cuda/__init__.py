"""A mock CUDA driver, under which unmodified TensorFlow places, compiles and launches for N H100s.

Kernels compute nothing, and every launch and copy is counted. `worker/counters/mock_driver.py` reads the counts.
"""

from lossscale_bench.runner.mock_cuda.build import GPU, MAX_GPUS, NVCC, get_environment

__all__ = ["GPU", "MAX_GPUS", "NVCC", "get_environment"]
