"""The order in which training draws its prompts."""

import numpy as np

from sharding.errors import UserError
from trainer.data.prompts import Prompts
from trainer.records import Prompt


class PromptStream:
    """The same on every rank: an epoch's order is a function of the seed and the epoch alone.

    It is an order of all rows, dropped or not, so it does not depend on when the filter finds one.
    """

    def __init__(self, prompts: Prompts, round_size: int, epochs: int, *, shuffle: bool, seed: int) -> None:
        self._prompts, self._round_size, self._epochs = prompts, round_size, epochs
        self._shuffle, self._seed = shuffle, seed
        self._epoch_shuffle = shuffle
        self._epoch_seed = seed
        self.epoch = 0  # Of the last round.
        self._require_one_round()
        self._start(0)

    @property
    def position(self) -> tuple[int, int]:
        """The epoch, and the rows of its order that are used up."""
        return self._order_epoch, self._cursor

    @position.setter
    def position(self, position: tuple[int, int]) -> None:
        self._start(position[0])
        self.epoch, self._cursor = position

    @property
    def consumed_epochs(self) -> float:
        """The epochs used up so far, with the fractional part. An epoch ends with its last whole round."""
        rounds_per_epoch = len(self._prompts) // self._round_size
        remaining_rows = len(self._order) - self._cursor
        if remaining_rows < self._round_size:
            return self._order_epoch + 1.0
        kept_fraction = len(self._prompts) / len(self._order)
        return self._order_epoch + min(
            1.0, self._cursor * kept_fraction / (rounds_per_epoch * self._round_size)
        )

    @property
    def order(self) -> tuple[bool, int]:
        """The `shuffle` and `seed` of the current epoch, which a resumed run finishes in the same order."""
        return self._epoch_shuffle, self._epoch_seed

    @order.setter
    def order(self, order: tuple[bool, int]) -> None:
        self._epoch_shuffle, self._epoch_seed = order
        self.position = self.position

    def next_round(self) -> list[Prompt]:
        """`round_size` prompts, or none once the data is used up. An epoch drops its incomplete round."""
        drawn: list[Prompt] = []
        while missing := self._round_size - len(drawn):
            if self._cursor + missing <= len(self._order):
                drawn += self._prompts.take(self._order[self._cursor : self._cursor + missing])
                self._cursor += missing
                continue
            self._require_one_round()
            if self._order_epoch + 1 >= self._epochs:
                return []
            self._epoch_shuffle = self._shuffle
            self._epoch_seed = self._seed
            self._start(self._order_epoch + 1)
            drawn = []
        self.epoch = self._order_epoch
        return drawn

    def _start(self, epoch: int) -> None:
        rows = self._prompts.rows
        generator = np.random.default_rng([self._epoch_seed, epoch, 1])
        self._order = generator.permutation(rows) if self._epoch_shuffle else rows
        self._order_epoch, self._cursor = epoch, 0

    def _require_one_round(self) -> None:
        kept, dropped = len(self._prompts), self._prompts.dropped
        if kept < self._round_size:
            filtered = f" ({dropped:,} more are overlong)" if dropped else ""
            raise UserError(
                f"The training data has {kept:,} prompts{filtered}, but {self._round_size:,} are drawn at a "
                "time. Add rows, or lower data.train_batch_size (data.gen_batch_size under dynamic sampling)."
            )
