"""Fine-tune a BLIP captioner with the contrastive, matching and language-modelling losses.

accelerate launch recipes/caption.py                            # the offline demo
accelerate launch recipes/caption.py --dataset_name my-photos/  # your own images
"""

import shlex
from typing import Any

from hf_multiloss import MultiLossTrainer
from hf_multiloss.data.errors import exit_on_input_error
from hf_multiloss.training.command_line import parse_flags
from hf_multiloss.training.inputs import load_model, load_splits
from hf_multiloss.training.presets import choose_losses
from hf_multiloss.training.results import prediction_rows, save_results, summary

DEFAULT_MODEL = "Salesforce/blip-image-captioning-large"
# The demo's model is tiny and starts from nothing.
DEMO_DEFAULTS = {
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 32,
    "num_train_epochs": 5,
    "logging_steps": 100,
}


@exit_on_input_error()
def main(arguments: list[str] | None = None) -> None:
    recipe, args = parse_flags(DEMO_DEFAULTS, arguments)
    losses = choose_losses("caption", args)
    data = load_splits(recipe, args)
    model, processor = load_model(recipe, args, DEFAULT_MODEL)
    trainer = MultiLossTrainer(
        model=model,
        processing_class=processor,
        losses=losses,
        args=args,
        train_dataset=data["train"],
        eval_dataset=data["validation"],
    )

    before: Any = trainer.predict(data["validation"], metric_key_prefix="before")
    training = trainer.train()
    trainer.save_model()
    after = trainer.final_evaluation()

    metrics = {**before.metrics, **training.metrics, **after.metrics}
    rows = {"validation": prediction_rows(data["validation"], after, before)}
    if args.do_predict:
        test: Any = trainer.predict(data["test"])
        metrics |= test.metrics
        rows["test"] = prediction_rows(data["test"], test)
    save_results(trainer, metrics, rows)

    args.say(summary(metrics, rows["validation"]))
    if args.load_best_model_at_end:
        kept = f"{trainer.state.best_global_step} of {trainer.state.global_step}"
        args.say(f"\nKept step {kept}: the best by {args.metric_for_best_model}.")
    args.say(
        f"\nSaved. Caption new images with:\n  hf-multiloss predict {shlex.quote(args.output_dir)} IMAGES..."
    )
    if recipe.dataset_name is None:
        args.say("That was the demo. Fine-tune a pretrained BLIP on your own images with:")
        args.say("  accelerate launch recipes/caption.py --dataset_name my-photos/ --output_dir my-captioner")


if __name__ == "__main__":
    main()
