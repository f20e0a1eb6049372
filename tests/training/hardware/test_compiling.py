import pytest
import torch

from tests.tiny import records, trainer_for

graphs = []


@torch._dynamo.register_backend
def counting(graph, _inputs, mode):
    assert mode == "mine"
    graphs.append(graph)
    return graph


def test_compiled_layers_train_alike_in_six_whole_graphs_for_all_text_lengths(tmp_path):
    torch.compiler.reset()
    options = {"per_device_train_batch_size": 5, "logging_steps": 1, "monitor_steps": 3, "max_steps": 8}
    options |= {"itc_queue_size": 8, "learning_rate": 1e-3, "eval_strategy": "steps", "eval_steps": 4}
    logs = []
    for backend in (None, "counting"):
        trainer = trainer_for(
            tmp_path,
            records(40),
            records(4),
            torch_compile_backend=backend,
            torch_compile_mode=backend and "mine",
            **options,
        )
        trainer.train()
        names = "loss", "grad_norm_itc", "eval_loss"
        logs.append([one[name] for one in trainer.state.log_history for name in names if name in one])

    assert logs[1] == pytest.approx(logs[0], rel=1e-3)
    # Vision, the decoder, and the encoder's layers and last layer, with and without an image.
    assert len(graphs) == 6
