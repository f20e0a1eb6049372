"""Runs `tests/gpu` on the simulated card, offline. It must load before torch, so each card has a process."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.distributed.launching import HANG, ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the simulated card needs Linux and g++"
)
# Their default precisions are fp16 and bf16. The other tests do not depend on the card.
RUNS = {"T4": ["tests/gpu"], "A100": ["tests/gpu", "-k", "test_recipes or advice or predictor"]}


def run_on(card, *arguments):
    command = [sys.executable, "-m", "pytest", "-p", "tests.simulated_cuda", "-q", "--tb=short", *arguments]
    environment = os.environ | {"SIM_CARD": card, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=2 * HANG
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " skipped" not in done.stdout.splitlines()[-1]


@pytest.mark.parametrize("card", RUNS)
def test_the_gpu_tests_pass(card):
    run_on(card, *RUNS[card])


@pytest.mark.full
def test_long_runs_and_models_of_full_size_pass_on_a_t4():
    run_on("T4", "tests/gpu", "-m", "full")
