"""A simulated `cuda:0` for a machine without one. Import it before torch, in a process of its own.

Its tensors have the CUDA dispatch key, so torch's CUDA autocast, its GradScaler and the CUDA branches of
transformers and accelerate all run. Each operator is checked as CUDA would check it, counted, and computed
by the CPU kernel on the same bytes.

It has no streams, real kernels, cuDNN, NCCL, caching allocator or Triton, and says nothing about time.
"""

import sys

if "torch" in sys.modules:
    raise ImportError("Import the simulated card before torch.")

from tests.simulated_cuda.device import card

# isort: split
from tests.simulated_cuda import kernels, torch_cuda
from tests.simulated_cuda.counts import counting

kernels.install()
torch_cuda.install()

__all__ = ["card", "counting"]
