"""The check that the engine sampled from the policy that is about to be trained."""

import math
from collections.abc import Callable

from torch import Tensor

from sharding.errors import UserError
from trainer.batch import Batch

_MAX_SKIPS = 3  # In a row.


class GapWatch:
    def __init__(self, limit: float, report: Callable[[str], None]) -> None:
        self.metrics: dict[str, float] = {}  # Of the last comparison.
        self.skips = 0  # In a row, up to the last comparison.
        self._limit = limit
        self._report = report

    def is_wide(self, batch: Batch, log_probs: Tensor, tokens: Tensor) -> bool:
        if not len(gaps := (log_probs - batch.rollout_log_probs)[tokens].abs()):
            return False
        # On a handful of tokens, rounding alone can lift the mean over the limit.
        doubt = 2 * float(gaps.std(correction=0)) / math.sqrt(len(gaps))
        return not float(gaps.mean()) - min(doubt, self._limit) <= self._limit

    def passes(self, batch: Batch, log_probs: Tensor, tokens: Tensor) -> bool:
        """Compare the trainer's `log_probs` [T] with the engine's, on `tokens`."""
        self.metrics = {}
        if not tokens.any():
            return self.skips == 0
        ours, theirs = log_probs[tokens], batch.rollout_log_probs[tokens]
        gaps, differences = (ours - theirs).abs(), (ours.exp() - theirs.exp()).abs()
        gap = float(gaps.mean())
        self.skips = self.skips + 1 if self.is_wide(batch, log_probs, tokens) else 0
        self.metrics = {
            "training/rollout_probs_diff_max": float(differences.max()),
            "training/rollout_probs_diff_mean": float(differences.mean()),
            "training/rollout_probs_diff_std": float(differences.std(correction=0)),
            "training/rollout_log_prob_gap": gap,
            "training/step_skipped": float(self.skips > 0),
            "rollout_corr/kl": float((theirs - ours).mean()),
        }
        if self.skips:
            self._report(f"No update: engine and trainer log-probs differ by {gap:.3g} on average.")
        return self.skips == 0

    def stop_if_broken(self) -> None:
        if self.skips >= _MAX_SKIPS:
            raise UserError(
                f"The engine's log-probs differed from the trainer's by more than {self._limit} for "
                f"{_MAX_SKIPS} steps in a row. Likely causes are a model too sensitive for 16 bits (try "
                "actor_rollout_ref.rollout.dtype=float32), a very low temperature, weights that have "
                "diverged, or faulty hardware. To train regardless, raise trainer.max_log_prob_gap."
            )
