"""The root modules that FSDP wraps: a `transformers` model, and what is read off its last layer."""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rollout.attention import Backend
from rollout.families import Family, Shape
from rollout.media.insets import features_of
from sharding.hardware import round_down
from sharding.ulysses import SequenceSplit
from trainer.learner.logprobs import log_probs_and_entropies
from trainer.learner.packing import PackedBatch
from trainer.learner.routing import Routing

if TYPE_CHECKING:
    from rollout.media.reader import Reader

LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 28}


def keeps_logits(shape: Shape) -> bool:
    """A token's logits stay for the backward if they are fewer than what its MLPs keep anyway."""
    return shape.vocab <= 3 * shape.layers * shape.mlp


class Predictions(NamedTuple):
    """[N] in fp32, one for each (source, target) pair of a pack."""

    values: Tensor  # A policy's log-probs, or a critic's values.
    entropies: Tensor | None = None


class Readout(nn.Module):
    def __init__(self, model: Any, family: Family, media: "Reader | None" = None) -> None:
        super().__init__()
        self.model = model
        self.family, self.media, self.shape = family, media, Shape.of(model.config)
        self.routing: Routing | None = None
        self.recomputes = False  # The pack at hand is too large for its activations to be kept.

    def forward(self, pack: PackedBatch, attention: Backend, split: SequenceSplit) -> Predictions:
        """Each rank of a sequence split runs its own run of the tokens, and all get every prediction."""
        count = len(pack.token_ids) // split.team.size
        own = slice(split.team.rank * count, (split.team.rank + 1) * count)
        if self.routing:
            self.routing.expect(None if pack.routes is None else pack.routes[own])
        hidden = self._hidden_states(pack, own, attention)
        # A lookup, as its backward adds repeated sources in a fixed order. That of indexing does not.
        if split.team.size == 1:
            return self.read(F.embedding(pack.sources, hidden), pack.targets)
        indices = pack.local_indices
        assert indices is not None
        local_sources = pack.sources[indices] - own.start
        values, entropies = self.read(F.embedding(local_sources, hidden), pack.targets[indices])
        return Predictions(
            split.join(values, indices), None if entropies is None else split.join(entropies, indices)
        )

    def _hidden_states(self, pack: PackedBatch, own: slice, attention: Backend) -> Tensor:
        model, token_ids = self.model, pack.token_ids[own]
        pieces = [piece.within(own.start, own.stop) for piece in (pack.media.pieces if pack.media else ())]
        media = None
        if self.media:
            encode = partial(self.media.encode, model.base_model, device=token_ids.device)
            media = features_of([piece for piece in pieces if len(piece.rows)], encode)
        positions = (pack.positions if pack.rotary is None else pack.rotary)[..., own]
        hidden = self.family.hidden_states(model, token_ids, positions, attention, media)
        if not media and torch.is_grad_enabled():  # All ranks must reduce the same gradients.
            unused = [
                p for encoder in self.family.encoders(model) for p in encoder.parameters() if p.requires_grad
            ]
            hidden = hidden + 0 * sum(p.flatten()[0] for p in unused) if unused else hidden
        return hidden

    def read(self, hidden: Tensor, targets: Tensor) -> Predictions:
        raise NotImplementedError


class ValueReadout(Readout):
    def read(self, hidden: Tensor, targets: Tensor) -> Predictions:
        head = self.model.score
        return Predictions(hidden.float() @ head.weight[0].float() + head.bias.float())


class PolicyReadout(Readout):
    """Logits are made a chunk at a time, and again for the backward, unless keeping them costs little."""

    def __init__(
        self,
        model: Any,
        family: Family,
        temperature: float,
        with_entropy: bool = False,
        media: "Reader | None" = None,
    ) -> None:
        super().__init__(model, family, media)
        self._temperature = temperature
        self._with_entropy = with_entropy

    def read(self, hidden: Tensor, targets: Tensor) -> Predictions:
        if torch.is_grad_enabled() and not self.recomputes and keeps_logits(self.shape):
            log_probs, entropies = self._read_chunk(hidden, targets)
            return Predictions(log_probs, entropies if self._with_entropy else None)
        # A round number of rows, because a ragged one slows the product by a quarter.
        rows = max(1, round_down(LOGITS_AT_ONCE[hidden.device.type] // self.shape.vocab))
        chunks = [
            checkpoint(self._read_chunk, *chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in zip(hidden.split(rows), targets.split(rows), strict=True)
        ]
        log_probs, entropies = map(torch.cat, zip(*chunks, strict=True))
        return Predictions(log_probs, entropies if self._with_entropy else None)

    def _read_chunk(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        product = self.family.head(self.model)(hidden)
        logits = self.family.after_head(self.model.config, product)
        # A product's backward does not read its result. That of a cap may.
        return log_probs_and_entropies(
            logits, targets, self._temperature, self._with_entropy, overwrite=logits is product
        )
