import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_multiloss import ContrastiveLoss, ImageTextCollator, InputError, LanguageModelingLoss, MultiLossBlip
from tests.tiny import records, shaken, three_losses, tiny

STOCK_CLASSES = CAPTIONER, RETRIEVER, ANSWERER = (
    "BlipForConditionalGeneration",
    "BlipForImageTextRetrieval",
    "BlipForQuestionAnswering",
)


def stock_checkpoint(stock_class, folder):
    model, processor = tiny()
    config = transformers.BlipConfig(**{k: v for k, v in model.config.to_dict().items() if k != "multiloss"})
    config.vision_config.initializer_range = 0.1
    stock = getattr(transformers, stock_class)(config)
    stock.save_pretrained(folder)
    return stock.eval(), processor


def sharing(model):
    names = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(weight, set()).add(name)
    return {frozenset(group) for group in names.values()}


@pytest.mark.parametrize("stock_class", STOCK_CLASSES)
def test_a_stock_checkpoint_comes_back_unchanged(stock_class, tmp_path):
    stock_checkpoint(stock_class, tmp_path / "stock")
    MultiLossBlip.from_pretrained(tmp_path / "stock").save_pretrained(tmp_path / "ours")

    saved = [load_file(tmp_path / side / "model.safetensors") for side in ("stock", "ours")]
    torch.testing.assert_close(*saved, rtol=0, atol=0)
    assert json.loads((tmp_path / "ours/config.json").read_text())["architectures"] == [stock_class]


@pytest.mark.parametrize("stock_class", STOCK_CLASSES)
def test_training_can_go_on_from_a_result_that_stock_opens_too(stock_class, tmp_path):
    _, processor = stock_checkpoint(stock_class, tmp_path / "start")
    model = MultiLossBlip.from_pretrained(tmp_path / "start")
    model.set_losses(three_losses(), task="caption")
    shaken(model).save_pretrained(tmp_path / "result")

    again = MultiLossBlip.from_pretrained(tmp_path / "result")
    again.set_losses(three_losses())

    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert sharing(again) == sharing(model)
    assert again.new_parts == set()
    stock, report = transformers.BlipForConditionalGeneration.from_pretrained(
        tmp_path / "result", output_loading_info=True
    )
    assert not report["missing_keys"]
    pixels = ImageTextCollator(processor)(records(3))["pixel_values"]
    assert torch.equal(stock.generate(pixels, max_new_tokens=8), again.generate(pixels, max_new_tokens=8))


@pytest.mark.parametrize(("stock_class", "shares"), [(CAPTIONER, True), (RETRIEVER, True), (ANSWERER, False)])
def test_a_built_text_tower_shares_all_but_self_attention(stock_class, shares, tmp_path):
    stock_checkpoint(stock_class, tmp_path)
    model = MultiLossBlip.from_pretrained(tmp_path)
    model.set_losses(three_losses())
    for name, weight in model.text_encoder.named_parameters():
        other = model.text_decoder.bert.get_parameter(name)
        assert (weight is other) == (shares and ".attention." not in name)
        assert torch.equal(weight, other) or not shares


def test_heads_and_temperature_survive_a_run_that_does_not_use_them(tmp_path):
    model, _ = tiny()
    model.set_losses(three_losses())
    shaken(model).save_pretrained(tmp_path / "first")
    between = MultiLossBlip.from_pretrained(tmp_path / "first")
    between.set_losses({"lm": LanguageModelingLoss(), "itc": ContrastiveLoss(0)})
    between.save_pretrained(tmp_path / "second")

    last = MultiLossBlip.from_pretrained(tmp_path / "second")
    last.set_losses(three_losses())
    torch.testing.assert_close(last.state_dict(), model.state_dict(), rtol=0, atol=0)
    last.set_losses({"itc": ContrastiveLoss(temperature=0.3)})
    assert last.losses["itc"].temperature().item() == pytest.approx(0.3)


def test_a_result_that_stock_saved_again_still_opens(tmp_path):
    model, _ = tiny()
    model.set_losses(three_losses())
    model.save_pretrained(tmp_path / "ours")
    stock = transformers.BlipForConditionalGeneration.from_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")

    again = MultiLossBlip.from_pretrained(tmp_path / "stock")

    torch.testing.assert_close(again.state_dict(), stock.state_dict(), rtol=0, atol=0)
    again.set_losses(three_losses())
    assert again.new_parts == {"text_encoder", "vision_proj", "text_proj", "itm_head"}


def test_half_precision_checkpoints_open_in_fp32(tmp_path):
    tiny()[0].half().save_pretrained(tmp_path)
    assert {weight.dtype for weight in MultiLossBlip.from_pretrained(tmp_path).parameters()} == {
        torch.float32
    }


@pytest.mark.parametrize("size", [16, 40])
def test_a_new_image_size_interpolates_as_stock_does_and_is_saved(size, tmp_path):
    stock, processor = stock_checkpoint(CAPTIONER, tmp_path / "start")
    model = MultiLossBlip.from_pretrained(tmp_path / "start")
    model.set_image_size(size, processor)
    model.save_pretrained(tmp_path / "resized")
    processor.save_pretrained(tmp_path / "resized")

    saved_processor = transformers.AutoProcessor.from_pretrained(tmp_path / "resized")
    pixels = saved_processor(images=records(1)[0]["image"], return_tensors="pt")["pixel_values"]
    resized = transformers.BlipForConditionalGeneration.from_pretrained(tmp_path / "resized")

    assert pixels.shape[2:] == (size, size)
    expected = stock.vision_model(pixels, interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(resized.vision_model(pixels).last_hidden_state, expected)
    torch.testing.assert_close(
        MultiLossBlip.from_pretrained(tmp_path / "start").vision_model(pixels), expected
    )


def test_a_damaged_checkpoint_is_refused(tmp_path):
    tiny()[0].save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(file).items() if "post_layernorm" not in name}
    save_file(weights, file)
    with pytest.raises(InputError, match="lacks 2 weights"):
        MultiLossBlip.from_pretrained(tmp_path)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match="Cannot open the weights"):
        MultiLossBlip.from_pretrained(tmp_path)
    file.unlink()
    with pytest.raises(InputError, match="Cannot open the weights"):
        MultiLossBlip.from_pretrained(tmp_path)
