"""Opening a model downloads and runs no kernels from the Hub."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from hf_multiloss import DualEncoder, MultiLossBlip
from hf_multiloss.experiment.demo.scenes import write_scenes
from tests.distributed.launching import ROOT
from tests.tiny import tiny, tiny_dual

ON_THE_CARD = """
import json, sys
from tests import simulated_cuda
from recipes import caption, dual_encoder
for recipe, flags in zip((caption, dual_encoder), json.loads(sys.argv[1])):
    with simulated_cuda.counting() as counts:
        recipe.main(flags)
    assert counts.launches.total() > 1000
"""


@pytest.fixture
def saved(tmp_path):
    dual, processor = tiny_dual()
    parts = {
        "blip": tiny(),
        "dual": (dual, processor),
        "vision": (dual.vision_model, processor.image_processor),
        "text": (dual.text_encoder, processor.tokenizer),
    }
    for name, pair in parts.items():
        for part in pair:
            part.save_pretrained(tmp_path / name)
    return tmp_path


def test_no_kernel_is_used_even_if_the_checkpoint_names_one(saved):
    kernel = {"attn_implementation": "kernels-community/flash-attn2"}
    for file in saved.glob("*/config.json"):
        config = json.loads(file.read_text())
        config |= {name: config[name] | kernel for name in ("text_config", "vision_config") if name in config}
        file.write_text(json.dumps(config | kernel))

    models = [
        MultiLossBlip.from_pretrained(saved / "blip"),
        DualEncoder.from_pretrained(saved / "dual"),
        DualEncoder.from_backbones(saved / "vision", saved / "text"),
    ]

    for module in (one for model in models for one in model.modules() if hasattr(one, "use_kernels")):
        assert not module.use_kernels
        assert module.config._attn_implementation in ("sdpa", "eager")


@pytest.mark.skipif(not shutil.which("g++"), reason="the simulated card is built with g++")
def test_recipes_start_from_checkpoints_offline_on_the_simulated_card(saved):
    write_scenes(saved / "photos", {"train": 6, "validation": 2})
    flags = [f"--dataset_name={saved}/photos", "--max_steps=1", "--write_report=false", "--fp16"]
    backbones = [f"--{tower}_model_name_or_path={saved / tower}" for tower in ("vision", "text")]
    jobs = [
        [*flags, f"--output_dir={saved}/a", f"--model_name_or_path={saved}/blip", "--max_new_tokens=2"],
        [*flags, f"--output_dir={saved}/b", *backbones],
    ]
    offline = {"HF_HUB_OFFLINE": "1", "SIM_CARD": "T4"}

    subprocess.run(
        [sys.executable, "-c", ON_THE_CARD, json.dumps(jobs)], cwd=ROOT, env=os.environ | offline, check=True
    )

    assert [(saved / name / "model.safetensors").exists() for name in "ab"] == [True, True]
