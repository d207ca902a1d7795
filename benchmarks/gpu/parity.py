"""Engine and trainer in 16 bits, against plain `transformers` in fp32.

Each error is given as a multiple of the one that plain `transformers` makes in the same 16 bits.
"""

import copy
import json
from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from gpu.bench import Bench
from gpu.models import checkpoint, random_texts
from gpu.training import A, R, train
from rollout.model import ModelSource
from sharding.hardware import DTYPES

_RATE = 1024.0  # Lifts a gradient clear of the rounding of fp32 weights, and of fp16's smallest numbers.


def compare(bench: Bench, dtype: str) -> None:
    compare_step(bench, bench.sizes.compared, dtype, train)


def compare_step(bench: Bench, shape: dict, dtype: str, train: Callable[..., list[dict]]) -> None:
    """One step of plain gradient descent leaves the trainer's gradient in the exported weights.

    `train` has the signature of `gpu.training.train`.
    """
    sizes, device = bench.sizes, bench.device
    folder = checkpoint(bench.folder / "model", shape, device)
    changes = {
        f"{R}.dtype": dtype,
        f"{R}.max_num_seqs": 64,
        f"{R}.max_num_batched_tokens": max(sizes.lengths) // 2,
        f"{A}.optim.optimizer": "SGD",
        f"{A}.optim.lr": _RATE,
        f"{A}.optim.weight_decay": 0,
        f"{A}.optim.clip_grad": 1e9,
        "trainer.max_log_prob_gap": 1e9,
        "trainer.rollout_data_dir": bench.folder,
    }
    [metrics] = train(bench, folder, sizes.comparison, random_texts([*sizes.lengths]), changes)
    rows = [json.loads(line) for line in (bench.folder / "1.jsonl").read_text().splitlines()]
    source = ModelSource.open(folder)
    before, after = (
        source.mapped_weights(),
        ModelSource.open(bench.folder / "run/huggingface").mapped_weights(),
    )
    (exact, gradients), (rounded, rounded_gradients) = (
        _plain_step(plain_model(source, before.items(), kind, device), rows)
        for kind in (torch.float32, DTYPES[dtype])
    )

    own = (rounded - exact).abs().mean()
    sampled = torch.tensor([row["log_probs"] for row in rows], device=device)
    bench.record("engine's log-prob error / transformers' own", (sampled - exact).abs().mean() / own)
    bench.record(
        "trainer's gap to the engine / transformers' error", metrics["training/rollout_log_prob_gap"] / own
    )
    bench.record("transformers' log-prob error", own)
    ratios = []
    for name, gradient in gradients.items():
        error = ((before[name] - after[name]).to(device) - gradient).norm()
        ratios.append(error / (rounded_gradients[name] - gradient).norm())
        print(f"{name}: error {error / gradient.norm():.2e}, {ratios[-1]:.2f} times transformers'")
    bench.record("worst gradient's error / transformers' own", torch.stack(ratios).max())


def plain_model(source: ModelSource, weights, dtype: torch.dtype, device: torch.device) -> torch.nn.Module:
    with device:
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(source.config), dtype=dtype, attn_implementation="eager"
        )
    for name, weight in weights:
        model.get_parameter(name).data.copy_(weight)
    return model


def plain_log_probs(model, prompt: list[int], responses: list[list[int]]) -> Tensor:
    """[G, T] for G responses of T tokens."""
    ids, count = (
        torch.tensor([prompt + response for response in responses], device=model.device),
        len(responses[0]),
    )
    logits = model(ids[:, :-1], logits_to_keep=count, use_cache=False).logits
    return logits.float().log_softmax(-1).gather(2, ids[:, -count:, None])[..., 0]


def _plain_step(model, rows: list[dict]) -> tuple[Tensor, dict[str, Tensor]]:
    """The log-probs, and the gradient of GRPO's loss times the rate."""
    parameters, log_probs = dict(model.named_parameters()), []
    totals = {
        name: torch.zeros_like(parameter, dtype=torch.float32) for name, parameter in parameters.items()
    }
    for group in (list(group) for _, group in groupby(rows, key=lambda row: row["uid"])):
        ours = plain_log_probs(model, group[0]["prompt_ids"], [row["response_ids"] for row in group])
        scores = torch.tensor([row["score"] for row in group], device=model.device)
        advantages = (scores - scores.mean()) / (scores.std() + 1e-6)
        loss = -(advantages * ours.mean(1)).sum() * _RATE / len(rows)
        for total, gradient in zip(
            totals.values(), torch.autograd.grad(loss, [*parameters.values()]), strict=True
        ):
            total += gradient
        log_probs.append(ours.detach())
    return torch.cat(log_probs), totals
