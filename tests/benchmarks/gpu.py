"""All that needs a real CUDA card: its tests, and then the timings beside stock BLIP.

python -m tests.benchmarks.gpu
"""

import subprocess
import sys

import torch

from tests.benchmarks import speed

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA card.")
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "tests/gpu", "-q", "-rP", "--tb=short"], check=False
    )
    speed.main(["steps", "trainers", "search", *sys.argv[1:]])
    sys.exit(tests.returncode)
