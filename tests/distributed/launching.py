import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
HANG = 900  # seconds; the first DeepSpeed start compiles an extension

needs_deepspeed = pytest.mark.skipif(sys.platform == "win32", reason="DeepSpeed has no wheel for Windows")
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def port_flag():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"--main_process_port={free.getsockname()[1]}"


def launch(folder, jobs, processes=1):
    """Runs jobs of `scenarios` in real processes, and gives the exit status."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    several = [*ACCELERATE, "--multi_gpu", f"--num_processes={processes}", port_flag()]
    command = [*(several if processes > 1 else [sys.executable]), "-m", "tests.distributed.scenarios"]
    return subprocess.run([*command, folder / "jobs.json"], cwd=ROOT, timeout=HANG, check=False).returncode


def weights(folder):
    tensors = load_file(Path(folder, "model.safetensors"))
    tensors = {name: value for name, value in tensors.items() if value.is_floating_point()}
    assert {value.dtype for value in tensors.values()} == {torch.float32}
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()


def report_of(folder, rank=0):
    return json.loads(Path(folder, f"report-{rank}.json").read_text())
