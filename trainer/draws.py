"""Which prompts make up a batch. The answer depends on the verdicts, never on their order."""

from collections.abc import Callable
from enum import Enum

from trainer.records import Grade, Prompt


def get_filter_value(grade: Grade, metric: str | None) -> float:
    """The value that dynamic sampling compares within a group, under `algorithm.filter_groups.metric`."""
    if metric is None or metric in ("seq_reward", "seq_final_reward"):
        return grade.reward
    if metric == "reward" and metric not in grade.extras:
        return grade.reward
    return grade.number(metric, "algorithm.filter_groups.metric")


class Verdict(Enum):
    KEPT = "kept"
    TIED = "tied"
    FAILED = "failed"  # No response of the group could be graded.


class Shortfall(Enum):
    DATA = "data"
    ROUNDS = "rounds"
    TIES = "ties"
    FAILURES = "failures"


class Draws:
    """The batch is the first `wanted` draws that are kept. Draws are numbered from 0 in each batch."""

    def __init__(
        self,
        wanted: int,
        next_round: Callable[[], list[Prompt]],
        max_rounds: int = 0,
        max_tied: float = float("inf"),
        *,
        likely_length: Callable[[Prompt], float] = lambda _: 0,
    ) -> None:
        self.prompts: list[Prompt] = []
        self.verdicts: dict[int, Verdict] = {}
        self.rounds = 0
        self.kept: list[int] = []
        self.settled = 0  # Every draw before this one has its verdict, and was needed.
        self.shortfall: Shortfall | None = None
        self._wanted, self._next_round = wanted, next_round
        self._max_rounds, self._max_tied = max_rounds, max_tied
        self._dropped = self._failed_run = 0
        self._no_more: Shortfall | None = None
        self.update({})
        # These are needed whatever the verdicts. The long ones go first, or they would hold up the end.
        certain = range(min(wanted, len(self.prompts)))
        self._starts = sorted(certain, key=lambda draw: -likely_length(self.prompts[draw]))

    def to_start(self, turn: int) -> int:
        """The draw that is started after `turn` others."""
        return self._starts[turn] if turn < len(self._starts) else turn

    @property
    def done(self) -> bool:
        return len(self.kept) == self._wanted or self.shortfall is not None

    @property
    def undecided(self) -> int:
        return len(self.prompts) - len(self.verdicts)

    def cutoff(self) -> int:
        """Draws from this one on cannot enter the batch, whatever the verdicts to come."""
        if len(self.verdicts) - self._dropped < self._wanted:
            return len(self.prompts)
        return sorted(draw for draw, v in self.verdicts.items() if v is Verdict.KEPT)[self._wanted - 1] + 1

    def update(self, verdicts: dict[int, Verdict]) -> None:
        self.verdicts |= verdicts
        self._dropped += sum(verdict is not Verdict.KEPT for verdict in verdicts.values())
        # A round opens only once it is certain to be needed, so timing cannot move the data cursor.
        while len(self.prompts) - self._dropped < self._wanted and not (self.done or self._no_more):
            if 0 < self._max_rounds <= self.rounds:
                self._no_more = Shortfall.ROUNDS
            elif prompts := self._next_round():
                self.prompts += prompts
                self.rounds += 1
            else:
                self._no_more = Shortfall.DATA
        while not self.done:
            # Only settled draws count here, or timing would choose between two shortfalls.
            if len(self.kept) + len(self.prompts) - self.settled < self._wanted:
                self.shortfall = self._no_more
            elif self.settled in self.verdicts:
                self._settle(self.verdicts[self.settled])
            else:
                break

    def _settle(self, verdict: Verdict) -> None:
        if verdict is Verdict.KEPT:
            self.kept.append(self.settled)
        self.settled += 1
        self._failed_run = self._failed_run + 1 if verdict is Verdict.FAILED else 0
        if self._failed_run >= 3 * self._wanted:
            self.shortfall = Shortfall.FAILURES
        elif self.settled - (self.kept[-1] + 1 if self.kept else 0) >= self._max_tied:
            self.shortfall = Shortfall.TIES
