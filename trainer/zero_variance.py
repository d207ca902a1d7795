"""Stops a run whose rewards have never given it anything to learn from."""

import math
from collections.abc import Sequence

from sharding.errors import UserError
from trainer.records import Group

_HAS_SIGNAL = -1
_MAX_QUOTED_CHARACTERS = 300


class ZeroVarianceMonitor:
    """Counts groups from the first step until one has rewards that differ.

    With one response to a prompt, a group cannot differ from itself, so all responses are compared instead.
    """

    def __init__(self, max_group_count: int) -> None:
        # A checkpoint holds these two.
        self.group_count = 0  # `_HAS_SIGNAL` once rewards have differed.
        self.single_response_reward: float | None = None
        self._max_group_count = max_group_count

    @property
    def has_signal(self) -> bool:
        return self.group_count == _HAS_SIGNAL

    def disable(self) -> None:
        """For a run that has trained before without this count."""
        self.group_count = _HAS_SIGNAL

    def check_groups(self, groups: Sequence[Group]) -> None:
        """Call it once for each step. Raises UserError once `max_group_count` groups have all tied."""
        if self.has_signal:
            return
        if any(map(self._has_variance, groups)):
            self.group_count = _HAS_SIGNAL
            return
        self.group_count += len(groups)
        if self.group_count >= self._max_group_count:
            raise UserError(
                f"Nothing can be learned: in all {self.group_count:,} groups since the first step, every "
                f"response got the same reward as the others in its group. {describe_example(groups)}Check "
                "the reward function and the ground truth, use prompts that the model sometimes gets right, "
                "or raise "
                f"algorithm.filter_groups.max_tied_groups (now {self._max_group_count})."
            )

    def _has_variance(self, group: Group) -> bool:
        rewards = [episode.grade.reward for episode in group.answers if episode.grade.counts]
        if not rewards:
            return False
        if len(group.answers) > 1:
            return not math.isclose(min(rewards), max(rewards))  # 0.1 + 0.2 ties with 0.3.
        if self.single_response_reward is None:
            self.single_response_reward = rewards[0]
        return not math.isclose(rewards[0], self.single_response_reward)


def describe_example(groups: Sequence[Group]) -> str:
    """One scored response with its ground truth, whose type is a common cause of rewards that never vary."""
    for group in groups:
        for episode in group.episodes:
            if not episode.grade.failure:
                ground_truth = group.prompt.ground_truth
                return (
                    f"For example, at {group.prompt.origin}:\n"
                    f"  response: {_shorten(repr(episode.text))}\n"
                    f"  score: {episode.grade.reward:g}\n"
                    f"  ground truth: {_shorten(repr(ground_truth))}, of type {type(ground_truth).__name__}\n"
                )
    return ""


def _shorten(text: str) -> str:
    """Keep the end, where the answer usually is."""
    return text if len(text) <= _MAX_QUOTED_CHARACTERS else f"...{text[-_MAX_QUOTED_CHARACTERS:]}"
