"""Train any image backbone and text backbone together, with the contrastive and classification losses.

accelerate launch recipes/dual_encoder.py                            # the offline demo
accelerate launch recipes/dual_encoder.py --dataset_name my-photos/  # your own images
"""

from hf_multiloss import (
    MultiLossTrainer,
    exit_on_input_error,
    load_model,
    load_splits,
    parse_flags,
    score_start,
    write_results,
)


@exit_on_input_error()
def main(arguments: list[str] | None = None) -> None:
    recipe, args = parse_flags(
        arguments, task="dual_encoder", demo={"num_train_epochs": 5, "head_warmup_steps": 0}
    )
    data = load_splits(recipe, args)  # checked, cut to the sample limits, with a validation split
    model, processor = load_model(recipe, args)
    trainer = MultiLossTrainer(
        model=model,
        processing_class=processor,
        losses="dual_encoder",  # or your own by name, which `parse_flags` also takes
        task="dual_encoder",
        args=args,
        train_dataset=data["train"],
        eval_dataset=data["validation"],
    )

    before = score_start(trainer, data)
    training = trainer.train(report=False)
    trainer.save_model(push=False)
    write_results(trainer, data, before, training)
    if args.push_to_hub:  # last, so that the card has the scores
        trainer.push_to_hub(save=False, dataset=recipe.dataset_name)


if __name__ == "__main__":
    main()
