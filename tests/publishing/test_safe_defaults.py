"""By default only a finished, better model goes up, privately, in one commit, and over nobody's work."""

import json
import sys

import pytest

from tests.publishing.pushing import flags_for, run, run_recipes
from tests.publishing.stand_in_hub import WRITER

IN_PYTHON = """
import os, pickle, pytest, sys
from transformers import Trainer, TrainerCallback
from hf_multiloss import parse_flags
from tests.tiny import records, trainer_for

TOKEN = os.environ["HF_TOKEN"]

def trainer(name, validation=records(4), **options):
    usual = dict(push_to_hub=True, hub_model_id=f"me/{name}", hub_token=TOKEN)
    usual |= dict(max_steps=2, loss_weights="lm=1")
    return trainer_for(f"{sys.argv[1]}/{name}", records(4), validation, **usual | options)

class Interrupt(TrainerCallback):
    def on_step_begin(self, args, state, *_, **__):
        if state.global_step == 1:
            raise KeyboardInterrupt

def interrupted(one):
    one.add_callback(Interrupt)
    try:
        one.train()
    except KeyboardInterrupt:
        return one

interrupted(trainer("stopped", save_strategy="steps", save_steps=1)).save_model()
ruinous = dict(learning_rate=3, warmup_steps=0)
for name, options in {
    "ruined-in-python": {},
    "ruined-unevaluated": dict(eval_strategy="no"),
    "ruined-on-two-sets": dict(validation={"a": records(4), "b": records(2)}),
}.items():
    ruined = trainer(name, **ruinous, **options)
    ruined.train()
    ruined.save_model()
ruined = trainer("ruined-and-pushed-later", **ruinous, push_to_hub=False)
ruined.train()
with pytest.raises(Exception, match="worse than the starting model"):
    ruined.push_to_hub()

class Logger(TrainerCallback):
    told_private = []

    def on_step_end(self, *_, **__):
        logging.push_to_hub()

    def on_push_begin(self, args, *_, **__):
        self.told_private.append(args.hub_private_repo)

logging = trainer("with-a-logger", validation=None)
logging.add_callback(Logger)
assert logging.train().global_step == 2 and Logger.told_private == []
logging.push_to_hub()
assert Logger.told_private == [True]

options = dict(save_strategy="steps", save_steps=1, hub_strategy="every_save", hub_always_push=True)
interrupted(trainer("resumed", **options))
resumed = trainer("resumed", **options)
resumed.train(True)
resumed.push_to_hub()

edited = trainer("edited-here")
edited.create_model_card()
with open(f"{sys.argv[1]}/edited-here/README.md", "a") as card:
    card.write("My words.")
edited.push_to_hub()
trainer("branched", hub_revision="trial").push_to_hub()

os.environ.update(WANDB_MODE="offline", WANDB_LOG_MODEL="end", WANDB_ERROR_REPORTING="false")
os.environ.update({f"WANDB_{name}DIR": sys.argv[1] for name in ("", "CACHE_", "CONFIG_", "DATA_")})
parse_flags(sys.argv[2:])
logged = trainer("logged", report_to="wandb")
logged.train()
assert logged.args.push_to_hub and TOKEN.encode() not in pickle.dumps(logged.args)
"""


def by_default(home, name, *more):
    flags = flags_for(
        home, "caption", name, "--save_steps=1", "--loss_weights=lm=1", "--write_report=false", *more
    )
    return "caption", [flag for flag in flags if flag != "--push_any_result"]


@pytest.fixture(scope="module")
def stops(hub, home):
    """The messages of the runs that were refused."""
    hub.files["me/by-hand"] = {"README.md": b"# My own card"}
    hub.files["me/bare"] = {"README.md": b"---\nlicense: mit\n---\n"}
    jobs = [
        by_default(home, "good"),
        by_default(home, "namesake", "--hub_model_id=me/good", "--seed=1"),
        by_default(home, "ruined", "--learning_rate=3", "--warmup_steps=0"),
        by_default(home, "by-hand"),
        by_default(home, "bare"),
    ]
    return run_recipes(hub, home, jobs)


@pytest.fixture(scope="module")
def from_python(hub, home):
    run(hub, home, sys.executable, "-c", IN_PYTHON, home / "python", f"--hub_token={WRITER}", HF_TOKEN=WRITER)


def commits_to(hub, name):
    return [files for repository, files in hub.commits if repository == name]


def test_a_new_repository_is_private_and_gets_one_commit(hub, stops):
    assert hub.private["me/good"]
    [files] = commits_to(hub, "me/good")
    assert {"README.md", "model.safetensors"} <= files.keys()


def test_another_runs_model_is_not_replaced_and_that_is_known_before_training(hub, home, stops):
    assert "--overwrite_hub_model" in stops[0]
    assert hub.files["me/good"]["model.safetensors"] == (home / "runs/good/model.safetensors").read_bytes()
    assert not list(home.glob("runs/namesake/*"))


def test_a_worse_model_is_saved_but_not_pushed(hub, home, stops):
    assert hub.files["me/ruined"] == {}
    assert "worse than the starting model" in stops[1]
    assert (home / "runs/ruined/model.safetensors").exists()


def test_a_card_from_a_persons_hand_stays(hub, stops):
    assert hub.files["me/by-hand"]["README.md"] == b"# My own card"
    assert b"## Results" in hub.files["me/by-hand"]["README.new.md"]
    assert (
        b"license: mit" in hub.files["me/bare"]["README.md"]
        and b"## Results" in hub.files["me/bare"]["README.md"]
    )


@pytest.mark.parametrize("name", ["stopped", "ruined-in-python", "ruined-unevaluated", "ruined-on-two-sets"])
def test_saving_pushes_no_unfinished_or_worse_model(hub, home, from_python, name):
    assert hub.files[f"me/{name}"] == {}
    assert (home / "python" / name / "model.safetensors").exists()


def test_a_resumed_run_knows_its_own_model(hub, from_python):
    commits = commits_to(hub, "me/resumed")
    assert ["README.md" in files for files in commits] == [False, False, True]
    assert len({json.loads(files["config.json"])["multiloss"]["run"] for files in commits}) == 1


def test_a_card_that_was_edited_before_the_push_goes_up_as_edited(hub, from_python):
    assert hub.files["me/edited-here"]["README.md"].endswith(b"My words.")


def test_a_push_goes_to_the_given_branch(hub, from_python):
    assert hub.revisions["me/branched"] == "trial"


def test_wandb_neither_pushes_nor_stores_the_token(hub, home, from_python):
    assert hub.files["me/logged"] == {}
    stored = [path.read_bytes() for path in (home / "python").rglob("*") if path.is_file()]
    assert any(b"MultiLossArguments" in content for content in stored)  # its `training_args.bin`
    assert not any(WRITER.encode() in content for content in stored)
