"""CPU implementations of the fused CUDA attention kernels, which assert the real kernels' preconditions."""

from itertools import pairwise

import torch

HALVES = [torch.float16, torch.bfloat16]


def sequences(q, k, v, starts_q, starts_k, max_q, max_k, dropout, scale, causal, left, right, cap):
    """Each sequence's queries and keys, its masked scores [H, Q, K], and the slope of their cap."""
    assert q.dtype == k.dtype == v.dtype in HALVES and dropout == 0
    assert k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0
    assert all(x.stride(2) == 1 and x.stride(0) % 8 == x.stride(1) % 8 == 0 for x in (q, k, v))
    assert len(starts_q) == len(starts_k) > 1
    assert max_q > 1, "with grouped heads, the kernel for decoding takes every sequence to have one query"
    for starts, most, x in ((starts_q, max_q, q), (starts_k, max_k, k)):
        assert starts.dtype == torch.int32 and starts.is_contiguous() and type(most) is int
        assert (
            starts[0] == 0
            and starts[-1] == len(x)
            and 0 <= starts.diff().min() <= starts.diff().max() <= most
        )
    for rows, keys in zip(pairwise(starts_q.tolist()), pairwise(starts_k.tolist()), strict=True):
        rows, keys = slice(*rows), slice(*keys)
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), for_each_head(k[keys], q)) * scale
        slope = 1 - (scores / cap).tanh() ** 2 if cap else 1
        scores = (scores / cap).tanh() * cap if cap else scores
        # How far each key lies after each query, when the last query is level with the last key.
        after = torch.arange(-scores.shape[2], 0) - torch.arange(-scores.shape[1], 0)[:, None]
        right = 0 if causal else right
        hidden = (after > right) & (right >= 0) | (after < -left) & (left >= 0)
        yield rows, keys, scores.masked_fill(hidden, -torch.inf), slope


def for_each_head(states, q):
    return states.float().repeat_interleave(q.shape[1] // states.shape[1], dim=1)


def ragged_forward(q, k, v, *settings):
    out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for rows, keys, scores, _ in sequences(q, k, v, *settings):
        lse[:, rows] = scores.logsumexp(dim=2).nan_to_num(neginf=torch.inf)
        probs = (scores - lse[:, rows, None]).exp().to(q.dtype).float()
        out[rows] = torch.einsum("hqk,khd->qhd", probs, for_each_head(v[keys], q))
    return out, lse


def ragged_backward(grad, q, k, v, out, lse, dq, dk, dv, *settings):
    """The kernel takes `out` and `lse` on trust, and does not look at the strides of `lse`."""
    assert grad.dtype == out.dtype == q.dtype and grad.shape == out.shape == q.shape
    assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    assert all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y in zip((dq, dk, dv), (q, k, v), strict=True))
    for rows, keys, scores, slope in sequences(q, k, v, *settings):
        probs, grads = (scores - lse[:, rows, None]).exp(), grad[rows].float()
        dprobs = torch.einsum("qhd,khd->hqk", grads, for_each_head(v[keys], q))
        dscores = probs * (dprobs - (grads * out[rows]).sum(dim=2).T[..., None]) * slope
        probs, dscores = probs.to(q.dtype).float(), dscores.to(q.dtype).float() * settings[5]
        dq[rows] = torch.einsum("hqk,khd->qhd", dscores, for_each_head(k[keys], q))
        for target, weights, x in ((dk, dscores, q[rows].float()), (dv, probs, grads)):
            by_head = torch.einsum("hqk,qhd->khd", weights, x).to(q.dtype)
            target[keys] = by_head.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1])).sum(dim=2)


def aten_forward(*inputs, scale, window_size_left, window_size_right):
    *inputs, causal, debug_mask = inputs
    assert not debug_mask
    results = ragged_forward(*inputs, scale, causal, window_size_left, window_size_right, 0)
    return *results, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), torch.empty(0)


def aten_backward(*inputs, scale, window_size_left, window_size_right):
    results, shape, causal = tuple(map(torch.empty_like, inputs[1:4])), inputs[6:11], inputs[11]
    ragged_backward(*inputs[:6], *results, *shape, scale, causal, window_size_left, window_size_right, 0)
    return results


def _get_flash_settings(
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    causal,
    softcap,
    window_size_left,
    window_size_right,
):
    """flash-attn-4's keyword arguments, in the order that `sequences` takes them."""
    shape = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return *shape, 0, softmax_scale, causal, window_size_left, window_size_right, softcap


def flash_forward(q, k, v, *, return_lse, **options):
    """`_flash_attn_fwd` of flash-attn-4. Unlike torch's kernel, it gives -inf to a query without keys."""
    assert return_lse
    out, lse = ragged_forward(q, k, v, *_get_flash_settings(**options))
    return out, lse.masked_fill(lse.isposinf(), -torch.inf), None, None, None


def flash_backward(q, k, v, out, dout, lse, **options):
    """`_flash_attn_bwd` of flash-attn-4."""
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    ragged_backward(dout, q, k, v, out, lse, *gradients, *_get_flash_settings(**options))
    return gradients


def aten_efficient(q, k, v, bias, compute_log_sumexp, dropout=0.0, causal=False, *, scale):
    assert compute_log_sumexp and dropout == 0 and q.shape[:2] == k.shape[:2] == v.shape[:2]
    for x in (q, k, v) if bias is None else (q, k, v, bias):
        assert x.dtype == q.dtype and x.stride(3) == 1 and x.data_ptr() % 16 == 0
        assert all(x.stride(axis) % 8 == 0 or x.shape[axis] == 1 for axis in range(3))
    scores = q.float() @ k.float().mT * scale
    if bias is not None:
        assert bias.shape == scores.shape
        scores += bias
    if causal:
        scores += torch.full(scores.shape[2:], -torch.inf).triu(1)
    lse = torch.nn.functional.pad(scores.logsumexp(dim=3), (0, -q.shape[2] % 32), value=torch.inf)
    out = (scores.softmax(dim=3).to(q.dtype).float() @ v.float()).to(q.dtype)
    return out.transpose(1, 2).contiguous().transpose(1, 2), lse, torch.empty(()), torch.empty(())
