"""Packing, packed attention, the chunked head and the optimizer, each against a plain computation."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import load_plain, make_model, plain_log_probs

from rollout.attention import Scoring
from rollout.kernels import dense
from rollout.model import ModelSource
from sharding.errors import UserError
from sharding.world import join_world
from trainer.batch import Batch
from trainer.config.schema import OptimConfig
from trainer.learner import heads, logprobs
from trainer.learner.attention import PackedAttention
from trainer.learner.heads import PolicyReadout
from trainer.learner.network import Learner, Placement
from trainer.learner.optimizer import Optimizer
from trainer.learner.packing import PackedBatch, PackLimit, make_packs
from trainer.records import Episode, Grade, Group, Trajectory


@pytest.fixture
def world():
    with join_world("cpu") as world:
        yield world


def make_batch(groups):
    """From (prompt ids, [response ids]) pairs."""

    def episode(prompt, ids):
        zeros = [0.0] * len(ids)
        return Episode([Trajectory(prompt, ids, [True] * len(ids), zeros, zeros, 0)], "", "stop", Grade(0))

    return Batch.of([Group(i, None, [episode(p, ids) for ids in many]) for i, (p, many) in enumerate(groups)])


def make_learner(folder, world, dtype=torch.float32, **optim):
    source = ModelSource.open(folder)
    readout = PolicyReadout(source.skeleton(torch.float32), source.family, 1.0)
    optimizer = partial(Optimizer, config=OptimConfig(**optim), total_steps=100, dtype=dtype)
    return Learner(readout, source.mapped_weights(), world, Placement(dtype, fsdp=world.size), optimizer)


def snapshot(learner):
    return torch.cat([weight.flatten().clone() for _, weight in learner.weights()])


def likelihood(predictions, index):
    return -predictions.values.sum()


GROUPS = [([5, 6, 7, 8], [[9], [10, 11, 12], list(range(20, 45))]), ([5], [[30, 31], [32]])]
BATCH = make_batch(GROUPS)
token_ids = st.lists(st.integers(0, 3), min_size=1, max_size=9)


@given(
    groups=st.lists(
        st.tuples(token_ids, st.lists(token_ids, min_size=1, max_size=5)), min_size=1, max_size=5
    ),
    limit=st.builds(PackLimit, tokens=st.integers(1, 60)) | st.builds(PackLimit, responses=st.integers(1, 6)),
    ranks=st.integers(1, 4),
    random=st.randoms(use_true_random=False),
)
def test_each_wanted_token_is_predicted_once_from_its_own_history(groups, limit, ranks, random):
    batch = make_batch(groups)
    wanted = torch.tensor([random.random() < 0.7 for _ in batch.response])
    texts = [prompt + ids[: t + 1] for prompt, many in groups for ids in many for t in range(len(ids))]
    by_rank = [list(make_packs(batch, wanted, limit, rank, ranks)) for rank in range(ranks)]
    assert len({len(packs) for packs in by_rank}) == 1

    seen = []
    for pack in (pack for packs in by_rank for pack in packs):
        episodes = len(batch.response[pack.index].unique())
        assert episodes <= limit.responses
        assert len(pack.token_ids) <= limit.tokens or episodes == 1
        for source, target, index in zip(pack.sources, pack.targets, pack.index, strict=True):
            rows = visible_rows(pack, int(source))
            assert [*pack.token_ids[rows].tolist(), target] == texts[index]
            assert pack.positions[rows].tolist() == list(range(len(rows)))
            seen.append(int(index))
    assert sorted(seen) == wanted.nonzero()[:, 0].tolist()


def visible_rows(pack, row):
    segment = int((pack.starts <= row).sum()) - 1
    rows = list(range(pack.starts[segment], row + 1))
    while pack.parents[segment] != segment:
        segment = int(pack.parents[segment])
        rows = [*range(pack.starts[segment], pack.starts[segment + 1]), *rows]
    return rows


@given(
    episodes=st.lists(
        st.lists(st.tuples(token_ids, token_ids), min_size=1, max_size=5), min_size=1, max_size=3
    ),
    random=st.randoms(use_true_random=False),
)
def test_the_rows_of_an_episode_hold_each_common_start_once(episodes, random):
    def row(prompt, ids):
        mask = [random.random() < 0.7 for _ in ids[1:]] + [True]
        return Trajectory(prompt, ids, mask, [0.0] * len(ids), [0.0] * len(ids), 0)

    episodes = [Episode([row(*pair) for pair in pairs], "", "stop", Grade(0)) for pairs in episodes]
    batch = Batch.of([Group(0, None, episodes)])
    rows = [row for episode in episodes for row in episode.rows]
    texts = [r.tokens[: len(r.prompt_ids) + t + 1] for r in rows for t, m in enumerate(r.response_mask) if m]
    [pack] = make_packs(batch, batch.everything(), PackLimit(), 0, 1)
    assert sorted(pack.index.tolist()) == list(range(len(texts)))
    for source, target, index in zip(pack.sources, pack.targets, pack.index, strict=True):
        seen = visible_rows(pack, int(source))
        assert [*pack.token_ids[seen].tolist(), target] == texts[index]
        assert pack.positions[seen].tolist() == list(range(len(seen)))
    for episode, alone in zip(
        episodes, make_packs(batch, batch.everything(), PackLimit(responses=1), 0, 1), strict=True
    ):
        starts = {tuple(row.tokens[:end]) for row in episode.rows for end in range(1, len(row))}
        assert len(alone.token_ids) == len(starts)


def test_a_prompt_is_packed_once_and_a_last_token_never():
    [pack] = make_packs(BATCH, BATCH.everything(), PackLimit(), 0, 1)
    assert len(pack.token_ids) == (4 + 0 + 2 + 24) + (0 + 1 + 0)  # The second prompt starts the first.


@pytest.mark.parametrize("window", [0, 6])
@pytest.mark.parametrize("scores_at_once", [None, 1, 100, 10_000])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.04)])
def test_attention_over_a_deep_tree_and_its_gradient(window, scores_at_once, dtype, tolerance, monkeypatch):
    if scores_at_once:  # The plain torch kernels.
        monkeypatch.setenv("HOTBUNK_KERNELS", "torch")
        monkeypatch.setitem(dense._SCORES_AT_ONCE, "cpu", scores_at_once)
    starts, parents = torch.tensor([0, 7, 10, 14, 15, 24, 26, 31]), torch.tensor([0, 0, 1, 1, 0, 5, 5])
    unused = dict.fromkeys(("token_ids", "sources", "targets", "index"), torch.zeros(0))
    pack = PackedBatch(positions=torch.zeros(31), starts=starts, parents=parents, **unused)
    histories = [visible_rows(pack, row) for row in range(31)]
    pack.positions = torch.tensor([len(rows) - 1 for rows in histories])
    mask = torch.zeros(31, 31, dtype=torch.bool)
    for row, rows in enumerate(histories):
        mask[row, rows[-window:]] = True

    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(31, heads, 8, requires_grad=True) for heads in (4, 2, 2, 4))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), attn_mask=mask, scale=0.4, enable_gqa=True
    ).transpose(0, 1)
    attention = PackedAttention(pack, torch.device("cpu"))
    with torch.no_grad():
        inputs = [x.to(dtype) for x in (q, k, v)]
        out, lse = attention.forward(*inputs, 0, Scoring(0.4, window))
        gradients = attention.backward(grad.to(dtype), *inputs, out, lse, Scoring(0.4, window))
    plain = (expected, *torch.autograd.grad(expected, (q, k, v), grad))
    torch.testing.assert_close((out, *gradients), plain, atol=tolerance, rtol=tolerance, check_dtype=False)


def test_log_probs_do_not_depend_on_neighbours(tiny_qwen, world):
    """F31."""
    learner, plain = make_learner(tiny_qwen, world), load_plain(tiny_qwen)
    expected = torch.cat([plain_log_probs(plain, prompt, ids) for prompt, many in GROUPS for ids in many])
    for limit in (PackLimit(), PackLimit(responses=1), PackLimit(tokens=12)):
        learner.placement.read_limit = limit
        torch.testing.assert_close(learner.read(BATCH, BATCH.everything()), expected, atol=1e-4, rtol=0)


def test_the_logits_of_all_tokens_are_never_held(tmp_path, world, monkeypatch):
    """F33."""
    vocab = 30_000
    monkeypatch.setitem(heads.LOGITS_AT_ONCE, "cpu", 8 * vocab)
    monkeypatch.setitem(logprobs._BLOCK, "cpu", 3 * vocab)
    folder = make_model(tmp_path, vocab_size=vocab)
    prompt, ids = [4, 5], list(range(10, 260))
    batch, learner, plain = make_batch([(prompt, [ids])]), make_learner(folder, world), load_plain(folder)
    saved = {}  # By address, as every chunk saves the same weight.
    with (
        torch.autograd.graph.saved_tensors_hooks(
            lambda x: (saved.update({x.data_ptr(): x}), x)[1], lambda x: x
        ),
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        learner.differentiate(batch, batch.everything(), likelihood)
    assert 0 < sum(x.numel() for x in saved.values()) < len(ids) * vocab / 3
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 4 * len(ids) * vocab / 4

    (-plain_log_probs(plain, prompt, ids).sum()).backward()
    for ours, theirs in zip(learner.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad, atol=1e-3, rtol=1e-3)


def test_recomputation_keeps_less_and_is_planned_by_size(tiny_llama, world):
    learner, kept = make_learner(tiny_llama, world), []
    for threshold in (math.inf, 100, 10):
        learner.placement.recompute_above, saved = threshold, []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, s=saved: (s.append(x.numel()), x)[1], lambda x: x
        ):
            learner.differentiate(BATCH, BATCH.everything(), likelihood)
        kept.append(sum(saved))
    assert kept[0] == kept[1] > 4 * kept[2]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_changes_nothing_and_is_not_borne_for_ever(tiny_llama, world, poison):
    """F29."""
    learner = make_learner(tiny_llama, world, lr=1e-2)

    def update(factor):
        learner.differentiate(BATCH, BATCH.everything(), lambda p, _: p.values.sum() * factor)
        return learner.optimizer.update()

    update(1.0)
    before = snapshot(learner)
    assert not any(math.isfinite(update(poison)) for _ in range(9))
    assert torch.equal(snapshot(learner), before)
    assert math.isfinite(update(1.0))
    assert snapshot(learner).isfinite().all()
    assert learner.version == 2
    with pytest.raises(UserError, match="10 updates in a row"):
        for _ in range(10):
            update(poison)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tiny_updates_survive_16_bit_compute(tiny_llama, world, dtype):
    """F30. In fp16 this loss also overflows the first loss scale."""
    moves = []
    for compute in (torch.float32, dtype):
        learner = make_learner(tiny_llama, world, compute, lr=1e-6)
        start = snapshot(learner)
        for _ in range(100):
            learner.differentiate(BATCH, BATCH.everything(), likelihood)
            learner.optimizer.update()
        assert learner.version == 100
        moves.append(snapshot(learner) - start)
    assert 0.95 < moves[1].norm() / moves[0].norm() < 1.05
    assert torch.cosine_similarity(*moves, dim=0) > 0.9


def test_an_fp16_overflow_is_run_again_at_a_lower_scale_and_trains_as_fp32_does(tiny_qwen, world):
    norms, moves = [], []
    for dtype in (torch.float32, torch.float16):
        learner = make_learner(tiny_qwen, world, dtype, optimizer="SGD", lr=0.01)
        learner.placement.train_limit = PackLimit(responses=2)
        start, scales = snapshot(learner), [learner.optimizer.loss_scale]
        for factor in (1e-4, 1.0, 1e-4):  # Without scaling, the small ones would underflow.
            learner.differentiate(BATCH, BATCH.everything(), lambda p, _, f=factor: -p.values.sum() * f)
            norms.append(learner.optimizer.update())
            scales.append(learner.optimizer.loss_scale)
        assert learner.version == 3
        moves.append(snapshot(learner) - start)
    assert scales[0] == scales[1] > scales[2] == scales[3] > 1
    assert norms[3:] == pytest.approx(norms[:3], rel=0.01)
    assert (moves[1] - moves[0]).norm() < 0.01 * moves[0].norm()


def test_a_loss_that_is_not_finite_at_any_scale_leaves_the_scale_as_it_was(tiny_llama, world):
    learner = make_learner(tiny_llama, world, torch.float16)
    scale = learner.optimizer.loss_scale
    learner.differentiate(BATCH, BATCH.everything(), lambda p, _: p.values.sum() * math.nan)
    assert math.isnan(learner.optimizer.update())
    assert (learner.version, learner.optimizer.loss_scale) == (0, scale)
