"""Runs a module on the card, for its memory alone: products and attention give zeros.

python -m tests.simulated_cuda tests.benchmarks.memory
"""

import runpy
import sys

from tests.simulated_cuda import card

card.multiplies, sys.argv = False, sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__")
