"""Log-probs and entropies from logits, in fp32 but without an fp32 copy of all the logits."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rollout.kernels import uses_cpu_logits
from sharding.hardware import uses_triton

# Logits in fp32 at a time. A CPU's stay in a core's cache from one operation to the next.
_BLOCK = {"cpu": 1 << 19, "cuda": 1 << 25}


def log_probs_and_entropies(
    logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool, *, overwrite: bool = False
) -> tuple[Tensor, Tensor]:
    """[N, V] logits and [N] targets give two [N]. Entropies that are not asked for are zero.

    `overwrite` lets the backward put the gradient where the logits were.
    """
    return _LogProbs.apply(logits, targets, temperature, with_entropy, overwrite)


class _LogProbs(torch.autograd.Function):
    """Around a pair of kernels.

    `read` gives the log-probs, the entropies and any more that it wants kept. `differentiate` is given the
    targets, the entropies, what was kept and the two gradients, and turns the logits into their gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool, overwrite: bool
    ) -> Any:
        logits, targets = logits.contiguous(), targets.contiguous()
        read, ctx.differentiate = _kernels(logits)
        chosen, entropies, *kept = read(logits, targets, temperature, with_entropy)
        ctx.save_for_backward(logits, targets, entropies, *kept)
        ctx.settings, ctx.overwrite = (temperature, with_entropy), overwrite
        return chosen, entropies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        logits, *saved = ctx.saved_tensors
        result = logits.detach() if ctx.overwrite else logits.detach().clone()
        ctx.differentiate(result, [*saved, *(x.contiguous() for x in gradients)], *ctx.settings)
        torch.autograd.graph.increment_version(result)  # Autograd then refuses to read the old values.
        return result, None, None, None, None


def _kernels(logits: Tensor) -> tuple[Callable[..., tuple[Tensor, ...]], Callable[..., None]]:
    if uses_triton(logits.device):
        from rollout.kernels import logprobs

        return logprobs.read, logprobs.differentiate
    if uses_cpu_logits(logits):
        from rollout.kernels import cpu_logits

        return cpu_logits.read, cpu_logits.differentiate
    return _read, _differentiate


def _read(logits: Tensor, targets: Tensor, temperature: float, with_entropy: bool) -> tuple[Tensor, ...]:
    chosen, entropies = (logits.new_zeros(len(logits), dtype=torch.float32) for _ in range(2))
    for rows, log_probs in _blocks(logits, temperature):
        chosen[rows] = log_probs.gather(1, targets[rows, None])[:, 0]
        if with_entropy:
            entropies[rows] = -torch.linalg.vecdot(log_probs.exp(), log_probs)
    return chosen, entropies


def _differentiate(logits: Tensor, given: list[Tensor], temperature: float, with_entropy: bool) -> None:
    targets, entropies, *gradients = given
    of_chosen, of_entropy = (gradient[:, None] / temperature for gradient in gradients)
    for rows, log_probs in _blocks(logits, temperature):
        # d chosen = onehot - p, and d entropy = -p * (log p + entropy).
        factor = -of_chosen[rows]
        if with_entropy:
            factor = factor - of_entropy[rows] * (log_probs + entropies[rows, None])
        logits[rows] = log_probs.exp_().mul_(factor).scatter_add_(1, targets[rows, None], of_chosen[rows])


def _blocks(logits: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    height = max(2, _BLOCK[logits.device.type] // logits.shape[1])
    for start in range(0, len(logits), height):
        rows = slice(start, start + height)
        block = logits[rows].float()
        yield rows, (block if temperature == 1 else block / temperature).log_softmax(dim=1)
