"""Sweeps the constants of `sharding/tuning.py`, and records the best value of each."""

import time
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from statistics import geometric_mean, median
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime.errors import OutOfResources

from gpu import training
from gpu.bench import Bench, DecodeWorkload
from gpu.decode import build_engine, time_decode
from gpu.models import describe
from rollout.attention import Scoring
from rollout.graphs import Graphs
from rollout.tiled import TiledAttention
from rollout.types import StepPlan
from sharding.hardware import pick_dtype, synchronize
from sharding.tuning import TUNING, AttentionTile, AttentionTuning, get_tuning
from trainer.learner.packing import PackLimit
from trainer.updates import ActorUpdate

_BLOCK_SIZE = 16
_REPEAT_COUNT = 3
_FULL_THROUGHPUT = 0.98  # The fraction of the best throughput that a smaller micro-batch must reach.


def sweep_attention(bench: Bench) -> None:
    """Change one value of the table at a time, and time the paged attention kernels with it."""
    sizes = bench.sizes
    dtype = pick_dtype(sizes.dtype, bench.device)
    table = get_tuning(bench.device, dtype).attention or TUNING["hopper"].attention
    head_dim = sizes.served["hidden_size"] // sizes.served["num_attention_heads"]
    decode_plans = [_build_plan(workload, query_length=1) for workload in (sizes.long, sizes.groups)]
    prompts = sizes.groups._replace(prompt_count=2, sample_count=1)
    prefill_plans = [_build_plan(prompts, query_length=prompts.prompt_length)]
    sweeps = {
        "decode_tile": (head_dim, decode_plans),
        "tiles_per_processor": (head_dim, decode_plans),
        "prefill_tile": (head_dim, prefill_plans),
        "wide_head_tile": (2 * table.max_narrow_head_dim, decode_plans),
    }
    for name, (head_dim, plans) in sweeps.items():
        baseline = [_time_attention(bench, table, head_dim, plan) for plan in plans]
        speedups = {getattr(table, name): 1.0}
        for label, candidate in _list_candidates(getattr(table, name)):
            tuning = replace(table, **{name: candidate})
            try:
                seconds = [_time_attention(bench, tuning, head_dim, plan) for plan in plans]
            except OutOfResources as error:
                print(f"{name} with {label} does not fit: {error}")
                continue
            speedups[candidate] = geometric_mean(np.divide(baseline, seconds))
            bench.record(f"{name}, {label}: speedup", speedups[candidate])
        bench.record_best(name, max(speedups, key=speedups.get))


def _list_candidates(value: AttentionTile | int) -> Iterator[tuple[str, AttentionTile | int]]:
    """The neighbours of a value in the table, each with a label for what differs."""
    if isinstance(value, int):
        yield from ((str(candidate), candidate) for candidate in (value // 2, value * 2))
        return
    choices = {
        "row_count": (16, 32, 64, 128),
        "key_count": (16, 32, 64, 128),
        "warp_count": (4, 8),
        "stage_count": (1, 3, 5, 7),
    }
    for field in fields(value):
        options = choices[field.name]
        index = options.index(getattr(value, field.name))
        for option in (*options[:index][-1:], *options[index + 1 :][:1]):
            yield f"{field.name}={option}", replace(value, **{field.name: option})


def _build_plan(workload: DecodeWorkload, query_length: int) -> StepPlan:
    """A forward over each sequence's last `query_length` tokens. A prompt's samples share its full blocks."""
    sequence_count = workload.prompt_count * workload.sample_count
    shared_block_count = (workload.prompt_length - 1) // _BLOCK_SIZE
    shared_blocks = 1 + np.arange(workload.prompt_count * shared_block_count).reshape(
        workload.prompt_count, -1
    )
    last_blocks = 1 + shared_blocks.size + np.arange(sequence_count)
    block_tables = np.column_stack((shared_blocks.repeat(workload.sample_count, axis=0), last_blocks))
    positions = np.arange(workload.prompt_length - query_length, workload.prompt_length)
    slots = block_tables[:, positions // _BLOCK_SIZE] * _BLOCK_SIZE + positions % _BLOCK_SIZE
    no_pairs = np.empty((0, 2), np.int64)
    return StepPlan(
        token_ids=np.zeros(slots.size, np.int64),
        positions=np.tile(positions, sequence_count),
        slots=slots.ravel(),
        query_starts=np.arange(sequence_count + 1) * query_length,
        block_tables=block_tables,
        block_copies=no_pairs,
        feeds=no_pairs,
        picks=None,
    )


def _time_attention(bench: Bench, tuning: AttentionTuning, head_dim: int, plan: StepPlan) -> float:
    """Seconds for one layer's attention. On a GPU it is replayed as a graph, as in the engine."""
    options = {"device": bench.device, "dtype": pick_dtype(bench.sizes.dtype, bench.device)}
    head_count = bench.sizes.served["num_attention_heads"]
    kv_head_count = bench.sizes.served["num_key_value_heads"]
    row_count = len(plan.positions)
    block_count = int(plan.block_tables.max()) + 1
    cache = torch.randn(1, block_count, _BLOCK_SIZE, 2, kv_head_count, head_dim, **options)
    attention = TiledAttention(cache, head_count, row_count, *plan.block_tables.shape, tuning=tuning)
    attention.load(plan, row_count)
    query = torch.randn(row_count, head_count, head_dim, **options)
    key, value = torch.randn(2, row_count, kv_head_count, head_dim, **options)

    def run_attention(_: int) -> torch.Tensor:
        return attention.forward(query, key, value, 0, Scoring(head_dim**-0.5))[0]

    if bench.device.type != "cuda":
        return _time_once(bench, lambda: run_attention(row_count))
    graphs = Graphs(bench.device, row_count)
    graphs.run(run_attention, row_count)

    def replay_window() -> None:
        for _ in range(bench.sizes.window):
            graphs.run(run_attention, row_count)

    return median(_time_once(bench, replay_window) for _ in range(5)) / bench.sizes.window


def sweep_rows(bench: Bench) -> None:
    """Find the number of sequences at which a decode step takes twice as long as it does for one."""
    sizes = bench.sizes
    workloads = [sizes.single._replace(sample_count=row_count) for row_count in sizes.swept_rows]
    source = describe(bench.folder, sizes.served, torch.bfloat16)
    engine = build_engine(bench, source, workloads, drafting=False)
    step_seconds = []
    for workload in workloads:
        step_seconds.append(time_decode(bench, engine, workload).step_seconds)
        bench.record(f"decode step of {workload.sample_count} rows, ms", 1000 * step_seconds[-1])
    row_count = np.interp(2 * step_seconds[0], np.maximum.accumulate(step_seconds), sizes.swept_rows)
    bench.record_best("rows_at_no_cost", round(row_count))


def sweep_micro_batch(bench: Bench) -> None:
    """Repeat one update at each micro-batch size, and find the smallest that reaches full throughput."""
    run_update = ActorUpdate.run
    update_seconds = {}

    def run_sweep(update: ActorUpdate, *arguments):
        metrics = run_update(update, *arguments)  # Compiles the layers.
        placement = update._actor.placement
        for token_count in bench.sizes.swept_tokens:
            limit = PackLimit(tokens=token_count)
            placement.train_limit = limit
            timings = [
                _time_once(bench, lambda: run_update(update, *arguments)) for _ in range(_REPEAT_COUNT)
            ]
            if placement.train_limit != limit:  # It ran out of memory, and was halved.
                break
            update_seconds[token_count] = median(timings)
            bench.record(f"update in micro-batches of {token_count} tokens, s", median(timings))
        return metrics

    workload = bench.sizes.step._replace(prompts=bench.sizes.step.prompts // 4)
    changes = {
        f"{training.A}.optim.lr": 0,  # Or the repeats would drift from the rollout, and be skipped.
        "actor_rollout_ref.model.enable_gradient_checkpointing": False,  # Or large sizes would recompute.
    }
    with patch.object(ActorUpdate, "run", run_sweep):
        training.train_large_model(bench, bench.sizes.trained, workload, step_count=1, changes=changes)
    limit_seconds = min(update_seconds.values()) / _FULL_THROUGHPUT
    token_counts = [count for count, seconds in update_seconds.items() if seconds <= limit_seconds]
    bench.record_best("micro_batch_tokens", min(token_counts))


def _time_once(bench: Bench, function: Callable[[], object]) -> float:
    synchronize(bench.device)
    start = time.perf_counter()
    function()
    synchronize(bench.device)
    return time.perf_counter() - start
