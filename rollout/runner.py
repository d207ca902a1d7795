"""Owns this rank's part of the engine's model and KV cache, and runs plans on them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout import compiler
from rollout.graphs import Graphs, padded_rows
from rollout.layout import kv_shape
from rollout.media.insets import Features, features_of
from rollout.model import ModelSource
from rollout.paged import PagedAttention
from rollout.routes import record_routes
from rollout.sampler import rank, sample
from rollout.types import EngineConfig, Sampled, StepPlan
from rollout.weights import EngineWeights
from sharding.errors import UserError
from sharding.hardware import (
    download,
    memory_bytes,
    round_down,
    staged,
    synchronize,
    upload,
    uses_numba,
    uses_triton,
)
from sharding.memory import allocate_region
from sharding.pipeline import Elsewhere, Inlet, Outbox, Replica
from sharding.tensor import join_columns

Outcome = Callable[[], Sampled]  # Waits for the device.


class Runner:
    def __init__(
        self,
        source: ModelSource,
        config: EngineConfig,
        dtype: torch.dtype,
        device: torch.device,
        replica: Replica,
    ) -> None:
        self._family, self._config, self._shape = source.family, config, source.shape
        self._device, self._dtype, self._replica = device, dtype, replica
        self._model = source.skeleton(dtype)
        self._banned = torch.tensor(source.unsampled_ids, dtype=torch.int64, device=device)
        self.weights = EngineWeights(self._model, source.family, device, replica, config.lazy_release)
        stages = replica.pipeline
        self.outbox = Outbox(stages, [] if replica.is_last_stage else [stages.rank - 1], stages.size)
        if config.compile or (
            config.compile is None and compiler.pays(source.config) and compiler.works_on(device)
        ):
            replays = device.type == "cpu" and replica.tensor.size == 1 and source.family.is_listed
            for layer in source.family.layers(self._model):
                if not isinstance(layer, Elsewhere):
                    compiled = compiler.CompiledLayer(layer, usual_tokens=64, replays=replays)
                    self.weights.on_unpack.append(compiled.forget)

        # Token ids and positions. Like every input of a graph, they stay at one address.
        most = max(compiler.FEWEST_ROWS, padded_rows(config.max_num_batched_tokens))
        self._inputs = torch.zeros(1 + source.family.rotary_axes, most, dtype=torch.int64, device=device)
        self._drawn = self._inputs[0, :0]  # The last plan's tokens.
        self._inlet = self._model.get_submodule(source.family.embedding_name)
        if isinstance(self._inlet, Inlet):
            self._inlet.hidden = torch.zeros(most, source.shape.hidden, dtype=dtype, device=device)
        self.routes = (
            record_routes(self._model, source.family, most, device) if source.family.router else None
        )
        self._passed_on = () if self.routes is None else (self.routes,)  # From stage to stage.
        self._encode: Any = None
        if source.media and not isinstance(source.family.encoders(self._model)[0], Elsewhere):
            self._encode = source.media.cached_encoder(self._model.base_model, device)
            self.weights.on_unpack.append(self._encode.cache_clear)

        layers, kv_heads, head_dim = kv_shape(source, replica)
        self._cache_shape = (layers, -1, config.block_size, 2, kv_heads, head_dim)
        self._block_bytes = -math.prod(self._cache_shape) * dtype.itemsize
        self._longest_table = -(-(config.max_model_len or source.context_length) // config.block_size)
        blocks = config.num_blocks or self._plan_blocks(source)
        self.cache_region = allocate_region(self._cache_bytes(blocks), device, config.lazy_release)
        self._lay_out(blocks)

    def _cache_bytes(self, blocks: int) -> int:
        return (blocks + 1) * self._block_bytes  # One more, for the scratch block.

    def _plan_blocks(self, source: ModelSource) -> int:
        free, total = memory_bytes(self._device)
        config, shape = self._config, self._shape
        free = max(0, free - config.reserved_bytes)
        # What a forward needs beside the pool: the widest activations, the sampler's copies of
        # the logits, and attention's scores.
        working = 4 * (
            config.max_num_batched_tokens * 4 * (shape.mlp + shape.hidden)
            + config.max_num_seqs * (2 if uses_triton(self._device) else 6) * shape.vocab
        )
        if source.media:
            working += source.media.working_bytes(self._longest_table * config.block_size)
        # A host's memory is shared with everything else that runs on it.
        # A GPU's will shrink, as libraries take buffers and the trainer's allocator fragments.
        budget = free - working - total // 10 if self._device.type == "cuda" else round_down(free / 2)
        if config.gpu_memory_utilization is not None:
            budget = min(budget, int(config.gpu_memory_utilization * total) - self.weights.nbytes)
        blocks = min(self._replica.team.gather(budget // self._block_bytes))  # One table serves them all.
        if blocks < 1:
            raise UserError(
                f"No memory is left for the KV cache: the engine's weights take "
                f"{self.weights.nbytes / 2**30:.2f} GiB, and {free / 2**30:.1f} of {total / 2**30:.1f} GiB "
                f"are free. Raise gpu_memory_utilization (now {config.gpu_memory_utilization}), "
                "free some memory or use a smaller model."
            )
        return min(blocks, config.max_num_seqs * (self._longest_table + 1))

    def map_cache(self) -> None:
        """A pool that we planned gives way to whoever has taken memory since, down to one sequence."""
        blocks = self.num_blocks
        while True:
            try:
                self.cache_region.map(self._cache_bytes(blocks))
                break
            except torch.OutOfMemoryError:
                blocks = blocks * 3 // 4
                # The ranks of a replica would have to agree on the size.
                if self._config.num_blocks or self._replica.team.size > 1 or blocks <= self._longest_table:
                    raise
        if blocks < self.num_blocks:  # What just fits would leave no room for a forward.
            self.cache_region.release()
            blocks = max(self._longest_table + 1, blocks * 3 // 4)
            self.cache_region.map(self._cache_bytes(blocks))
            self._lay_out(blocks)

    def _lay_out(self, blocks: int) -> None:
        """Put a pool of so many blocks at the start of its region."""
        config, device = self._config, self._device
        heads = self._shape.heads // self._replica.tensor.size
        self.num_blocks = blocks
        self._cache = (
            self.cache_region.data[: self._cache_bytes(blocks)].view(self._dtype).view(self._cache_shape)
        )
        self.graphs: Graphs | None = None
        if uses_numba(self._cache) and config.block_size * self._dtype.itemsize % 4 == 0:  # Whole words.
            from rollout.cpu_tiled import CpuAttention

            self._attention: Any = CpuAttention(self._cache, heads, config.share_prefixes)
            return
        if not uses_triton(device):
            self._attention = PagedAttention(self._cache, config.share_prefixes)
            return
        from rollout.tiled import TiledAttention

        sizes = self._inputs.shape[1], config.max_num_seqs, self._longest_table
        self._attention = TiledAttention(self._cache, heads, *sizes, share_prefixes=config.share_prefixes)
        if device.type == "cuda" and config.graphs and self._can_capture():
            self.graphs = Graphs(device, min(config.max_num_seqs, config.max_num_batched_tokens))

    def _can_capture(self) -> bool:
        """Elsewhere a grouped product asks the device for its sizes, as code that we do not know may."""
        grouped = self._dtype == torch.bfloat16 and torch.cuda.get_device_capability(self._device)[0] == 9
        return self._family.is_listed and (grouped or not self._family.router)

    @torch.inference_mode()
    def run(self, plan: StepPlan) -> Outcome:
        """Queue a plan. Every rank of the replica runs every plan in order. Only the leader samples."""
        replica, config = self._replica, self._model.config
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            hidden = self._hidden_states(plan)
            if not replica.is_last_stage:
                self.outbox.post(hidden, *(buffer[: len(hidden)] for buffer in self._passed_on))
                return lambda: Sampled([], [], [])
            routes = None
            if self.routes is not None:  # Waiting for the download below waits for this one too.
                routes = self.routes[: len(hidden)].to("cpu", non_blocking=True, copy=True).numpy()
            if len(plan.picks.rows):
                logits = self._family.head(self._model)(hidden[upload(plan.picks.rows, self._device)])
                logits = join_columns(logits, self._shape.vocab, replica.tensor)
                if replica.is_leader:
                    logits = self._family.after_head(config, logits)
                    drawn = sample(logits, plan.picks, self._banned)
                    ranking = rank(logits, plan.picks, drawn) if plan.picks.ranked else ()
                    self._drawn, arrival = drawn.token_ids, download(*drawn, *ranking)
                    return lambda: Sampled(*arrival())._replace(routes=routes)
            if routes is not None:
                synchronize(self._device)
        return lambda: Sampled([], [], [], routes=routes)

    def _hidden_states(self, plan: StepPlan) -> Tensor:
        device, tokens = self._device, len(plan.token_ids)
        media = features_of(plan.pieces, self._encode) if self._encode else None
        graphs = self.graphs if self.graphs and tokens <= self.graphs.largest and not media else None
        rows = max(compiler.FEWEST_ROWS, padded_rows(tokens) if graphs else tokens)
        positions = [plan.positions] * 3 if plan.rotary is None else plan.rotary
        for buffer, values in zip(self._inputs, (plan.token_ids, *positions), strict=False):
            buffer[:tokens].copy_(staged(values, device), non_blocking=True)
        if len(plan.feeds):
            targets, picks = upload(np.ascontiguousarray(plan.feeds.T), device)
            fed = self._drawn[picks] if self._replica.is_leader else torch.zeros_like(picks)
            self._inputs[0].index_copy_(0, targets, self._replica.tensor.sum(fed))
        if len(plan.block_copies):
            sources, targets = upload(np.ascontiguousarray(plan.block_copies.T), device)
            for layers in self._cache.split(4):  # A few at a time, to bound the copy in between.
                layers.index_copy_(1, targets, layers.index_select(1, sources))
        if isinstance(self._inlet, Inlet):
            self._inlet.receive(tokens, *self._passed_on)
        self._attention.load(plan, rows)
        return (graphs.run(self._forward, rows) if graphs else self._forward(rows, media))[:tokens]

    def _forward(self, rows: int, media: Features | None = None) -> Tensor:
        """Rows past the plan's are padding. They hold whatever an earlier plan left."""
        token_ids, positions = self._inputs[0, :rows], self._inputs[1:, :rows].squeeze(0)
        return self._family.hidden_states(self._model, token_ids, positions, self._attention, media)
