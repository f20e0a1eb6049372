import pytest
import torch
from transformers import BlipForConditionalGeneration

from hf_multiloss import ImageTextCollator, MultiLossBlip
from tests.tiny import records, tiny


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model, processor = tiny()
    with torch.no_grad():  # large weights, so that the image matters and captions end at different lengths
        for weight in model.parameters():
            weight += 0.3 * torch.randn_like(weight)
    model.save_pretrained(folder)
    pixels = ImageTextCollator(processor)(records(7))["pixel_values"]
    stock = BlipForConditionalGeneration.from_pretrained(folder)
    return MultiLossBlip.from_pretrained(folder), stock, processor, pixels


@pytest.mark.parametrize("prompt", ["", "there is a"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 30},
        {"max_new_tokens": 30, "num_beams": 3},
        {"max_new_tokens": 9, "num_beams": 4, "repetition_penalty": 1.5, "num_return_sequences": 2},
        {"max_new_tokens": 9, "num_beams": 2, "use_cache": False},
        {"max_new_tokens": 9, "do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_generate_gives_the_stock_tokens(pair, options, prompt):
    ours, stock, processor, pixels = pair
    tokens = []
    for model in (ours, stock):
        text = processor.tokenizer([prompt] * len(pixels), return_tensors="pt", return_token_type_ids=False)
        torch.manual_seed(0)
        tokens.append(model.generate(pixel_values=pixels, **(text if prompt else {}), **options).tolist())
    assert tokens[0] == tokens[1]
    assert len(set(map(tuple, tokens[0]))) > 1


def test_saved_generation_settings_are_used(tmp_path):
    model, processor = tiny()
    model.generation_config.update(min_new_tokens=3, max_new_tokens=3)
    model.save_pretrained(tmp_path)
    pixels = ImageTextCollator(processor)(records(2))["pixel_values"]
    assert MultiLossBlip.from_pretrained(tmp_path).generate(pixels).shape == (2, 4)
