"""A momentum teacher and its queue, as in MoCo (He et al. 2020) and BLIP. Both live in a loss's run state."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_multiloss.common.processes import gathered
from hf_multiloss.common.transfers import upload
from hf_multiloss.objective.towers import Towers


@dataclass
class Teacher:
    """A moving average of the weights that train. It uses the model's own frozen ones."""

    state: dict[str, Tensor]

    @property
    def weights(self) -> dict[str, Tensor]:
        return _under("teacher.", self.state)

    @torch.no_grad()
    def follow(self, model: Towers, momentum: float) -> None:
        """Under ZeRO-3 it gathers each weight, and every process holds the whole teacher."""
        for name, weight in model.embedding_parameters().items():
            with gathered(weight):
                if (average := self.state.get(f"teacher.{name}")) is None:
                    self.state[f"teacher.{name}"] = weight.detach().clone()
                else:
                    average.lerp_(weight, 1 - momentum)


@dataclass
class Queue:
    """Tables with one row for each of the latest pairs, the newest first."""

    state: dict[str, Tensor]
    size: int

    def behind(self, tables: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each table with the queue's rows after its own."""
        held = _under("queue.", self.state)
        return {
            name: torch.cat([rows, upload(held[name], rows.device)]) if held else rows
            for name, rows in tables.items()
        }

    def keep(self, tables: dict[str, Tensor]) -> None:
        """Takes what `behind` gave. After an overflow it stays as it is, or every later step would fail."""
        embeddings = (rows for rows in tables.values() if rows.is_floating_point())
        if self.size and torch.stack([rows.isfinite().all() for rows in embeddings]).all():
            self.state.update({f"queue.{name}": rows[: self.size] for name, rows in tables.items()})


def recentred(rows: Tensor, newest: int) -> Tensor:
    """One of the tables that `Queue.behind` gave, with the queue's rows moved to the mean of the newest ones.

    A query's positive is always among the newest rows. If the teacher's mean moves further in a step
    than its embeddings lie apart, the model learns to tell rows by their age, and they collapse.
    """
    own, held = rows[:newest], rows[newest:]
    return torch.cat([own, F.normalize(held - held.mean(0) + own.mean(0))]) if len(held) > 1 else rows


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
