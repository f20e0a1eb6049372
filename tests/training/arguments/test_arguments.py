import pytest

from hf_multiloss import InputError, MultiLossArguments
from hf_multiloss.experiment.flags import parse_flags
from hf_multiloss.training.hardware.device import choose_precision
from tests.tiny import trainer_for


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fp16", "no effect on a CPU"),
        ("--fp16 --bf16", "not both"),
        ("--bf16_full_eval", "does not apply"),
        ("--auto_find_batch_size", "does not apply"),
        ("--train_sampling_strategy sequential", "does not apply"),
        ("--fsdp", "use DeepSpeed"),
        ("--lora_r 4", "no effect without --use_peft"),
        ("--max_texts_per_image 0", "positive number"),
        ("--deepspeed nowhere.json", 'no file "nowhere.json"'),
        ('--gradient_checkpointing_kwargs {"use_reentrant":true}', "would lose the gradient"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        parse_flags(["--use_cpu", *flags.split()])


@pytest.mark.parametrize("name", ["bf16", "gradient_checkpointing", "activation_checkpointing", "use_peft"])
def test_a_switch_needs_no_value(name):
    assert getattr(parse_flags(["--use_cpu", f"--{name}"])[1], name) is True


def test_flags_overrule_the_launchers_precision():
    assert choose_precision(None, None, "bf16", use_cpu=True) == "bf16"
    assert choose_precision(False, None, "fp16", use_cpu=True) == "no"
    assert MultiLossArguments(use_cpu=True).precision == "no"


@pytest.mark.parametrize(
    ("given", "rates"),
    [
        ({}, (1e-4, 1e-5)),
        ({"use_peft": True}, (5e-4, 5e-4)),
        ({"learning_rate": 0.3}, (0.3, 0.3)),
        ({"vision_learning_rate": 0.0}, (1e-4, 0.0)),
    ],
)
def test_the_vision_tower_has_a_lower_rate_unless_one_is_given(tmp_path, given, rates):
    args = trainer_for(tmp_path, **given).args
    assert (args.learning_rate, args.vision_learning_rate) == rates
