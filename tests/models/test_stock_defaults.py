"""Checkpoints, tokenizers and processors as users bring them."""

import json

import pytest
import torch
from peft import AdaLoraConfig
from transformers import AutoProcessor, BertTokenizer, BlipForConditionalGeneration, BlipForQuestionAnswering
from transformers.image_utils import SizeDict

from hf_multiloss import InputError, MultiLossArguments, MultiLossBlip, MultiLossTrainer, Predictor
from hf_multiloss.experiment.demo.scenes import WORDS
from tests.tiny import labelled, records, shaken, tiny, tiny_dual, trainer_for

IMAGES = [one["image"] for one in records(3)]
LEARNING = {"loss_weights": "lm=1", "learning_rate": 1e-2, "max_steps": 30, "augment": False, "num_beams": 1}


def as_salesforce_saved_it(folder, version="4.26.0.dev0"):
    model, processor = tiny()
    for part in (shaken(model, 0.3), processor):
        part.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    del config["multiloss"]
    config["text_config"] |= {"num_beams": 1, "max_length": 20, "transformers_version": version}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink()


@pytest.mark.parametrize(
    ("name", "version", "prompt"),
    [
        ("copy", "4.26.0.dev0", "a picture of"),
        ("Salesforce/blip-image-captioning-base", "4.30.0", "a picture of"),  # a folder is found first
        ("someone/fine-tuned", "4.30.0", ""),
    ],
)
def test_salesforces_captioners_get_their_prompt_and_old_configs_three_beams(
    tmp_path, monkeypatch, name, version, prompt
):
    monkeypatch.chdir(tmp_path)
    as_salesforce_saved_it(tmp_path / name, version)
    predictor = Predictor.from_pretrained(name)

    assert predictor.caption(IMAGES) == predictor.caption(IMAGES, prompt=prompt, num_beams=3)
    assert predictor.caption(IMAGES) != predictor.caption(IMAGES, prompt=prompt, num_beams=1)
    trainer_for("out", start=(predictor.model, predictor.processor), prompt="", num_beams=1).save_model()
    again = Predictor.from_pretrained("out")
    assert again.caption(IMAGES) == again.caption(IMAGES, prompt="", num_beams=1)


def stock_texts(folder, images):
    stock, processor = (
        BlipForConditionalGeneration.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
    )
    ids = stock.generate(**processor(images, return_tensors="pt"), max_new_tokens=8)
    return processor.batch_decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("words", "resizes"), [(["zebra"], False), (["zebra"], True), (["zebra", "okapi", "tapir"], True)]
)
def test_added_words_are_learned_and_the_markers_keep_their_rows(tmp_path, words, resizes):
    model, processor = tiny()
    markers = model.get_input_embeddings().weight[-2:].clone()
    processor.tokenizer.add_tokens(words)
    ids = processor.tokenizer.convert_tokens_to_ids(words)
    if resizes:
        model.resize_token_embeddings(len(processor.tokenizer))
    data = [{"image": IMAGES[0], "captions": [" ".join(["red", *words])]}]

    trainer = trainer_for(tmp_path, data, start=(model, processor), **LEARNING)

    first = model.config.text_config.bos_token_id
    assert torch.equal(model.get_input_embeddings().weight[first : first + 2], markers)
    assert processor.tokenizer.convert_tokens_to_ids(words) == ids and max(ids) < first
    trainer.train()
    trainer.save_model()
    assert [Predictor.from_pretrained(tmp_path).caption(IMAGES[0])[0].text] == data[0]["captions"]
    assert stock_texts(tmp_path, IMAGES[:1]) == data[0]["captions"]


def test_words_can_be_added_to_a_vqa_result_whose_tokenizer_names_the_markers(tmp_path):
    trainer_for(tmp_path / "first", losses="vqa").save_model()
    model, processor = (kind.from_pretrained(tmp_path / "first") for kind in (MultiLossBlip, AutoProcessor))
    rows = model.get_input_embeddings().weight.clone()
    processor.tokenizer.add_tokens(["zebra"])
    model.resize_token_embeddings(len(processor.tokenizer))

    trainer_for(tmp_path / "second", losses="vqa", start=(model, processor)).save_model()

    stock = BlipForQuestionAnswering.from_pretrained(tmp_path / "second")
    assert stock.decoder_start_token_id == processor.tokenizer.convert_tokens_to_ids("[DEC]") == len(rows) - 2
    assert torch.equal(stock.text_decoder.get_input_embeddings().weight[: len(rows)], rows)


def test_a_dual_encoder_takes_added_words(tmp_path):
    model, processor = tiny_dual()
    processor.tokenizer.add_tokens(["zebra"])
    model.resize_token_embeddings(len(processor.tokenizer))
    data = [one | {"captions": ["a zebra"]} for one in labelled(3)]
    trainer_for(tmp_path, data, None, "dual_encoder", (model, processor)).save_model()
    assert Predictor.from_pretrained(tmp_path).embed_texts("zebra").isfinite().all()


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path):
    model, processor = tiny()
    processor.tokenizer.add_tokens(["zebra", "okapi", "tapir"])
    with pytest.raises(InputError, match="resize_token_embeddings"):
        trainer_for(tmp_path, records(2), start=(model, processor))


def test_captions_end_with_another_tokenizers_sep(tmp_path):
    model, processor = tiny()
    tokens = [*WORDS, "[SEP]", "[PAD]", "[UNK]", "[CLS]", "[MASK]"]
    processor.tokenizer = BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    # The word in the middle has the id that the config knows as [SEP].
    data = [{"image": IMAGES[0], "captions": [" ".join(WORDS[2:5])]}]
    trainer = trainer_for(tmp_path, data, start=(model, processor), **LEARNING)
    trainer.train()
    trainer.save_model()
    assert [Predictor.from_pretrained(tmp_path).caption(IMAGES[0])[0].text] == data[0]["captions"]
    assert stock_texts(tmp_path, IMAGES[:1]) == data[0]["captions"]


@pytest.mark.parametrize("lora", [False, True])
def test_a_size_set_on_the_processor_gives_a_model_that_stock_runs_rightly(tmp_path, lora):
    model, processor = tiny()
    processor.image_processor.size = SizeDict(height=16, width=16)
    options = {"max_steps": 1, "save_strategy": "steps", "use_peft": lora}
    trainer = trainer_for(tmp_path, records(2), start=(model, processor), **options)
    trainer.train()
    trainer.save_model()

    pixels = AutoProcessor.from_pretrained(tmp_path)(IMAGES, return_tensors="pt")["pixel_values"]
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        stock = BlipForConditionalGeneration.from_pretrained(folder).vision_model(pixels).last_hidden_state
        torch.testing.assert_close(stock, model.eval().vision_model(pixels), rtol=1e-4, atol=1e-5)


def test_a_size_that_stock_cannot_run_is_refused(tmp_path):
    model, processor = tiny()
    processor.image_processor.size = SizeDict(height=16, width=24)
    with pytest.raises(InputError, match="square images"):
        trainer_for(tmp_path, records(2), start=(model, processor), max_steps=1).train()


def test_adalora_is_refused(tmp_path):
    model, processor = tiny()
    args, config = MultiLossArguments(str(tmp_path), use_cpu=True), AdaLoraConfig(total_step=9)
    with pytest.raises(InputError, match="AdaLoRA"):
        MultiLossTrainer(model, args, None, records(2), None, processor, peft_config=config)
