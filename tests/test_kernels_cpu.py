"""The CPU's kernels against plain torch in fp64."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from test_engine import PARAMS, PROMPTS, assert_matches, start, tokens_of
from test_kernels_head import loss_of, make_case, plain
from test_kernels_paged import MIXED, TOLERANCE, A, contexts, dense, make_plan
from tiny import load_plain, plain_log_probs

from rollout import Engine
from rollout.attention import Scoring
from rollout.cpu_tiled import CpuAttention
from rollout.kernels import cpu_product
from trainer.learner.attention import PackedAttention
from trainer.learner.logprobs import log_probs_and_entropies
from trainer.learner.packing import PackedBatch

CPU = torch.device("cpu")
# Heads, KV heads, head size and block size.
SHAPES = [(9, 3, 64, 16), (3, 1, 80, 5), (2, 2, 8, 1), (7, 1, 136, 256)]
every_scoring = pytest.mark.parametrize(
    "scoring", [Scoring(0.2), Scoring(3.0, 170), Scoring(0.2, 1), Scoring(0.3, 20, 2.0)], ids=str
)
every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@every_type
@every_scoring
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_paged_attention_reads_only_what_was_written(shape, scoring, dtype):
    heads, kv_heads, dim, size = shape
    size += size % 2 * (dtype == torch.bfloat16)  # The engine leaves odd blocks of bf16 to torch.
    torch.manual_seed(0)
    plan = make_plan([*MIXED, (0, 130), *((150 + n, 1 + n % 3, A) for n in range(20))], size)
    cache = torch.full((2, plan.block_tables.max() + 1, size, 2, kv_heads, dim), math.nan, dtype=dtype)
    kv = torch.randn(cache.shape[1] * size, 2, kv_heads, dim).to(dtype)
    q = torch.randn(len(plan.slots) + 2, heads, dim).to(dtype)
    attention = CpuAttention(cache, heads, share_prefixes=True)
    for table, first in zip(plan.block_tables, plan.positions[plan.query_starts[:-1]], strict=True):
        if first:  # What is cached already gets there as in the engine, by a prefill.
            prefill = make_plan([(0, first)], size)
            prefill.block_tables = table[None]
            prefill.slots = table[prefill.positions // size] * size + prefill.positions % size
            attention.load(prefill, first)
            attention.forward(q[:1].expand(first, -1, -1), *kv[prefill.slots].unbind(1), 1, Scoring(1.0, 1))

    attention.load(plan, len(q))
    out, lse = attention.forward(q, *kv[plan.slots].unbind(1), 1, scoring)
    assert cache[0].isnan().all() and not out[-2:].any()
    for tokens, slots in contexts(plan, size):
        want, want_lse = dense(q[tokens], kv[slots], scoring)
        torch.testing.assert_close(out[tokens].double(), want, rtol=0, atol=5 * TOLERANCE[dtype])
        torch.testing.assert_close(lse[tokens].double(), want_lse, rtol=1e-5, atol=3e-4)


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@every_type
@pytest.mark.parametrize("scoring", [Scoring(0.2), Scoring(0.2, 90), Scoring(0.3, 20, 2.0)], ids=str)
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_attention_over_a_pack_and_its_gradient(shape, scoring, dtype, threads):
    """Two prompts with their responses, across the edges of tiles and steps."""
    (heads, kv_heads, dim, _), lengths, parents = shape, [131, 1, 70, 33, 5, 64], [0, 0, 0, 0, 4, 4]
    starts = np.cumsum([0, *lengths])
    rows = [np.arange(starts[s], starts[s + 1]) for s in range(6)]
    paths = [rows[s] if s == parent else np.append(rows[parent], rows[s]) for s, parent in enumerate(parents)]
    positions = np.concatenate([np.arange(len(path))[-n:] for path, n in zip(paths, lengths, strict=True)])
    pack = PackedBatch(
        positions=torch.tensor(positions),
        starts=torch.tensor(starts),
        parents=torch.tensor(parents),
        **dict.fromkeys(("token_ids", "sources", "targets", "index"), torch.zeros(0)),
    )
    torch.manual_seed(0)
    grad, *inputs = (
        torch.randn(len(positions), n, dim).to(dtype) for n in (heads, heads, kv_heads, kv_heads)
    )
    q, k, v = exact = [x.double().requires_grad_() for x in inputs]
    kv = torch.stack((k, v), dim=1)
    want = torch.cat([dense(q[own], kv[path], scoring)[0] for own, path in zip(rows, paths, strict=True)])

    attention = PackedAttention(pack, CPU)
    out, lse = attention.forward(*inputs, 0, scoring)
    gradients = attention.backward(grad, *inputs, out, lse, scoring)
    tolerance = 2e-5 if dtype == torch.float32 else 0.04
    expected = want, *torch.autograd.grad(want, exact, grad.double())
    torch.testing.assert_close((out, *gradients), expected, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 2, 1), (3, 34, 65), (32, 576, 960), (261, 70, 200), (0, 8, 8)], ids=str
)
@every_type
def test_a_product_by_panels_is_rounded_once(shape, biased, threads, dtype):
    rows, depth, width = shape
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(size).to(dtype) for size in ((1, rows, depth), (width, depth), (width,)))
    out = cpu_product.product(x, cpu_product.pack(weight), bias if biased else None, width)
    exact = x.double() @ weight.double().T + biased * bias.double()
    torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


@pytest.mark.parametrize("amx", [False, True])
@pytest.mark.parametrize("block_size", [3, 4])
def test_bf16_with_any_block_size_and_either_product(tiny_qwen, block_size, amx, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    engine = Engine.from_pretrained(tiny_qwen, dtype="bfloat16", device="cpu", block_size=block_size)
    model = load_plain(tiny_qwen)
    for prompt, group in zip(PROMPTS, engine.generate(PROMPTS, PARAMS), strict=True):
        exact = plain_log_probs(model, prompt, group[0].token_ids)
        assert (torch.tensor(group[0].log_probs) - exact).abs().mean() < 0.05


@every_type
@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("temperature", "with_entropy"), [(1, False), (0.7, True)])
@pytest.mark.parametrize("vocab", [63, 64, 65, 8203])
def test_log_probs_and_their_gradient(vocab, temperature, with_entropy, overwrite, dtype):
    logits, targets, weights = make_case(7, vocab, dtype, CPU)
    exact = logits.double().requires_grad_()
    chosen, entropies = plain(exact, targets, temperature)
    loss_of((chosen, entropies * with_entropy), weights).backward()

    outputs = log_probs_and_entropies(
        logits.requires_grad_(), targets, temperature, with_entropy, overwrite=overwrite
    )
    [gradient] = torch.autograd.grad(loss_of(outputs, weights), logits)
    torch.testing.assert_close(
        outputs, (chosen, entropies * with_entropy), atol=1e-5, rtol=1e-6, check_dtype=False
    )
    torch.testing.assert_close(
        gradient.double(), exact.grad, atol=3e-6, rtol=max(1e-5, torch.finfo(dtype).eps)
    )


@every_type
def test_minus_infinity_is_harmless_and_an_overflow_shows(dtype):
    logits, targets, _ = make_case(3, 300, dtype, CPU)
    logits[0, :200], logits[1, 77], logits[2, 77] = -math.inf, math.inf, math.nan
    outputs = log_probs_and_entropies(logits.requires_grad_(), targets, 1.0, True)
    sum(outputs).sum().backward()
    expected = plain(logits[:1, 200:], targets[:1] - 200, 1)
    torch.testing.assert_close([x[:1] for x in outputs], expected, check_dtype=False)
    assert logits.grad[0].isfinite().all() and not logits.grad[0, :200].any()
    assert all(x[1:].isnan().all() for x in (*outputs, logits.grad))


def test_the_plain_torch_kernels_give_the_same_samples(tiny_qwen, monkeypatch):
    expected = tokens_of(start(tiny_qwen).generate(PROMPTS, PARAMS))
    monkeypatch.setenv("HOTBUNK_KERNELS", "torch")
    for sizes in ({}, {"max_num_batched_tokens": 7, "num_blocks": 12}):
        groups = start(tiny_qwen, **sizes).generate(PROMPTS, PARAMS)
        assert tokens_of(groups) == expected
        assert_matches(load_plain(tiny_qwen), PROMPTS, groups)


@pytest.mark.long
def test_a_backward_compiles_when_only_the_forward_was_cached(tmp_path):
    """As when someone serves a model, and later trains it."""
    for name in ("test_paged_attention", "test_attention_over_a_pack"):
        command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", f"{name} and float32"]
        done = subprocess.run(
            command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, capture_output=True
        )
        assert done.returncode == 0, done.stdout


@pytest.mark.long
def test_the_kernels_built_for_a_cpu_without_avx_512(tmp_path):
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__]
    done = subprocess.run(command, env=os.environ | generic, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
