import random

import pytest
import torch

from hf_multiloss import ConceptAlignmentLoss, ImageTextCollator, InputError, MultiLossBlip, Predictor
from hf_multiloss.experiment.demo import scenes
from tests.tiny import tiny, trainer_for


def coloured_scenes(count, seed):
    rng = random.Random(seed)
    drawn = (scenes.draw_scene(rng) for _ in range(count))
    return [
        {
            "image": image,
            "captions": [rng.choice(scenes.TEMPLATES).format(**facts)],
            "concepts": [facts["colour"]],
        }
        for image, facts in drawn
    ]


@pytest.mark.parametrize("given", ["names in the records", "vectors"])
def test_agreement_on_held_out_scenes_improves_and_the_features_keep_their_spread(tmp_path, given):
    torch.manual_seed(0)
    loss = ConceptAlignmentLoss(vectors=torch.randn(6, 10) if given == "vectors" else None)
    options = {
        "max_steps": 200,
        "per_device_train_batch_size": 24,
        "learning_rate": 1e-3,
        "head_warmup_steps": 0,
    }
    trainer = trainer_for(tmp_path, coloured_scenes(400, 0), None, {"concepts": loss}, **options)
    held_out, predictor = coloured_scenes(120, 1), Predictor(trainer.model, trainer.processing_class)

    def measure():
        """Agreement beyond that with another scene's text, which a collapse has too, and the spread."""
        images = predictor.embed_images([one["image"] for one in held_out])
        texts = predictor.embed_texts([one["captions"][0] for one in held_out])
        of_images, of_texts = (loss.log_probabilities(one).argmax(1) for one in (images, texts))
        same = (of_images[:, None] == of_texts).float()
        return (
            same.diagonal().mean() - same.mean(),
            torch.stack([images.var(0).sum(), texts.var(0).sum()]),
            of_images,
        )

    agreement_before, spread_before, _ = measure()
    trainer.train()
    agreement, spread, found = measure()

    assert agreement_before < 0.1
    assert agreement > 0.6
    assert (spread > spread_before.clamp(min=0.3)).all()
    if given != "vectors":
        hits = [[loss.concepts[at]] == one["concepts"] for at, one in zip(found, held_out, strict=True)]
        assert sum(hits) > 0.9 * len(hits)


def test_learned_concepts_come_back_only_under_the_same_names(tmp_path):
    model, _ = tiny()
    model.set_losses({"concepts": (first := ConceptAlignmentLoss(concepts=["red", "blue"]))})
    model.save_pretrained(tmp_path)
    for names, same in [(["red", "blue"], True), (["cat", "dog"], False)]:
        MultiLossBlip.from_pretrained(tmp_path).set_losses(
            {"concepts": (loss := ConceptAlignmentLoss(concepts=names))}
        )
        assert torch.equal(loss.learned, first.learned) == same


def test_a_record_without_concepts_adds_nothing_and_no_concepts_at_all_are_refused():
    model, processor = tiny()
    with pytest.raises(InputError, match="two or more concepts"):
        model.set_losses({"concepts": ConceptAlignmentLoss()})
    with pytest.raises(InputError, match="No record has any"):
        model.set_losses(
            {"concepts": ConceptAlignmentLoss(concepts=["Red", "Blue"])}, records=coloured_scenes(9, 0)
        )
    model.set_losses({"concepts": ConceptAlignmentLoss(concepts=list(scenes.COLOURS))})
    one, other = coloured_scenes(2, 0)
    del other["concepts"]
    alone, both = (model(**ImageTextCollator(processor)(step)).loss for step in ([one], [one, other]))
    torch.testing.assert_close(both, alone / 2)
