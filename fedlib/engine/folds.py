"""For the models of `ensemble.py`: each member trains on four folds, and is judged on the fifth."""

import math

import numpy as np

from fedlib.engine.feed import Batches, Feed
from fedlib.ensemble import MEMBERS

MOST_JUDGED = 50_000  # rows of a client, beyond which the validation loss hardly moves


class FoldedFeed(Feed):
    """A batch has `batch_size` samples for each member in turn, drawn with replacement."""

    members = MEMBERS

    def deal(self, folds: np.ndarray) -> None:
        """Take each row's fold. A client whose rows are all in one holds none out."""
        self.held: dict[int, np.ndarray] = {}  # a column for each member, padded with −1
        self.pools: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        for client, rows in self.rows.items():
            own = folds[rows] if np.ptp(folds[rows]) else np.full(len(rows), -1)
            self.held[client] = _side_by_side([rows[own == m] for m in range(MEMBERS)])[0]
            self.pools[client] = _side_by_side([rows[own != m] for m in range(MEMBERS)])

    def epoch(self, client: int, least_batch: int = 1) -> list[int]:
        size = self.recipe.batch_size
        return [MEMBERS * size] * math.ceil(len(self.rows[client]) / size)

    def draw(
        self, rng: np.random.Generator, client: int, steps: int, least_batch: int = 1
    ) -> Batches:
        pools, sizes = self.pools[client]
        places = (rng.random((steps * self.recipe.batch_size, MEMBERS)) * sizes).astype(int)
        table = pools[places, np.arange(MEMBERS)].reshape(-1, 1)
        return Batches(table, [MEMBERS * self.recipe.batch_size] * steps)

    def held_out(self, every: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """For each member in turn a row that it holds out, or else −1; and their clients."""
        strides = {c: 1 if every else 1 + held.size // MOST_JUDGED for c, held in self.held.items()}
        rows = [held[:: strides[client]].flatten() for client, held in self.held.items()]
        return np.concatenate(rows), np.repeat(list(self.held), list(map(len, rows)))


def _side_by_side(columns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    sizes = np.array([len(column) for column in columns])
    table = np.full((sizes.max(), len(columns)), -1)
    for place, column in enumerate(columns):
        table[: len(column), place] = column
    return table, sizes
