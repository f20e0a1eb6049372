import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from datasets import ClassLabel, Dataset
from peft import PeftModel

from hf_multiloss import (
    ClassificationLoss,
    ContrastiveLoss,
    DualEncoder,
    ImageTextCollator,
    InputError,
    LanguageModelingLoss,
    MatchingLoss,
    Predictor,
)
from hf_multiloss.cli import main
from tests.tiny import labelled, records, shaken, tiny, tiny_dual, trainer_for

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = tf.ViTConfig(image_size=32, patch_size=8, **SMALL)
COLOURS = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
SQUARE = tf.ViTImageProcessorPil(size={"height": 32, "width": 32}, **COLOURS)
# As the Hub has them: the model that is saved, its image processor, and how to read one vector from it.
VISION = {
    "resnet": (
        lambda: tf.ResNetForImageClassification(
            tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 24], depths=[1, 1])
        ),
        tf.ConvNextImageProcessorPil(size={"shortest_edge": 32}, **COLOURS),
        lambda output: output.pooler_output.flatten(1),
    ),
    "vit": (lambda: tf.ViTModel(VIT), SQUARE, lambda output: output.pooler_output),
    "vit with no pooler": (lambda: tf.ViTForImageClassification(VIT), SQUARE, lambda output: output[0][:, 0]),
}
TEXT = {
    "bert": lambda: tf.BertForMaskedLM(tf.BertConfig(vocab_size=40, **SMALL)),
    "roberta": lambda: tf.RobertaModel(tf.RobertaConfig(vocab_size=40, pad_token_id=0, **SMALL)),
    "gpt2": lambda: tf.GPT2Model(tf.GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2)),
}
PAIRS = list(zip(VISION, TEXT, strict=True))


def from_disk(folder, vision, text):
    torch.manual_seed(0)
    make, images, _ = VISION[vision]
    for name, parts in {
        "vision": (shaken(make()), images),
        "text": (TEXT[text](), tiny()[1].tokenizer),
    }.items():
        for part in parts:
            part.save_pretrained(folder / name)
    names = folder / "vision", folder / "text"
    return DualEncoder.from_backbones(*names, projection_dim=8), DualEncoder.processor_for(*names)


@pytest.mark.parametrize(("vision", "text"), PAIRS)
@torch.no_grad()
def test_the_losses_are_those_of_the_backbones_own_outputs(tmp_path, vision, text):
    model, processor = from_disk(tmp_path, vision, text)
    data = [one | {"captions": ["red " * (n + 1)], "image_id": n} for n, one in enumerate(labelled(5))]
    trainer_for(tmp_path / "out", data, losses="dual_encoder", start=(model, processor))

    shaken(model.classifier, 0.5)

    output = model.train()(**ImageTextCollator(processor)(data))

    _, images, pool = VISION[vision]
    towers = [tf.AutoModel.from_pretrained(tmp_path / name) for name in ("vision", "text")]
    pooled = pool(towers[0](**images([one["image"] for one in data], return_tensors="pt")))
    ids = [processor.tokenizer(one["captions"], return_tensors="pt")["input_ids"] for one in data]
    texts = torch.cat([towers[1](row).last_hidden_state.mean(1) for row in ids])
    cosines = F.normalize(model.vision_proj(pooled)) @ F.normalize(model.text_proj(texts)).T
    contrastive = F.cross_entropy(cosines / 0.1, torch.arange(5))
    classification = F.cross_entropy(
        model.classifier(F.layer_norm(pooled, pooled.shape[1:])), torch.tensor([0, 1, 2, 0, 1])
    )
    torch.testing.assert_close(output.losses, {"contrastive": contrastive, "classification": classification})
    torch.testing.assert_close(output.loss, (contrastive + classification) / 2)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("vision", "text"), PAIRS)
def test_a_run_resumes_and_its_result_predicts_as_it_evaluated(tmp_path, vision, text, lora):
    def train(name, resume=None):
        model, processor = from_disk(tmp_path, vision, text)
        model.set_image_size(48, processor)
        options = {"max_steps": 4, "save_steps": 2, "save_strategy": "steps", "learning_rate": 1e-2}
        options |= {"use_peft": lora, "freeze_batch_norm": False, "activation_checkpointing": True}
        trainer = trainer_for(
            tmp_path / name, labelled(9), None, "dual_encoder", (model, processor), **options
        )
        trainer.train(resume)
        trainer.save_model()
        return trainer

    trainer = train("out")
    resumed = train("resumed", str(tmp_path / "out/checkpoint-2"))
    predictor, data = Predictor.from_pretrained(tmp_path / "out"), labelled(6, seed=1)
    images, live = [one["image"] for one in data], Predictor(trainer.model, trainer.processing_class)

    torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    assert predictor.processor(images=images[0], return_tensors="pt")["pixel_values"].shape[2:] == (48, 48)
    torch.testing.assert_close(predictor.embed_images(images, batch_size=1), live.embed_images(images))
    torch.testing.assert_close(predictor.embed_texts("a"), live.embed_texts(["a", "in the top left"])[:1])
    output, labels = trainer.predict(data), [one.text for one in predictor.classify(images)]
    assert labels == output.predictions
    assert (
        output.metrics["test_accuracy"]
        == sum(one["label"] == found for one, found in zip(data, labels, strict=True)) / 6
    )
    assert not [file for file in (tmp_path / "out").glob("*.json") if str(tmp_path) in file.read_text()]


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({}, {"vision_model", "text_encoder"}),
        ({"freeze_text": True}, {"vision_model"}),
        ({"freeze_vision": True}, {"text_encoder"}),
        ({"freeze_vision": True, "freeze_text": True}, set()),
        ({"freeze_batch_norm": False}, {"vision_model", "text_encoder", "statistics"}),
    ],
)
def test_what_is_frozen_stays_as_it_is(tmp_path, options, changed):
    trainer = trainer_for(tmp_path, labelled(8), None, "dual_encoder", tiny_dual(), max_steps=3, **options)
    before = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    trainer.train()
    moved = [
        name for name, value in trainer.model.state_dict().items() if not torch.equal(value, before[name])
    ]
    parts = {"statistics" if "running" in name else name.partition(".")[0] for name in moved}
    assert parts == changed | {"vision_proj", "text_proj", "classifier"}


def test_classes_come_from_names_numbers_or_a_class_label_and_a_trained_head_is_kept(tmp_path, capsys):
    def start(data, model=None):
        return trainer_for(tmp_path / "out", data, None, "dual_encoder", model or tiny_dual())

    records(1)[0]["image"].save(path := str(tmp_path / "a.png"))
    numbered = [{"image": path, "captions": ["a"], "label": label} for label in (10, 2)]
    assert start(numbered).model.classes == [str(number) for number in range(11)]
    named = Dataset.from_list(numbered).cast_column("label", ClassLabel(names=list("lkjihgfedcba")))
    output = start(named).predict(named)
    assert output.label_ids == [["b"], ["j"]]

    start(labelled(6)).save_model()
    saved = Predictor.from_pretrained(tmp_path / "out")
    main(["predict", str(tmp_path / "out"), path])
    assert capsys.readouterr().out.endswith(f"{path}\t{saved.classify(path)[0].text}\n")
    head, again = saved.model.classifier, (saved.model, saved.processor)
    assert start(labelled(2), again).model.classifier is head
    other = start([one | {"label": one["label"].upper()} for one in labelled(2)], again).model
    assert (other.classes, other.classifier.out_features, other.new_parts) == (
        ["CAT", "DOG"],
        2,
        {"classifier"},
    )


def test_blip_takes_the_classification_loss_too(tmp_path):
    losses = {"classification": ClassificationLoss()}
    options = {"max_steps": 100, "learning_rate": 3e-3, "head_warmup_steps": 0, "augment": False}
    trainer = trainer_for(tmp_path, labelled(3), None, losses, task="retrieval", **options)
    trainer.train()
    trainer.save_model()
    found = Predictor.from_pretrained(tmp_path).classify([one["image"] for one in labelled(3)])
    assert [one.text for one in found] == ["cat", "dog", "owl"]


CLIP = {
    "vision_config": {"image_size": 32, "patch_size": 8, **SMALL},
    "text_config": {"vocab_size": 40, **SMALL},
}
T5 = tf.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
ODD_BACKBONES = {
    "both halves of CLIP": lambda: [tf.CLIPModel(tf.CLIPConfig(**CLIP))] * 2,
    "MAE and T5": lambda: [
        tf.ViTMAEModel(tf.ViTMAEConfig(image_size=32, patch_size=8, **SMALL)),
        tf.T5Model(T5),
    ],
    "objects with no pooler": lambda: [VISION["vit with no pooler"][0]().vit, TEXT["bert"]().bert],
}


@pytest.mark.parametrize("kind", ODD_BACKBONES)
def test_odd_backbones_open_again_with_the_same_embeddings(tmp_path, kind):
    backbones = ODD_BACKBONES[kind]()
    if "objects" not in kind:
        for number, backbone in enumerate(backbones):
            backbone.save_pretrained(tmp_path / str(number))
        backbones = [tmp_path / "0", tmp_path / "1"]
    start = (
        DualEncoder.from_backbones(*backbones),
        tf.VisionTextDualEncoderProcessor(SQUARE, tiny()[1].tokenizer),
    )
    trainer = trainer_for(tmp_path / "out", labelled(4), None, "dual_encoder", start, max_steps=2)
    trainer.train()
    trainer.save_model()

    images = [one["image"] for one in labelled(3)]
    found, expected = (
        one.match(images, "a red bar")
        for one in (Predictor.from_pretrained(tmp_path / "out"), Predictor(*start))
    )
    assert [one.score for one in found] == pytest.approx([one.score for one in expected], abs=1e-5)


def test_an_adapter_opens_on_backbones_that_were_given_the_same_heads(tmp_path):
    trainer = trainer_for(
        tmp_path, labelled(6), None, "dual_encoder", tiny_dual(), use_peft=True, max_steps=3
    )
    trainer.train()
    trainer.save_model()
    base, processor = tiny_dual()
    base.set_classes(["cat", "dog", "owl"])
    base.set_losses({"contrastive": ContrastiveLoss(), "classification": ClassificationLoss()})

    adapted, images = (
        PeftModel.from_pretrained(base, tmp_path / "adapter"),
        [one["image"] for one in labelled(3)],
    )

    expected = Predictor.from_pretrained(tmp_path).embed_images(images)
    torch.testing.assert_close(Predictor(adapted, processor).embed_images(images), expected)


def test_numbered_labels_do_not_take_the_names_of_an_earlier_run(tmp_path):
    start = tiny_dual()
    trainer_for(tmp_path, labelled(3), None, "dual_encoder", start)
    numbered = [one | {"label": number} for number, one in enumerate(records(2))]
    assert trainer_for(tmp_path, numbered, None, "dual_encoder", start).model.classes == ["0", "1"]


def test_only_trained_heads_are_scored(tmp_path):
    trainer = trainer_for(
        tmp_path, labelled(3), None, "dual_encoder", tiny_dual(), loss_weights="classification=1"
    )
    metrics = trainer.evaluate(labelled(3))
    assert ("eval_accuracy" in metrics, "eval_mean_recall" in metrics) == (True, False)


def test_mistakes_are_named(tmp_path):
    from_disk(tmp_path, "resnet", "bert")
    model, vision, text = tiny_dual()[0], tmp_path / "vision", tmp_path / "text"

    def train_on(data, **options):
        return lambda: trainer_for(tmp_path / "out", data, None, "dual_encoder", tiny_dual(), **options)

    mistakes = [
        ("no ITM or LM", lambda: model.set_losses({"itm": MatchingLoss()})),
        ("no ITM or LM", lambda: model.set_losses({"lm": LanguageModelingLoss()})),
        ("no ITM or LM", train_on(labelled(3), loss_weights="contrastive=1,itm=1")),
        ("set_classes", lambda: model.set_losses({"labels": ClassificationLoss()})),
        ("--labels_file", train_on([*labelled(3), *records(1)])),
        ("two or more", train_on(labelled(1))),
        ("cannot be the image backbone", lambda: DualEncoder.from_backbones(text, text)),
        ("cannot be the text backbone", lambda: DualEncoder.from_backbones(vision, vision)),
        ("--vision_model_name_or_path", lambda: DualEncoder.from_pretrained(vision)),
    ]
    for message, mistake in mistakes:
        with pytest.raises(InputError, match=message):
            mistake()
