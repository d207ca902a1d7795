"""The engine's numbers against plain `transformers`, along every path that a token can take."""

import random

import pytest
import torch
from tiny import DEVICE, END, load_plain, make_model, plain_distributions

from rollout import Engine, Request, SamplingParams
from rollout.model import ModelSource


def start(folder, **sizes):
    sizes = {"block_size": 4, "num_blocks": 256} | sizes
    return Engine.from_pretrained(folder, dtype="float32", device=DEVICE, **sizes)


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(4, 268) for _ in range(length)] for length in lengths]


def tokens_of(groups):
    return [[completion.token_ids for completion in group] for group in groups]


@torch.no_grad()
def assert_matches(model, prompts, groups, temperature=1.0, tolerance=1e-3):
    for prompt, group in zip(prompts, groups, strict=True):
        for completion in group:
            rows = plain_distributions(model, prompt, completion.token_ids, temperature)
            log_probs = rows[range(len(rows)), completion.token_ids]
            entropies = -(rows.exp() * rows).sum(dim=1)
            assert completion.log_probs == pytest.approx(log_probs.tolist(), abs=tolerance)
            assert completion.entropies == pytest.approx(entropies.tolist(), abs=tolerance)


@torch.no_grad()
def disturb(model, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


# Under a block, exactly one, just over, and well past Qwen's sliding window of 12.
PROMPTS = random_prompts(1, 4, 5, 16, 31)
PARAMS = SamplingParams(n=3, max_tokens=15, seed=0, ignore_eos=True)


@pytest.fixture(params=["tiny_llama", "tiny_qwen"])
def folder(request):
    return request.getfixturevalue(request.param)


def test_cold_log_probs_match_and_each_prompt_is_prefilled_once(folder):
    engine = start(folder)
    groups = engine.generate(PROMPTS, PARAMS)
    assert_matches(load_plain(folder), PROMPTS, groups)
    assert engine.stats.cached_tokens == 0
    assert engine.stats.computed_tokens == 57 + 5 * 3 * 14


def test_log_probs_match_from_the_prefix_cache(folder):
    engine = start(folder)
    cold = engine.generate(PROMPTS, PARAMS)
    again = engine.generate(PROMPTS, PARAMS)
    assert engine.stats.cached_tokens == 0 + 0 + 4 + 12 + 28  # Whole blocks before the last token.
    assert tokens_of(again) == tokens_of(cold)

    next_turn = [PROMPTS[4] + cold[4][1].token_ids + [7, 8]]
    continued = engine.generate(next_turn, PARAMS)
    assert engine.stats.cached_tokens == 44 + 44  # The reply's blocks are reused too.
    assert_matches(load_plain(folder), PROMPTS + next_turn, again + continued)


def test_prompts_that_arrive_together_share_their_common_start(folder):
    common, *tails = random_prompts(20, 1, 3, 9)
    prompts = [common + tail for tail in tails] + [common[:8] + tails[2]]
    engine = start(folder)
    groups = engine.generate(prompts, PARAMS)
    assert engine.stats.cached_tokens == 20 + 20 + 8
    assert_matches(load_plain(folder), prompts, groups)


@pytest.mark.parametrize("budget", [1, 7])
def test_log_probs_match_with_chunked_prefill(folder, budget, monkeypatch):
    engine = start(folder, max_num_batched_tokens=budget)
    plans, run = [], engine.runner.run
    monkeypatch.setattr(engine.runner, "run", lambda plan: plans.append(plan) or run(plan))
    groups = engine.generate(PROMPTS[2:], SamplingParams(n=2, max_tokens=6, seed=0, ignore_eos=True))
    assert max(len(plan.token_ids) for plan in plans) == budget
    assert_matches(load_plain(folder), PROMPTS[2:], groups)


def test_preemption_changes_neither_log_probs_nor_tokens(folder):
    engine = start(folder, num_blocks=12)  # The longest sample needs all twelve.
    groups = engine.generate(PROMPTS, PARAMS)
    assert engine.stats.preemptions > 0
    assert_matches(load_plain(folder), PROMPTS, groups)
    assert tokens_of(groups) == tokens_of(start(folder).generate(PROMPTS, PARAMS))


@pytest.mark.parametrize("level", [1, 2])
def test_log_probs_match_after_sleep(folder, level):
    engine, model = start(folder), load_plain(folder)
    before = engine.generate(PROMPTS, PARAMS)
    engine.sleep(level)
    engine.wake()
    if level == 2:
        engine.load_weights(model.state_dict().items())
    after = engine.generate(PROMPTS, PARAMS)
    assert after[0][0].weight_version == level - 1
    assert tokens_of(after) == tokens_of(before)
    assert_matches(model, PROMPTS, after)


def test_a_sync_leaves_no_stale_prefix(folder):
    """F11: the same prompts after an update give what a cold engine gives."""
    engine, model = start(folder), disturb(load_plain(folder))
    before = engine.generate(PROMPTS, PARAMS)
    engine.load_weights(model.state_dict().items())
    after = engine.generate(PROMPTS, PARAMS)
    assert engine.stats.cached_tokens == 0
    assert tokens_of(after) != tokens_of(before)
    assert_matches(model, PROMPTS, after)


def test_greedy_equals_the_generate_of_transformers(folder):
    engine, model = start(folder), load_plain(folder)
    groups = engine.generate(PROMPTS, SamplingParams(n=2, max_tokens=15, temperature=0))
    for prompt, group in zip(PROMPTS, tokens_of(groups), strict=True):
        expected = model.generate(
            torch.tensor([prompt]),
            do_sample=False,
            max_new_tokens=15,
            eos_token_id=END,
            suppress_tokens=list(range(len(engine.tokenizer), 272)),
        )
        assert group == [expected[0, len(prompt) :].tolist()] * 2
    assert_matches(model, PROMPTS, groups, temperature=1.0)


@pytest.mark.parametrize(
    "limits", [{"temperature": 0.6}, {"top_p": 0.8}, {"temperature": 1.5, "top_k": 3, "top_p": 0.9}], ids=str
)
def test_log_probs_follow_temperature_but_not_top_k_or_top_p(tiny_llama, limits):
    """F14: sampler and trainer score the same distribution."""
    params = SamplingParams(n=2, max_tokens=8, seed=0, **limits)
    groups = start(tiny_llama).generate(PROMPTS, params)
    assert_matches(load_plain(tiny_llama), PROMPTS, groups, params.temperature)


def test_a_sample_does_not_depend_on_its_neighbours(tiny_qwen):
    settings = [{"temperature": 0}, {"top_k": 5}, {"top_p": 0.5, "temperature": 2.0}, {}, {"n": 9}]
    requests = [
        Request(prompt, SamplingParams(max_tokens=8, seed=3, **fields))
        for prompt, fields in zip(PROMPTS, settings, strict=True)
    ]
    engine, tickets = start(tiny_qwen, max_num_seqs=6), []
    for request in requests:
        tickets.append(engine.submit(request))
        engine.step()
    for request in requests:
        while engine.step():
            pass
        tickets.append(engine.submit(request))
    while engine.step():
        pass
    groups = tokens_of(ticket.result(0) for ticket in tickets)
    assert groups[:5] == groups[5:]


ROPE = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 16}
VARIANTS = {
    "biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "wide heads, one KV head": {"head_dim": 24, "num_key_value_heads": 1},
    "dropout": {"attention_dropout": 0.5, "num_key_value_heads": 4},
    "yarn": {"rope_parameters": ROPE | {"rope_type": "yarn"}, "max_position_embeddings": 64},
    "llama3": {
        "rope_parameters": ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_log_probs_match_on_llama_variants(tmp_path, variant):
    make_model(tmp_path, **VARIANTS[variant])
    groups = start(tmp_path).generate(PROMPTS[3:], PARAMS)
    assert_matches(load_plain(tmp_path), PROMPTS[3:], groups)


@pytest.mark.parametrize(
    ("override", "same_as"),
    [
        ({"use_sliding_window": False}, {}),
        (
            {"max_window_layers": 0},
            {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 0},
        ),
        (
            {
                "use_sliding_window": False,
                "rope_theta": 50.0,
                "rope_scaling": {"type": "linear", "factor": 2.0},
            },
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}},
        ),
    ],
)
def test_a_config_override_acts_like_a_checkpoint_saved_that_way(tiny_qwen, tmp_path, override, same_as):
    model = load_plain(make_model(tmp_path, "qwen2", **same_as))
    engine = Engine(ModelSource.open(tiny_qwen, override_config=override), dtype="float32", device=DEVICE)
    engine.load_weights(model.state_dict().items())
    assert_matches(model, PROMPTS[4:], engine.generate(PROMPTS[4:], PARAMS))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float16", 0.03)])
def test_half_precision_stays_near_fp32(folder, dtype, tolerance):
    engine, model = Engine.from_pretrained(folder, dtype=dtype, device=DEVICE), load_plain(folder)
    engine.load_weights(model.state_dict().items())  # A trainer sends fp32.
    groups = engine.generate(PROMPTS[3:], SamplingParams(n=2, max_tokens=6, seed=0))
    assert {slot.dtype for slot in engine.runner.weights.slots.values()} == {getattr(torch, dtype)}
    assert_matches(model, PROMPTS[3:], groups, tolerance=tolerance)


def test_the_documented_example(tiny_llama):
    prompt_ids, model = [5, 6, 7], load_plain(tiny_llama)

    engine = Engine.from_pretrained(tiny_llama, dtype="auto")
    params = SamplingParams(
        n=8, max_tokens=128, temperature=1.0, top_p=1.0, top_k=-1, seed=0, stop=(), ignore_eos=False
    )
    groups = engine.generate([prompt_ids, "or text"], params)
    assert [len(group) for group in groups] == [8, 8]
    for completion in groups[0] + groups[1]:
        assert len(completion.token_ids) == len(completion.log_probs) <= 128
        assert completion.text == engine.tokenizer.decode(completion.token_ids, skip_special_tokens=True)
        assert completion.finish_reason == ("stop" if completion.token_ids[-1] == END else "length")
    engine.sleep(level=1)
    engine.wake()
    engine.load_weights(model.state_dict().items())
    assert tokens_of(engine.generate([prompt_ids, "or text"], params)) == tokens_of(groups)
