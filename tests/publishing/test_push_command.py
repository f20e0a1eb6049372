"""`hf-multiloss push` follows the rules of a recipe's push."""

import json
import shutil
import sys

import pytest
from transformers import TrainerCallback

from recipes import caption
from tests.distributed.launching import ROOT
from tests.publishing.pushing import run
from tests.publishing.stand_in_hub import WRITER
from tests.tiny import records, trainer_for

RUN_COMMANDS = """
import json, sys
from hf_multiloss.cli import main
for words in json.loads(sys.argv[1]):
    try:
        main(["push", *words])
    except SystemExit as stop:
        print(" ".join(str(stop).split()))
"""


class Interrupt(TrainerCallback):
    def on_step_end(self, *_, **__):
        raise KeyboardInterrupt


@pytest.fixture(scope="module")
def said(hub, home):
    flags = [f"--dataset_name={home / 'photos'}", f"--model_name_or_path={home / 'blip'}", "--use_cpu"]
    caption.main([*flags, f"--output_dir={home / 'good'}", "--max_steps=4", "--save_steps=2", "--use_peft"])
    results = json.loads((home / "good/all_results.json").read_text())
    results = {name: value for name, value in results.items() if not name.startswith("improvement_")}
    for name, gain in ("worse", -1), ("other", 1), ("good", 1):
        if name != "good":
            shutil.copytree(home / "good", home / name)
        (home / name / "all_results.json").write_text(json.dumps(results | {"improvement_cider": gain}))
    trainer = trainer_for(home / "early", records(4), max_steps=9)
    trainer.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.save_model()
    trainer_for(home / "named", [one | {"captions": ["Red Anna"]} for one in records(4)]).save_model()
    shutil.copytree(ROOT / "tests/released/format-1/captioner", home / "released")
    (home / "good/notes.txt").write_text("private")
    commands = {
        "first": ["good", "me/good"],
        "again": ["good", "me/good"],
        "other": ["other", "me/good"],
        "worse": ["worse", "me/worse"],
        "early": ["early", "me/early"],
        "anyway": ["worse", "me/anyway", "--push_any_result", "--hub_private_repo=False"],
        "checkpoint": ["worse/checkpoint-4", "me/worse"],
        "named": ["named", "me/named"],
        "named in public": ["named", "me/public", "--hub_private_repo=False"],
        "released": ["released", "me/released"],
        "no model": ["photos", "me/photos"],
    }
    words = json.dumps([[str(home / one[0]), *one[1:]] for one in commands.values()])
    lines = run(hub, home, sys.executable, "-c", RUN_COMMANDS, words, HF_TOKEN=WRITER).splitlines()
    return dict(zip(commands, lines, strict=True))


def test_only_the_model_and_its_card_go_up_in_private(hub, home, said):
    assert said["first"] == said["again"] == "me/good"
    assert hub.private["me/good"]
    assert set(hub.files["me/good"]) - {".gitattributes"} == {
        *("README.md", "losses.png", "config.json", "generation_config.json", "model.safetensors"),
        *("processor_config.json", "tokenizer.json", "tokenizer_config.json"),
        *("adapter/adapter_config.json", "adapter/adapter_model.safetensors"),
    }
    card = hub.files["me/good"]["README.md"].decode()
    assert all(
        part in card
        for part in ("| lm | LanguageModelingLoss | 1 |", "| learning_rate | 0.0005 |", "| cider |")
    )
    assert str(home) not in card


def test_it_refuses_what_a_recipe_would(hub, said):
    assert "did not push" in said["other"]
    assert "worse than the starting model" in said["worse"]
    assert "did not finish" in said["early"]
    assert "did not finish" in said["checkpoint"]
    assert "holds no model" in said["no model"]
    assert not {"me/worse", "me/early", "me/photos"} & hub.files.keys()
    assert hub.private["me/anyway"] is False


def test_the_spelling_of_names_goes_only_to_a_private_repository(hub, home, said):
    assert "multiloss_spelling.json" not in hub.files[said["named in public"]]
    code = "from hf_multiloss import MultiLossBlip as Blip\n"
    code += "print(*(bool(Blip.from_pretrained(one).contents.spelling) for one in ('me/named', 'me/public')))"
    assert run(hub, home, sys.executable, "-c", code, HF_TOKEN=WRITER).split()[-2:] == ["True", "False"]


def test_a_model_of_the_first_release_goes_up(hub, said):
    assert "model.safetensors" in hub.files[said["released"]]
