"""All that is settled before the first step."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from hf_multiloss.common.errors import InputError
from hf_multiloss.evaluation.evaluators.base import Evaluator
from hf_multiloss.models.base import MultiLossModel
from hf_multiloss.reporting.scores import Judge
from hf_multiloss.tasks import Task
from hf_multiloss.training.arguments import MultiLossArguments
from hf_multiloss.training.checkpoints.resume import RunFacts
from hf_multiloss.training.hardware.model_handle import ModelHandle
from hf_multiloss.training.plan.cadence import Cadence, choose_cadence
from hf_multiloss.training.plan.memory import MicroBatches, fit_to_memory
from hf_multiloss.training.plan.optimizer import Rates, choose_rates, describe_own_optimizer
from hf_multiloss.training.plan.records import RunData
from hf_multiloss.training.step.broken_records import CarefulCollator
from hf_multiloss.training.step.loader import training_sampler
from hf_multiloss.training.validation.scoring import evaluators_for


@dataclass(frozen=True)
class RunPlan:
    """What the user gave, or else what suits the model, the data and the device.

    The fields of `rates`, `cadence` and `micro_batches` have the names of the arguments they settle.
    """

    task: Task
    rates: Rates
    cadence: Cadence
    micro_batches: MicroBatches
    compared_texts_per_image: int
    has_buffers: bool
    judge: Judge
    facts: RunFacts

    @classmethod
    def of(
        cls,
        model: ModelHandle,
        processor: Any,
        collator: Any,
        data: RunData,
        args: MultiLossArguments,
        options: Mapping[str, Any],
        compared_texts: int,
    ) -> Self:
        plain, records, is_streamed = model.plain, data.records, data.stream is not None
        metrics = [
            f"{set_name}_{name}" if set_name else name
            for set_name, one in data.evaluation.items()
            for name in _metrics(evaluators_for(plain, processor, one, args), args)
        ]
        # A stream has no epochs for evaluations to wait for.
        epoch = (
            0
            if records is None
            else 1
            if is_streamed
            else len(training_sampler(records, args).rounds_per_step())
        )
        cadence = choose_cadence(args, epoch, metrics[0] if metrics else None)
        name = cadence.metric_for_best_model
        if (
            name
            and metrics
            and epoch
            and not options.get("compute_metrics")
            and name.removeprefix("eval_") not in metrics
        ):
            known = ", ".join(metrics)
            raise InputError(f'--metric_for_best_model: no metric is called "{name}". Choose from {known}.')
        micro_batches, chosen = MicroBatches.asked(args), copy.copy(args)
        chosen.compared_texts_per_image = compared_texts
        if records is not None:
            careful = CarefulCollator.of(collator, plain, processor, records, trains=False)
            micro_batches = fit_to_memory(plain, records, careful, chosen)
        rates = choose_rates(model, args, options)
        vars(chosen).update(rates._asdict() | cadence._asdict())
        size = "a stream" if is_streamed else len(records or ())
        facts = RunFacts.of(
            model.trained, processor, chosen, size, data.named, describe_own_optimizer(options)
        )
        judge = _judge(plain, cadence, metrics)
        return cls(
            plain.task,
            rates,
            cadence,
            micro_batches,
            compared_texts,
            bool(list(plain.buffers())),
            judge,
            facts,
        )

    def applied_to(self, args: MultiLossArguments) -> MultiLossArguments:
        """A copy. The user's arguments stay as they are."""
        choices = self.rates._asdict() | self.cadence._asdict() | self.micro_batches._asdict()
        choices["compared_texts_per_image"] = self.compared_texts_per_image
        if self.has_buffers and args.ddp_broadcast_buffers is None:
            choices["ddp_broadcast_buffers"] = (
                False  # it would overwrite a loss's state with that of process 0
            )
        return args.settled(choices)


def _metrics(evaluators: list[Evaluator], args: MultiLossArguments) -> list[str]:
    """What an evaluation gives. The first one chooses the best model."""
    names = ["loss", *(f"loss_{name}" for name in evaluators[0].model.losses.active)]
    names += [] if args.prediction_loss_only else [name for one in evaluators for name in one.metric_names()]
    best = evaluators[0].best_metric()
    return sorted(names, key=lambda name: name != best)


def _judge(model: MultiLossModel, cadence: Cadence, metrics: list[str]) -> Judge:
    writing = [f"loss_{name}" for name, loss in model.losses.active.items() if "text_decoder" in loss.parts]
    name = (cadence.metric_for_best_model or next(iter(metrics), "loss")).removeprefix("eval_")
    greater = "loss" not in name if cadence.greater_is_better is None else cadence.greater_is_better
    return Judge(name, greater, writing[0] if writing and model.task.writes else "loss")
