"""Policy and value losses. Each returns one loss per token, [T], and leaves aggregation to its caller."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from algorithms.aggregation import Aggregation
from algorithms.segments import spread


@dataclass(frozen=True)
class LossSettings:
    clip_ratio_low: float = 0.2
    clip_ratio_high: float = 0.2
    clip_ratio_c: float = 3.0
    tau_pos: float = 1.0
    tau_neg: float = 1.05
    clip_cov_ratio: float = 0.0002
    clip_cov_lb: float = 1.0
    clip_cov_ub: float = 5.0
    kl_cov_ratio: float = 0.0002
    ppo_kl_coef: float = 0.1


@dataclass(frozen=True)
class LossInputs:
    """Whole responses, but not always a whole mini-batch."""

    log_probs: Tensor  # [T] Carries the gradient.
    old_log_probs: Tensor  # [T]
    advantages: Tensor  # [T]
    response: Tensor  # [T] Which response each token belongs to.
    settings: LossSettings
    selected: Tensor | None = None  # [T] bool, from the loss's `select`.

    @property
    def log_ratio(self) -> Tensor:
        return (self.log_probs - self.old_log_probs).clamp(-20, 20)


@dataclass(frozen=True)
class PolicyLoss:
    per_token: Callable[[LossInputs], Tensor]
    aggregation: Aggregation | None = None  # Set where the method has its own.
    # Picks tokens out of a whole mini-batch, so that the choice does not depend on the split.
    select: Callable[[LossInputs, torch.Generator], Tensor] | None = None
    zero_without_advantage: bool = True  # So that rows with no advantage need not be run.
    fixes_aggregation: bool = False  # `aggregation` holds even if another is configured, as in verl.

    def select_aggregation(self, configured: Aggregation | None) -> Aggregation:
        """The aggregation of the policy term, given the config's `loss_agg_mode`."""
        if configured and not self.fixes_aggregation:
            return configured
        return self.aggregation or "token-mean"


def _clip(ratio: Tensor, x: LossInputs) -> Tensor:
    return ratio.clamp(1 - x.settings.clip_ratio_low, 1 + x.settings.clip_ratio_high)


def _pessimistic(ratio: Tensor, x: LossInputs) -> Tensor:
    return torch.maximum(-x.advantages * ratio, -x.advantages * _clip(ratio, x))


def clipped_tokens(x: LossInputs) -> tuple[Tensor, Tensor]:
    """Where the ratio clip and the dual clip take hold, as two [T] bool."""
    ratio = x.log_ratio.exp()
    clipped = -x.advantages * _clip(ratio, x) > -x.advantages * ratio
    return clipped, (x.advantages < 0) & (ratio > x.settings.clip_ratio_c)


def vanilla(x: LossInputs) -> Tensor:
    """PPO (arXiv:1707.06347) with DAPO's two bounds (2503.14476) and the dual clip (1912.09729)."""
    losses = _pessimistic(x.log_ratio.exp(), x)
    return torch.where(x.advantages < 0, losses.minimum(-x.advantages * x.settings.clip_ratio_c), losses)


def gspo(x: LossInputs) -> Tensor:
    """One ratio for a whole response (arXiv:2507.18071)."""
    mean = spread((x.log_probs - x.old_log_probs).detach(), x.response, "mean")
    return _pessimistic((mean + (x.log_probs - x.log_probs.detach())).clamp(max=10).exp(), x)


def cispo(x: LossInputs) -> Tensor:
    """Clip the weight of a token's gradient instead of dropping it (arXiv:2506.13585)."""
    return -_clip(x.log_ratio.exp(), x).detach() * x.advantages * x.log_probs


def gpg(x: LossInputs) -> Tensor:
    """The plain policy gradient (arXiv:2504.02546)."""
    return -x.advantages * x.log_probs


def sapo(x: LossInputs) -> Tensor:
    """A smooth gate in place of the clip (arXiv:2511.20347)."""
    tau = torch.where(x.advantages > 0, x.settings.tau_pos, x.settings.tau_neg)
    return -x.advantages * 4 / tau * (tau * (x.log_ratio.exp() - 1)).sigmoid()


def geo_mean(x: LossInputs) -> Tensor:
    """The geometric mean of a response's ratios, clipped in log space (arXiv:2507.20673)."""
    sign, log_ratio = x.advantages.sign(), x.log_ratio
    clipped = log_ratio.clamp(-x.settings.clip_ratio_low, x.settings.clip_ratio_high)
    cautious = sign * torch.minimum(sign * log_ratio, sign * clipped)
    return -spread(x.advantages, x.response, "mean") * spread(cautious, x.response, "mean").exp()


def clip_cov(x: LossInputs) -> Tensor:
    """Drop a few tokens whose advantage and log-prob move together (arXiv:2505.22617)."""
    assert x.selected is not None
    return _pessimistic(x.log_ratio.exp(), x).masked_fill(x.selected, 0)


def kl_cov(x: LossInputs) -> Tensor:
    """Hold back the tokens whose advantage and log-prob move together most (arXiv:2505.22617)."""
    assert x.selected is not None
    return -x.advantages * x.log_ratio.exp() + x.selected * x.settings.ppo_kl_coef * x.log_ratio.abs()


def select_for_clip_cov(x: LossInputs, generator: torch.Generator) -> Tensor:
    covariance, settings = _covariance(x), x.settings
    eligible = (
        (settings.clip_cov_lb < covariance) & (covariance < settings.clip_cov_ub) & ~clipped_tokens(x)[0]
    )
    lots = (
        torch.rand(len(eligible), generator=generator, device=generator.device).to(eligible.device) + eligible
    )
    return _highest(lots, settings.clip_cov_ratio) & eligible


def select_for_kl_cov(x: LossInputs, generator: torch.Generator) -> Tensor:
    return _highest(_covariance(x), x.settings.kl_cov_ratio)


def _covariance(x: LossInputs) -> Tensor:
    return (x.advantages - x.advantages.mean()) * (x.log_probs - x.log_probs.mean())


def _highest(values: Tensor, share: float) -> Tensor:
    count = min(len(values), max(1, int(share * len(values))))
    return torch.zeros_like(values, dtype=torch.bool).index_fill_(0, values.topk(count).indices, True)


POLICY_LOSSES: dict[str, PolicyLoss] = {
    "cispo": PolicyLoss(cispo),
    "clip_cov": PolicyLoss(clip_cov, select=select_for_clip_cov),
    "geo_mean": PolicyLoss(geo_mean, "seq-mean-token-mean", fixes_aggregation=True),
    "gpg": PolicyLoss(gpg),
    "gspo": PolicyLoss(gspo, "seq-mean-token-mean"),
    "kl_cov": PolicyLoss(kl_cov, select=select_for_kl_cov, zero_without_advantage=False),
    "sapo": PolicyLoss(sapo, "seq-mean-token-mean", fixes_aggregation=True),
    "vanilla": PolicyLoss(vanilla),
}


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, clip_range: float
) -> tuple[Tensor, Tensor]:
    """The clipped squared error [T], and where the clipped term is the larger."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip_range, old_values + clip_range) - returns).square()
    return 0.5 * torch.where(clipped > plain, clipped, plain), clipped > plain
