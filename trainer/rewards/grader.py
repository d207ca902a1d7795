"""Turns completions into grades: call every reward function, weigh the scores, add the length penalty."""

import asyncio
import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from types import SimpleNamespace
from typing import Any

from algorithms.dapo import overlong_penalty
from sharding.errors import UserError
from trainer.config import Config
from trainer.records import Answer, Failure, Grade, Prompt
from trainer.rewards import scorers
from trainer.rewards.pool import Pool
from trainer.rewards.process import Setup
from trainer.rewards.styles import Response, RewardFunction, Score, Signature

_DEFAULT_TIMEOUTS = {"naive": 60.0, "dapo": 60.0, "gdpo": 60.0, "prime": 300.0, "batch": 1800.0}
# Limits the search for the responses that failed a whole-step call, in multiples of `reward.timeout`. A
# response that hangs uses one for its group and one for itself.
_ISOLATION_TIMEOUT_FACTOR = 4


class Grader:
    """All of its coroutines must run on one event loop."""

    def __init__(self, config: Config, ranks: int = 1) -> None:
        reward = self._config = config.reward
        plugin, manager = reward.custom_reward_function, reward.reward_manager.name
        self.whole_step = manager == "batch"  # If so, give `grade` every group of a step at once.
        self._functions: list[RewardFunction] = []
        self._total_epochs = config.trainer.total_epochs
        self._timeout = reward.timeout or _DEFAULT_TIMEOUTS[manager]
        self._pool = Pool(
            Setup(plugin.path or None, plugin.name, self._timeout, reward.max_worker_memory_mb),
            max_processes=max(1, reward.num_workers // ranks),
            max_concurrent=max(1, reward.max_concurrent // ranks),
            retries=reward.retries,
        )

    async def start(self) -> None:
        """Load the plugin in a grader process, and refuse one that could not be called."""
        plugin, manager = self._config.custom_reward_function, self._config.reward_manager.name
        options = plugin.reward_kwargs | (self._config.reward_kwargs if self.whole_step else {})
        try:
            signatures = {name: Signature(**fields) for name, fields in (await self._pool.start()).items()}
            # Of several functions, each gets the options it takes. One that none takes is refused by `check`.
            unclaimed = {key for key in options if not any(s.accepts(key) for s in signatures.values())}
            for name, weight in zip(plugin.name, plugin.weights or [1.0] * len(plugin.name), strict=True):
                signature = signatures[name]
                own = {
                    key: value for key, value in options.items() if signature.accepts(key) or key in unclaimed
                }
                if own and not plugin.path:
                    raise UserError(
                        "The built-in scorers take no reward_kwargs. Set custom_reward_function.path to a "
                        "function that passes them on, or remove them."
                    )
                function = RewardFunction(name, weight, signature, signature.style_under(manager), own)
                function.check()
                self._functions.append(function)
        except BaseException:
            await self.close()
            raise

    def check(
        self,
        data_sources: Iterable[str],
        has_ground_truth: bool,
        columns: Collection[str] | None = None,
        missing_origin: str | None = None,
    ) -> list[str]:
        """Refuse data that cannot be graded, and return notices about data that is probably a mistake.

        After `start`, `columns` must cover a plugin's needs. `missing_origin` names the first row
        without a ground truth.
        """
        example = f" The first is {missing_origin}." if missing_origin else ""
        if self._config.custom_reward_function.path:
            available = [*columns, "ground_truth"] if has_ground_truth and columns is not None else columns
            for function in self._functions:
                function.check(available)
            return [] if has_ground_truth else self._describe_missing_ground_truth(columns, example)
        if self._config.reward_model.enable:
            return []
        for data_source in data_sources:
            if problem := scorers.problem_with(data_source):
                raise UserError(problem)
        if not has_ground_truth:
            raise UserError(
                "Some rows have no reward_model.ground_truth, which the built-in scorers compare with."
                f"{example} Add it to every row, or set custom_reward_function.path to your own scorer."
            )
        return []

    def list_required_columns(self) -> set[str]:
        """The columns that every row must have, because a function takes them without a default."""
        if not self._config.custom_reward_function.path:
            return set()
        return {name for function in self._functions for name in function.list_required_columns()}

    def _describe_missing_ground_truth(self, columns: Collection[str] | None, example: str) -> list[str]:
        column_list = f" The data's columns are {', '.join(map(repr, columns))}." if columns else ""
        return [
            f"The reward function {function.name} takes {parameter!r}, but the data has rows without a "
            f"ground truth, for which it receives None.{example}{column_list} Put the expected answers "
            "in a column named ground_truth."
            for function in self._functions
            if (parameter := function.get_ground_truth_parameter())
        ]

    async def grade(
        self,
        groups: Sequence[tuple[Prompt, Sequence[Answer]]],
        step: int,
        total_steps: int,
        *,
        epoch: float = 0.0,
        validation: bool = False,
    ) -> list[list[Grade]]:
        """A grade for each completion. One that could not be scored has a `failure` and a NaN reward.

        Args:
            step: The training step in progress, counted from 1. With `validation`, the last finished one.
            epoch: The epochs of data that the finished steps have consumed, with the fractional part.
        """
        assert self._functions, "Call start() first."

        trainer_state = SimpleNamespace(
            global_step=step if validation else max(step - 1, 0),  # TRL counts finished steps.
            max_steps=total_steps,
            epoch=epoch,
            num_train_epochs=self._total_epochs,
        )
        grouped = [[Response(prompt, c) for c in completions] for prompt, completions in groups]
        by_function = await asyncio.gather(
            *(self._score_groups(function, grouped, trainer_state) for function in self._functions)
        )
        results = zip(*by_function, strict=True)
        return [[self._combine(next(results), completion) for _, completion in group] for group in grouped]

    async def close(self) -> None:
        await self._pool.close()

    async def _call_function(
        self, function: RewardFunction, responses: list[Response], trainer_state: SimpleNamespace
    ) -> list[Score | Failure] | Failure:
        """Return one result for each response, or the failure of the call as a whole."""
        if not responses:
            return []
        request = function.request(responses, trainer_state)
        reply = await self._pool.call(request, shared=function.signature.is_async and not self.whole_step)
        return function.read(reply, len(responses))

    async def _score_groups(
        self, function: RewardFunction, groups: list[list[Response]], trainer_state: SimpleNamespace
    ) -> list[Score | Failure]:
        if self.whole_step:
            return await self._score_step(function, groups, trainer_state)
        calls = groups if function.style == "trl" else [[response] for response in chain(*groups)]
        results = await asyncio.gather(*(self._score_call(function, call, trainer_state) for call in calls))
        return list(chain(*results))

    async def _score_call(
        self, function: RewardFunction, responses: list[Response], trainer_state: SimpleNamespace
    ) -> list[Score | Failure]:
        """Score `responses` in one call. If it fails, score each alone, so that only the causes fail."""
        results = await self._call_function(function, responses, trainer_state)
        if not isinstance(results, Failure):
            return results
        if len(responses) == 1:
            return [results]
        calls = (self._score_call(function, [response], trainer_state) for response in responses)
        return list(chain(*await asyncio.gather(*calls)))

    async def _score_step(
        self, function: RewardFunction, groups: list[list[Response]], trainer_state: SimpleNamespace
    ) -> list[Score | Failure]:
        """Score all groups in one call. If it fails, find the causes and repeat the call without them."""
        responses = list(chain(*groups))
        outcome = await self._call_function(function, responses, trainer_state)
        if not isinstance(outcome, Failure):
            return outcome
        if outcome.blame == "system" or len(responses) == 1:
            return [outcome] * len(responses)

        group_results: list[list[Score | Failure]] = [[outcome] * len(group) for group in groups]

        async def score_group(index: int) -> None:
            group_results[index] = await self._score_call(function, groups[index], trainer_state)

        with suppress(TimeoutError):
            async with asyncio.timeout(_ISOLATION_TIMEOUT_FACTOR * self._timeout):
                await asyncio.gather(*map(score_group, range(len(groups))))
        results = list(chain(*group_results))

        # A score may depend on the other responses of the call, as a rank does.
        indices = [index for index, result in enumerate(results) if isinstance(result, Score)]
        rescored = await self._call_function(function, [responses[index] for index in indices], trainer_state)
        if not isinstance(rescored, Failure):
            for index, result in zip(indices, rescored, strict=True):
                results[index] = result
        return results

    def _combine(self, results: Sequence[Score | Failure], completion: Answer) -> Grade:
        if failures := [result for result in results if isinstance(result, Failure)]:
            # A response that broke one function is not excused by another's lost connection.
            return Grade(math.nan, failure=min(failures, key=lambda failure: failure.blame == "system"))
        terms: list[float] = []
        extras: dict[str, Any] = {}
        for function, score in zip(self._functions, results, strict=True):
            assert isinstance(score, Score)
            extras |= score.extras
            if score.value is not None:
                terms.append(function.weight * score.value)
                if len(results) > 1 or function.style == "trl":
                    extras[function.name] = score.value
        if not terms:
            detail = "Every reward function returned None. At least one must apply to each row."
            return Grade.failed("response", detail)
        return self.finish(sum(terms), extras, len(completion.token_ids))

    def finish(self, total: float, extras: dict[str, Any], length: int) -> Grade:
        """The grade for a score, whether a reward function gave it or an agent."""
        if not math.isfinite(total):
            return Grade.failed("response", f"The reward is {total}, but must be a finite number.")
        # One NaN would spoil the mean of a whole metric.
        extras = {key: v for key, v in extras.items() if not isinstance(v, float) or math.isfinite(v)}
        extras.setdefault("acc", total)
        if "score" in extras:
            extras["score"] = total
        return self._penalised(total, extras, length)

    def _penalised(self, score: float, extras: dict[str, Any], length: int) -> Grade:
        buffer = self._config.overlong_buffer
        if not buffer.enable:
            return Grade(score, extras)
        penalty = overlong_penalty(length, buffer.max_resp_len, buffer.len, buffer.penalty_factor)
        logged = {"overlong_reward": penalty, "overlong": penalty < 0} if buffer.log else {}
        return Grade(score + penalty, extras | logged)
