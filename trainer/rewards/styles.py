"""How each kind of reward function is called, and how its result is read. Nothing here runs one."""

import math
import reprlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from rollout.chat import Messages
from sharding.errors import UserError, nearest
from trainer.records import Answer, Failure, Prompt
from trainer.rewards.pool import Request
from trainer.rewards.process import Reply

Style = Literal["keyword", "positional", "batch", "trl"]

_STANDARD = ("data_source", "solution_str", "ground_truth", "extra_info")
_PLURAL = tuple(f"{name}s" for name in _STANDARD)
_HOOKS = ("log_extra", "log_metric")
_SUPPLIED: dict[Style, tuple[str, ...]] = {
    "keyword": (*_STANDARD, "finish_reason", "messages"),
    "positional": (*_STANDARD, "finish_reason", "messages"),
    "batch": _PLURAL,
    "trl": ("prompts", "completions", "completion_ids", "trainer_state", *_HOOKS),
}


class Response(NamedTuple):
    prompt: Prompt
    completion: Answer


class Score(NamedTuple):
    value: float | None  # None: the function does not apply to this row.
    extras: dict[str, Any]


@dataclass(frozen=True)
class Signature:
    positional: list[str]
    keywords: list[str]
    required: list[str]
    any_positional: bool
    any_keyword: bool
    is_async: bool

    def accepts(self, keyword: str) -> bool:
        return self.any_keyword or keyword in self.keywords

    def style_under(self, manager: str) -> Style:
        if "completions" in self.keywords or "completion_ids" in self.keywords:
            return "trl"
        return "batch" if manager == "batch" else "positional" if manager == "prime" else "keyword"


@dataclass(frozen=True)
class RewardFunction:
    name: str
    weight: float
    signature: Signature
    style: Style
    options: Mapping[str, Any]  # The config's `reward_kwargs`.

    def list_required_columns(self) -> list[str]:
        """Required parameters that only a column supplies. Styles that pass lists fill in None."""
        if self.style in ("trl", "batch"):
            return []
        supplied = {*_SUPPLIED[self.style], *self.options, *self._by_position}
        return [name for name in self.signature.required if name not in supplied]

    def check(self, columns: Collection[str] | None = None) -> None:
        """Refuse a function that no call could satisfy. Without `columns`, the data may have any."""
        signature, supplied = self.signature, _SUPPLIED[self.style]
        for key in self.options:
            if not signature.accepts(key):
                raise UserError(
                    f"reward_kwargs sets {key!r}, but {self.name} has no such parameter"
                    f"{_guess(key, signature.keywords)}. Remove the key, or add the parameter."
                )
        sees_response = self.style in ("trl", "positional") or any(
            map(signature.accepts, {"solution_str", "solution_strs", "messages"}.intersection(supplied))
        )
        for name in signature.required:
            if name in self._by_position:
                continue
            needs = f"The reward function {self.name} needs {name!r}"
            if name not in signature.keywords:
                raise UserError(f"{needs} by position, but is called by keyword. Remove the / after it.")
            if name in supplied or name in self.options:
                continue
            if name == "solution_strs":
                raise UserError(f"{needs}, a list. Set reward.reward_manager.name=batch.")
            if name == "solution_str" and self.style == "batch":
                raise UserError(f"{needs}, but the batch manager passes lists. Take {', '.join(_PLURAL)}.")
            if not sees_response or (columns is not None and name not in columns):
                raise UserError(
                    f"{needs}, which nothing supplies{_guess(name, [*supplied, *(columns or ())])}. Name its "
                    f"parameters after {', '.join(supplied)}, columns of the data or keys of reward_kwargs."
                )

    @property
    def _by_position(self) -> list[str]:
        return self.signature.positional[: len(_STANDARD)] if self.style == "positional" else []

    def get_ground_truth_parameter(self) -> str | None:
        """Return the name of the parameter that receives the rows' ground truth, if the function has one."""
        if self.style == "positional":
            index = _STANDARD.index("ground_truth")
            return self._by_position[index] if index < len(self._by_position) else None
        name = "ground_truths" if self.style == "batch" else "ground_truth"
        return name if name in self.signature.keywords and name not in self.options else None

    def request(self, responses: Sequence[Response], trainer_state: SimpleNamespace) -> Request:
        """The keyword and positional styles take one response at a time."""
        args: tuple[Any, ...] = ()
        hooks: tuple[str, ...] = ()
        if self.style == "trl":
            offered = _trl_arguments(responses) | {"trainer_state": trainer_state}
            if "ground_truth" in self.signature.keywords:
                offered.setdefault("ground_truth", [prompt.ground_truth for prompt, _ in responses])
            hooks = tuple(filter(self.signature.accepts, _HOOKS))
        elif self.style == "batch":
            offered = _batch_arguments(responses, self.signature.keywords)
        else:
            offered = _verl_arguments(responses[0], self.signature.keywords)
        if self.style == "positional":
            standard = tuple(offered.pop(name) for name in _STANDARD)
            args = standard if self.signature.any_positional else standard[: len(self._by_position)]
        taken = (*self._by_position, *hooks)
        kwargs = {
            key: value
            for key, value in {**offered, **self.options}.items()
            if self.signature.accepts(key) and key not in taken
        }
        return Request(self.name, args, kwargs, hooks)

    def read(self, reply: Reply, count: int) -> list[Score | Failure] | Failure:
        """One result for each of `count` responses, or the failure of the call as a whole."""
        if reply.event != "returned":
            return failure_of(reply)
        value = reply.value
        if self.style == "positional" and isinstance(value, list) and value:
            value = value[0]
        if self.style in ("keyword", "positional"):
            return [self._score(value, {})]
        if not isinstance(value, list) or len(value) != count:
            return self._unusable(value, f"a list of {count}, one for each response")
        columns = {name: column for name, column in reply.columns.items() if len(column) == count}
        return [
            self._score(item, reply.metrics | {name: column[index] for name, column in columns.items()})
            for index, item in enumerate(value)
        ]

    def _score(self, result: Any, logged: dict[str, Any]) -> Score | Failure:
        if result is None and self.style == "trl":
            return Score(None, logged)
        if not (score := read_score(result)):
            return self._unusable(result, 'a finite number, or a dict with one under "score"')
        return Score(score[0], logged | score[1])

    def _unusable(self, result: Any, expected: str) -> Failure:
        return Failure(
            "response", f"{self.name} returned {reprlib.repr(result)}, but must return {expected}."
        )


def failure_of(reply: Reply) -> Failure:
    return Failure("system" if reply.event in ("disconnected", "died") else "response", reply.detail)


def read_score(result: Any) -> tuple[float, dict[str, Any]] | None:
    """The score and the extras, if `result` is a finite number or a dict with one under "score"."""
    entries = result if isinstance(result, dict) else {}
    value = entries.get("score", result)
    with suppress(OverflowError):
        if isinstance(value, int | float) and math.isfinite(value):
            return float(value), entries
    return None


def _guess(name: str, choices: Collection[str]) -> str:
    close = nearest(name, choices)
    return f" (did you mean {close!r}?)" if close else ""


def _standard_values(response: Response) -> tuple[Any, ...]:
    prompt, completion = response
    extra_info = prompt.row.get("extra_info")
    extra_info = {} if extra_info is None else extra_info
    if completion.facts and isinstance(extra_info, dict):
        extra_info = extra_info | completion.facts
    return prompt.data_source, completion.text, prompt.ground_truth, extra_info


def _new_messages(prompt: Prompt, completion: Answer) -> Messages:
    """All after the prompt, or the last reply if an agent has written a chat of its own."""
    chat, count = completion.chat(prompt), len(prompt.messages)
    return chat[count:] if chat[:count] == prompt.messages else chat[-1:]


def _columns(responses: Sequence[Response]) -> dict[str, list[Any]]:
    rows = [response.prompt.row for response in responses]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _verl_arguments(response: Response, named: Collection[str]) -> dict[str, Any]:
    prompt, completion = response
    arguments = prompt.row | dict(zip(_STANDARD, _standard_values(response), strict=True))
    if "finish_reason" in named:
        arguments["finish_reason"] = completion.finish_reason
    if "messages" in named:
        arguments["messages"] = completion.chat(prompt)
    return arguments


def _batch_arguments(responses: Sequence[Response], named: Collection[str]) -> dict[str, Any]:
    columns = {name: column for name, column in _columns(responses).items() if name in named}
    # Pickling alone would leave the responses of a group sharing one `extra_info`.
    lists = zip(*(deepcopy(_standard_values(response)) for response in responses), strict=True)
    return columns | dict(zip(_PLURAL, map(list, lists), strict=True))


def _trl_arguments(responses: Sequence[Response]) -> dict[str, Any]:
    columns = {name: c for name, c in _columns(responses).items() if name not in ("prompt", "completion")}
    return columns | {
        # Copied, so that a function that appends each completion to its prompt gets what it expects.
        "prompts": [deepcopy(prompt.content) for prompt, _ in responses],
        "completions": [c.text if isinstance(p.content, str) else _new_messages(p, c) for p, c in responses],
        "completion_ids": [completion.token_ids for _, completion in responses],
    }
