"""A sharded model that reads batches (`Network`), and one that also learns from them (`Learner`)."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollout.compiler import CompiledLayer
from sharding import fsdp
from sharding.errors import UserError
from sharding.hardware import is_out_of_memory, release_cached_memory, upload
from sharding.ledger import Ledger
from sharding.offload import Offload
from sharding.sync import gather_weights
from sharding.ulysses import SequenceSplit
from sharding.world import World
from trainer.batch import Batch
from trainer.learner import lora
from trainer.learner.attention import PackedAttention, SplitAttention
from trainer.learner.groups import create_model_groups
from trainer.learner.heads import Predictions, Readout
from trainer.learner.optimizer import Optimizer
from trainer.learner.packing import (
    PackedBatch,
    PackLimit,
    divided,
    filler,
    find_local_predictions,
    make_packs,
)
from trainer.outputs.console import print_lines

# From a pack's predictions and their places in the batch, to its share of the loss.
Loss = Callable[[Predictions, Tensor], Tensor]


@dataclass
class Placement:
    """How a model lies on the ranks, and how much it takes at once. The limits shrink if memory runs out."""

    dtype: torch.dtype = torch.float32
    reduce_dtype: torch.dtype = torch.float32
    fsdp: int = 1  # Ranks that share a copy of the weights.
    ulysses: int = 1  # Ranks that share a pack.
    param_offload: bool = False
    optimizer_offload: bool = False
    read_limit: PackLimit = PackLimit()  # noqa: RUF009, as it is frozen.
    train_limit: PackLimit = PackLimit()  # noqa: RUF009
    recompute_above: float = math.inf  # Tokens on a rank. Larger packs keep only each layer's input.
    bucket_bytes: int = 256 << 20
    compiled: bool = False


class Network:
    """Every rank must make the same calls. Results are [T], whole on every rank, and 0 off `tokens`."""

    def __init__(
        self, readout: Readout, weights: Mapping[str, Tensor], world: World, placement: Placement
    ) -> None:
        """`readout` is on the meta device."""
        self.model, self.placement = readout.model, placement
        self.readout: Any = readout
        self._world, self._ledger = world, Ledger()
        groups = create_model_groups(world, fsdp_size=placement.fsdp, ulysses_size=placement.ulysses)
        self._shards = groups.fsdp
        self._sequence = groups.ulysses
        self._copies = groups.replicas
        layers = readout.family.layers(self.model)
        for layer in layers:
            if placement.compiled:
                CompiledLayer(layer, usual_tokens=4096)
            layer.forward = partial(self._run_layer, layer.forward)
        for block in (m for encoder in readout.family.encoders(self.model) for m in encoder.modules()):
            if isinstance(block, GradientCheckpointingLayer):
                block.forward = partial(self._run_layer, block.forward)
        dtypes = placement.dtype, placement.reduce_dtype
        fsdp.shard(readout, layers, self._shards, world.device, dtypes, self._ledger)
        # Taken now, because an error inside a forward leaves gathered weights in the modules.
        named = {lora.plain_name(name): parameter for name, parameter in self.model.named_parameters()}
        fsdp.fill_shards(((p, weights[n]) for n, p in named.items()), self._shards)
        self.parameters: dict[str, Tensor] = {name: p for name, p in named.items() if p.requires_grad}
        self._frozen: dict[str, Tensor] = {name: p for name, p in named.items() if not p.requires_grad}
        self._offload = Offload(partial(map, fsdp.local, self.parameters.values()), placement.param_offload)
        # One for each parameter, so that the weight sync can bring them to the device one at a time.
        self._frozen_offloads = {
            name: Offload(partial(map, fsdp.local, [parameter]), placement.param_offload, frozen=True)
            for name, parameter in self._frozen.items()
        }

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Forwards may run only in here."""
        with self._offload.resident(), self._load_frozen():
            yield

    @contextmanager
    def _load_frozen(self) -> Iterator[None]:
        with ExitStack() as stack:
            for offload in self._frozen_offloads.values():
                stack.enter_context(offload.resident())
            yield

    @torch.no_grad()
    def read(self, batch: Batch, tokens: Tensor) -> Tensor:
        with self.at_work():
            while (results := self._run(batch, tokens, None)) is None:
                pass
        return results

    def _run(self, batch: Batch, tokens: Tensor, loss: Loss | None) -> Tensor | None:
        """None if any rank ran out of memory. The next try is then a smaller one, on all ranks alike."""
        world, placement, ranks = self._world, self.placement, self.placement.ulysses
        limit = placement.train_limit if loss else placement.read_limit
        results = torch.zeros(len(tokens), device=world.device)
        packs = make_packs(batch, tokens, limit, world.rank // ranks, world.size // ranks, ranks)
        for pack in self._reading_ahead(packs):
            world.progress()
            size = len(pack.token_ids) // ranks
            self.readout.recomputes = (
                loss is not None
                and size + (pack.media.patches if pack.media else 0) > placement.recompute_above
            )
            values = self._try(pack, SequenceSplit(self._sequence, self._ledger, size, len(pack.index)), loss)
            if world.sum(torch.tensor(int(values is None))):
                rows = sum(len(batch.episodes[e].rows) for e in batch.episodes_in(pack.index))
                # A lone row of an episode that is divided already cannot get smaller.
                is_least = rows == 1 or len(pack.token_ids) >= limit.tokens + ranks
                sizes = world.gather((size, not is_least) if values is None else None)
                fsdp.reshard(self.readout)
                self._shrink(*min(filter(None, sizes)), training=loss is not None)
                return None
            if values is not None and self._sequence.is_first:
                results.index_copy_(0, upload(pack.index, world.device), values)
            if self._shards.size > 1:
                fsdp.reshard(self.readout)  # A replay relies on every pack gathering the same weights.
        fsdp.reshard(self.readout)
        return world.sum(results).cpu()

    def _reading_ahead(self, packs: Iterator[PackedBatch]) -> Iterator[PackedBatch]:
        """The next pack's media are prepared on other threads meanwhile."""
        for pack, following in pairwise(chain([None], packs, [None])):
            if following is not None and following.media:
                self.readout.media.prefetch(piece.media for piece in following.media.pieces)
            if pack is not None:
                yield pack

    def _try(self, pack: PackedBatch, split: SequenceSplit, loss: Loss | None) -> Tensor | None:
        self._ledger.start()
        try:
            return self._pass(pack, split, loss)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        fsdp.abandon_pass(self.readout, self._world.device)
        release_cached_memory(self._world.device)
        self._ledger.replay()
        self._pass(filler(split.team.size), split, loss)
        return None

    def _pass(self, pack: PackedBatch, split: SequenceSplit, loss: Loss | None) -> Tensor:
        device = self._world.device
        if split.team.size > 1:
            pack = pack.replace(local_indices=find_local_predictions(pack, split.team.rank, split.team.size))
        whole = PackedAttention(pack, device)
        attention = whole if split.team.size == 1 else SplitAttention(whole, split)
        predictions = self.readout(pack.apply(partial(upload, device=device)), attention, split)
        if loss:
            (loss(predictions, pack.index) if len(pack.index) else predictions.values.sum()).backward()
        return predictions.values.detach()

    def _shrink(self, tokens: int, divisible: bool, *, training: bool) -> None:
        placement = self.placement
        if divisible:
            name = "train_limit" if training else "read_limit"
            setattr(placement, name, getattr(placement, name).at_most(tokens * placement.ulysses // 2))
            change = f"at most {tokens // 2:,} tokens at a time"
        elif training and tokens <= placement.recompute_above:
            placement.recompute_above, change = tokens - 1, "activations recomputed"
        else:
            raise UserError(
                f"Out of memory on a single response, with {tokens:,} tokens on a rank. Raise "
                "ulysses_sequence_parallel_size or the number of GPUs, set param_offload and "
                "optimizer_offload, or lower data.max_response_length."
            )
        if self._world.is_first:
            print_lines(f"Out of memory at {tokens:,} tokens on a rank. Going on with {change}.")

    def _run_layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.readout.recomputes:
            return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
        return forward(*args, **kwargs)


class WithoutAdapters:
    """The reference of a LoRA actor."""

    def __init__(self, actor: Network) -> None:
        self._actor = actor

    def read(self, batch: Batch, tokens: Tensor) -> Tensor:
        root = self._actor.readout
        routing, root.routing = root.routing, None  # It chooses its own experts.
        if routing:
            routing.expect(None)
        try:
            with lora.adapters_off(self._actor.model):
                return self._actor.read(batch, tokens)
        finally:
            root.routing = routing


class Learner(Network):
    def __init__(
        self,
        readout: Readout,
        weights: Mapping[str, Tensor],
        world: World,
        placement: Placement,
        make_optimizer: Callable[..., Optimizer],
    ) -> None:
        super().__init__(readout, weights, world, placement)
        self.optimizer = make_optimizer(list(self.parameters.values()), team=self._shards)
        self.flops = 0  # Of this rank's weight products in training, until someone resets it.
        # The export needs the original values of frozen weights that the compute dtype rounds. They are
        # copied, because `weights` may be mapped from files that the user can overwrite.
        self._rounded_names = {name for name, p in self._frozen.items() if _loses_precision(weights[name], p)}
        self._originals = {name: weights[name].clone() for name in self._rounded_names if world.is_first}
        encoders = {p for encoder in readout.family.encoders(self.model) for p in encoder.parameters()}
        used = (p for p in self.model.parameters() if p not in encoders)
        self._flops_a_token = sum(p.numel() * (6 if p.requires_grad else 4) for p in used)
        self._state_offload = Offload(self.optimizer.state_shards, placement.optimizer_offload)

    @property
    def version(self) -> int:
        return self.optimizer.updates

    @contextmanager
    def resident(self, *, optimizer: bool = False) -> Iterator[None]:
        """Trained weights, and optimizer state if asked for, may be touched only in here."""
        with self._offload.resident(), self._state_offload.resident() if optimizer else nullcontext():
            yield

    def trained_weights(self, dtype: torch.dtype, *, in_pieces: bool = False) -> Iterator[tuple[str, Any]]:
        with self.resident():
            yield from self._gather(self.parameters, dtype, in_pieces)

    def weights(
        self, dtype: torch.dtype | None = None, *, in_pieces: bool = False, exact: bool = False
    ) -> Iterator[tuple[str, Any]]:
        """Those of the plain model, with any adapters merged. `exact` ones are not rounded on their way."""
        dtype, layers = dtype or self.placement.dtype, lora.adapted_layers(self.model)
        precise = torch.float32 if exact else dtype
        adapters = (
            {name: x.to(precise, copy=True) for name, x in self.trained_weights(precise)} if layers else {}
        )
        if not layers:
            yield from self.trained_weights(dtype, in_pieces=in_pieces)
        for name, base in self._frozen_weights(dtype, in_pieces, exact):
            owner = name.removesuffix(".weight")
            yield name, lora.merged(owner, base, layers[owner], adapters) if owner in layers else base

    def _frozen_weights(self, dtype: torch.dtype, in_pieces: bool, exact: bool) -> Iterator[tuple[str, Any]]:
        frozen = self._frozen
        if exact:
            yield from self._originals.items()
            frozen = {
                name: parameter for name, parameter in frozen.items() if name not in self._rounded_names
            }
            dtype = self.placement.dtype
        if self._shards.size == 1:  # An offloaded base never has to fit on the device beside the engine.
            for name, parameter in frozen.items():
                with self._frozen_offloads[name].resident():
                    yield name, fsdp.local(parameter)
        elif frozen:
            with self._load_frozen():
                yield from self._gather(frozen, dtype, in_pieces)

    def _gather(self, parameters: Mapping[str, Tensor], dtype: torch.dtype, in_pieces: bool) -> Any:
        return gather_weights(
            parameters, self._shards, dtype, self.placement.bucket_bytes, in_pieces=in_pieces
        )

    def update(self) -> float:
        """Offloaded optimizer state comes back only for this, when the activations are gone."""
        with self.resident(optimizer=True):
            return self.optimizer.update()

    def differentiate(self, batch: Batch, tokens: Tensor, loss: Loss) -> Tensor:
        """Leave the gradient of the summed `loss` for the optimizer, and return the predictions."""

        def scaled(predictions: Predictions, index: Tensor) -> Tensor:
            # FSDP averages over its ranks, but each share is already divided by a global count.
            return loss(predictions, index) * (self._shards.size * self.optimizer.loss_scale)

        while True:
            self.optimizer.discard()
            apart = divided(batch, tokens, self.placement.train_limit)
            whole = (
                _on_whole_episodes(scaled, batch, apart, self.read(batch, apart)) if apart.any() else scaled
            )
            if (results := self._run(batch, tokens, whole)) is None:
                continue
            for gradient in self.optimizer.gradients():
                self._copies.sum(gradient)  # Hybrid sharding: once an update, not once a micro-batch.
            if self.optimizer.accept_scale():
                return results

    def _pass(self, pack: PackedBatch, split: SequenceSplit, loss: Loss | None) -> Tensor:
        self.flops += self._flops_a_token * split.tokens if loss else 0
        return super()._pass(pack, split, loss)


def _loses_precision(weight: Tensor, parameter: Tensor) -> bool:
    return torch.promote_types(weight.dtype, parameter.dtype) != parameter.dtype


def _on_whole_episodes(loss: Loss, batch: Batch, apart: Tensor, values: Tensor) -> Loss:
    """A loss may depend on all of an episode. The tokens that are in other packs enter it as constants."""

    def completed(predictions: Predictions, index: Tensor) -> Tensor:
        others = (apart & torch.isin(batch.response, batch.response[index])).index_fill(0, index, False)
        constants, entropies = upload(values[others], predictions.values.device), predictions.entropies
        entropies = None if entropies is None else torch.cat((entropies, torch.zeros_like(constants)))
        joined = Predictions(torch.cat((predictions.values, constants)), entropies)
        return loss(joined, torch.cat((index, others.nonzero()[:, 0])))

    return completed
