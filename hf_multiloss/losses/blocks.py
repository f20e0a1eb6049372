"""Large tables of scores are worked through a few rows at a time."""

from collections.abc import Iterator

from torch import Tensor

# On a CPU about what the cache holds. A GPU needs larger blocks to be kept busy.
SCORES_AT_ONCE_ON_CPU, SCORES_AT_ONCE = 2**20, 2**23


def blocks_of(rows: Tensor, columns: int) -> Iterator[slice]:
    size = max(1, (SCORES_AT_ONCE_ON_CPU if rows.is_cpu else SCORES_AT_ONCE) // columns)
    return (slice(start, min(start + size, len(rows))) for start in range(0, len(rows), size))
