import pytest
import torch
from transformers import BlipForImageTextRetrieval

from hf_multiloss import InputError, Predictor
from hf_multiloss.cli import main
from tests.tiny import records, shaken, trainer_for

TEXTS = ["red", "a blue bar in the top left", "there is a circle"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A retriever, with six images under `photos`."""
    folder = tmp_path_factory.mktemp("model")
    trainer = trainer_for(folder, losses="retrieval", temperature=0.2)
    shaken(trainer.model.itm_head, 1.0)
    trainer.save_model()
    (folder / "photos").mkdir()
    for index, record in enumerate(records(8)):
        if index % 4 != 3:
            record["image"].save(folder / f"photos/{index}.png")
    return folder


@pytest.fixture(scope="module")
def predictor(saved):
    return Predictor.from_pretrained(saved)


@pytest.fixture(scope="module")
def paths(saved):
    return sorted(map(str, saved.glob("photos/*")))


@pytest.fixture(scope="module")
@torch.no_grad()
def stock_scores(saved, predictor, paths):
    """(images, texts) cosines and match probabilities, computed one pair at a time."""
    stock, scores = BlipForImageTextRetrieval.from_pretrained(saved), []
    for path in paths:
        for text in TEXTS:
            inputs = predictor.processor(path, text, return_tensors="pt")
            cosine = stock(**inputs, use_itm_head=False).itm_score[0, 0]
            inputs["input_ids"][:, 0] = stock.config.text_config.bos_token_id + 1
            scores.append([cosine, stock(**inputs).itm_score.softmax(1)[0, 1]])
    return torch.tensor(scores).view(len(paths), len(TEXTS), 2).unbind(2)


def test_scores_in_a_batch_are_stock_blips_one_by_one(predictor, paths, stock_scores):
    cosines, probabilities = stock_scores
    matches = predictor.match(paths * 3, [text for text in TEXTS for _ in paths], batch_size=4)

    found = torch.tensor([[one.similarity, one.probability, one.score] for one in matches])
    expected = torch.stack([cosines, probabilities, probabilities]).mT.flatten(1).T
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(predictor.embed_images(paths, 4) @ predictor.embed_texts(TEXTS).T, cosines)
    assert predictor.embed_images([]).shape == predictor.embed_texts([]).shape == (0, 16)
    assert predictor.match(paths[0], []) == predictor.search([], "red", rerank=3) == []


def test_search_sorts_by_cosine_and_reranks_the_best(predictor, paths, stock_scores):
    cosines, probabilities = (scores[:, 1] for scores in stock_scores)
    best = cosines.argsort(descending=True)[:4]
    reranked = best[(probabilities.logit() + cosines)[best].argsort(descending=True)]

    assert best[:3].tolist() != reranked[:3].tolist()
    for order, rerank in ((best, 0), (reranked, 4)):
        hits = predictor.search(iter(paths), TEXTS[1], top_k=3, rerank=rerank)
        assert [hit.image for hit in hits] == [paths[index] for index in order[:3]]


def test_classes_given_as_text_get_the_softmax_at_the_trained_temperature(predictor, paths, stock_scores):
    scores, indices = (stock_scores[0] / 0.2).softmax(1).max(1)
    found = predictor.classify(paths, TEXTS)
    assert [one.text for one in found] == [TEXTS[index] for index in indices]
    assert [one.score for one in found] == pytest.approx(scores.tolist(), rel=1e-4)
    with pytest.raises(InputError, match="give the classes as texts"):
        predictor.classify(paths)


def test_the_command_searches_matches_and_classifies_a_folder(saved, predictor, paths, stock_scores, capsys):
    def run(*flags):
        main(["predict", str(saved), str(saved / "photos"), *flags])
        return [line.split("\t") for line in capsys.readouterr().out.splitlines()]

    cosines, probabilities = stock_scores
    best = cosines[:, 0].argsort(descending=True)[:2]
    assert run("--query=red", "--top_k=2") == [[paths[at], f"{cosines[at, 0]:.4f}"] for at in best]
    assert [float(row[2]) for row in run("--match=red")] == pytest.approx(
        probabilities[:, 0].tolist(), abs=1e-4
    )
    assert [row[1] for row in run("--classes", *TEXTS)] == [TEXTS[at] for at in cosines.argmax(1)]
    for flags, message in [([], "Give --query"), (["--match=a", "--top_k=2"], "--top_k has no effect")]:
        with pytest.raises(SystemExit, match=message):
            run(*flags)
