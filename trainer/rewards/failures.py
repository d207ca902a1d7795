"""What becomes of a response that has no score, and when there are too many of them.

It gets its group's lowest reward. Leaving it out would pay the policy for breaking the grader.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from sharding.errors import UserError
from trainer.records import Episode, Failure, Grade, Group

_STEPS_IN_A_ROW = 3


def settle(groups: Sequence[Group]) -> list[Group]:
    """Give every failed episode a stand-in reward and numeric extras. Its `failure` stays set."""

    @cache
    def floor(data_source: str) -> Grade:
        """For a group with no real score. Sources differ in their extras, so its own is the model."""
        everywhere = _real_grades(groups)
        peers = _real_grades(group for group in groups if group.prompt.data_source == data_source)
        extras = {"acc": 0.0} | _lowest_extras(peers or everywhere)
        reward = min([0.0, *(grade.reward for grade in everywhere)])
        return Grade(reward, {key: min(0.0, value) for key, value in extras.items()})

    def settled(group: Group) -> Group:
        if not any(episode.grade.failure for episode in group.answers):
            return group
        if real := _real_grades([group]):
            lowest = Grade(min(grade.reward for grade in real), _lowest_extras(real))
        else:
            lowest = floor(group.prompt.data_source)
        episodes = [_stand_in(episode, lowest) for episode in group.episodes]
        return replace(group, episodes=episodes, greedy=group.greedy and _stand_in(group.greedy, lowest))

    return [settled(group) for group in groups]


def _real_grades(groups: Iterable[Group]) -> list[Grade]:
    return [episode.grade for group in groups for episode in group.answers if not episode.grade.failure]


def _lowest_extras(grades: Iterable[Grade]) -> dict[str, float]:
    lowest: dict[str, float] = {}
    for grade in grades:
        for key, value in grade.extras.items():
            if isinstance(value, int | float):
                lowest[key] = min(value, lowest.get(key, value))
    return lowest


def _stand_in(episode: Episode, lowest: Grade) -> Episode:
    grade = episode.grade
    if not grade.failure:
        return episode
    return replace(episode, grade=Grade(lowest.reward, grade.extras | lowest.extras, grade.failure))


class FailureWatch:
    def __init__(self, max_share: float, report: Callable[[str], None]) -> None:
        self._max_share = max_share
        self._report = report
        self._reported = False
        self.steps = 0
        self.bad_steps = 0  # In a row.

    def count(self, grades: Sequence[Grade]) -> dict[str, float]:
        """The failure metrics of a step or a validation. The run's first failure is reported in full."""
        failures = _failures(grades)
        if failures and not self._reported:
            self._reported = True
            self._report(
                f"A response could not be graded. Later failures are only counted.\n{failures[0].detail}"
            )
        return {
            "reward/failures": len(failures),
            "reward/failure_ratio": len(failures) / max(len(grades), 1),
            "reward/left_out": sum(failure.blame == "system" for failure in failures),
        }

    def check_step(self, grades: Sequence[Grade]) -> None:
        """Call it once for each training step."""
        failures = _failures(grades)
        self.steps += 1
        self.bad_steps = self.bad_steps + 1 if len(failures) > self._max_share * len(grades) else 0
        if self.steps == 1 and failures and len(failures) == len(grades):
            raise UserError(
                f"Grading failed for all {len(grades):,} responses of the first step. {_advice(failures[0])}."
            )
        if self.bad_steps >= _STEPS_IN_A_ROW:
            raise UserError(
                f"Grading failed for over {self._max_share:.0%} of the responses in {self.bad_steps} "
                f"steps in a row, now for {len(failures):,} of {len(grades):,}. {_advice(failures[0])}, "
                "or raise reward.max_failure_share."
            )


def _failures(grades: Iterable[Grade]) -> list[Failure]:
    return [grade.failure for grade in grades if grade.failure]


def _advice(failure: Failure) -> str:
    # The exception is the first line that is not indented after a traceback's last frame.
    ending = failure.detail.rpartition('\n  File "')[2].splitlines()
    error = next((line for line in ending[1:] if not line.startswith(" ")), failure.detail)
    if failure.detail.startswith("the agent timed out"):
        remedy = "Raise actor_rollout_ref.rollout.agent.timeout or speed up the agent"
    elif "cannot be used" in failure.detail:
        remedy = "Correct the data"
    elif failure.blame == "system":
        remedy = "Check the memory and the services that the reward function needs"
    elif failure.detail.startswith("timed out"):
        remedy = "Raise reward.timeout or speed up the reward function"
    else:
        remedy = "Correct the reward function or the data"
    return f"The first error: {error.rstrip('.')}. {remedy}"
