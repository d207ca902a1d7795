"""Training attention on a GPU's fused kernels, against plain autograd and plain `transformers`.

Without a GPU the kernels' entry points are stand-ins, which keep the rules of the real ones.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from attention_stubs import HALVES, aten_backward, aten_efficient, aten_forward, flash_backward, flash_forward
from test_learner import GROUPS, likelihood, make_batch, make_learner
from tiny import load_plain, plain_log_probs

from algorithms.aggregation import Totals, aggregate
from algorithms.losses import POLICY_LOSSES, LossInputs, LossSettings
from rollout import attention as seam
from rollout.attention import Scoring
from rollout.kernels import dense
from sharding.world import join_world
from trainer.learner import varlen
from trainer.learner.attention import PackedAttention
from trainer.learner.packing import PackedBatch, PackLimit

pytestmark = pytest.mark.kernel

GPU = torch.cuda.is_available()
FLASH_MODULE = "flash_attn.cute.interface"
HEAD_DIM = 64 if GPU else 16  # On a GPU, one that flash-attn-4 is used for.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3.5e-2}


@pytest.fixture
def device(triton_device, monkeypatch):
    """Where torch's fused kernels, or their stand-ins, run. flash-attn is not installed."""
    monkeypatch.setitem(sys.modules, FLASH_MODULE, None)
    varlen.import_flash_attn.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not GPU:
            monkeypatch.setenv("HOTBUNK_KERNELS", "torch")
            monkeypatch.setattr(varlen, "runs_on", lambda _: True)
            monkeypatch.setattr(varlen, "_SHORTEST_RUN", 5)
            library.impl("_flash_attention_forward", aten_forward, "CPU")
            library.impl("_flash_attention_backward", aten_backward, "CPU")
            library.impl("_scaled_dot_product_efficient_attention", aten_efficient, "CPU")
        yield triton_device
    varlen.import_flash_attn.cache_clear()


@pytest.fixture(params=["torch", "flash-attn"])
def provider(request, device, monkeypatch):
    if not varlen.runs_on(device):
        pytest.skip("This GPU is too old for flash attention.")
    if request.param == "flash-attn" and GPU:
        monkeypatch.delitem(sys.modules, FLASH_MODULE)
        if varlen.select_flash_attn(torch.empty(1, 1, HEAD_DIM, device=device)) is None:
            pytest.skip("flash-attn-4 is not installed, or does not support this GPU.")
    elif request.param == "flash-attn":
        stub = SimpleNamespace(_flash_attn_fwd=flash_forward, _flash_attn_bwd=flash_backward)
        monkeypatch.setattr(varlen, "select_flash_attn", lambda _: stub)
    return request.param


@contextmanager
def never_waiting():
    """On a GPU, whatever makes the host wait for it is an error."""
    set_mode = torch.cuda.set_sync_debug_mode if GPU else lambda _: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


# Attention alone

TREES = {  # Each segment's length, and its parent.
    "one token": ([1], [0]),
    "no sharing": ([5, 1, 9], [0, 1, 2]),
    "single tokens": ([1, 1, 1], [0, 0, 0]),
    "groups": ([3, 2, 20, 1, 9, 6, 17, 4, 4, 2], [0, 1, 1, 1, 1, 5, 6, 6, 6, 9]),
    "deep": ([7, 3, 4, 2, 1, 9, 2, 5, 3], [0, 0, 1, 2, 1, 0, 6, 6, 7]),
}
LARGE = ([200, 511, 300, 77, 511, 129, 3, 1100, 256, 40], [0, 0, 0, 2, 0, 0, 6, 7, 7, 7])


def compare(tree, device, dtype, scoring, heads=(4, 2), width=HEAD_DIM):
    """Check the op's output and gradients against fp64 autograd. True if the fused kernels gave them."""
    lengths, parents = tree
    starts, paths = np.cumsum([0, *lengths]), []
    sees = torch.zeros(starts[-1], starts[-1], dtype=torch.bool)
    for segment, parent in enumerate(parents):
        before = [] if parent == segment else paths[parent]
        paths.append([*before, *range(starts[segment], starts[segment + 1])])
        sees[starts[segment] : starts[segment + 1], paths[-1]] = True
    positions = sees.tril_().sum(dim=1) - 1
    if scoring.window:
        sees &= positions[:, None] - positions < scoring.window
    unused = dict.fromkeys(("token_ids", "sources", "targets", "index"), torch.zeros(0))
    pack = PackedBatch(
        positions=positions, starts=torch.tensor(starts), parents=torch.tensor(parents), **unused
    )

    torch.manual_seed(0)
    # Heads first in memory, as a model may leave them.
    drawn = [torch.randn(count, len(sees), width) for count in (heads[0], heads[1], heads[1], heads[0])]
    *inputs, grad = (x.to(device, dtype).transpose(0, 1).requires_grad_() for x in drawn)
    with never_waiting():
        backend = PackedAttention(pack, device)
        out, lse = seam._attention(*inputs, backend.handle, torch.tensor(0), *scoring)
        ours = out, lse, *torch.autograd.grad(out, inputs, grad)
    assert all(x.is_contiguous() for x in ours)
    assert [x.dtype for x in ours] == [dtype, torch.float32, dtype, dtype, dtype]

    exact = q, k, v = [x.detach().double().requires_grad_() for x in inputs]
    k, v = (x.repeat_interleave(heads[0] // heads[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scoring.scale
    scores = (scores / scoring.cap).tanh() * scoring.cap if scoring.cap else scores
    scores = scores.masked_fill(~sees.to(device), -torch.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), v)
    plain = out, scores.logsumexp(dim=2).T, *torch.autograd.grad(out, exact, grad.double())
    for name, x, y in zip(("out", "lse", "dq", "dk", "dv"), ours, plain, strict=True):
        # Token by token, so that one wrong row cannot hide among many right ones.
        errors, sizes = ((z.detach().flatten(1) ** 2).mean(dim=1).sqrt() for z in (x - y, y))
        assert (errors <= TOLERANCES[dtype] * (sizes + 0.25)).all(), (name, float(errors.max()))
    return "_spans" not in vars(backend)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("window", [0, 1, 6, 15, 16, 100])
def test_fused_attention_and_its_gradient(provider, device, dtype, window):
    """The deep tree's longest path has 16 tokens."""
    for tree in TREES.values():
        assert compare(tree, device, dtype, Scoring(0.3, window))


@pytest.mark.parametrize("dtype", HALVES if GPU else HALVES[:1])
@pytest.mark.parametrize("window", [0, 250])
def test_fused_attention_at_a_models_size(provider, device, dtype, window):
    tree, heads = (LARGE, (12, 2)) if GPU else (TREES["groups"], (3, 3))
    assert compare(tree, device, dtype, Scoring(128**-0.5, window), heads, 128)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("window", [0, 6])
def test_a_cap_is_fused_only_by_flash_attn(provider, device, dtype, window):
    assert compare(TREES["deep"], device, dtype, Scoring(0.3, window, 1.5)) == (provider == "flash-attn")


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 16), (torch.float16, 12), (torch.float16, 200)])
@pytest.mark.parametrize("cap", [0.0, 1.5])
def test_what_the_fused_kernels_refuse_runs_as_spans(device, dtype, width, cap):
    assert not compare(TREES["deep"], device, dtype, Scoring(width**-0.5, 6, cap), width=width)


@pytest.mark.parametrize("window", [0, 6])
def test_attention_as_a_gpu_before_ampere_runs_it(device, window, monkeypatch):
    monkeypatch.setattr(varlen, "runs_on", lambda _: False)
    if not GPU:
        monkeypatch.setattr(dense, "attend", dense.efficient_attend)
    for tree in TREES.values():
        assert not compare(tree, device, torch.float16, Scoring(0.3, window))
    if GPU:
        assert not compare(LARGE, device, torch.float16, Scoring(0.1, 40 * window), (12, 2), 128)


@pytest.mark.parametrize(
    ("capability", "choice", "fused"),
    [((7, 5), "auto", False), ((7, 5), "triton", False), ((8, 0), "auto", True), ((9, 0), "torch", False)],
)
def test_which_gpus_have_the_fused_kernels(capability, choice, fused, monkeypatch):
    monkeypatch.setenv("HOTBUNK_KERNELS", choice)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert varlen.runs_on(torch.device("cuda", 0)) == fused
    assert not varlen.runs_on(torch.device("cpu"))


@pytest.mark.parametrize(
    ("major_capability", "head_dim", "is_selected"),
    [(8, 128, False), (9, 128, True), (9, 256, True), (9, 80, False), (10, 64, True), (12, 128, False)],
)
def test_flash_attn_is_selected_only_where_it_has_both_kernels(
    major_capability, head_dim, is_selected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major_capability, 0))
    query = torch.empty(1, 1, head_dim)
    monkeypatch.setattr(varlen, "import_flash_attn", lambda: "installed")
    assert varlen.select_flash_attn(query) == ("installed" if is_selected else None)
    monkeypatch.setattr(varlen, "import_flash_attn", lambda: None)
    assert varlen.select_flash_attn(query) is None


# The rest of an update


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.015), (torch.bfloat16, 0.1)])
def test_a_models_step(tiny_qwen, provider, device, dtype, tolerance, recompute, monkeypatch):
    """The second layer has a window that the longest response outgrows. In fp16 the first scale overflows."""
    groups = [*GROUPS, (list(range(50, 70)), [[80, 81, 82], [90] * 8])]
    plain, batch = load_plain(tiny_qwen), make_batch(groups)
    expected = torch.cat([plain_log_probs(plain, prompt, ids) for prompt, many in groups for ids in many])
    (-expected.sum()).backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)

    monkeypatch.delattr(PackedAttention, "_spans")
    with join_world(device.type) as world:
        learner = make_learner(tiny_qwen, world, dtype, optimizer="SGD", lr=1.0, weight_decay=0.0)
        learner.placement.train_limit = PackLimit(tokens=40)
        learner.placement.recompute_above = 0 if recompute else 1000
        log_probs = learner.differentiate(batch, batch.everything(), likelihood)
        assert learner.optimizer.update() == pytest.approx(float(norm), rel=tolerance)
        weights = {name: weight.cpu() for name, weight in learner.weights()}
    assert (log_probs - expected).abs().mean() < tolerance / 2
    moves = [(x.detach() - weights[name] - x.grad).flatten() for name, x in plain.named_parameters()]
    assert torch.cat(moves).norm() < tolerance  # Of a step of length 1.


def test_a_pack_does_not_make_the_host_wait(tiny_qwen, device, monkeypatch):
    batch = make_batch(GROUPS)
    with join_world(device.type) as world:
        learner = make_learner(tiny_qwen, world, torch.float16)
        learner.differentiate(batch, batch.everything(), likelihood)  # Kernels compile here.
        learner.optimizer.update()
        monkeypatch.setattr(learner, "_pass", never_waiting()(learner._pass))
        learner.differentiate(batch, batch.everything(), likelihood)
        assert 0 < learner.optimizer.update() < torch.inf


@pytest.mark.parametrize("name", POLICY_LOSSES)
def test_no_loss_reads_a_value_on_the_host(name):
    """A tensor on the meta device has none to read."""
    log_probs = torch.empty(9, device="meta", requires_grad=True)
    old, response = log_probs.detach(), torch.empty(9, device="meta", dtype=torch.int64)
    losses = POLICY_LOSSES[name].per_token(LossInputs(log_probs, old, old, response, LossSettings(), old > 0))
    aggregate(losses, response, Totals(9, 2, 5), "seq-mean-token-mean").backward()
    assert log_probs.grad.shape == (9,)
