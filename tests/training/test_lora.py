import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import BlipForConditionalGeneration

from hf_multiloss import ImageTextCollator, InputError, MultiLossBlip, MultiLossTrainer
from hf_multiloss.training.arguments import MultiLossArguments
from tests.tiny import records, three_losses, tiny, trainer_for


@pytest.fixture
def base(tmp_path):
    model, processor = tiny()
    model.save_pretrained(tmp_path / "base")
    return MultiLossBlip.from_pretrained(tmp_path / "base"), processor


@pytest.mark.parametrize("targets", [None, ["all-linear"], ["qkv,value"]])
def test_the_adapter_and_the_merged_checkpoint_give_the_trained_models_output(tmp_path, base, targets):
    options = {"use_peft": True, "lora_target_modules": targets, "max_steps": 25, "learning_rate": 1e-2}
    trainer = trainer_for(tmp_path / "out", records(8), None, three_losses(), base, **options)
    batch = ImageTextCollator(base[1])(records(8))

    def captions(model):
        return model.generate(pixel_values=batch["pixel_values"], max_new_tokens=8, num_beams=2).tolist()

    def losses(model):
        torch.manual_seed(0)
        return model.eval()(**batch).losses

    untrained = captions(trainer.model)
    trainer.train()
    trainer.save_model()

    start, out = tmp_path / "base", tmp_path / "out"
    stock = BlipForConditionalGeneration.from_pretrained
    assert captions(trainer.model) != untrained
    assert captions(stock(out)) == captions(trainer.model)
    assert captions(PeftModel.from_pretrained(stock(start), out / "adapter")) == captions(trainer.model)
    merged, unmerged = MultiLossBlip.from_pretrained(out), MultiLossBlip.from_pretrained(start)
    for model in (merged, unmerged):
        model.set_losses(three_losses())
    for model in (merged, PeftModel.from_pretrained(unmerged, out / "adapter")):
        torch.testing.assert_close(losses(model), losses(trainer.model), rtol=1e-4, atol=1e-5)

    before, after = (load_file(folder / "model.safetensors") for folder in (start, out))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert {name.partition(".")[0] for name in changed} == {"vision_model", "text_decoder"}
    assert not [name for name in changed if "embeddings" in name or "cls" in name or "bias" in name]


def test_peft_config_trains_adapters_heads_and_temperature_only(tmp_path, base):
    model, processor = base
    args = MultiLossArguments(str(tmp_path), use_cpu=True, freeze_vision=True)
    trainer = MultiLossTrainer(model, args, processing_class=processor, peft_config=LoraConfig(r=2))

    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    in_full = {name.partition(".")[0] for name in trained if "lora_" not in name}
    assert in_full == {"vision_proj", "text_proj", "itm_head", "losses"}
    assert {name.partition(".")[0] for name in trained} - in_full == {"text_encoder", "text_decoder"}
    assert trainer.args.learning_rate == 5e-4


@pytest.mark.parametrize("target", ["q_proj", "decoder"])
def test_a_target_that_names_no_usable_layer_is_refused(tmp_path, target):
    with pytest.raises(InputError, match=f'target "{target}" names no layer'):
        trainer_for(tmp_path, use_peft=True, lora_target_modules=["query", target])


def test_a_model_saved_over_a_lora_run_takes_its_adapter_away(tmp_path):
    trainer_for(tmp_path, use_peft=True).save_model()
    trainer_for(tmp_path, overwrite_output_dir=True).save_model()
    assert not (tmp_path / "adapter").exists()
