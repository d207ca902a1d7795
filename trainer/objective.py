"""The config's choice among `algorithms`: from rewards to advantages, and from those to a loss."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from algorithms import correction
from algorithms.advantages import ESTIMATORS, AdvantageInputs, lambda_returns, on_last_token
from algorithms.aggregation import Totals, aggregate
from algorithms.kl import KL_FORMS, adapt_coefficient
from algorithms.losses import POLICY_LOSSES, LossInputs, LossSettings, PolicyLoss
from algorithms.segments import discounted_sums, reduce
from sharding.errors import UserError, nearest
from trainer.batch import Batch
from trainer.config.checks import rejection_tests
from trainer.config.schema import Config
from trainer.plugins import load_object


@dataclass(frozen=True)
class Readings:
    """[T] each: what the models make of a batch before any update. None where nothing needs it yet."""

    log_probs: Tensor | None = None
    ref_log_probs: Tensor | None = None
    values: Tensor | None = None


@dataclass(frozen=True)
class Targets:
    """What an update aims at. [T] each, but for `rewards`."""

    rewards: Tensor  # [R] After the KL penalty.
    advantages: Tensor
    returns: Tensor
    counted: Tensor  # Tokens in the denominators.
    trained: Tensor  # Those of them that rejection left in the loss.
    weights: Tensor  # Importance weights on the policy term.


@dataclass(frozen=True)
class PolicyTerms:
    """A pack's share of each term of the actor's loss."""

    policy: Tensor
    kl: Tensor | None
    total: Tensor


def find(key: str, name: str, table: Mapping[str, Any]) -> Any:
    """A built-in by its name, or the user's own as `file.py:function`."""
    if name in table:
        return table[name]
    path, _, attribute = name.rpartition(":")
    if path:
        return load_object(path, attribute)
    guess = f" (did you mean {close}?)" if (close := nearest(name, table)) else ""
    raise UserError(
        f"{key}={name} is not supported{guess}. Choose from {', '.join(table)}, "
        "or name a function of your own as file.py:function."
    )


class Objective:
    def __init__(self, config: Config) -> None:
        self._config = config
        actor, algorithm = config.actor, config.algorithm
        self._correction = algorithm.rollout_correction
        self._tests = rejection_tests(self._correction)
        self._reinforce = self._correction.loss_type == "reinforce"
        self._estimator = find("algorithm.adv_estimator", algorithm.adv_estimator, ESTIMATORS)
        self._loss_kl = find("actor.kl_loss_type", actor.kl_loss_type, KL_FORMS)
        self._reward_kl = find("algorithm.kl_penalty", algorithm.kl_penalty, KL_FORMS)
        mode = "gpg" if self._reinforce else actor.policy_loss.loss_mode
        loss = find("actor.policy_loss.loss_mode", mode, POLICY_LOSSES)
        self.loss = loss if isinstance(loss, PolicyLoss) else PolicyLoss(loss, zero_without_advantage=False)
        given = actor.model_dump() | actor.policy_loss.model_dump()
        self.settings = LossSettings(**{field.name: given[field.name] for field in fields(LossSettings)})
        self.kl_coefficient = algorithm.kl_ctrl.kl_coef

    @property
    def bypasses(self) -> bool:
        """The engine's log-probs stand in for the old ones, and corrections follow each update."""
        return self._correction.bypass_mode

    @property
    def corrects(self) -> bool:
        return bool(self._tests) or self._weighs

    @property
    def needs_old_log_probs(self) -> bool:
        """Before the advantages, that is. Otherwise the first update's own forward gives them."""
        in_reward = self._config.algorithm.use_kl_in_reward and not self.bypasses
        return in_reward or self.corrects or self.loss.select is not None

    @property
    def skips_rows(self) -> bool:
        """Whether an episode without advantage adds exactly nothing to the gradient."""
        actor = self._config.actor
        regularised = actor.entropy_coeff != 0 or (actor.use_kl_loss and actor.kl_loss_coef != 0)
        return self.loss.zero_without_advantage and not regularised

    @property
    def _weighs(self) -> bool:
        return bool(self._correction.rollout_is) and (self._reinforce or not self.bypasses)

    # From rewards to advantages

    def reward_kl(self, batch: Batch, readings: Readings) -> Tensor:
        """[T] The divergence that the reward is penalised by."""
        if not self._config.algorithm.use_kl_in_reward:
            return torch.zeros(len(batch.response), dtype=torch.float64)
        old = batch.rollout_log_probs if self.bypasses else readings.log_probs
        assert old is not None
        divergences = self._reward_kl(old, readings.ref_log_probs)
        _check_per_token(f"algorithm.kl_penalty={self._config.algorithm.kl_penalty}", divergences, old)
        return divergences.double()

    def final_rewards(self, batch: Batch, kl: Tensor) -> Tensor:
        return batch.scores - self.kl_coefficient * reduce(kl, batch.response, "sum", len(batch.episodes))

    def targets(self, batch: Batch, readings: Readings) -> tuple[Targets, dict[str, float]]:
        algorithm = self._config.algorithm
        kept, weights = batch.everything(), torch.ones(len(batch.response))
        metrics: dict[str, float] = {}
        if self.corrects and not self.bypasses:
            assert readings.log_probs is not None
            kept, weights, metrics = self.correct(batch, readings.log_probs, kept)

        kl = self.reward_kl(batch, readings)
        rewards, response = self.final_rewards(batch, kl * kept), batch.response[kept]
        inputs = AdvantageInputs(
            rewards,
            batch.group,
            on_last_token(batch.scores, response) - self.kl_coefficient * kl[kept],
            response,
            self._config.rollout.n,
            algorithm.gamma,
            algorithm.lam,
            algorithm.norm_adv_by_std_in_grpo,
            values=None if readings.values is None else readings.values[kept].double(),
            greedy_rewards=_greedy_rewards(batch) if algorithm.adv_estimator == "remax" else None,
            components=self._components(batch) if algorithm.adv_estimator == "gdpo" else (),
        )
        advantages, returns = torch.zeros(2, len(kept))
        if kept.any():
            advantages[kept] = self._estimate(inputs)
            returns[kept] = self._returns(inputs, advantages[kept]).float()
        if algorithm.use_kl_in_reward:
            metrics |= self._control_kl(batch, kl)

        masked = [algorithm.mask_truncated_responses and e.finish_reason == "length" for e in batch.episodes]
        counted = ~torch.tensor(masked, dtype=torch.bool)[batch.response]
        return Targets(rewards, advantages, returns, counted, counted & kept, weights), metrics

    def correct(
        self, batch: Batch, log_probs: Tensor, tokens: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, float]]:
        """Which of `tokens` pass rejection, and their importance weights, both [T]."""
        log_ratio, response = (log_probs - batch.rollout_log_probs)[tokens], batch.response[tokens]
        kept, weights = tokens.clone(), torch.ones(len(tokens))
        if not tokens.any():
            return kept, weights, {}
        kept[tokens] = accepted = correction.accepted_tokens(log_ratio, response, self._tests)
        if self._weighs and (level := self._correction.rollout_is):
            bounds = correction.Bounds.parse(self._correction.rollout_is_threshold)
            weights[tokens] = correction.importance_weights(log_ratio, response, level, bounds)
            if self._correction.rollout_is_batch_normalize:
                weights /= correction.mean_weight(weights[tokens], response, level)
        metrics = {
            "rollout_corr/rollout_is_mean": float(weights[tokens].mean()),
            "rollout_corr/rollout_rs_masked_fraction": float((~accepted).float().mean()),
        }
        return kept, weights, metrics

    def _estimate(self, inputs: AdvantageInputs) -> Tensor:
        advantages = self._estimator(inputs)
        if not isinstance(advantages, Tensor) or advantages.shape != inputs.response.shape:
            raise UserError(
                f"{self._config.algorithm.adv_estimator} must return a tensor with one advantage for each "
                "token. Spread one for each response with `advantages[x.response]`."
            )
        return advantages.float()

    def _returns(self, inputs: AdvantageInputs, advantages: Tensor) -> Tensor:
        if inputs.values is not None:
            return lambda_returns(inputs)
        discount = {"reinforce_plus_plus": inputs.gamma, "remax": 1.0}.get(
            self._config.algorithm.adv_estimator
        )
        return (
            advantages
            if discount is None
            else discounted_sums(inputs.token_rewards, inputs.response, discount)
        )

    def _components(self, batch: Batch) -> tuple[tuple[float, Tensor], ...]:
        keys, weights = self._config.algorithm.gdpo_reward_keys, self._config.algorithm.gdpo_reward_weights
        parts = [[e.grade.number(key, "algorithm.gdpo_reward_keys") for e in batch.episodes] for key in keys]
        return tuple(zip(weights or [1.0] * len(keys), torch.tensor(parts, dtype=torch.float64), strict=True))

    def _control_kl(self, batch: Batch, kl: Tensor) -> dict[str, float]:
        control, used = self._config.algorithm.kl_ctrl, self.kl_coefficient
        if not batch.episodes:
            return {}
        mean = float(reduce(kl, batch.response, "mean").mean())
        if control.type == "adaptive":
            responses = len(batch.episodes)
            self.kl_coefficient = adapt_coefficient(used, mean, control.target_kl, responses, control.horizon)
        return {"actor/reward_kl_penalty": mean, "actor/reward_kl_penalty_coeff": used}

    # From advantages to a loss

    def totals(self, batch: Batch, counted: Tensor) -> Totals:
        length_scale = self._config.actor.loss_scale_factor or self._config.rollout.response_length
        return Totals(int(counted.sum()), len(batch.episodes_in(counted)), length_scale)

    def policy_terms(
        self,
        x: LossInputs,
        weights: Tensor,
        ref_log_probs: Tensor | None,
        entropies: Tensor | None,
        totals: Totals,
    ) -> PolicyTerms:
        actor = self._config.actor
        mode = actor.aggregation
        losses = self.loss.per_token(x)
        _check_per_token(f"actor.policy_loss.loss_mode={actor.policy_loss.loss_mode}", losses, x.log_probs)
        policy_mode = self.loss.select_aggregation(actor.loss_agg_mode)
        total = policy = aggregate(losses * weights, x.response, totals, policy_mode)
        kl = None
        if actor.use_kl_loss:
            divergences = self._loss_kl(x.log_probs, ref_log_probs)
            _check_per_token(f"actor.kl_loss_type={actor.kl_loss_type}", divergences, x.log_probs)
            kl = aggregate(divergences, x.response, totals, mode)
            total = total + actor.kl_loss_coef * kl
        if entropies is not None:
            total = total - actor.entropy_coeff * aggregate(entropies, x.response, totals, mode)
        return PolicyTerms(policy, kl, total)


def _check_per_token(setting: str, values: Any, log_probs: Tensor) -> None:
    """Raise UserError unless `values` match `log_probs`. A scalar would broadcast, and scale the gradient."""
    if not isinstance(values, Tensor) or values.shape != log_probs.shape:
        found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise UserError(
            f"{setting} must return one value per token, with shape {tuple(log_probs.shape)}, but returned "
            f"{found}. Do not sum or average: actor.loss_agg_mode does that over the whole mini-batch."
        )
    if log_probs.requires_grad and not values.requires_grad and values.any():
        raise UserError(
            f"{setting} returned values without a gradient, so it would train nothing. Compute them from "
            "the current log-probs with torch operations, and do not detach the result."
        )


def _greedy_rewards(batch: Batch) -> Tensor:
    baselines = [group.greedy.grade.reward for group in batch.groups if group.greedy]
    return torch.tensor(baselines, dtype=torch.float64)[batch.group]
