"""A step's episodes laid end to end, as `algorithms` wants them. Every rank holds all of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trainer.records import Episode, Group, Trajectory


@dataclass(frozen=True)
class Batch:
    """R episodes and their T sampled tokens. Prompts and tool output have no index here."""

    groups: Sequence[Group]
    episodes: list[Episode]
    group: Tensor  # [R] Which of `groups` each episode belongs to.
    starts: list[int]  # [R + 1] Episode r owns tokens starts[r]:starts[r + 1].
    response: Tensor  # [T] Which episode each token belongs to.
    rollout_log_probs: Tensor  # [T]
    entropies: Tensor  # [T]

    @classmethod
    def of(cls, groups: Sequence[Group]) -> Self:
        """Episodes that have no score through no fault of their own are left out."""
        members = [(index, e) for index, group in enumerate(groups) for e in group.episodes if e.grade.counts]
        episodes = [episode for _, episode in members]
        rows = [row for episode in episodes for row in episode.rows]
        lengths = [sum(np.count_nonzero(row.response_mask) for row in episode.rows) for episode in episodes]
        return cls(
            groups,
            episodes,
            group=torch.tensor([index for index, _ in members], dtype=torch.int64),
            starts=np.cumsum([0, *lengths]).tolist(),
            response=torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int64)),
            rollout_log_probs=_sampled(rows, [row.log_probs for row in rows]),
            entropies=_sampled(rows, [row.entropies for row in rows]),
        )

    @property
    def scores(self) -> Tensor:
        """[R], in double precision so that scores which differ do not tie."""
        return torch.tensor([episode.grade.reward for episode in self.episodes], dtype=torch.float64)

    def everything(self) -> Tensor:
        """[T] bool. Parts of a batch are named by such masks."""
        return torch.ones_like(self.response, dtype=torch.bool)

    def mini_batches(self, prompts: int) -> list[Tensor]:
        """Runs of `prompts` groups in the order drawn, so that no layout changes who shares an update."""
        number = (self.group // prompts)[self.response]
        return [number == index for index in range(-(-len(self.groups) // prompts))]

    def episodes_in(self, tokens: Tensor) -> list[int]:
        return self.response[tokens].unique_consecutive().tolist()


def _sampled(rows: list[Trajectory], values: list[Sequence[float]]) -> Tensor:
    masks = (np.asarray(row.response_mask, dtype=bool) for row in rows)
    parts = [np.asarray(part, dtype=np.float32)[mask] for part, mask in zip(values, masks, strict=True)]
    return torch.from_numpy(np.concatenate([np.empty(0, dtype=np.float32), *parts]))
