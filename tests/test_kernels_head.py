"""The head's Triton log-probs and entropies, and their gradients, against autograd in fp64."""

import math

import pytest
import torch
from torch import nn
from transformers import LlamaConfig
from triton_aot import compile_launches

from rollout.families import Family
from trainer.learner import heads
from trainer.learner.logprobs import log_probs_and_entropies

# The interpreter computes with numpy, which warns of the infinities that the kernels rely on.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GPU = torch.cuda.is_available()
SHAPES = [(7, 272, torch.float32), (3, 8_203, torch.float16)]
SHAPES.append((96, 151_936, torch.bfloat16) if GPU else (1, 262_144, torch.float32))


def make_case(rows, vocab, dtype, device):
    """Logits, targets that include both ends of the vocabulary, and the weights of a loss."""
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(rows, vocab, generator=generator) + 10
    targets = torch.linspace(vocab - 1, 0, rows).long()
    return logits.to(device, dtype), targets.to(device), torch.randn(2, rows, generator=generator).to(device)


def plain(logits, targets, temperature):
    distribution = torch.distributions.Categorical(logits=logits.double() / temperature)
    return distribution.log_prob(targets), distribution.entropy()


def loss_of(outputs, weights):
    return sum((output * weight).sum() for output, weight in zip(outputs, weights, strict=True))


@pytest.mark.kernel
@pytest.mark.parametrize(("temperature", "with_entropy"), [(1, False), (0.7, True)])
@pytest.mark.parametrize(("rows", "vocab", "dtype"), SHAPES, ids=str)
def test_values_and_gradients_match_fp64(triton_device, rows, vocab, dtype, temperature, with_entropy):
    logits, targets, weights = make_case(rows, vocab, dtype, triton_device)
    exact, before = logits.double().requires_grad_(), logits.clone()
    chosen, entropies = plain(exact, targets, temperature)
    expected = chosen, entropies * with_entropy
    loss_of(expected, weights).backward()

    outputs = log_probs_and_entropies(logits.requires_grad_(), targets, temperature, with_entropy)
    loss_of(outputs, weights).backward()
    torch.testing.assert_close(outputs, expected, atol=1e-5, rtol=1e-6, check_dtype=False)
    rounding = max(1e-5, torch.finfo(dtype).eps)
    torch.testing.assert_close(logits.grad.double(), exact.grad, atol=1e-6, rtol=rounding)
    assert torch.equal(logits, before)


@pytest.mark.kernel
def test_the_gradient_takes_the_place_of_the_logits_which_cannot_then_be_read_again(triton_device):
    logits, targets, weights = make_case(*SHAPES[0], triton_device)
    logits.requires_grad_()
    [expected] = torch.autograd.grad(loss_of(plain(logits, targets, 1), weights), logits)
    loss = loss_of(log_probs_and_entropies(logits, targets, 1.0, True, overwrite=True), weights)
    [gradient] = torch.autograd.grad(loss, logits, retain_graph=True)
    assert gradient.data_ptr() == logits.data_ptr()
    torch.testing.assert_close(gradient, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.kernel
def test_minus_infinity_is_harmless_and_an_overflow_shows(triton_device):
    logits, targets, _ = make_case(*SHAPES[1], triton_device)
    logits[0, :5000], logits[1, 77], logits[2, 77] = -math.inf, math.inf, math.nan
    outputs = log_probs_and_entropies(logits.requires_grad_(), targets, 1.0, True)
    sum(outputs).sum().backward()
    expected = plain(logits[:1, 5000:], targets[:1] - 5000, 1)
    torch.testing.assert_close([x[:1] for x in outputs], expected, check_dtype=False)
    assert logits.grad[0].isfinite().all() and not logits.grad[0, :5000].any()
    assert all(x[1:].isnan().all() for x in (*outputs, logits.grad))


@pytest.mark.kernel
@pytest.mark.parametrize("weight", [2.0**-6, 2.0**14, 2.0**17])
def test_an_fp16_gradient_is_the_exact_one_rounded_once(triton_device, weight):
    """Loss scales over token counts. The first gives subnormals, and the last is itself beyond fp16."""
    logits, targets, _ = make_case(*SHAPES[1], triton_device)
    if weight > 2**15:
        logits.scatter_(1, targets[:, None], logits.amax(dim=1, keepdim=True) + 3)
    exact = logits.double().requires_grad_()
    (weight * plain(exact, targets, 0.7)[0]).sum().backward()
    (weight * log_probs_and_entropies(logits.requires_grad_(), targets, 0.7, False)[0]).sum().backward()
    assert logits.grad[exact.grad.abs() > 2**-24].all()
    torch.testing.assert_close(logits.grad.double(), exact.grad, atol=2**-24, rtol=1e-3)


def make_readout(after_head, device):
    torch.manual_seed(0)
    model = nn.ModuleDict({"lm_head": nn.Linear(16, 272, bias=False)}).to(device)
    model.config = LlamaConfig(vocab_size=272)
    return heads.PolicyReadout(model, Family(after_head=after_head), 0.7, with_entropy=True)


@pytest.mark.kernel
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("rows", [0, 11])
@pytest.mark.parametrize(
    "after_head",
    [lambda _, x: x, lambda _, x: 2 * (x / 2).tanh(), lambda _, x: x.tanh()],
    ids=["plain", "capped", "saves its result"],
)
def test_the_chunked_head_matches_fp64_and_never_waits(triton_device, monkeypatch, after_head, rows, keeps):
    monkeypatch.setitem(heads.LOGITS_AT_ONCE, triton_device.type, 3 * 272)
    monkeypatch.setattr(heads, "keeps_logits", lambda _: keeps)
    readout = make_readout(after_head, triton_device)
    hidden, targets, weights = make_case(rows, 16, torch.float32, triton_device)
    inputs = hidden.sub_(10).requires_grad_(), readout.model.lm_head.weight
    logits = after_head(None, hidden.double() @ inputs[1].double().T) / 0.7
    log_probs = logits.log_softmax(dim=1)
    expected = log_probs.gather(1, targets[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(dim=1)

    if GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = readout.read(hidden, targets)
        gradients = torch.autograd.grad(loss_of(outputs, weights), inputs)
    finally:
        if GPU:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(tuple(outputs), expected, check_dtype=False)
    torch.testing.assert_close(
        gradients, torch.autograd.grad(loss_of(expected, weights), inputs), atol=5e-5, rtol=1e-5
    )


def launch(capability, dtype, vocab):
    for rows, with_entropy in ((1, False), (16, False), (16, True)):
        logits = torch.empty(rows, vocab, dtype=dtype, requires_grad=True)
        targets = torch.zeros(17, dtype=torch.int64)[-rows:]  # As a chunk's, they are aligned or not.
        sum(log_probs_and_entropies(logits, targets, 1, with_entropy)).sum().backward()


def test_each_kernel_compiles_once_and_spills_nothing():
    types = {torch.bfloat16: 151_936, torch.float16: 50_257, torch.float32: 272}
    cases = [(capability, *pair) for capability in (80, 90) for pair in types.items()]
    cases.append((75, torch.float16, 262_144))
    kernels = compile_launches(launch, cases)
    assert len(kernels) == 4 * len(cases)
    assert not any(kernel.spilled for kernel in kernels)
    assert all("ld.global.v4.b32" in kernel.ptx for kernel in kernels if kernel.case[2] % 16 == 0)
