"""A step's figures, under verl's names."""

import resource
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import psutil
import torch
from torch import Tensor

from algorithms.aggregation import Totals, aggregate
from sharding.hardware import matrix_rate, synchronize
from sharding.world import World
from trainer.batch import Batch
from trainer.config.schema import Config
from trainer.learner.network import Learner
from trainer.learner.packing import count_tokens, share_out
from trainer.outputs.values import is_finite_number
from trainer.updates import Lesson, Metrics

_GIB = 2**30


class Timer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: Metrics = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        synchronize(self._device)
        key = f"timing_s/{phase}"
        self._seconds[key] = self._seconds.get(key, 0.0) + time.perf_counter() - start

    def drain(self) -> Metrics:
        seconds, self._seconds = self._seconds, {}
        return seconds


def lesson_metrics(config: Config, lesson: Lesson) -> Metrics:
    batch, targets, values = lesson.batch, lesson.targets, lesson.readings.values
    episodes, tokens = batch.episodes, targets.trained
    if not episodes:
        return {}
    totals = Totals(
        len(tokens), len(episodes), config.actor.loss_scale_factor or config.rollout.response_length
    )
    prompt_lengths = torch.tensor([len(episode.rows[0].prompt_ids) for episode in episodes])
    metrics = {
        **_summary("critic/score", batch.scores),
        **_summary("critic/rewards", targets.rewards),
        **_summary("critic/advantages", targets.advantages[tokens]),
        **_summary("critic/returns", targets.returns[tokens]),
        **_summary("response_length", torch.tensor([episode.length for episode in episodes])),
        **_summary("prompt_length", prompt_lengths),
        "response_length/clip_ratio": sum(e.finish_reason == "length" for e in episodes) / len(episodes),
        "prompt_length/clip_ratio": float((prompt_lengths >= config.prompt_limit).float().mean()),
        "response/aborted_ratio": sum(e.finish_reason == "abort" for e in episodes) / len(episodes),
        **_summary("training/num_turns", torch.tensor([e.facts.get("num_turns", 2) for e in episodes])),
        "actor/entropy": float(aggregate(batch.entropies, batch.response, totals, config.actor.aggregation)),
    }
    if values is not None and tokens.sum() > 1:
        returns = targets.returns[tokens]
        metrics |= _summary("critic/values", values[tokens])
        metrics["critic/vf_explained_var"] = float(
            1 - (returns - values[tokens]).var() / (returns.var() + 1e-5)
        )
    for name in ("tool_calls", "tool_errors", "tool_cuts"):
        if counts := [
            episode.facts[name] for episode in episodes if isinstance(episode.facts.get(name), int)
        ]:
            metrics[f"turns/{name}"] = sum(counts)
    ends = Counter(episode.facts["end_reason"] for episode in episodes if "end_reason" in episode.facts)
    metrics |= {f"turns/ended_by_{end}": count / len(episodes) for end, count in ends.items()}
    for name in sorted({name for episode in episodes for name in episode.grade.extras} - {"score"}):
        entries = [episode.grade.extras.get(name) for episode in episodes]
        if numbers := [float(entry) for entry in entries if is_finite_number(entry)]:
            metrics[f"reward_extra/{name}/mean"] = float(np.mean(numbers))
    return metrics


class Performance:
    def __init__(self, world: World, dtype: torch.dtype, learners: dict[str, Learner]) -> None:
        self._world = world
        self._learners = learners
        self._rate = matrix_rate(world.device, dtype)

    def metrics(self, batch: Batch, seconds: Metrics) -> Metrics:
        ranks, step = self._world.size, seconds["timing_s/step"]
        responses = sum(episode.length for episode in batch.episodes)
        tokens = responses + sum(len(row.prompt_ids) for episode in batch.episodes for row in episode.rows)
        metrics = {
            "perf/total_num_tokens": tokens,
            "perf/time_per_step": step,
            "perf/throughput": tokens / step / ranks,
            **self._memory(),
            **_balance(batch, ranks),
        }
        for phase in ("gen", "ref", "values", "adv", "update_critic", "update_actor"):
            if spent := seconds.get(f"timing_s/{phase}"):
                metrics[f"timing_per_token_ms/{phase}"] = (
                    1000 * spent / max(1, responses if phase == "gen" else tokens)
                )
        for name, learner in self._learners.items():
            flops, learner.flops = learner.flops, 0
            if spent := seconds.get(f"timing_s/update_{name}"):
                metrics[f"perf/mfu/{name}"] = flops / spent / self._rate
        return metrics

    def _memory(self) -> Metrics:
        """On a CPU, the device's memory is the process's own."""
        device = self._world.device
        allocated = reserved = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if device.type == "cuda":
            allocated, reserved = (
                torch.cuda.max_memory_allocated(device),
                torch.cuda.max_memory_reserved(device),
            )
        return {
            "perf/max_memory_allocated_gb": allocated / _GIB,
            "perf/max_memory_reserved_gb": reserved / _GIB,
            "perf/cpu_memory_used_gb": psutil.virtual_memory().used / _GIB,
        }


def _balance(batch: Batch, ranks: int) -> Metrics:
    """Tokens on each rank if episodes were dealt by count, and as they are dealt."""

    def loads(shares: Sequence[Sequence[int]]) -> list[int]:
        return [count_tokens(batch, share) for share in shares]

    everyone = range(len(batch.episodes))
    by_count = loads([share.tolist() for share in np.array_split(np.array(everyone), ranks)])
    by_cost = loads(share_out(batch, everyone, ranks))
    figures = {
        "min": min(by_count),
        "max": max(by_count),
        "minmax_diff": max(by_count) - min(by_count),
        "balanced_min": min(by_cost),
        "balanced_max": max(by_cost),
        "mean": sum(by_cost) / ranks,
    }
    return {f"global_seqlen/{name}": value for name, value in figures.items()}


def _summary(name: str, values: Tensor) -> Metrics:
    if len(values) == 0:
        return {}
    values = values.double()
    return {f"{name}/{stat}": float(getattr(values, stat)()) for stat in ("mean", "max", "min")}
