"""From logits to tokens, with noise that depends on nothing but the sample and its position."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.kernels import uses_cpu_logits
from rollout.types import Drawn, Floats, Ints, Picks
from sharding.hardware import upload, uses_triton

_BRANCH = 256  # Tokens under one node of the two-level tree that a pick descends.
_SHORTLIST = 256  # Top-p nearly always ends within this many tokens, which spares a full sort.
_COLDEST = 1e-5  # Anything below is greedy: dividing by it would overflow.
_STRIDE = np.uint64(0x9E3779B97F4A7C15)


def sample(logits: Tensor, picks: Picks, banned: Tensor) -> Drawn:
    """Draw one token from each row of `logits` [R, V].

    The ids in `banned`, top-k and top-p restrict the draw only. Log-probs and entropies are those
    of softmax(logits / temperature) over the whole vocabulary, at temperature 1 for greedy rows.
    """
    device = logits.device
    greedy, temperature = picks.temperature < _COLDEST, _temperatures(picks)
    keys = _mix(picks.streams.view(np.uint64) + picks.positions.view(np.uint64) * _STRIDE)
    if uses_triton(device):
        from rollout.kernels import sampling

        return sampling.sample(logits, picks, banned, keys, temperature)

    probs, peaks, log_sums, entropies = _softmax(logits, temperature, keep_probs=not len(banned))
    if len(banned):  # A fresh softmax, since banned ids may hold so much that all others underflow.
        probs = _softmax(logits.index_fill(1, banned, -torch.inf), temperature)[0]
    if greedy.all():
        tokens = probs.argmax(dim=1)
    else:
        _keep_top(probs, picks.top_k, picks.top_p)
        tokens = _descend(probs, keys)
        if greedy.any():
            tokens = torch.where(upload(greedy, device), probs.argmax(dim=1), tokens)
    gaps = logits.gather(1, tokens[:, None])[:, 0] - peaks
    return Drawn(tokens, gaps / upload(temperature, device) - log_sums, entropies)


def rank(logits: Tensor, picks: Picks, drawn: Drawn) -> tuple[Tensor, Tensor]:
    """Each row's `picks.ranked` likeliest tokens and their log-probs, which follow from the drawn one's."""
    temperature = upload(_temperatures(picks), logits.device)
    best, ids = logits.topk(min(picks.ranked, logits.shape[1]), dim=1)
    gaps = best.float() - logits.gather(1, drawn.token_ids[:, None])
    return ids, drawn.log_probs[:, None] + gaps / temperature[:, None]


def _temperatures(picks: Picks) -> Floats:
    return np.where(picks.temperature < _COLDEST, np.float32(1), picks.temperature)


def _softmax(logits: Tensor, temperature: Floats, keep_probs: bool = True) -> tuple[Tensor, ...]:
    """The probabilities, and for each row its largest logit, the log-sum-exp above that, and its entropy."""
    if uses_cpu_logits(logits):
        from rollout.kernels.cpu_logits import softmax

        return softmax(logits, temperature, keep_probs=keep_probs)
    peaks = logits.amax(dim=1).float()
    probs = ((logits - peaks[:, None]) / upload(temperature, logits.device)[:, None]).exp_()
    sums = probs.sum(dim=1)
    probs /= sums[:, None]
    return probs, peaks, sums.log(), torch.special.entr(probs).sum(dim=1)


def _keep_top(probs: Tensor, top_k: Ints, top_p: Floats) -> None:
    """Zero all but the top k, then all but the top p of what is left. Ties at the edge stay."""
    vocab = probs.shape[1]
    top_k = np.where(top_k > 0, np.minimum(top_k, vocab), vocab)
    limited = np.flatnonzero((top_k < vocab) | (top_p < 1))
    if len(limited) == 0:
        return
    rows = upload(limited, probs.device)
    k, p = (upload(limit, probs.device)[:, None] for limit in (top_k, top_p))
    floors = probs.new_zeros(len(probs), 1)
    width = max(_SHORTLIST, int(top_k[top_k < vocab].max(initial=0)))
    while len(rows):
        width = min(width, vocab)
        candidates = probs[rows]
        best = candidates.topk(width, dim=1).values
        mass, total = best.cumsum(dim=1), best.new_ones(())
        if ((top_k < vocab) & (top_p < 1)).any():
            edge = torch.where(k[rows] < vocab, best.gather(1, k[rows].clamp(max=width) - 1), 0.0)
            left = candidates.masked_fill_(candidates < edge, 0.0).sum(dim=1, keepdim=True)
            total = torch.where(k[rows] < vocab, left, total)
        needed = torch.where(p[rows] < 1, (mass < p[rows] * total).sum(dim=1, keepdim=True) + 1, vocab)
        kept = torch.minimum(needed, k[rows])
        floors[rows] = best.gather(1, kept.clamp(max=width) - 1)
        if top_k[limited].max() <= width:  # No row can need more, which is known without a host sync.
            break
        rows = rows[kept[:, 0] > width]
        width *= 16
    probs.masked_fill_(probs < floors, 0.0)


def _descend(probs: Tensor, keys: np.ndarray) -> Tensor:
    """Pick a branch by its mass, then a token in it, each by Gumbel-max.

    This is exact, needs a few hundred random numbers per row rather than one per token, and
    unlike an inverse CDF seldom turns a rounding difference into another token.
    """
    rows, vocab = probs.shape
    if vocab % _BRANCH:
        probs = F.pad(probs, (0, -vocab % _BRANCH))
    tree = probs.view(rows, -1, _BRANCH)
    noise = upload(_exponential_noise(keys, _BRANCH + tree.shape[1]), probs.device)
    branch = (tree.sum(dim=2) / noise[:, _BRANCH:]).argmax(dim=1)
    leaves = tree[torch.arange(rows, device=probs.device), branch]
    return branch * _BRANCH + (leaves / noise[:, :_BRANCH]).argmax(dim=1)


def _exponential_noise(keys: np.ndarray, width: int) -> Floats:
    """[R, width] positive Exp(1) draws. argmax(p / noise) is Gumbel-max without the logarithms."""
    bits = _mix(keys[:, None] + np.arange(1, width + 1, dtype=np.uint64) * _STRIDE)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return (-np.log(uniform)).astype(np.float32)


def _mix(bits: np.ndarray) -> np.ndarray:
    """The SplitMix64 output function."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
