"""Running programs against the stand-in Hub. The client reads its address once, hence the processes."""

import json
import os
import re
import subprocess
import sys

from tests.distributed.launching import ROOT
from tests.publishing.stand_in_hub import READER, WRITER

RUN_RECIPES = """
import importlib, json, sys
for task, flags in json.loads(sys.argv[1]):
    try:
        importlib.import_module(f"recipes.{task}").main(flags)
    except SystemExit as stop:
        print(f"STOPPED {json.dumps(str(stop))}")
"""


def run(hub, home, *command, folder=ROOT, **environment):
    environment |= {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": home / "cache",
    }
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    done = subprocess.run(
        command, cwd=folder, env=kept | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "_secret" not in done.stdout + done.stderr
    return done.stdout


def flags_for(home, task, name, *more):
    data, base = "questions" if task == "vqa" else "photos", "dual" if task == "dual_encoder" else "blip"
    flags = [
        f"--dataset_name={home / data}",
        f"--model_name_or_path=lab/{base}",
        f"--output_dir={home / 'runs' / name}",
    ]
    flags += [
        "--max_steps=2",
        "--use_cpu",
        "--push_to_hub",
        f"--hub_model_id=me/{name}",
        f"--hub_token={WRITER}",
        "--push_any_result",  # two steps need not make a model better
    ]
    return [*flags, *more]


def run_recipes(hub, home, jobs):
    """Gives the messages of those that stopped."""
    said = run(hub, home, sys.executable, "-c", RUN_RECIPES, json.dumps(jobs), HF_TOKEN=READER)
    return [json.loads(message) for message in re.findall("^STOPPED (.*)", said, re.MULTILINE)]
