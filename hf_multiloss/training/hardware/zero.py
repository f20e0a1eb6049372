"""DeepSpeed shards the weights, gradients and optimizer state. All else stays as it is without it.

Its own half-precision modes would round the stored weights, so it runs in fp32 around an autocast forward.
"""

import os
import socket
import warnings
from pathlib import Path
from typing import Any

from accelerate.utils import is_deepspeed_available, parse_flag_from_env
from transformers import TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from hf_multiloss.common.errors import InputError
from hf_multiloss.common.private_names import require_names
from hf_multiloss.training.hardware.device import FIRST_LOSS_SCALE, STEPS_TO_DOUBLE_THE_SCALE


def prepare_process(config: Any) -> None:
    if not is_deepspeed_available():
        raise InputError("DeepSpeed is not installed. Run pip install deepspeed.")
    if parse_flag_from_env("ACCELERATE_USE_CPU"):
        raise InputError("accelerate launch --cpu turns DeepSpeed off. Give the script --use_cpu instead.")
    if isinstance(config, str) and not config.startswith("{") and not Path(config).is_file():
        raise InputError(f'--deepspeed: there is no file "{config}".')
    # DeepSpeed needs a process group even for one process, and a plain launch describes none.
    if "LOCAL_RANK" not in os.environ:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        os.environ.update(address, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")


def take_precision(config: dict[str, Any]) -> str | None:
    """Turns DeepSpeed's own half precision off, and gives the one that the config asked for."""
    asked = [name for name in ("fp16", "bf16") if config.get(name, {}).get("enabled") is True]
    config.pop("torch_autocast", None)
    config.update(fp16={"enabled": False}, bf16={"enabled": False})
    return asked[0] if asked else None


def check_config(args: Any) -> None:
    """Refuses a config that contradicts the flags, and drops what the flags decide."""
    config = args.deepspeed_plugin.deepspeed_config
    if zero_stage(args) not in (1, 2, 3):
        raise InputError("The DeepSpeed config sets no ZeRO stage. Give 1, 2 or 3, or leave DeepSpeed out.")
    for name, value in _settings_from_flags(args).items():
        unset = 1 if name == "gradient_accumulation_steps" else None  # Accelerate puts 1 where there is none
        if config.get(name) not in (unset, "auto", value):
            raise InputError(
                f'The DeepSpeed config has "{name}": {config[name]}, but the flags give {value}. '
                'Set it to "auto".'
            )
    for name in ("optimizer", "scheduler"):  # theirs would lose the heads' learning rate
        if config.pop(name, None) and args.process_index == 0:
            warnings.warn(f'The DeepSpeed config\'s "{name}" is not used: the flags set it.', stacklevel=2)
    if hasattr(args, "hf_deepspeed_config"):
        args.hf_deepspeed_config.mismatches.clear()  # all settled above
    unset_hf_deepspeed_config()  # or `from_pretrained` would shard at once, before we build the parts


def complete_config(args: Any) -> None:
    config = args.deepspeed_plugin.deepspeed_config
    config.update(_settings_from_flags(args))
    # torch's fused AdamW runs on the CPU too, and needs no compiler.
    config.setdefault("zero_force_ds_cpu_optimizer", False)


def zero_stage(args: Any) -> int:
    plugin = args.deepspeed_plugin
    return plugin.get_value("zero_optimization.stage", 0) if plugin else 0


def take_up_changed_weights(args: Any, optimizer: Any) -> None:
    """ZeRO's optimizer has its own copy of the weights, which its next step would put back."""
    if zero_stage(args):
        optimizer.optimizer.refresh_fp32_params()


class AdjustEngine(TrainerCallback):
    """In fp16, gives the fp32 ZeRO optimizer the loss scaling of torch's `GradScaler`. Checkpoints hold it.

    DeepSpeed's `torch_autocast` mode is no substitute: it clips the gradient before unscaling it.
    """

    def on_train_begin(self, args: Any, *_: Any, model: Any = None, optimizer: Any = None, **__: Any) -> None:
        from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

        if zero_stage(args) == 3:
            require_names(next(model.parameters()), "ds_id")  # by which `gathered` tells a sharded weight
        sharded = optimizer.optimizer
        require_names(sharded, "dynamic_loss_scale", "loss_scaler")
        if args.precision == "fp16" and not sharded.dynamic_loss_scale:
            sharded.dynamic_loss_scale = True
            sharded.loss_scaler = DynamicLossScaler(
                init_scale=FIRST_LOSS_SCALE,
                scale_window=STEPS_TO_DOUBLE_THE_SCALE,
                min_scale=1,
                delayed_shift=1,
                consecutive_hysteresis=False,
                raise_error_at_min_scale=False,
            )


def _settings_from_flags(args: Any) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": args.per_device_train_batch_size,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "train_batch_size": args.records_per_step,
        "gradient_clipping": args.max_grad_norm,
    }
