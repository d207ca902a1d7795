"""The Triton sampler against fp64 torch, the logits warpers of `transformers`, and the torch sampler."""

import math

import numpy as np
import pytest
import torch
from test_sampler import assert_drawn_from, draw, make_picks, random_logits, reference
from triton_aot import compile_launches

from rollout.kernels import sampling
from rollout.sampler import sample
from sharding.hardware import upload

# The interpreter computes with numpy, which warns of the infinities that the kernels rely on.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GPU = torch.cuda.is_available()
# Each pair compiles the kernels anew.
SMALL, RAGGED = (272, torch.float32), (50_257 if GPU else 8_203, torch.float16)
SHAPES = [SMALL, RAGGED, (151_936, torch.bfloat16) if GPU else (4_096, torch.float32)]
SETTINGS = [
    {},
    {"temperature": 0.0, "top_k": 3},
    {"temperature": 0.6, "top_p": 0.8},
    {"top_k": 20},
    {"temperature": 3.0, "top_k": 200, "top_p": 0.9},
    {"temperature": 1e-3, "top_k": 2**62},
]


def columns_of(settings):
    defaults = {"temperature": 1.0, "top_k": -1, "top_p": 1.0}
    return {name: [row.get(name, default) for row in settings] for name, default in defaults.items()}


def kept_by_transformers(logits, banned, **settings):
    """Its top-p cuts through a tie, where ours keeps all of it."""
    edge = logits[reference(logits, banned=banned, **settings) > 0].min()
    return (logits >= edge).index_fill(0, torch.tensor(banned, dtype=torch.int64), False)


def splitmix(state):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state %= 2**64
        state = (state ^ state >> shift) * factor
    return state


def descend(probs, stream, position):
    """The two-level Gumbel-max, in Python's integers and fp64."""
    key, branches = splitmix(stream + position * 0x9E3779B97F4A7C15), probs.split(256)

    def pick(weights, start):
        bits = [splitmix(key + (start + index) * 0x9E3779B97F4A7C15) for index in range(len(weights))]
        noise = torch.tensor([-math.log(((x >> 12) + 0.5) / 2**52) for x in bits], dtype=torch.float64)
        return int((weights / noise).argmax())

    branch = pick(torch.stack([leaves.sum() for leaves in branches]), 257)
    return 256 * branch + pick(branches[branch], 1)


@pytest.mark.kernel
@pytest.mark.parametrize(("vocab", "dtype"), SHAPES, ids=str)
def test_a_mixed_batch_matches_fp64(triton_device, vocab, dtype):
    settings, rng = SETTINGS * (4 if GPU else 1), np.random.default_rng(0)
    logits = random_logits(len(settings), vocab).to(dtype)
    logits[:, 5:40] = -math.inf
    banned = [*logits.argmax(dim=1).tolist(), *range(vocab - 9, vocab)]
    streams = rng.integers(-(2**63), 2**63 - 1, len(settings)).tolist()
    positions = rng.integers(0, 20_000, len(settings)).tolist()
    sampled = draw(
        logits.to(triton_device), streams=streams, positions=positions, banned=banned, **columns_of(settings)
    )
    for row, stream, position, own, *result in zip(
        logits, streams, positions, settings, *sampled[:3], strict=True
    ):
        temperature = float(np.float32(own.get("temperature", 1)))
        scores = row.double() / (temperature or 1)
        kept = kept_by_transformers(row, banned, **own | {"temperature": temperature or 1})
        probs = scores.masked_fill(~kept, -math.inf).softmax(dim=0)
        token = descend(probs, stream, position) if temperature else int(probs.argmax())
        expected = scores.log_softmax(dim=0)[token], torch.special.entr(scores.softmax(dim=0)).sum()
        assert result[0] == token
        assert result[1:] == pytest.approx([float(x) for x in expected], rel=1e-6, abs=1e-5)


@pytest.fixture
def draw_with_floors(triton_device, monkeypatch):
    """Draws would seldom show one token too many, so this reads each row's floor off the one upload."""

    def run(logits, **columns):
        uploads = []
        monkeypatch.setattr(sampling, "upload", lambda *args: (uploads.append(upload(*args)), uploads[-1])[1])
        sampled = draw(logits.to(triton_device), **columns)
        [table] = uploads
        bits = table[:, -2:].amax(dim=1).long().cpu().clamp(min=0x7FFFFF) - 2**31
        return sampled, torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).int().view(torch.float32)

    return run


@pytest.mark.kernel
@pytest.mark.parametrize(("vocab", "dtype"), [*SHAPES[:2], (SHAPES[2][0], torch.bfloat16)], ids=str)
def test_exactly_the_tokens_of_transformers_are_kept(draw_with_floors, monkeypatch, vocab, dtype):
    settings = [{"top_k": vocab - 30}, {"temperature": 8.0, "top_p": 0.7}, {"top_k": 150, "top_p": 0.9}]
    logits = (random_logits(3, vocab) + torch.tensor([[0], [-20], [0]])).to(dtype)
    if dtype == torch.bfloat16 and not GPU:  # The interpreter gets its values and its number of digits.
        logits = logits.float()
        monkeypatch.setitem(sampling._DIGITS, torch.float32, sampling._DIGITS[dtype])
    _, floors = draw_with_floors(logits, banned=[7, 8], **columns_of(settings))
    for row, floor, own in zip(logits.float(), floors, settings, strict=True):
        kept = (row >= floor).index_fill(0, torch.tensor([7, 8]), False)
        assert torch.equal(kept, kept_by_transformers(row, [7, 8], **own))


@pytest.mark.kernel
def test_the_torch_sampler_draws_the_same(triton_device, monkeypatch):
    vocab, rows = (151_936, 512) if GPU else (262_144, 1)
    logits = random_logits(rows, vocab).to(triton_device, torch.bfloat16 if GPU else torch.float32)
    columns = columns_of((SETTINGS * rows)[:rows]) | {"banned": range(vocab - 300, vocab)}
    ours = draw(logits, **columns)
    monkeypatch.setenv("HOTBUNK_KERNELS", "torch")
    theirs = draw(logits, **columns)
    assert np.not_equal(ours.token_ids, theirs.token_ids).sum() <= rows // 256
    assert ours.entropies == pytest.approx(theirs.entropies, abs=1e-3)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("values", "limits", "kept"),
    [
        ([1.0, 0.0, -0.0, -1e-30], {"top_k": 2}, 3),
        ([-3.0, -3.0, -3.1], {"top_p": 1e-50}, 2),
        ([0.4, 0.0, 0.0, 0.0, -0.1], {"top_k": 2, "top_p": 0.5}, 4),
        ([0.1, 0.0], {"top_k": 50}, 2),
        ([90.0, 0.0, -90.0], {"temperature": math.inf, "top_p": 0.6}, 2),
    ],
    ids=str,
)
def test_ties_stay_and_limits_may_be_extreme(draw_with_floors, values, limits, kept):
    logits = torch.full((1, SMALL[0]), -math.inf)
    logits[0, : len(values)] = torch.tensor(values)
    sampled, floor = draw_with_floors(logits, **limits)
    assert (torch.tensor(values) >= floor).sum() == kept > sampled.token_ids[0]
    assert np.isfinite([sampled.log_probs, sampled.entropies]).all()


@pytest.mark.kernel
def test_greedy_takes_the_first_of_a_tie_and_a_ban_may_leave_next_to_no_mass(triton_device):
    logits = torch.zeros(2, SMALL[0])
    logits[:, 0], logits[:, 260], logits[0, [9, 10]] = 1000, 30, 30
    sampled = draw(logits.to(triton_device), temperature=[1e-30, 1], banned=[0])
    assert sampled[:3] == ([9, 260], [-970, -970], [0, 0])


@pytest.mark.kernel
@pytest.mark.parametrize("kernels", ["triton", "torch"])
def test_a_broken_row_gives_a_real_id_and_a_log_prob_that_is_nan(triton_device, monkeypatch, kernels):
    monkeypatch.setenv("HOTBUNK_KERNELS", kernels)
    logits = random_logits(5, SMALL[0])
    logits[0], logits[1], logits[2, -1], logits[3, 3] = math.nan, -math.inf, math.nan, math.inf
    for limits in ({}, {"temperature": 0}, {"top_p": 0.5}):
        sampled = draw(logits.to(triton_device), banned=[1], **limits)
        assert all(0 <= token < SMALL[0] for token in sampled.token_ids)
        assert np.isnan(sampled.log_probs).tolist() == [True] * 4 + [False]


@pytest.mark.kernel
@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_many_rows_have_the_right_frequencies_and_never_wait_for_the_device(triton_device):
    logits, limits = random_logits(SMALL[0]), {"top_k": 100, "top_p": 0.9}
    arguments = logits.to(triton_device).expand(70_000, -1), make_picks(70_000, **limits)
    banned = torch.tensor([3], device=triton_device)
    sample(*arguments, banned)
    torch.cuda.set_sync_debug_mode("error")
    try:
        drawn = sample(*arguments, banned)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_drawn_from(drawn.token_ids.tolist(), reference(logits, banned=[3], **limits))


def launch(capability, dtype, vocab):
    for rows in (1, 16):
        logits = torch.empty(rows, vocab, dtype=dtype)
        sample(logits, make_picks(rows, top_k=5, top_p=0.5), torch.tensor([3]))


def test_each_kernel_compiles_once_and_spills_nothing():
    types = {torch.bfloat16: 151_936, torch.float16: 50_257, torch.float32: 272}
    cases = [(capability, *pair) for capability in (80, 90) for pair in types.items()]
    cases.append((75, torch.float16, 262_144))
    kernels = compile_launches(launch, cases)
    assert len(kernels) == 4 * len(cases)
    assert not any(kernel.spilled for kernel in kernels)
    for kernel in kernels:
        if kernel.name in ("_tally", "_weigh_branches") and kernel.case[2] % 16 == 0:
            assert "ld.global.v4.b32" in kernel.ptx
