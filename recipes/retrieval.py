"""Fine-tune BLIP for image-text retrieval with the contrastive and matching losses.

accelerate launch recipes/retrieval.py                            # the offline demo
accelerate launch recipes/retrieval.py --dataset_name my-photos/  # your own images
"""

from hf_multiloss import MultiLossTrainer
from hf_multiloss.common.errors import exit_on_input_error
from hf_multiloss.experiment.data import load_splits
from hf_multiloss.experiment.demo.settings import DEMO_TRAINING
from hf_multiloss.experiment.flags import parse_flags
from hf_multiloss.experiment.models import load_blip
from hf_multiloss.experiment.results import report_results, say_what_comes_next
from hf_multiloss.training.plan.losses import choose_losses

DEFAULT_MODEL = "Salesforce/blip-itm-base-coco"
DEMO_DEFAULTS = DEMO_TRAINING | {"num_train_epochs": 4, "head_warmup_steps": 0}


@exit_on_input_error()
def main(arguments: list[str] | None = None) -> None:
    recipe, args = parse_flags(DEMO_DEFAULTS, arguments)
    losses = choose_losses("retrieval", args)
    data = load_splits(recipe, args, DEFAULT_MODEL)
    model, processor = load_blip(recipe, args, DEFAULT_MODEL)
    trainer = MultiLossTrainer(
        model=model,
        processing_class=processor,
        losses=losses,
        task="retrieval",
        args=args,
        train_dataset=data["train"],
        eval_dataset=data["validation"],
    )

    before = trainer.predict(data["validation"], metric_key_prefix="before")
    training = trainer.train()
    trainer.save_model(push=False)

    report_results(trainer, data, before, training)
    if args.push_to_hub:  # last, so that the card has the scores
        trainer.push_to_hub(dataset=recipe.dataset_name)
    say_what_comes_next(trainer, is_demo=recipe.dataset_name is None)


if __name__ == "__main__":
    main()
