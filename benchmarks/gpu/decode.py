"""The engine's speed in steady decoding, with scheduling and sampling included."""

import time
import timeit
from statistics import median
from typing import NamedTuple

import torch

from gpu.bench import Bench, DecodeWorkload
from gpu.models import describe, random_engine, random_texts
from gpu.profiling import record_profile
from rollout import Engine, Request, SamplingParams, kv_bytes_per_token
from rollout.model import ModelSource
from sharding.hardware import synchronize

_WINDOW_COUNT = 5
_BATCHED_TOKENS = 8192
_BLOCK_SIZE = 16


class DecodeTiming(NamedTuple):
    """Medians over the timed windows."""

    step_seconds: float
    context_tokens: float  # Summed over the sequences.


def measure(bench: Bench) -> None:
    sizes = bench.sizes
    bandwidth = _measure_bandwidth(bench)
    bench.record("bandwidth of a copy, GB/s", bandwidth / 1e9)

    source = describe(bench.folder / "served", sizes.served, torch.bfloat16)
    engine = build_engine(bench, source, [sizes.long, sizes.groups])
    timing = time_decode(bench, engine, sizes.single)
    bench.record("one sequence, ms a token", 1000 * timing.step_seconds)

    timing = time_decode(bench, engine, sizes.long)
    bench.record("long sequences, % of bandwidth", 100 * _get_read_rate(source, engine, timing) / bandwidth)
    bench.record("long sequences, ms a step", 1000 * timing.step_seconds)

    shared = time_decode(bench, engine, sizes.groups)
    bench.record("groups, ms a step", 1000 * shared.step_seconds)
    engine.sleep(level=2)
    engine = build_engine(bench, source, [sizes.groups], share_prefixes=False)
    unshared = time_decode(bench, engine, sizes.groups)
    bench.record("groups, speed / unshared", unshared.step_seconds / shared.step_seconds)
    engine.sleep(level=2)

    source = describe(bench.folder / "trained", sizes.trained, torch.bfloat16)
    engine = build_engine(bench, source, [sizes.rollout])
    timing = time_decode(bench, engine, sizes.single)
    bench.record("small model, % of bandwidth", 100 * _get_read_rate(source, engine, timing) / bandwidth)
    timing = time_decode(bench, engine, sizes.rollout)
    bench.record("small model's rollout, ms a step", 1000 * timing.step_seconds)


def profile(bench: Bench) -> None:
    """Apart from `measure`, because the profiler stays attached to its process and slows later launches."""
    sizes = bench.sizes
    served_workloads = {"one sequence": sizes.single, "long sequences": sizes.long, "groups": sizes.groups}
    trained_workloads = {"small model": sizes.single, "small model's rollout": sizes.rollout}
    models = [(sizes.served, served_workloads), (sizes.trained, trained_workloads)]
    for index, (shape, workloads) in enumerate(models):
        source = describe(bench.folder / f"model-{index}", shape, torch.bfloat16)
        engine = build_engine(bench, source, list(workloads.values()))
        for name, workload in workloads.items():
            time_decode(bench, engine, workload, profile_name=f"decode step, {name}")
        engine.sleep(level=2)


def build_engine(bench: Bench, source: ModelSource, workloads: list[DecodeWorkload], **options) -> Engine:
    """An engine with random weights, whose KV cache holds any one of `workloads`."""
    block_counts = []
    lengths = []
    for workload in workloads:
        max_tokens = _get_max_tokens(bench, workload)
        blocks_per_sample = max_tokens // _BLOCK_SIZE + 4
        blocks_per_prompt = workload.prompt_length // _BLOCK_SIZE + workload.sample_count * blocks_per_sample
        block_counts.append(workload.prompt_count * blocks_per_prompt)
        lengths.append(workload.prompt_length + max_tokens)
    return random_engine(
        source,
        bench.device,
        bench.sizes.dtype,
        max_model_len=max(lengths),
        max_num_batched_tokens=_BATCHED_TOKENS,
        num_blocks=max(block_counts),
        block_size=_BLOCK_SIZE,
        **options,
    )


def start_decoding(engine: Engine, texts: list[str], params: SamplingParams) -> list:
    """Submit the texts, and step until every sample has been decoding for a few steps."""
    tickets = [engine.submit(Request(engine.tokenizer.encode(t), params, (i,))) for i, t in enumerate(texts)]
    full_steps = 0
    while full_steps < 3:
        before = engine.stats.sampled_tokens
        assert engine.step(), "The samples never ran all at once."
        full_steps += engine.stats.sampled_tokens - before >= len(texts) * params.n
    return tickets


def time_decode(
    bench: Bench, engine: Engine, workload: DecodeWorkload, profile_name: str = ""
) -> DecodeTiming:
    """Time steady decode steps of `workload`. With `profile_name`, profile one more window afterwards."""
    window = bench.sizes.window
    stats = engine.stats
    sequence_count = workload.prompt_count * workload.sample_count
    initial_count = stats.sampled_tokens
    params = SamplingParams(workload.sample_count, _get_max_tokens(bench, workload), seed=0, ignore_eos=True)
    tickets = start_decoding(engine, random_texts([workload.prompt_length] * workload.prompt_count), params)

    def run_window() -> None:
        # No wait for the device, which would break the overlap. Each step waits for the one before it.
        for _ in range(window):
            engine.step()

    step_seconds = []
    context_tokens = []
    for _ in range(_WINDOW_COUNT):
        count_before = stats.sampled_tokens
        start = time.perf_counter()
        run_window()
        step_seconds.append((time.perf_counter() - start) / window)
        assert stats.sampled_tokens - count_before == window * sequence_count, (
            "Some samples were not running."
        )
        sampled_count = (count_before + stats.sampled_tokens) / 2 - initial_count
        context_tokens.append(sequence_count * workload.prompt_length + sampled_count)
    if profile_name:
        with record_profile(bench, profile_name, repeat_count=window):
            run_window()
    for ticket in tickets:
        engine.abort(ticket)
    while engine.step():
        pass
    return DecodeTiming(median(step_seconds), median(context_tokens))


def _get_max_tokens(bench: Bench, workload: DecodeWorkload) -> int:
    """Enough for every window, given that the first sequences decode while the last are prefilled."""
    prefill_steps = 2 * workload.prompt_count * workload.prompt_length // _BATCHED_TOKENS
    return prefill_steps + (_WINDOW_COUNT + 2) * bench.sizes.window + 16


def _get_read_rate(source: ModelSource, engine: Engine, timing: DecodeTiming) -> float:
    """Bytes of weights and KV cache read in a second. An untied embedding is only looked up."""
    config = source.config
    weight_bytes = engine.runner.weights.nbytes
    if not config.tie_word_embeddings:
        weight_bytes -= config.vocab_size * config.hidden_size * engine.dtype.itemsize
    cache_bytes = timing.context_tokens * kv_bytes_per_token(source, engine.dtype, 1, 1)
    return (weight_bytes + cache_bytes) / timing.step_seconds


def _measure_bandwidth(bench: Bench) -> float:
    """Bytes read and written in a second by a large copy."""
    source, target = torch.rand(2, bench.sizes.copied_bytes // 4, device=bench.device)

    def copy() -> None:
        for _ in range(10):
            target.copy_(source)
        synchronize(bench.device)

    return 20 * source.nbytes / min(timeit.repeat(copy, number=1, repeat=4))
