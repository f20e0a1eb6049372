"""A momentum teacher and its queue, as in MoCo (He et al. 2020) and BLIP. Both live in a loss's run state."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_multiloss.common.processes import gathered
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
            name: torch.cat([rows, held[name].to(rows.device)]) if held else rows
            for name, rows in tables.items()
        }

    def keep(self, tables: dict[str, Tensor]) -> None:
        """Takes what `behind` gave. After an overflow it stays as it is, or every later step would fail."""
        if self.size and all(rows.isfinite().all() for rows in tables.values()):
            self.state.update({f"queue.{name}": rows[: self.size] for name, rows in tables.items()})


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
