"""What one step passes along: a prompt is drawn, answered in episodes, and graded."""

import math
from array import array
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Literal, Self

import numpy as np

from rollout.chat import Messages
from rollout.media.insets import Inset, PromptIds, marked
from rollout.types import Completion, FinishReason
from sharding.errors import UserError


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    content: Messages | str  # As the data gave it.
    data_source: str
    ground_truth: Any
    row: dict[str, Any]  # Every column, with its own type.
    origin: str  # File and row, for messages.
    insets: Sequence[Inset] = ()
    chat: Messages | None = None  # With a mark for each inset. Only a model that takes media has it.

    @property
    def messages(self) -> Messages:
        return [{"role": "user", "content": self.content}] if isinstance(self.content, str) else self.content


def row_options(row: dict[str, Any], name: str) -> dict[str, Any]:
    """A private copy of a column or an entry of `extra_info`, less the nulls that Parquet adds."""
    info = row.get("extra_info")
    return _pruned(row.get(name) or (info.get(name) if isinstance(info, dict) else None) or {})


def _pruned(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _pruned(item) for key, item in value.items() if item is not None}
    return deepcopy(value)


def common_start(one: Sequence[int], other: Sequence[int]) -> int:
    size = min(len(one), len(other))
    return int(np.append(np.equal(one[:size], other[:size]), False).argmin())


@dataclass(frozen=True)
class Failure:
    """Why a response has no score."""

    # "response": the grader raised, timed out or returned no number. "system": a lost connection
    # or a dead grader, which the response did not cause.
    blame: Literal["response", "system"]
    detail: str


@dataclass(frozen=True)
class Grade:
    reward: float  # With the overlong penalty. After a failure it is a stand-in: see `rewards.failures`.
    extras: dict[str, Any] = field(default_factory=dict)  # The entries of a grader's dict, and `acc`.
    failure: Failure | None = None

    @classmethod
    def failed(cls, blame: Literal["response", "system"], detail: str) -> Self:
        return cls(math.nan, failure=Failure(blame, detail))

    @property
    def is_pending(self) -> bool:
        return math.isnan(self.reward) and not self.failure

    @property
    def counts(self) -> bool:
        """Whether the response enters baselines and losses."""
        return self.failure is None or self.failure.blame == "response"

    def number(self, name: str, asked_by: str) -> float:
        """An entry of the grader's dict. A plain number serves as `score` and as `acc`."""
        value = self.extras.get(name, self.extras.get("acc") if name == "score" else None)
        if isinstance(value, int | float):
            return float(value)
        if self.failure:
            return self.reward
        raise UserError(
            f"{asked_by} names {name!r}, but the reward function returned no such number. "
            f"Return it in a dict beside `score`, or choose from {', '.join(self.extras)}."
        )


UNGRADED = Grade(math.nan)


@dataclass(frozen=True)
class Trajectory:
    """One training row. The three sequences after `response_ids` describe the token at the same index."""

    prompt_ids: list[int]
    response_ids: Sequence[int]
    response_mask: Sequence[int]  # 1 where the policy sampled the token.
    log_probs: Sequence[float]  # The engine's.
    entropies: Sequence[float]
    weight_version: int
    insets: Sequence[Inset] = ()
    # The engine's, for all but the last token.
    routes: np.ndarray | None = field(default=None, compare=False)

    @classmethod
    def of(cls, prompt_ids: list[int], reply: Completion, insets: Sequence[Inset] = ()) -> Self:
        # Arrays take an eighth of the memory of lists, and every rank holds every token of a step.
        ids, figures = array("i", reply.token_ids), (array("f", reply.log_probs), array("f", reply.entropies))
        return cls(
            prompt_ids, ids, array("b", [1]) * len(ids), *figures, reply.weight_version, insets, reply.routes
        )

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)

    @property
    def tokens(self) -> list[int]:
        return [*self.prompt_ids, *self.response_ids]

    def is_continued_by(self, prompt_ids: PromptIds) -> bool:
        return marked(prompt_ids[: len(self)], prompt_ids.insets) == marked(self.tokens, self.insets)

    def extended(self, prompt_ids: PromptIds, reply: Completion) -> "Trajectory":
        """With what `prompt_ids` add to it, which is not trained, and then the reply."""
        given = prompt_ids[len(self) :]
        blank = [0] * len(given)
        return Trajectory(
            self.prompt_ids,
            array("i", [*self.response_ids, *given, *reply.token_ids]),
            array("b", [*self.response_mask, *blank, *[1] * len(reply.token_ids)]),
            array("f", [*self.log_probs, *blank, *reply.log_probs]),
            array("f", [*self.entropies, *blank, *reply.entropies]),
            self.weight_version,
            prompt_ids.insets,
            reply.routes,
        )


@dataclass(frozen=True)
class Answer:
    """An episode as a reward function sees it."""

    token_ids: list[int]  # Those that were sampled.
    text: str
    finish_reason: FinishReason = "stop"
    messages: Messages = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    def chat(self, prompt: Prompt) -> Messages:
        return self.messages or [*prompt.messages, {"role": "assistant", "content": self.text}]


@dataclass(frozen=True)
class Episode:
    """One attempt at a prompt. It counts once in its group, however many rows it trains."""

    rows: list[Trajectory]
    text: str
    finish_reason: FinishReason
    grade: Grade = UNGRADED
    # Only an episode of turns has these: its last chat, and its counts, scores and `end_reason`.
    messages: Messages = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def single_turn(cls, prompt: Prompt, reply: Completion) -> Self:
        return cls([Trajectory.of(prompt.token_ids, reply, prompt.insets)], reply.text, reply.finish_reason)

    def answer(self) -> Answer:
        ids = [token for row in self.rows for token in compress(row.response_ids, row.response_mask)]
        return Answer(ids, self.text, self.finish_reason, self.messages, self.facts)

    @property
    def length(self) -> int:
        return sum(len(row.response_ids) for row in self.rows)

    @property
    def sampled(self) -> int:
        return sum(row.response_mask.count(1) for row in self.rows)


@dataclass(frozen=True)
class Group:
    draw: int  # The prompt's place among all that the run has drawn.
    prompt: Prompt
    episodes: list[Episode]
    greedy: Episode | None = None  # ReMax's baseline. It is never trained.

    @property
    def answers(self) -> list[Episode]:
        """Every episode that is graded."""
        return [*self.episodes, self.greedy] if self.greedy else self.episodes

    def graded(self, grades: Sequence[Grade]) -> "Group":
        answers = [replace(episode, grade=grade) for episode, grade in zip(self.answers, grades, strict=True)]
        return Group(self.draw, self.prompt, answers[: len(self.episodes)], *answers[len(self.episodes) :])
