import json

import pytest
import torch
from transformers import AutoProcessor, BlipConfig, BlipForConditionalGeneration, BlipForQuestionAnswering

from hf_multiloss import ImageTextCollator, InputError, MultiLossBlip, Predictor
from hf_multiloss.cli import main
from hf_multiloss.experiment.demo import scenes
from tests.tiny import questions, records, three_losses, tiny, trainer_for

DATA = questions(7)
IMAGES = [record["image"] for record in DATA for _ in record["questions"]]
ASKED = [question["question"] for record in DATA for question in record["questions"]]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Made from a captioner. Its answers vary with the question, and end at different lengths."""
    folder = tmp_path_factory.mktemp("model")
    trainer = trainer_for(folder, DATA, losses="vqa", loss_weights="lm=1", max_steps=90, learning_rate=3e-3)
    trainer.train()
    trainer.save_model()
    return folder


@pytest.fixture(scope="module")
def stock(saved):
    model, report = BlipForQuestionAnswering.from_pretrained(saved, output_loading_info=True)
    assert not report["missing_keys"]
    return model, AutoProcessor.from_pretrained(saved)


@torch.no_grad()
def stock_probability(stock, image, question, answer):
    model, processor = stock
    labels = processor(text=answer, return_tensors="pt")["input_ids"]
    labels[:, 0] = model.config.text_config.bos_token_id
    loss = model(**processor(image, question, return_tensors="pt"), labels=labels).loss
    return (-loss * (labels.shape[1] - 1)).exp().item()


@pytest.mark.parametrize("beams", [1, 3])
def test_answers_in_a_batch_are_those_that_plain_stock_use_gives_one_by_one(saved, stock, beams):
    model, processor = stock
    answers = Predictor.from_pretrained(saved).answer(IMAGES, ASKED, num_beams=beams)

    assert len({len(answer.text.split()) for answer in answers}) > 1
    for image, question, answer in zip(IMAGES, ASKED, answers, strict=True):
        inputs = processor(image, question, return_tensors="pt")
        assert inputs["input_ids"][0, 0] == model.config.text_config.bos_token_id + 1
        [ids] = model.generate(**inputs, num_beams=beams, max_new_tokens=12)
        assert answer.text == processor.decode(ids, skip_special_tokens=True)
        assert answer.score == pytest.approx(stock_probability(stock, image, question, answer.text), rel=1e-3)


def test_generate_on_a_padded_batch_gives_the_predictors_answers(saved, stock):
    predictor, processor = Predictor.from_pretrained(saved), stock[1]
    ids = predictor.model.generate(**processor(IMAGES, ASKED, padding=True, return_tensors="pt"))
    expected = [answer.text for answer in predictor.answer(IMAGES, ASKED, batch_size=1)]
    assert processor.batch_decode(ids, skip_special_tokens=True) == expected


@pytest.mark.parametrize("shortlist", [128, 12])
def test_ranking_picks_the_candidate_that_stock_finds_likeliest(saved, stock, monkeypatch, shortlist):
    monkeypatch.setattr("hf_multiloss.inference.answers.SHORTLIST", shortlist)
    candidates = [text for one in DATA[:4] for question in one["questions"] for text in question["answers"]]
    candidates += scenes.WORDS

    answers = Predictor.from_pretrained(saved).answer(IMAGES[:5], ASKED[:5], candidates)

    for image, question, answer in zip(IMAGES, ASKED, answers, strict=False):
        score, text = max((stock_probability(stock, image, question, one), one) for one in candidates)
        assert answer == (text, pytest.approx(score, rel=1e-3))


@pytest.mark.parametrize("candidates", [None, ["red", "a bar", "top left"]])
def test_evaluation_gives_the_predictors_answers(saved, tmp_path, candidates):
    predictor = Predictor.from_pretrained(saved)
    expected = [answer.text for answer in predictor.answer(IMAGES, ASKED, candidates)]
    start = predictor.model, predictor.processor

    output = trainer_for(tmp_path, losses="vqa", start=start, answer_candidates=candidates).predict(DATA)

    assert output.predictions == expected
    references = [question["answers"] for record in DATA for question in record["questions"]]
    hits = [answer in given for answer, given in zip(expected, references, strict=True)]
    assert output.metrics["test_vqa_accuracy"] == pytest.approx(sum(hits) / len(hits))


def test_an_image_is_encoded_once_for_all_its_questions(saved):
    predictor, encoded = Predictor.from_pretrained(saved), []
    predictor.model.vision_model.register_forward_hook(lambda _, __, states: encoded.append(len(states)))
    predictor.answer(IMAGES * 2, ASKED * 2)
    assert sum(encoded) == len({id(image) for image in IMAGES})


def test_itc_and_itm_see_the_question_with_its_best_answer_after_cls(saved, stock):
    model = MultiLossBlip.from_pretrained(saved)
    model.set_losses(three_losses())
    asked = [
        {"question": "a red", "answers": ["bar", "top", "top"]},
        {"question": "is there a", "answers": ["left", "circle"], "weights": [0.2, 0.5]},
    ]
    as_questions = [{"image": IMAGES[-n], "questions": [one]} for n, one in enumerate(asked)]
    as_captions = [
        {"image": IMAGES[-n], "captions": [one]} for n, one in enumerate(["a red top", "is there a circle"])
    ]

    found = model(**ImageTextCollator(stock[1])(as_questions)).losses
    expected = model(**ImageTextCollator(tiny()[1])(as_captions)).losses

    torch.testing.assert_close([found["itc"], found["itm"]], [expected["itc"], expected["itm"]])


def test_a_captioner_made_from_it_starts_texts_with_cls_again(saved, tmp_path):
    start = MultiLossBlip.from_pretrained(saved), AutoProcessor.from_pretrained(saved)
    trainer = trainer_for(tmp_path, records(4), losses=None, start=start)
    trainer.save_model()

    assert not BlipForConditionalGeneration.from_pretrained(tmp_path, output_loading_info=True)[1][
        "missing_keys"
    ]
    assert AutoProcessor.from_pretrained(tmp_path)(text="a")["input_ids"] == tiny()[1](text="a")["input_ids"]


def test_a_retriever_made_from_it_writes_no_captions(saved):
    predictor = Predictor.from_pretrained(saved)
    predictor.model.set_losses({"itc": three_losses()["itc"]}, "retrieval")
    with pytest.raises(InputError, match="cannot write captions"):
        predictor.caption(IMAGES[0])


def test_weights_may_be_counts_of_votes(stock):
    asked = {"question": "a", "answers": ["red", "blue"], "weights": [3, 7]}
    batch = ImageTextCollator(stock[1])([{"image": IMAGES[0], "questions": [asked]}])
    assert batch["answer_weights"].tolist() == pytest.approx([0.7, 0.3])


def test_the_command_asks_each_question_of_each_image(saved, tmp_path, capsys):
    paths = [str(tmp_path / f"{index}.png") for index in range(3)]
    for path, record in zip(paths, DATA, strict=False):
        record["image"].save(path)
    (tmp_path / "answers.txt").write_bytes("Red\r\n\r\ntop left\r\n".encode("utf-8-sig"))
    command = ["predict", str(saved), str(tmp_path), "--question", ASKED[0], "--question", ASKED[1]]
    predictor = Predictor.from_pretrained(saved)

    for flags, candidates in [([], None), ([f"--answers_file={tmp_path}/answers.txt"], ["Red", "top left"])]:
        main([*command, *flags, "--format=jsonl", "--batch_size=2"])
        rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert [(row["image"], row["question"], row["answer"]) for row in rows] == [
            (path, text, predictor.answer(path, text, candidates)[0].text)
            for path in paths
            for text in ASKED[:2]
        ]
    with pytest.raises(SystemExit, match="Give one with --question"):
        main(command[:3])


def test_mistakes_are_named(saved, tmp_path):
    predictor = Predictor.from_pretrained(saved)
    wide = BlipConfig(
        **tiny()[0].config.to_dict() | {"vision_config": tiny(width=64)[0].config.vision_config.to_dict()}
    )
    uneven = [{"image": IMAGES[0], "questions": [{"question": "a", "answers": ["b"], "weights": [1, 2]}]}]
    mistakes = {
        "3 images and 2 texts": lambda: predictor.answer(IMAGES[:3], ASKED[:2]),
        "takes at most 64": lambda: predictor.answer(IMAGES[0], "red " * 70),
        "as a list": lambda: predictor.answer(IMAGES[0], "a", candidates=[]),
        "cannot write captions": lambda: predictor.caption(IMAGES[0]),
        "cannot embed": lambda: predictor.embed_texts("a"),
        "has captions, but no questions": lambda: trainer_for(tmp_path, records(2), losses="vqa"),
        "has questions, but no captions": lambda: trainer_for(tmp_path, DATA),
        "for 1 answers": lambda: trainer_for(tmp_path, uneven, losses="vqa"),
        "--prompt has no effect on vqa": lambda: trainer_for(tmp_path, DATA, losses="vqa", prompt="a"),
        "Start from Salesforce/blip-vqa-base": lambda: MultiLossBlip(wide).set_losses(three_losses(), "vqa"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(InputError, match=message):
            mistake()
