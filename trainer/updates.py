"""One step's updates of the actor and of the critic, mini-batch by mini-batch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from algorithms.aggregation import Totals, aggregate
from algorithms.losses import LossInputs, clipped_tokens, value_loss
from algorithms.segments import spread
from sharding.hardware import upload
from trainer.batch import Batch
from trainer.config.schema import Config, UpdateConfig
from trainer.gap import GapWatch
from trainer.learner.heads import Predictions
from trainer.learner.network import Learner
from trainer.objective import Objective, PolicyTerms, Readings, Targets

Metrics = dict[str, float]


@dataclass(frozen=True)
class Lesson:
    """All that a step knows before it changes any weight."""

    step: int
    batch: Batch
    readings: Readings
    targets: Targets


@dataclass(frozen=True)
class _PolicyLoss:
    """The actor's loss on one mini-batch. Tensors are [T]."""

    objective: Objective
    lesson: Lesson
    tokens: Tensor  # The ones to run.
    totals: Totals
    weights: Tensor
    old_log_probs: Tensor | None  # None while the weights are still those that sampled.
    selected: Tensor | None = None

    def __call__(self, predictions: Predictions, index: Tensor) -> Tensor:
        return self._terms(predictions, index).total

    def inputs(self, log_probs: Tensor, index: Tensor) -> LossInputs:
        old = _take(self.old_log_probs, index, log_probs)
        return LossInputs(
            log_probs,
            log_probs.detach() if old is None else old,
            upload(self.lesson.targets.advantages[index], log_probs.device),
            upload(self.lesson.batch.response[index], log_probs.device),
            self.objective.settings,
            _take(self.selected, index, log_probs),
        )

    def metrics(self, log_probs: Tensor) -> Metrics:
        tokens, count = self.tokens, max(1, self.totals.tokens)
        if not tokens.any():
            return dict.fromkeys(("pg_loss", "pg_clipfrac", "pg_clipfrac_lower"), 0.0)
        x, terms = self.inputs(log_probs[tokens], tokens), self._terms(Predictions(log_probs[tokens]), tokens)
        clipped, dual = clipped_tokens(x)
        return {
            "pg_loss": float(terms.policy),
            "pg_clipfrac": int(clipped.sum()) / count,
            "pg_clipfrac_lower": int(dual.sum()) / count,
            "ppo_kl": float((x.old_log_probs - x.log_probs).mean()),
        } | ({} if terms.kl is None else {"kl_loss": float(terms.kl)})

    def _terms(self, predictions: Predictions, index: Tensor) -> PolicyTerms:
        log_probs, entropies = predictions
        weights = upload(self.weights[index], log_probs.device)
        reference = _take(self.lesson.readings.ref_log_probs, index, log_probs)
        return self.objective.policy_terms(
            self.inputs(log_probs, index), weights, reference, entropies, self.totals
        )


class ActorUpdate:
    def __init__(self, config: Config, actor: Learner, objective: Objective, gap: GapWatch) -> None:
        self._config, self._actor, self._objective, self._gap = config, actor, objective, gap

    def plan(self, lesson: Lesson) -> list[Tensor]:
        """The mini-batches of all epochs, in order."""
        return _order(self._config.actor, lesson, self._config.trainer.seed)

    def old_log_probs(self, lesson: Lesson, plan: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The log-probs [T] that must be read before the first update, and the tokens that have one.

        The first update's forward gives its own, so with one mini-batch there is nothing to read.
        """
        batch = lesson.batch
        if lesson.readings.log_probs is not None:
            return lesson.readings.log_probs, batch.everything()
        later = self._worth_running(lesson) & ~plan[0] & (not self._objective.bypasses)
        return self._actor.read(batch, later) if later.any() else torch.zeros(len(later)), later

    def run(self, lesson: Lesson, plan: list[Tensor], old: Tensor, known: Tensor) -> Metrics:
        """Nothing is changed if the first forward shows that the engine cannot be trusted."""
        with self._actor.at_work():
            return self._run(lesson, plan, old, known)

    def _run(self, lesson: Lesson, plan: list[Tensor], old: Tensor, known: Tensor) -> Metrics:
        batch, actor, worth = lesson.batch, self._actor, self._worth_running(lesson)
        if not (worth & plan[0] | known).any() and plan[0].any():
            # A broken engine ties every group, so one group is run for the comparison alone.
            worth = worth | (batch.group == batch.group[batch.response[plan[0]][0]])[batch.response]
        reports = []
        for number, part in enumerate(plan):
            loss, report = self._loss(lesson, part, worth & part, old if number else None, number)
            log_probs = actor.differentiate(batch, loss.tokens, loss)
            if number == 0:
                old, known = torch.where(loss.tokens, log_probs, old), known | loss.tokens
                if self._gap.is_wide(batch, old, known) and not known.all():
                    # The groups that were run are those where the policy is unsure, and rounding counts most.
                    actor.optimizer.discard()
                    old = torch.where(known, old, actor.read(batch, ~known))
                    return self._run(lesson, plan, old, batch.everything())
                if not self._gap.passes(batch, old, known):
                    actor.optimizer.discard()
                    return {}
            reports.append(report | loss.metrics(log_probs) | {"grad_norm": actor.update()})
        kl = {"actor/kl_coef": self._config.actor.kl_loss_coef} if self._config.actor.use_kl_loss else {}
        return _finish("actor", actor, reports) | kl

    def _worth_running(self, lesson: Lesson) -> Tensor:
        targets = lesson.targets
        if not self._objective.skips_rows:
            return targets.trained
        return targets.trained & (spread(targets.advantages.abs(), lesson.batch.response, "amax") != 0)

    def _loss(
        self, lesson: Lesson, part: Tensor, tokens: Tensor, old: Tensor | None, number: int
    ) -> tuple[_PolicyLoss, Metrics]:
        """Rules that look at a whole mini-batch get a forward of their own, so that no split changes them."""
        batch, targets, objective = lesson.batch, lesson.targets, self._objective
        totals = objective.totals(batch, targets.counted & part)
        old = batch.rollout_log_probs if objective.bypasses else old
        loss = _PolicyLoss(objective, lesson, tokens, totals, targets.weights, old)
        report: Metrics = {}
        corrects, select = objective.bypasses and objective.corrects, objective.loss.select
        if not (corrects or select):
            return loss, report

        members = targets.trained & part
        current = self._actor.read(batch, members) if number else lesson.readings.log_probs
        assert current is not None
        if corrects:
            members, weights, report = objective.correct(batch, current, members)
            loss = replace(loss, weights=weights, tokens=tokens & members)
        if select:
            seed = np.random.SeedSequence([self._config.trainer.seed, lesson.step, number]).generate_state(1)
            selected = torch.zeros_like(members)
            x = loss.inputs(current[members], members)
            selected[members] = select(x, torch.Generator().manual_seed(int(seed[0])))
            loss = replace(loss, selected=selected)
        return loss, report


def update_critic(config: Config, critic: Learner, objective: Objective, lesson: Lesson) -> Metrics:
    batch, targets, node, old = lesson.batch, lesson.targets, config.critic, lesson.readings.values
    assert old is not None

    def errors(values: Tensor, index: Tensor, totals: Totals) -> tuple[Tensor, Tensor]:
        before, returns, response = (
            upload(x[index], values.device) for x in (old, targets.returns, batch.response)
        )
        losses, clipped = value_loss(values, before, returns, node.cliprange_value)
        return aggregate(losses, response, totals, node.aggregation), clipped

    def update(part: Tensor) -> Metrics:
        tokens, totals = targets.trained & part, objective.totals(batch, targets.counted & part)
        values = critic.differentiate(batch, tokens, lambda p, index: errors(p.values, index, totals)[0])
        values = values[tokens]
        loss, clipped = errors(values, tokens, totals)
        return {
            "vf_loss": float(loss),
            "vf_clipfrac": int(clipped.sum()) / max(1, totals.tokens),
            "vpred_mean": float(values.sum()) / max(1, len(values)),
            "grad_norm": critic.update(),
        }

    with critic.at_work():
        return _finish("critic", critic, [update(part) for part in _order(node, lesson, config.trainer.seed)])


def _order(node: UpdateConfig, lesson: Lesson, seed: int) -> list[Tensor]:
    parts = lesson.batch.mini_batches(node.ppo_mini_batch_size)
    arrange = np.random.default_rng([seed, lesson.step]).permutation if node.shuffle else np.arange
    return [parts[index] for _ in range(node.ppo_epochs) for index in arrange(len(parts))]


def _finish(name: str, learner: Learner, reports: Iterable[Mapping[str, float]]) -> Metrics:
    """Advance the schedule, and average each figure over the updates in which it is finite."""
    columns = defaultdict(list)
    for report in reports:
        for key, value in report.items():
            columns[key if "/" in key else f"{name}/{key}"].append(value)
    finite = {key: list(filter(math.isfinite, values)) for key, values in columns.items()}
    norm = f"{name}/grad_norm"
    metrics = {key: fmean(values or [math.nan]) for key, values in finite.items()}
    metrics |= {
        f"{name}/lr": learner.optimizer.lr,
        f"{name}/skipped_updates": len(columns[norm]) - len(finite[norm]),
    }
    learner.optimizer.steps += 1
    return metrics


def _take(values: Tensor | None, index: Tensor, like: Tensor) -> Tensor | None:
    return None if values is None else upload(values[index], like.device)
