"""What a short run from the large captioner gives: captions, search and matching, from one saved model.

python -m tests.benchmarks.heads flickr-retrieval DATA_FOLDER --seed 1

It trains as the recipes do, with a frozen vision tower at 224 px and without augmentation, but scores only
the saved model. Other flags go to the trainer, such as --loss_weights lm=1.
"""

import argparse
import json
import tempfile
from pathlib import Path

from transformers import AutoProcessor, HfArgumentParser

from hf_multiloss import MultiLossArguments, MultiLossBlip, MultiLossTrainer, load_image_text
from hf_multiloss.data.splits import sample
from hf_multiloss.evaluation.evaluators.caption import CaptionEvaluator
from hf_multiloss.evaluation.evaluators.matching import MatchingEvaluator
from hf_multiloss.evaluation.evaluators.retrieval import RetrievalEvaluator
from hf_multiloss.training.step.broken_records import BadRecords
from hf_multiloss.training.validation.scoring import run_evaluation

MODEL = "Salesforce/blip-image-captioning-large"
FLICKR, UCM = "flickr8k/Flickr8k.token.txt", "ucm-captions/dataset.json"
RUNS = {
    "flickr-retrieval": (FLICKR, "retrieval", ["--num_train_epochs=1", "--per_device_train_batch_size=16"]),
    "flickr-caption": (FLICKR, "caption", ["--max_steps=40"]),
    "ucm-caption": (UCM, "caption", []),
}
COMMON = ["--freeze_vision", "--augment=false", "--eval_strategy=no", "--save_strategy=no"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("data", type=Path)
    options, flags = parser.parse_known_args()
    file, task, own = RUNS[options.run]
    data = load_image_text(options.data / file)

    with tempfile.TemporaryDirectory() as folder:
        [args] = HfArgumentParser(MultiLossArguments).parse_args_into_dataclasses(
            [f"--output_dir={folder}", *COMMON, *own, *flags]
        )
        train = data["train"]
        if task == "caption":
            train = sample(train, 320, 1 if file == UCM else args.seed)
        model, processor = MultiLossBlip.from_pretrained(MODEL), AutoProcessor.from_pretrained(MODEL)
        model.set_image_size(224, processor)
        trainer = MultiLossTrainer(model, args, None, train, None, processor, task)
        print("seconds", trainer.train(report=False).metrics["train_runtime"], flush=True)
        if task == "retrieval":
            trainer._validator.choose_reranker(data["validation"], trainer.data_collator, None)
            print("reranker", model.contents.reranker, flush=True)
        trainer.save_model()
        saved = MultiLossBlip.from_pretrained(folder).to(model.device)

    def score(records, *kinds, **settings):
        evaluators = [kind(saved, processor, list(records), **settings) for kind in kinds]
        loader, args = trainer.get_test_dataloader(records), trainer.args
        metrics, _ = run_evaluation(evaluators, loader, args, None, BadRecords(args), with_losses=False)
        print("scores", json.dumps({name: round(value, 3) for name, value in metrics.items()}), flush=True)

    if file == UCM:
        score(sample(data["validation"], 105, 1), CaptionEvaluator, RetrievalEvaluator, MatchingEvaluator)
        return
    score(data["test"], RetrievalEvaluator, MatchingEvaluator)
    if task == "retrieval":  # with one caption of each image, since each query costs 16 passes
        records = [one | {"captions": [one["captions"][args.seed % 5]]} for one in data["test"]]
        score(records, RetrievalEvaluator, rerank_top_k=16)


if __name__ == "__main__":
    main()
