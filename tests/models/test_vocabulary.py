import pytest
import torch
import transformers
from pycocoevalcap.cider.cider import Cider

from hf_multiloss import ImageTextCollator, MultiLossBlip, Predictor
from hf_multiloss.evaluation.metrics.caption import caption_scores
from hf_multiloss.evaluation.metrics.vqa import question_accuracy
from hf_multiloss.inference.spelling import decode
from tests.tiny import labelled, records, three_losses, tiny, tiny_dual, trainer_for

CHINESE = ["一只狗在草地上跑。", "两个穿t恤的孩子", "3只猫"]
LANGUAGES = {
    "Chinese": CHINESE,
    "Japanese": ["犬がボールで遊んでいる"],
    "Korean": ["강아지가 공원에서 뛴다"],
    "French": ["un garçon à côté de la forêt"],
    "Russian": ["чёрный кот и зайчик"],
    "Hindi": ["कुत्ता घास पर दौड़ रहा है"],
    "Thai": ["สุนัขวิ่งเล่น"],
}


def with_captions(captions):
    return [one | {"captions": [text]} for one, text in zip(records(len(captions)), captions, strict=True)]


@pytest.mark.parametrize("language", LANGUAGES)
def test_training_texts_come_back_from_the_saved_tokenizer_of_blip(shared, tmp_path, language):
    texts, start = LANGUAGES[language], shared / "reference/captioner"
    model, processor = MultiLossBlip.from_pretrained(start), transformers.AutoProcessor.from_pretrained(start)
    english = processor(text="two dogs run on the beach")["input_ids"]
    trainer_for(tmp_path, with_captions(texts), start=(model, processor)).save_model()

    saved = transformers.AutoProcessor.from_pretrained(tmp_path)

    ids = saved(text=texts, padding=True, return_tensors="pt")["input_ids"]
    assert decode(saved.tokenizer, ids) == texts
    assert torch.equal(ids, ImageTextCollator(processor)(with_captions(texts))["input_ids"])
    assert not {30522, 30523} & set(ids.flatten().tolist())
    assert saved(text="two dogs run on the beach")["input_ids"] == english


def test_english_with_an_odd_accent_changes_nothing(shared, tmp_path):
    start = shared / "reference/captioner"
    model, processor = MultiLossBlip.from_pretrained(start), transformers.AutoProcessor.from_pretrained(start)
    trainer_for(
        tmp_path, with_captions(["a café", *(f"{n} dogs" for n in range(30))]), start=(model, processor)
    )
    assert (model.config.text_config.vocab_size, processor.tokenizer.tokenize("café")) == (30524, ["cafe"])


@pytest.mark.parametrize("lora", [False, True])
def test_chinese_is_learned_and_stock_blip_gives_the_same_tokens(tmp_path, lora):
    data = with_captions(CHINESE)
    options = {"max_steps": 70, "learning_rate": 1e-2, "loss_weights": "lm=1", "augment": False}
    trainer = trainer_for(tmp_path, data, use_peft=lora, **options)
    trainer.train()
    trainer.save_model()

    predictor, images = Predictor.from_pretrained(tmp_path), [record["image"] for record in data]
    assert [caption.text for caption in predictor.caption(images)] == CHINESE
    stock, report = transformers.BlipForConditionalGeneration.from_pretrained(
        tmp_path, output_loading_info=True
    )
    ids = stock.generate(**predictor.processor(images, return_tensors="pt"), num_beams=3, max_new_tokens=12)
    assert not report["missing_keys"]
    assert [
        text.replace(" ", "") for text in predictor.processor.batch_decode(ids, skip_special_tokens=True)
    ] == CHINESE


def test_old_rows_and_the_sharing_stay_and_no_two_new_rows_are_alike(tmp_path):
    model, processor = tiny()
    old = model.get_input_embeddings().weight.detach().clone()
    trainer_for(tmp_path, with_captions(CHINESE), losses=three_losses(), start=(model, processor))

    rows, head = model.get_input_embeddings().weight, model.text_decoder.cls["predictions"]
    assert torch.equal(rows[: len(old)], old)
    assert len(rows[len(old) :].unique(dim=0)) == len(set("".join(CHINESE)))
    assert rows is head.decoder.weight is model.text_encoder.embeddings.word_embeddings.weight
    assert head.bias.shape == (len(rows),)


@pytest.mark.parametrize("task", ["vqa", "retrieval", "dual_encoder"])
def test_every_task_extends_its_vocabulary_once(tmp_path, task):
    data = [
        one | {"captions": CHINESE, "questions": [{"question": "这是什么", "answers": ["狗"]}]}
        for one in labelled(2)
    ]
    trainer = trainer_for(
        tmp_path, data, None, task, tiny_dual() if task == "dual_encoder" else None, max_steps=1
    )
    trainer.train()
    trainer.save_model()

    saved = Predictor.from_pretrained(tmp_path)
    again = trainer_for(tmp_path / "again", data, None, task, (saved.model, saved.processor))

    ids = again.data_collator(data)["input_ids"]
    assert saved.processor.tokenizer.unk_token_id not in ids
    assert torch.equal(ids, trainer.data_collator(data)["input_ids"])
    assert (trainer.model.new_tokens > 0, again.model.new_tokens) == (True, 0)


def test_known_characters_that_were_never_trained_start_anew(shared, tmp_path):
    start = shared / "reference/captioner"
    model, processor = MultiLossBlip.from_pretrained(start), transformers.AutoProcessor.from_pretrained(start)
    rows, ids = (
        model.get_input_embeddings().weight.data,
        processor.tokenizer.convert_tokens_to_ids(list("一上人a")),
    )
    rows += 0.01
    rows[ids[1:]] = 0.01  # on the mean; of these only 上 is both foreign and used
    before = rows[ids].clone()
    trainer_for(tmp_path, with_captions(["一只狗在a上"]), start=(model, processor))
    assert (model.get_input_embeddings().weight[ids] == before).all(1).tolist() == [True, False, True, True]


def test_extending_can_be_turned_off(tmp_path):
    assert trainer_for(tmp_path, with_captions(CHINESE), extend_vocabulary=False).model.new_tokens == 0


def test_chinese_is_scored_by_character_however_it_is_spaced():
    predictions = ["一只狗在跑。", "两个孩子\N{FULLWIDTH COMMA}在玩", "一只猫"]
    references = [["一只 黑狗 在 跑", "狗在跑步。"], ["两个小孩在玩。"], ["一只猫在睡觉"]]

    def spaced(text):
        return " ".join(character for character in text if character.isalpha())

    expected, _ = Cider().compute_score(
        {n: list(map(spaced, group)) for n, group in enumerate(references)},
        {n: [spaced(text)] for n, text in enumerate(predictions)},
    )
    assert expected > 1
    assert caption_scores(predictions, references)["cider"] == pytest.approx(expected, rel=1e-3)
    assert [question_accuracy(text, {"answers": ["黑 狗。"]}) for text in ("黑狗", "狗")] == [1, 0]
