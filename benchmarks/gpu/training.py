"""Whole runs through `trainer.main`: one that learns, a timed one, TRL's twin of it, and a capped one."""

import json
import sys
import time
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median
from unittest.mock import patch

import torch
from step import read_steps, run_trl, settings_for
from workloads import Workload

from gpu.bench import TINY, Bench
from gpu.models import checkpoint, random_texts
from gpu.profiling import record_profile
from gpu.report import read_results
from rollout.model import ModelSource
from sharding.hardware import memory_bytes, synchronize
from sharding.manager import ShardingManager
from sharding.memory import allocate_region
from trainer.checkpoint import Checkpoints
from trainer.export import Exporter
from trainer.main import main
from trainer.updates import ActorUpdate

A, R = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
_STEP_COUNT = 5


def prepare_run(bench: Bench, model: Path, workload: Workload, texts: list[str], changes: dict) -> list[str]:
    """Write the data of one pass over `texts`, and return the overrides for `trainer.main`."""
    _write_prompts(bench, texts)
    step_count = len(texts) // workload.prompts
    settings = settings_for(workload, str(model), bench.folder, bench.folder / "run", step_count) | {
        "data.max_prompt_length": max(map(len, texts)),
        f"{R}.dtype": bench.sizes.dtype,
        "trainer.device": bench.device.type,
    }
    return [f"{key}={value}" for key, value in (settings | changes).items()]


def train(bench: Bench, model: Path, workload: Workload, texts: list[str], changes: dict) -> list[dict]:
    """One pass over `texts`. Returns each step's metrics."""
    if status := main(prepare_run(bench, model, workload, texts, changes)):
        sys.exit(status)
    return read_steps(bench.folder / "run")


def train_large_model(
    bench: Bench, shape: dict, workload: Workload, step_count: int, changes: dict | None = None
) -> list[dict]:
    """Like `train`, without the final checkpoint and export, which are 21 GB at the 1.5B shape."""
    model = _get_shared_model(bench, shape)
    with patch.object(Checkpoints, "save"), patch.object(Exporter, "run"):
        return train(bench, model, workload, _texts(bench, step_count * workload.prompts), changes or {})


def learn(bench: Bench) -> None:
    """Of one size on every device. Prompts end alike, so the model must attend to their start."""
    model = checkpoint(bench.folder / "model", TINY, bench.device)
    texts = ["ab"[number % 2] * (3 + number // 2 % 20) + ":" for number in range(40 * 8)]
    changes = {"custom_reward_function.name": "odd_or_even_reward", f"{A}.optim.lr": 3e-3}
    rewards = [
        line["critic/score/mean"] for line in train(bench, model, Workload(8, 16, 8, 0, 0), texts, changes)
    ]
    bench.record("first reward", rewards[0])
    bench.record("last reward", fmean(rewards[-5:]))


def briefly(bench: Bench) -> None:
    """For compute-sanitizer. It runs eagerly, as graphs cannot be captured without torch's cache."""
    model = checkpoint(bench.folder / "model", TINY, bench.device)
    changes = {
        f"{R}.enforce_eager": True,
        f"{R}.max_num_seqs": 16,
        f"{R}.max_num_batched_tokens": 64,
        f"{R}.top_k": 50,
        f"{R}.top_p": 0.9,
        f"{A}.use_torch_compile": False,
        f"{A}.entropy_coeff": 0.01,
    }
    _count_steps(bench, train(bench, model, Workload(2, 3, 4, 0, 0), random_texts([5, 70, 32, 17]), changes))


def step(bench: Bench) -> None:
    """The first step compiles, the next three are timed, and the last is profiled."""
    workload = bench.sizes.step
    handovers = []
    rollout = ShardingManager.rollout
    run_update = ActorUpdate.run

    def now() -> float:
        synchronize(bench.device)
        return time.perf_counter()

    @contextmanager
    def timed_rollout(manager: ShardingManager):
        start = now()
        with rollout(manager):
            waking = now() - start
            yield
            start = now()
        handovers.append(waking + now() - start)

    def profile_last_update(update: ActorUpdate, training_batch, *arguments):
        with record_profile(bench, "update") if training_batch.step == _STEP_COUNT else nullcontext():
            return run_update(update, training_batch, *arguments)

    with (
        patch.object(ShardingManager, "rollout", timed_rollout),
        patch.object(ActorUpdate, "run", profile_last_update),
    ):
        lines = train_large_model(bench, bench.sizes.trained, workload, _STEP_COUNT)[:-1]
    _count_steps(bench, lines)
    whole, generation, update = (
        median(line[f"timing_s/{phase}"] for line in lines[1:]) for phase in ("step", "gen", "update_actor")
    )
    source = ModelSource.open(_get_shared_model(bench, bench.sizes.trained))
    flops = useful_flops(source, workload, bench.sizes.step_prompt)
    bench.record("update, TFLOP/s", flops / update / 1e12)
    bench.record("sleep, wake and sync, s", median(handovers[1:-1]))
    bench.record("step, s", whole)
    bench.record("rollout, s", generation)
    bench.record("update, s", update)
    bench.record("first step, s", lines[0]["timing_s/step"])
    bench.record("log-prob gap", max(line["training/rollout_log_prob_gap"] for line in lines))


def measure_loop(bench: Bench) -> None:
    """Whole steps on half the layers of the served shape, as all would not fit. The rate is halved."""
    workload = bench.sizes.step
    shape = bench.sizes.served | {"num_hidden_layers": bench.sizes.served["num_hidden_layers"] // 2}
    lines = train_large_model(bench, shape, workload, step_count=3)
    step_seconds = median(line["timing_s/step"] for line in lines[1:])
    response_tokens = workload.prompts * workload.samples * workload.new_tokens
    bench.record("trained tokens a second", response_tokens / step_seconds / 2)
    bench.record("step on half the layers, s", step_seconds)


def useful_flops(source: ModelSource, workload: Workload, prompt: int) -> int:
    """Forward and backward, with a prompt counted once for its group and nothing recomputed."""
    config, samples, run = source.config, workload.samples, workload.new_tokens - 1
    layers = source.family.layers(source.skeleton(torch.float32))
    matrices = sum(p.numel() for layer in layers for p in layer.parameters() if p.dim() == 2)
    head = config.vocab_size * config.hidden_size * samples * workload.new_tokens
    pairs = prompt * (prompt + 1) // 2 + samples * (run * prompt + run * (run + 1) // 2)
    attention = 2 * len(layers) * config.num_attention_heads * source.shape.head_dim * pairs
    return 6 * workload.prompts * (matrices * (prompt + samples * run) + head + attention)


def trl(bench: Bench) -> None:
    if not find_spec("trl"):
        sys.exit("TRL is not installed. Run this through `make gpu-check`, or bring `make gpu-kit`'s folder.")
    workload, dtype = bench.sizes.step, bench.sizes.dtype.replace("auto", "bfloat16")
    _write_prompts(bench, _texts(bench, 2 * workload.prompts))
    model = str(_get_shared_model(bench, bench.sizes.trained))
    seconds, _ = run_trl(sys.executable, workload, model, bench.folder, 2, dtype, dtype, bench.device.type)
    bench.record("TRL's step, s", seconds)
    if ours := read_results(bench.folder.with_name("step")).figures.get("step, s"):
        bench.record("step, speed / TRL", seconds / ours)


def capped(bench: Bench) -> None:
    """A limit on torch's allocator would not bind the engine's regions, so ballast holds the rest.

    The second step is the one that starts with optimizer state. Fewer prompts only make fewer packs.
    """
    workload = bench.sizes.step._replace(prompts=bench.sizes.step.prompts // 4)
    ballast = allocate_region(max(1, memory_bytes(bench.device)[1] - bench.sizes.cap), bench.device)
    bench.record("free at the start, GiB", memory_bytes(bench.device)[0] / 2**30)
    lines = train_large_model(bench, bench.sizes.trained, workload, step_count=2)
    ballast.release()
    _count_steps(bench, lines)
    bench.record("torch's peak, GiB", lines[-1]["perf/max_memory_reserved_gb"])
    bench.record("step, s", lines[-1]["timing_s/step"])


def _count_steps(bench: Bench, lines: list[dict]) -> None:
    bench.record("steps trained", count_trained_steps(lines))


def count_trained_steps(lines: list[dict]) -> int:
    return sum(not line["actor/skipped_updates"] and line["actor/grad_norm"] > 0 for line in lines)


def _get_shared_model(bench: Bench, shape: dict) -> Path:
    """The checkpoint of `shape`, which is written once for all parts."""
    name = "model-{model_type}-{num_hidden_layers}x{hidden_size}".format(**shape)
    return checkpoint(bench.folder.with_name(name), shape, bench.device, torch.bfloat16)


def _texts(bench: Bench, count: int) -> list[str]:
    return random_texts([bench.sizes.step_prompt] * count)


def _write_prompts(bench: Bench, texts: list[str]) -> None:
    rows = ({"prompt": [{"role": "user", "content": text}], "number": n} for n, text in enumerate(texts))
    (bench.folder / "prompts.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
