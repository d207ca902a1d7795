"""From prompts to graded groups: a step's batch with DAPO's refill, or a whole validation set."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from algorithms.dapo import is_informative
from rollout import Request, SamplingParams
from sharding.errors import UserError
from sharding.signals import StopSignal
from sharding.world import World
from trainer.config.schema import Config
from trainer.data import PromptStream
from trainer.draws import Draws, Shortfall, Verdict, get_filter_value
from trainer.inputs import Inputs
from trainer.models import Models
from trainer.records import Episode, Grade, Group, Prompt
from trainer.rewards import scorers
from trainer.rewards.failures import settle
from trainer.sampling import Sampler, Task
from trainer.zero_variance import describe_example

# The rewards of each group's episodes after the KL penalty. It needs the engine asleep.
FinalRewards = Callable[[list[Group]], list[list[float]]]

_COMPARED_GROUPS = 8  # Of each step, for the routing mismatch. Routes are large, and go to every rank.


class OutOfData(UserError):
    """The prompts ended before a batch was full."""


@dataclass(frozen=True)
class Harvest:
    groups: list[Group]  # The batch, in the order drawn.
    grades: list[Grade]  # Of every response that it took to find them.
    metrics: dict[str, float]


@dataclass(frozen=True)
class _Order:
    """How to answer a prompt."""

    step: int
    params: SamplingParams
    first_draw: int = 0
    validation: bool = False
    by_functions: bool = True
    by_model: bool = False
    epoch: float = 0.0  # Consumed by the finished steps.


class Collector:
    def __init__(self, inputs: Inputs, models: Models, world: World, stop: StopSignal) -> None:
        self._config = config = inputs.config
        self._models, self._grader, self._player = models, inputs.grader, inputs.player
        self._world, self._total_steps = world, inputs.total_steps
        self._reward_model = inputs.sources.reward_model
        self._filter = config.algorithm.filter_groups
        self._sampler = Sampler(models.engine, inputs.thread, world, stop)
        self.drawn = 0  # Prompts so far. It numbers the noise streams, so a checkpoint holds it.

    def batch(self, step: int, stream: PromptStream, final_rewards: FinalRewards) -> Harvest:
        config, rules = self._config, self._filter
        limits = (rules.max_num_gen_batches, rules.max_tied_groups) if rules.enable else ()
        epoch = stream.consumed_epochs
        draws = Draws(config.data.train_batch_size, stream.next_round, *limits, likely_length=_likely_length)
        model = self._reward_model
        order = _Order(
            step,
            _training_params(config),
            first_draw=self.drawn,
            by_functions=not (model and model.alone),
            by_model=bool(model),
            epoch=epoch,
        )
        if model:
            model.cut = 0
        self._sampler.idle_seconds, sampled = 0.0, self._models.engine.stats.sampled_tokens
        self._models.manager.seconds = 0.0
        needs_trainer = (
            rules.enable and rules.metric == "seq_final_reward" and config.algorithm.use_kl_in_reward
        )
        if self._grader.whole_step or model or needs_trainer:
            groups = self._in_rounds(draws, order, final_rewards if needs_trainer else None)
        else:
            with self._models.manager.rollout():
                groups = self._sampler.run(draws, Task(partial(self._attempt, order), self._judge))
        self.drawn += len(draws.prompts)
        needed = [groups[number] for number in range(draws.settled)]
        if draws.shortfall:
            raise self._explain(draws, needed)

        sampled = sum(self._world.gather(self._models.engine.stats.sampled_tokens - sampled))
        metrics = {
            "timing_s/reward": self._sampler.idle_seconds,
            "timing_s/handover": self._models.manager.seconds,
            "rollout/sampled_tokens": sampled,
            "rollout/surplus_tokens": sampled - sum(e.sampled for group in needed for e in group.answers),
            "train/num_gen_batches": draws.rounds,
            "train/dropped_groups": draws.settled - len(draws.kept),
        }
        if config.rollout.n > 1:
            tied = [
                len({e.grade.reward for e in group.episodes if not e.grade.failure}) == 1 for group in needed
            ]
            metrics["train/tied_ratio"] = sum(tied) / len(tied)
        if model:
            metrics["reward/model_cuts"] = model.cut
        grades = [episode.grade for group in needed for episode in group.answers]
        return Harvest(settle([groups[number] for number in draws.kept]), grades, metrics)

    def validation(self, step: int, prompts: list[Prompt], epoch: float) -> list[Group]:
        order = _Order(
            step,
            _validation_params(self._config),
            validation=True,
            by_model=bool(self._reward_model),
            epoch=epoch,
        )
        if self._reward_model and self._reward_model.alone:  # As in verl, rules win here where there are any.
            ruled = all(
                p.ground_truth is not None and not scorers.problem_with(p.data_source) for p in prompts
            )
            order = replace(order, by_functions=ruled, by_model=not ruled)
        return settle(self._answer_all(prompts, order))

    async def _attempt(self, order: _Order, number: int, prompt: Prompt) -> Group:
        draw = order.first_draw + number
        replays = self._config.actor.router_replay.mode != "disabled"
        params = replace(order.params, routes=not order.validation and (replays or number < _COMPARED_GROUPS))
        requests = [Request(prompt.token_ids, params, (order.validation, order.step, draw), prompt.insets)]
        if self._config.algorithm.adv_estimator == "remax" and not order.validation:
            requests.append(
                Request(prompt.token_ids, replace(order.params, n=1, temperature=0), (), prompt.insets)
            )
        episodes = await self._player.play(self._models.engine, prompt, requests)
        group = Group(draw, prompt, episodes[: order.params.n], *episodes[order.params.n :])
        return group if self._grader.whole_step else group.graded(*await self._grades([group], order))

    async def _grades(self, groups: list[Group], order: _Order) -> list[list[Grade]]:
        """For every answer. The reward function sees only those that have brought no score of their own."""
        asked = [
            (group.prompt, [e.answer() for e in group.answers if e.grade.is_pending]) for group in groups
        ]
        asked = asked if order.by_functions else []
        grades = await self._grader.grade(
            asked, order.step, self._total_steps, epoch=order.epoch, validation=order.validation
        )
        marks = chain(*grades)

        def grade(episode: Episode) -> Grade:
            if (own := episode.grade).is_pending:
                return next(marks) if order.by_functions else self._grader.finish(0.0, {}, episode.sampled)
            return own if own.failure else self._grader.finish(own.reward, own.extras, episode.sampled)

        return [list(map(grade, group.answers)) for group in groups]

    def _answer_all(self, prompts: list[Prompt], order: _Order) -> list[Group]:
        with self._models.manager.rollout():
            found = self._sampler.run(
                Draws(len(prompts), lambda: prompts, likely_length=_likely_length),
                Task(partial(self._attempt, order)),
            )
        groups = [found[number] for number in range(len(prompts))]
        if self._grader.whole_step:
            groups = list(
                map(Group.graded, groups, self._sampler.wait_for(lambda: self._grades(groups, order)))
            )
        if self._reward_model and order.by_model:
            start = time.perf_counter()
            groups = self._reward_model.add_scores(groups)
            self._sampler.idle_seconds += time.perf_counter() - start
        return groups

    def _in_rounds(self, draws: Draws, order: _Order, final_rewards: FinalRewards | None) -> dict[int, Group]:
        """For verdicts that need a whole round, or the trainer. The engine sleeps between rounds."""
        groups: dict[int, Group] = {}
        while not draws.done:
            first = len(groups)
            fresh = self._answer_all(
                draws.prompts[first:], replace(order, first_draw=order.first_draw + first)
            )
            values: Sequence[list[float] | None] = [None] * len(fresh)
            if final_rewards:
                values = final_rewards(settle(fresh))
            groups |= dict(enumerate(fresh, first))
            draws.update(dict(enumerate(map(self._judge, fresh, values), first)))
        return groups

    def _judge(self, group: Group, values: list[float] | None = None) -> Verdict:
        if not self._filter.enable:
            return Verdict.KEPT
        if all(episode.grade.failure for episode in group.episodes):
            return Verdict.FAILED
        informative = is_informative(
            self._metric(group) if values is None else values, self._config.rollout.n
        )
        return Verdict.KEPT if informative else Verdict.TIED

    def _metric(self, group: Group) -> list[float]:
        grades = [episode.grade for episode in settle([group])[0].episodes if episode.grade.counts]
        name = self._filter.metric
        return [get_filter_value(grade, name) for grade in grades]

    def _explain(self, draws: Draws, groups: list[Group]) -> UserError:
        failures = [e.grade.failure for group in groups for e in group.episodes if e.grade.failure]
        graded = [group for group in groups if not all(e.grade.failure for e in group.episodes)]
        scores = Counter(value for group in graded for value in self._metric(group))
        seen = ", ".join(f"{value:g} ({times}x)" for value, times in scores.most_common(5)) or "none"
        text = f"A batch of {self._config.data.train_batch_size} groups could not be filled: "
        if groups:
            text += (
                f"{len(groups)} were sampled in {draws.rounds} round(s), and the scores seen were {seen}. "
            )
        if failures:
            text += f"{len(failures)} gradings failed, the first with:\n{failures[0].detail.strip()}\n"
        if draws.shortfall is Shortfall.TIES:
            text += describe_example(groups)
        harder = "use prompts that the model gets right only sometimes, raise actor_rollout_ref.rollout.n"
        remedies = {
            Shortfall.DATA: f"The data ran out. Raise trainer.total_epochs, {harder}, or add prompts.",
            Shortfall.ROUNDS: "Too many groups tie. Raise algorithm.filter_groups.max_num_gen_batches, "
            f"{harder}, or raise data.gen_batch_size.",
            Shortfall.TIES: f"{self._filter.max_tied_groups} groups in a row tied. Check the reward "
            f"function, {harder}, or raise algorithm.filter_groups.max_tied_groups.",
            Shortfall.FAILURES: "Group after group could not be graded at all. Correct the reward function.",
        }
        assert draws.shortfall
        return (OutOfData if draws.shortfall is Shortfall.DATA else UserError)(
            text + remedies[draws.shortfall]
        )


def _likely_length(prompt: Prompt) -> int:
    """Only the order counts. Longer questions tend to get longer answers, and cost more to prefill."""
    return len(prompt.token_ids)


def _training_params(config: Config) -> SamplingParams:
    rollout = config.rollout
    return SamplingParams(
        n=rollout.n,
        max_tokens=rollout.response_length,
        temperature=rollout.temperature,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        seed=config.trainer.seed,
        stop=rollout.stop,
        ignore_eos=rollout.ignore_eos,
    )


def _validation_params(config: Config) -> SamplingParams:
    own = config.rollout.val_kwargs
    temperature = 0.0 if own.do_sample is False else own.temperature
    return replace(
        _training_params(config), n=own.n, temperature=temperature, top_p=own.top_p, top_k=own.top_k
    )
