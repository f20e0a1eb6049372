import pytest
import torch
from safetensors.torch import load_file

from hf_multiloss import InputError, Predictor, mix
from hf_multiloss.cli import main
from tests.tiny import records, tiny, trainer_for


def test_a_mix_lies_between_the_two_keeps_added_tokens_and_refuses_to_search(tmp_path):
    start, trained, mixed = folders = [tmp_path / name for name in ("start", "trained", "mixed")]
    for part in tiny():
        part.save_pretrained(start)
    data = [one | {"captions": ["a red 狗"]} for one in records(4)]
    trainer = trainer_for(trained, data, max_steps=2, learning_rate=0.1, warmup_steps=0)
    trainer.train()
    trainer.save_model()

    main(["mix", *map(str, folders), "--share=0.3"])

    first, last, found = (load_file(one / "model.safetensors") for one in folders)
    assert any(len(last[name]) > len(value) for name, value in first.items())
    for name, value in first.items():
        expected = torch.cat([0.3 * value + 0.7 * last[name][: len(value)], last[name][len(value) :]])
        torch.testing.assert_close(found[name], expected)
    predictor = Predictor.from_pretrained(mixed)
    assert len(predictor.caption(data[0]["image"])) == 1
    with pytest.raises(InputError, match="cannot embed"):
        predictor.search([data[0]["image"]], "red")
    with pytest.raises(InputError, match="not empty"):
        mix(start, trained, trained)
