import argparse
import json
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoProcessor, BertTokenizer, BlipProcessor

from hf_multiloss import ImageTextCollator, MultiLossBlip, Predictor
from hf_multiloss.cli import main
from tests.losses.test_reference import LOSSES, batch_of
from tests.models.convert.authors import DEC, ENC, HEAD, SIDE, TEMPERATURE, TOKENS, Authors, checkpoint
from tests.tiny import trainer_for

TEXTS = ["a red dog", "what is it"]
IDS = torch.tensor([[2, 5, 8, 9, 3], [2, 10, 11, 12, 3]])
PIXELS = torch.randn(2, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
BASE, LARGE = 128, 192


def starting(token):
    return torch.cat([torch.full((2, 1), token), IDS[:, 1:]], 1)


@pytest.fixture
def convert(tmp_path):
    BertTokenizer(vocab={token: index for index, token in enumerate(TOKENS)}).save_pretrained(
        tmp_path / "bert"
    )

    def run(saved, *flags, **saving):
        if saved is not None:
            torch.save(saved, tmp_path / "blip.pth", **saving)
        main(
            [
                "convert",
                str(tmp_path / "blip.pth"),
                str(tmp_path / "out"),
                f"--tokenizer={tmp_path / 'bert'}",
                *flags,
            ]
        )
        return tmp_path / "out"

    return run


@pytest.fixture
def refusal(convert, tmp_path):
    def run(saved, *flags):
        with pytest.raises(SystemExit) as stop:
            convert(saved, *flags)
        assert {path.name for path in tmp_path.iterdir()} <= {"bert", "blip.pth"}
        return str(stop.value)

    return run


def stock(folder):
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def our_losses(folder, names, texts):
    model = MultiLossBlip.from_pretrained(folder)
    model.set_losses({name: LOSSES[name]() for name in names})
    assert model.new_parts == set()
    pairs = [{"image": Image.new("RGB", (8, 8)), "image_id": n} | one for n, one in enumerate(texts)]
    batch = ImageTextCollator(AutoProcessor.from_pretrained(folder))(pairs)
    return {name: loss.item() for name, loss in model(**batch | {"pixel_values": PIXELS}).losses.items()}


def caption_losses(weights, names):
    authors, expected = Authors(weights), {}
    images = authors.see(PIXELS)
    if "lm" in names:
        logits = authors.logits(starting(DEC)[:, :-1], images)
        expected["lm"] = F.cross_entropy(logits.mT, IDS[:, 1:], label_smoothing=0.1)
    if "itc" in names:
        scores, own = authors.similarities(IDS, images) / TEMPERATURE, torch.arange(2)
        expected["itc"] = (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2
        right, wrong = (authors.match_logits(starting(ENC), seen) for seen in (images, images.flip(0)))
        expected["itm"] = F.cross_entropy(torch.cat([right, wrong, wrong]), torch.tensor([1, 1, 0, 0, 0, 0]))
    return pytest.approx({name: loss.item() for name, loss in expected.items()}, rel=1e-4)


def assert_equal_outputs(folder, weights, names):
    assert our_losses(folder, names, [{"captions": [text]} for text in TEXTS]) == caption_losses(
        weights, names
    )
    model, authors = stock(folder), Authors(weights)
    images = authors.see(PIXELS)
    if "lm" in names:
        found, expected = model(PIXELS, starting(DEC)).logits, authors.logits(starting(DEC), images)
    else:
        found, expected = model(starting(ENC), PIXELS).itm_score, authors.match_logits(starting(ENC), images)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("width", [BASE, LARGE])
@pytest.mark.parametrize(
    ("kind", "names"),
    [("pre-training", ["lm", "itc", "itm"]), ("captioning", ["lm"]), ("retrieval", ["itc", "itm"])],
)
def test_our_losses_and_stock_outputs_equal_the_authors(convert, kind, names, width):
    weights = checkpoint(kind, width)

    assert_equal_outputs(convert({"model": weights}), weights, names)


def test_a_vqa_model_reads_questions_from_enc_and_scores_answers_as_the_authors_do(convert):
    authors = Authors(checkpoint("VQA"))
    logits = authors.logits(starting(DEC)[:, :-1], authors.read(starting(ENC), authors.see(PIXELS)))
    expected = F.cross_entropy(logits.mT, IDS[:, 1:], label_smoothing=0.1, reduction="sum") / 2

    folder = convert({"model": authors.weights})

    asked = [{"questions": [{"question": text, "answers": [text], "weights": [1.0]}]} for text in TEXTS]
    assert our_losses(folder, ["lm"], asked) == pytest.approx({"lm": expected.item()}, rel=1e-4)
    inputs = AutoProcessor.from_pretrained(folder)([Image.new("RGB", (9, 9))] * 2, TEXTS, return_tensors="pt")
    assert inputs["pixel_values"].shape == PIXELS.shape
    assert_close(inputs["input_ids"], starting(ENC))
    found = stock(folder)(**{**inputs, "pixel_values": PIXELS}, labels=starting(DEC)).loss
    assert_close(found, F.cross_entropy(logits.mT, IDS[:, 1:]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["caption with prompt", "two pairs", "weighted answers"])
def test_losses_equal_those_recorded_from_the_authors_code(convert, shared, name):
    [case] = [one for one in json.loads((shared / "reference/cases.json").read_text()) if one["name"] == name]
    source = shared / "reference" / case["checkpoint"]
    weights = load_file(source / "model.safetensors")
    for pattern, theirs in [
        (r"^vision_model\.embeddings\.class_embedding", "visual_encoder.cls_token"),
        (r"^vision_model\.embeddings\.position_embedding", "visual_encoder.pos_embed"),
        (r"^vision_model\.embeddings\.patch_embedding", "visual_encoder.patch_embed.proj"),
        (r"^vision_model\.post_layernorm", "visual_encoder.norm"),
        (r"^vision_model.*\.(\d)\.layer_norm", r"visual_encoder.blocks.\1.norm"),
        (r"^vision_model.*\.(\d)\.self_attn\.(qkv|proj)\w*", r"visual_encoder.blocks.\1.attn.\2"),
        (r"^vision_model.*\.(\d)\.mlp", r"visual_encoder.blocks.\1.mlp"),
    ]:
        weights = {re.sub(pattern, theirs, key): value for key, value in weights.items()}
    if "lm" in case["losses"]:
        weights[f"{HEAD}.decoder.weight"] = weights["text_decoder.bert.embeddings.word_embeddings.weight"]
        weights[f"{HEAD}.decoder.bias"] = weights[f"{HEAD}.bias"]
    else:
        weights["temp"] = torch.tensor(0.07)

    folder = convert({"model": weights}, f"--tokenizer={source}", "--vision_heads=2", "--text_heads=2")

    model = MultiLossBlip.from_pretrained(folder)
    model.set_losses({loss: LOSSES[loss]() for loss in case["losses"]})
    pixels = load_file(shared / "reference/images.safetensors")["pixel_values"]
    losses = model(**batch_of(case, AutoProcessor.from_pretrained(folder), pixels, grouped=False)).losses
    assert {loss: value.item() for loss, value in losses.items()} == pytest.approx(case["losses"], rel=1e-4)


def test_a_pre_training_file_stays_shared_and_trains_on_with_no_new_part(convert, tmp_path, capsys):
    folder = convert({"model": checkpoint("pre-training")})
    assert "Dropped: momentum copies, queues" in capsys.readouterr().out
    pairs = [{"image": Image.new("RGB", (9, 9), n), "captions": [text]} for n, text in enumerate(TEXTS)]

    model = MultiLossBlip.from_pretrained(folder)
    trainer = trainer_for(
        tmp_path / "run", pairs, start=(model, AutoProcessor.from_pretrained(folder)), max_steps=1
    )
    trainer.train()

    assert model.new_parts == set()
    assert model.losses["itc"].temperature().item() == pytest.approx(TEMPERATURE, rel=0.01)
    decoder = dict(model.text_decoder.bert.named_parameters())
    for name, weight in model.text_encoder.named_parameters():
        assert (weight is decoder[name]) == (".attention." not in name), name


@pytest.mark.parametrize(
    "name", ["text_encoder.encoder.layer.1.output.dense.weight", f"{HEAD}.decoder.weight"]
)
def test_weights_that_are_usually_tied_stay_apart_where_they_differ(convert, name):
    weights = checkpoint("pre-training")
    weights[name] = weights[name] + torch.randn_like(weights[name]) / 20

    assert_equal_outputs(convert({"model": weights}), weights, ["lm", "itc", "itm"])


@pytest.mark.parametrize("form", ["bare", "from DDP", "with its optimizer", "fp16"])
def test_every_way_of_saving_gives_the_same_outputs(convert, form):
    weights = {name: value.half().float() for name, value in checkpoint("captioning").items()}
    optimizer = torch.optim.AdamW([torch.zeros(2, requires_grad=True)]).state_dict()
    saved = {
        "from DDP": {"model": {f"module.{name}": value for name, value in weights.items()}},
        "with its optimizer": {
            "model": weights,
            "optimizer": optimizer,
            "config": {"vit": "base"},
            "epoch": 4,
        },
        "fp16": {name: value.half() for name, value in weights.items()},
    }.get(form, weights)

    assert_equal_outputs(convert(saved), weights, ["lm"])


def test_the_format_that_torch_cannot_read_safely_is_named(convert):
    with pytest.raises(SystemExit, match=r"before PyTorch 1\.6 .* save it again"):
        convert(checkpoint("captioning"), _use_new_zipfile_serialization=False)


@pytest.mark.parametrize(
    ("kind", "settings", "flags", "prompt"),
    [
        ("captioning", {}, [], "a picture of"),
        ("captioning", {"prompt": "it is "}, [], "it is"),
        ("captioning", {"prompt": "it is "}, ["--prompt="], ""),
        ("pre-training", {}, [], ""),
    ],
)
def test_captions_follow_the_prompt_of_training(convert, kind, settings, flags, prompt):
    predictor = Predictor.from_pretrained(convert({"model": checkpoint(kind), "config": settings}, *flags))

    images = [Image.new("RGB", (9, 9))]
    found = predictor.caption(images, max_new_tokens=3)
    assert found == predictor.caption(images, prompt=prompt, max_new_tokens=3)
    assert found != predictor.caption(images, prompt="red", max_new_tokens=3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cls_head.0.weight", torch.zeros(2, 2)),
        ("visual_encoder.blocks.1.adapter.weight", torch.zeros(2, 2)),
        ("text_encoder.encoder.layer.1.output.dense.bias", torch.zeros(3)),
        ("visual_encoder.pos_embed", torch.zeros(1, 7, BASE)),
        ("visual_encoder.pos_embed", torch.zeros(5)),
        ("temp", torch.tensor(float("nan"))),
        ("temp", None),
        ("itm_head.bias", None),
        ("vision_proj.weight", None),
        ("visual_encoder.blocks.2.attn.proj.bias", None),
        ("text_decoder.bert.encoder.layer.0.output.dense.bias", None),
    ],
)
def test_a_weight_that_is_unknown_misshapen_or_missing_is_named(refusal, name, value):
    weights = checkpoint("pre-training") | {name: value}

    assert name in refusal({"model": {key: one for key, one in weights.items() if one is not None}})


def test_a_file_with_python_objects_is_not_unpickled(refusal):
    assert "argparse.Namespace" in refusal({"model": checkpoint("captioning"), "args": argparse.Namespace()})


def test_what_is_no_checkpoint_is_refused(refusal, tmp_path):
    assert "There is no file" in refusal(None)
    assert "no named weights" in refusal(torch.zeros(2))
    assert '"state_dict" is no tensor' in refusal({"state_dict": checkpoint("captioning")})
    file = tmp_path / "blip.pth"
    for content in (file.read_bytes()[:5000], b"<html>Not found</html>", b""):
        file.write_bytes(content)
        assert "damaged" in refusal(None)


def test_options_that_do_not_fit_the_file_are_refused(refusal, tmp_path):
    assert "--text_heads" in refusal(checkpoint("retrieval"), "--text_heads=3")
    assert "--vision_heads" in refusal(checkpoint("retrieval", width=96))
    assert "--prompt" in refusal(checkpoint("retrieval"), "--prompt=a")
    assert "base vision tower" in refusal(checkpoint("VQA", LARGE))
    BertTokenizer().save_pretrained(tmp_path / "bert")
    assert "--tokenizer" in refusal(checkpoint("retrieval"))


def test_an_empty_folder_is_filled_and_a_model_is_never_overwritten(convert, tmp_path):
    (tmp_path / "out").mkdir()
    folder = convert(checkpoint("captioning"))
    before = {path: path.read_bytes() for path in folder.iterdir()}

    with pytest.raises(SystemExit, match="already in use"):
        convert(checkpoint("retrieval"))

    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert_equal_outputs(folder, checkpoint("captioning"), ["lm"])


def test_a_full_disk_leaves_no_folder(refusal, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(BlipProcessor, "save_pretrained", fail)

    assert "No space left" in refusal(checkpoint("captioning"))
