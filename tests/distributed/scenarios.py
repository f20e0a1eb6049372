"""Runs that the tests repeat in different set-ups. As a script, it runs those of a JSON file in turn."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from transformers import TrainerCallback

from hf_multiloss import (
    ConceptAlignmentLoss,
    ContrastiveLoss,
    Loss,
    MatchingLoss,
    SigmoidLoss,
    TrainingStopped,
)
from hf_multiloss.common.processes import wait_for_all
from tests.tiny import (
    Stream,
    described,
    labelled,
    questions,
    records,
    three_losses,
    tiny,
    tiny_dual,
    trainer_for,
)

STEP = 6  # of 14 records: the last step of an epoch has 2, so some process is left with nothing
TRAINING, VALIDATION = 14, 7


class UsersLoss(Loss):
    """Has parameters and a field of its own, and looks only at its own micro-batch."""

    def __init__(self, weight):
        super().__init__(weight)
        torch.manual_seed(1)
        self.mix = nn.Linear(16, 16)

    def forward(self, features):
        images = self.mix(features.image_embeds)[features.image_of_text]
        trust = images.new_tensor(features.field("trust"))[features.image_of_text]
        return features.mean(trust * (images - features.text_embeds).square().sum(-1))


class Overflow(Loss):
    """Zero, but its gradient is infinite in the last process's third step."""

    def start_step(self, model):
        self.run_state["steps"] = self.run_state.get("steps", torch.tensor(0)) + 1

    def forward(self, features):
        embeds = features.text_embeds.clone()
        if self.run_state["steps"] == 3 and int(os.environ.get("RANK", 0)) == features.step.processes - 1:
            embeds.register_hook(lambda gradient: gradient + torch.inf)
        return features.mean(0 * embeds.sum(-1))


DATA = {"caption": records, "retrieval": records, "vqa": questions, "dual_encoder": labelled}


def with_fields(data):
    return [
        one | {"trust": n % 3 / 2, "concepts": one["captions"][0].split()[:2]} for n, one in enumerate(data)
    ]


def losses_of(task):
    if task == "retrieval":  # a queue that is no multiple of anything, and a teacher that moves in five steps
        itc = ContrastiveLoss(momentum=0.7, queue_size=17, alpha=0.4, alpha_warmup_steps=3)
        return {"itc": itc, "itm": MatchingLoss(0.5), "sigmoid": SigmoidLoss(0.1)}
    return task if task == "dual_encoder" else three_losses()


def build(
    folder,
    processes=1,
    rounds=1,
    zero=0,
    users_loss=False,
    losses=None,
    dropout=0.0,
    task="caption",
    stream=False,
    width=32,
    true_texts=False,
    **options,
):
    if zero:
        sharding = (
            {"stage": 2, "offload_optimizer": {"device": "cpu"}} if zero == "offload" else {"stage": zero}
        )
        # Otherwise ZeRO-3 would leave weights this small whole.
        options["deepspeed"] = {"zero_optimization": sharding | {"stage3_param_persistence_threshold": 0}}
    if (
        options.get("use_peft") and task != "dual_encoder"
    ):  # few, since ZeRO-3 gathers each small matrix by itself
        options["lora_target_modules"] = ["query"] if options.get("freeze_vision") else ["qkv", "value"]
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)  # Accelerate leaves it set for the next trainer
    start = options.pop("start", None) or (
        tiny_dual() if task == "dual_encoder" else tiny(width=width, dropout=dropout)
    )
    extra = {"mine": UsersLoss(0.2), "concepts": ConceptAlignmentLoss(0.1)} if users_loss else {}
    losses = losses or (losses_of(task) | extra if extra else losses_of(task))
    batch = STEP // processes // rounds
    settings = {
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": rounds,
        "per_device_eval_batch_size": batch,
        "max_steps": 5,
        "ddp_backend": "gloo" if processes > 1 and not zero else None,
        "learning_rate": 1e-3,
        # At 1e-8, one weight whose gradient happens to be near 1e-9 turns rounding into most of the error.
        "adam_epsilon": 1e-6,
        "warmup_steps": 0,
        "head_warmup_steps": 2,
        "logging_steps": 1,
        "monitor_steps": 3,
        "save_strategy": "steps",
        "save_steps": 2,
        "save_total_limit": None,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
        **{"retrieval": {"rerank_top_k": 3}, "dual_encoder": {}}.get(task, {"max_new_tokens": 5}),
    }
    data = [options.pop("data", None) or DATA[task](TRAINING), DATA[task](VALIDATION, seed=1)]
    if true_texts:  # so that heads are solved for again, and held back as by default
        data = [described(4 * TRAINING), described(2 * VALIDATION, seed=1)]
        settings["head_warmup_steps"] = None
        settings["compared_texts_per_image"] = 1
    if users_loss:
        data = [with_fields(one) for one in data]
    if stream:
        data[0] = Stream(data[0])
    trainer = trainer_for(folder, *data, losses, start, task, **(settings | options))
    assert trainer.accelerator.num_processes == processes
    return trainer


def train(folder, resume=None, **scenario):
    trainer = build(folder, **scenario)
    others = DATA[scenario.get("task", "caption")](35, seed=2)
    before = trainer.predict(with_fields(others) if scenario.get("users_loss") else others)
    trainer.train(resume)
    trainer.save_model()
    after = trainer.predict(trainer.eval_dataset)
    engine = trainer.model_wrapped
    report(
        folder,
        world_size=torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1,
        zero=engine.zero_optimization_stage() if trainer.is_deepspeed_enabled else 0,
        offload=trainer.is_deepspeed_enabled and engine.zero_cpu_offload(),
        checkpointing=trainer.model.is_activation_checkpointing,
        before=[before.predictions, before.metrics],
        after=[after.predictions, after.metrics],
        logs=trainer.state.log_history,
        best=trainer.state.best_global_step,
    )


def train_and_resume(folder, **scenario):
    train(folder, **scenario)
    train(f"{folder}-resumed", resume=f"{folder}/checkpoint-2", **scenario)


def overflow(folder, **scenario):
    """fp16 is refused on a CPU, so this switches it on behind the arguments."""
    from hf_multiloss.training import arguments

    choose, arguments.choose_precision = arguments.choose_precision, lambda *_: "fp16"
    options = {"save_steps": 1, "eval_strategy": "no", "monitor_steps": 2}
    trainer = build(folder, losses=three_losses() | {"x": Overflow()}, **options, **scenario)
    arguments.choose_precision = choose
    if not trainer.is_deepspeed_enabled:
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**8)
        trainer.accelerator.native_amp = True
    types, scales = set(), []
    trainer.model.itm_head.register_forward_hook(lambda _, __, output: types.add(str(output.dtype)))

    class NoteScale(TrainerCallback):
        def on_train_begin(self, *_, optimizer, **__):
            if trainer.is_deepspeed_enabled:
                assert optimizer.optimizer.loss_scale == 2.0**10
                optimizer.optimizer.loss_scale = 2.0**8  # low enough that only the planted step overflows

        def on_step_end(self, *_, optimizer, **__):
            scaler = trainer.accelerator.scaler
            scales.append(scaler.get_scale() if scaler else optimizer.optimizer.loss_scale)

    trainer.add_callback(NoteScale)
    trainer.train()
    report(folder, types=sorted(types), scales=scales, logs=trainer.state.log_history)


def terminate(folder, **scenario):
    """Only the last process gets the signal, in the middle of the third step."""

    class Terminate(TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            if state.global_step == 2 and args.process_index == args.world_size - 1:
                os.kill(os.getpid(), signal.SIGTERM)

    trainer = build(folder, **scenario)
    trainer.add_callback(Terminate)
    try:
        trainer.train()
    except SystemExit as stop:
        wait_for_all()  # the first process holds the folder's lock until it has stopped, and again below
        code, saved = stop.code, sorted(path.name for path in Path(folder).iterdir())
        wait_for_all()
    train(folder, resume=folder, **scenario)
    report(folder, code=code, saved=saved)


def break_an_image(folder, **scenario):
    """The file is fine when the run starts, and cut short after the first step."""
    data, rank = records(TRAINING), os.environ.get("RANK", 0)
    Path(folder).mkdir(exist_ok=True)
    data[5]["image"].save(path := f"{folder}/{rank}.png")
    data[5] = data[5] | {"image": path, "image_id": "fragile"}

    class Break(TrainerCallback):
        def on_step_end(self, *_, **__):
            os.truncate(path, 60)

    trainer, error = build(folder, data=data, **scenario), None
    trainer.add_callback(Break)
    try:
        trainer.train()
    except TrainingStopped as stop:
        error = str(stop)
    saved = sorted(path.name for path in Path(folder).glob("checkpoint-*"))
    report(folder, error=error, step=trainer.state.global_step, saved=saved, logs=trainer.state.log_history)


def die_while_saving(folder, **scenario):
    save = torch.save

    def save_half_and_die(value, path):
        save(value, path)
        if "checkpoint-4" in str(path):
            os.truncate(path, Path(path).stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save_half_and_die
    train(folder, **scenario)


def report(folder, **facts):
    Path(folder, f"report-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        print("Running", job, flush=True)
        globals()[job.pop("run")](**job)
