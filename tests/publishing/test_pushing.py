"""The real Hub client against a stand-in server."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

from hf_multiloss import InputError, MultiLossBlip, Predictor
from tests.distributed.launching import ACCELERATE, needs_deepspeed, port_flag
from tests.publishing.pushing import flags_for, run, run_recipes
from tests.publishing.stand_in_hub import READER, WRITER
from tests.tiny import records, tiny, trainer_for

TASKS = ("caption", "retrieval", "vqa", "dual_encoder")
PROMPT = 'a "red" ``` <b>\'[SEP]'
USE_WITHOUT_US = """
import contextlib, io, json, sys
sys.modules["hf_multiloss"] = None
import transformers
printed = {}
for task, snippet in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(snippet, {})
    printed[task] = output.getvalue().splitlines()
pipe = transformers.pipeline("image-text-to-text", "me/caption")
options = {"num_beams": 3, "max_new_tokens": 6}
printed["pipeline"] = pipe("photo.jpg", text=sys.argv[2], generate_kwargs=options)[0]["generated_text"]
printed["auto"] = type(transformers.AutoModelForVisualQuestionAnswering.from_pretrained("me/vqa")).__name__
print(json.dumps(printed))
"""


@pytest.fixture(scope="module")
def pushed(hub, home):
    (home / "runs/caption").mkdir(parents=True)
    (home / "runs/caption/README.md").write_text("my private notes")
    more = {
        "caption": [
            "--use_peft",
            "--hub_strategy=every_save",
            f"--prompt={PROMPT}",
            "--image_size=32",
            "--max_new_tokens=6",
            "--report_to=tensorboard",
        ],
        "retrieval": [
            "--hub_private_repo",
            "--hub_strategy=checkpoint",
            "--save_steps=1",
            "--itc_queue_size=4",
        ],
        "vqa": ["--hub_private_repo=false"],
        "dual_encoder": ["--hub_strategy=all_checkpoints", "--save_steps=1"],
    }
    assert run_recipes(hub, home, [(task, flags_for(home, task, task, *more[task])) for task in TASKS]) == []
    return {task: dict(hub.files[f"me/{task}"]) for task in TASKS}


def snippet_of(files):
    return re.search("^```python\n(.*?)^```$", files["README.md"].decode(), re.DOTALL | re.MULTILINE)[1]


def test_a_bootstrapped_model_goes_up_once_tagged_and_without_any_caption(hub, home):
    assert run_recipes(hub, home, [("bootstrap", flags_for(home, "caption", "bootstrapped"))]) == []

    files = hub.files["me/bootstrapped"]
    assert b"model-written-captions" in files["README.md"]
    assert b"lab/blip" in files["README.md"]
    assert [name for name in files if "/" in name or "caption" in name or name.endswith(".jsonl")] == []


def test_each_cards_snippet_gives_our_results_by_name_without_this_package(hub, home, pushed):
    snippets = {task: snippet_of(pushed[task]) for task in TASKS[:3]}
    said = run(
        hub,
        home,
        sys.executable,
        "-c",
        USE_WITHOUT_US,
        json.dumps(snippets),
        "a red",
        folder=home,
        HF_TOKEN=READER,
    )
    dual = run(
        hub, home, sys.executable, "-c", snippet_of(pushed["dual_encoder"]), folder=home, HF_TOKEN=READER
    ).splitlines()

    printed, photo = json.loads(said), home / "photo.jpg"
    ours = {task: Predictor.from_pretrained(home / "runs" / task) for task in TASKS}

    def letters(text):
        return "".join(text.replace("[UNK]", "").split())  # which stock decoding drops

    assert letters(printed["caption"][0]) == letters(ours["caption"].caption(photo)[0].text) != ""
    assert letters(printed["pipeline"]) == letters(
        "a red" + ours["caption"].caption(photo, prompt="a red")[0].text
    )
    assert letters(printed["vqa"][0]) == letters(ours["vqa"].answer(photo, "what is it?")[0].text) != ""
    assert printed["auto"] == "BlipForQuestionAnswering"
    [match], scores = (
        ours["retrieval"].match(photo, "a red circle"),
        [line.split()[-1] for line in printed["retrieval"]],
    )
    assert list(map(float, scores)) == pytest.approx([match.similarity, match.probability], abs=1e-5)
    assert dual[0] == ours["dual_encoder"].classify(photo)[0].text


@pytest.mark.parametrize("task", TASKS)
def test_the_card_has_the_base_its_licence_and_the_runs_scores(home, pushed, task):
    card = ModelCard(pushed[task]["README.md"].decode())
    results = json.loads((home / "runs" / task / "all_results.json").read_text())
    metric = {"caption": "cider", "vqa": "vqa_accuracy"}.get(task, "mean_recall")
    stated = {result.metric_name: result.metric_value for result in card.data.eval_results}

    assert (card.data.base_model, card.data.license) == (
        ["lab/dual" if "dual" in task else "lab/blip"],
        "bsd-3-clause",
    )
    for ours, theirs in [(f"before_{metric}", f"{metric} before fine-tuning"), (f"eval_{metric}", metric)]:
        assert stated[theirs] == pytest.approx(results[ours], abs=1e-4)
    assert f"| {metric} | {results[f'before_{metric}']:.3f} | {results[f'eval_{metric}']:.3f} |" in card.text
    assert "| ContrastiveLoss |" in card.text
    assert pushed[task]["losses.png"].startswith(b"\x89PNG")


def test_each_strategy_uploads_what_it_says(hub, home, pushed):
    folders = {
        task: {name.partition("/")[0] for name in files if "/" in name} for task, files in pushed.items()
    }
    assert folders == {
        "caption": {"adapter"},
        "retrieval": {"last-checkpoint"},
        "vqa": set(),
        "dual_encoder": {"checkpoint-1", "checkpoint-2"},
    }
    assert [[name for name, _ in hub.commits].count(f"me/{task}") for task in ("caption", "vqa")] == [3, 1]
    assert [task for task in TASKS if not hub.private[f"me/{task}"]] == ["vqa"]
    for task in TASKS:
        assert pushed[task]["model.safetensors"] == (home / "runs" / task / "model.safetensors").read_bytes()
        assert not list((home / "runs" / task).glob("_*"))


def test_nothing_private_is_uploaded_and_the_token_is_saved_nowhere(hub, home, pushed):
    for repository, files in hub.commits:
        for name, content in files.items():
            for private in (WRITER, str(home), home.name, "my private", "there is a", "0001.png"):
                assert private.encode() not in content, (repository, name)
    assert not [path for path in home.rglob("*") if path.is_file() and b"_secret" in path.read_bytes()]
    assert (home / "runs/caption/README.earlier.md").read_text() == "my private notes"


def test_refusals_come_before_training_and_a_published_model_trains_on_with_its_heads(hub, home, pushed):
    again = ["--model_name_or_path=me/caption", "--hub_model_id=me/caption", "--max_new_tokens=6"]
    jobs = [
        flags_for(home, "caption", "unknown", "--hub_token=hf_unknown_secret"),
        flags_for(home, "caption", "broken", "--hub_token=hf_two_secret\nlines_secret"),
        flags_for(home, "caption", "reader", "--hub_model_id=me/vqa", f"--hub_token={READER}"),
        flags_for(home, "caption", "public", "--hub_model_id=me/vqa", "--hub_private_repo"),
        flags_for(home, "caption", "second", *again, "--overwrite_hub_model"),
    ]

    *refusals, public = run_recipes(hub, home, [("caption", flags) for flags in jobs])

    assert ["hf auth login" in message for message in refusals] == [True] * 3
    assert "exists and is public" in public
    assert not [
        path for name in ("unknown", "broken", "reader", "public") for path in home.glob(f"runs/{name}/*")
    ]
    first, second = (
        json.loads((home / "runs" / name / "all_results.json").read_text()) for name in ("caption", "second")
    )
    for name in ("loss_lm", "loss_itc", "loss_itm"):
        assert second[f"before_{name}"] == pytest.approx(first[f"eval_{name}"], rel=1e-4)
    assert (
        hub.files["me/caption"]["model.safetensors"] == (home / "runs/second/model.safetensors").read_bytes()
    )
    assert not [name for name in hub.files["me/caption"] if name.startswith("adapter")]
    assert ModelCard(hub.files["me/caption"]["README.md"].decode()).data.base_model == ["lab/blip"]


def test_a_server_error_in_mid_upload_loses_nothing_and_the_given_command_finishes_it(hub, home):
    hub.loses_weights = True
    [message] = run_recipes(
        hub, home, [("caption", flags_for(home, "caption", "late", f"--output_dir={home}/it's late"))]
    )
    hub.loses_weights = False
    assert hub.files["me/late"] == {}
    assert (home / "it's late/all_results.json").exists()

    program, *arguments = shlex.split(message.splitlines()[-1])
    run(hub, home, Path(sys.executable).with_name(program), *arguments, HF_TOKEN=WRITER)

    assert hub.files["me/late"]["model.safetensors"] == (home / "it's late/model.safetensors").read_bytes()
    assert {"README.md", "config.json", "tokenizer.json"} <= hub.files["me/late"].keys()
    assert not [
        name for name in hub.files["me/late"] if re.search("predictions|report|checkpoint|state", name)
    ]


@needs_deepspeed
def test_of_two_zero3_processes_one_uploads_the_whole_model(hub, home):
    launch = [*ACCELERATE, "--config_file=accelerate_configs/zero3.yaml", "--num_processes=2", port_flag()]
    run(hub, home, *launch, "recipes/vqa.py", *flags_for(home, "vqa", "sharded", "--hub_strategy=end"))

    [files] = [files for name, files in hub.commits if name == "me/sharded"]
    assert files["model.safetensors"] == (home / "runs/sharded/model.safetensors").read_bytes()
    assert Predictor.from_pretrained(home / "runs/sharded").answer(home / "photo.jpg", "a")[0].score > 0


def test_a_checkpoint_that_came_without_the_best_one_resumes(tmp_path):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "save_total_limit": None}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "learning_rate": 1e-2}
    whole = trainer_for(tmp_path / "whole", records(8), records(8), **options)
    whole.train()
    assert whole.state.best_global_step == 1
    (tmp_path / "whole/checkpoint-2").rename(tmp_path / "last-checkpoint")
    (tmp_path / "whole").rename(tmp_path / "elsewhere")

    resumed = trainer_for(tmp_path / "resumed", records(8), records(8), **options)
    resumed.train(str(tmp_path / "last-checkpoint"))

    expected = Predictor.from_pretrained(tmp_path / "elsewhere/checkpoint-3").model.state_dict()
    torch.testing.assert_close(resumed.model.state_dict(), expected, rtol=0, atol=0)


def test_a_card_keeps_its_options_the_validation_scores_and_a_persons_edits(tmp_path):
    trainer = trainer_for(tmp_path, records(4), records(3, seed=1), max_steps=1, loss_weights="lm=1")
    trainer.train()
    validation = trainer.final_evaluation().metrics["eval_loss_lm"]
    trainer.evaluate(records(3, seed=2))
    trainer.model.generation_config.no_repeat_ngram_size = 2
    trainer.create_model_card(license="mit")
    trainer.create_model_card()
    assert not (tmp_path / "README.earlier.md").exists()
    edited = (tmp_path / "README.md").read_text().replace("## Use", "My words.\n\n## Use")
    (tmp_path / "README.md").write_text(edited)

    trainer.create_model_card()

    card = ModelCard.load(tmp_path / "README.new.md")
    assert (card.data.license, (tmp_path / "README.md").read_text()) == ("mit", edited)
    assert f"| loss_lm | {validation:.3f} |" in card.text
    assert "no_repeat_ngram_size=2" in card.text
    with pytest.raises(InputError, match='no option "hub_token"'):
        trainer.push_to_hub(hub_token="secret")


def test_a_path_in_an_older_config_is_not_saved_again(tmp_path):
    tiny()[0].save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["_name_or_path"] = "/home/someone/text"
    (tmp_path / "config.json").write_text(json.dumps(config))
    MultiLossBlip.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    assert "someone" not in (tmp_path / "again/config.json").read_text()


def test_a_card_names_no_local_base_or_data_and_keeps_users_text_as_text(tmp_path):
    trainer = trainer_for(tmp_path / "a <b>|[x](y)", records(2))
    trainer.create_model_card(dataset=str(tmp_path), finetuned_from=str(tmp_path), license="mit", tags="mine")

    card = ModelCard.load(tmp_path / "a <b>|[x](y)/README.md")
    assert str(tmp_path) not in card.content
    assert (card.data.license, card.data.base_model, "mine" in card.data.tags) == ("mit", None, True)
    assert "\n# a \\<b\\>\\|\\[x\\](y)\n" in card.text
