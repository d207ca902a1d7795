"""Every text family, with its awkward features on, against plain `transformers`."""

import json
import shutil
from functools import cache

import pytest
import torch
from callers import assert_trained_as_sampled, one_step
from runs import A, R
from tiny import load_plain, make_model, plain_log_probs
from transformers import AutoConfig

from rollout import Engine, SamplingParams
from rollout.missing_features import list_missing_features
from rollout.model import ModelSource
from sharding.errors import UserError
from trainer.learner.routing import Routing

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 4.0]}
LONGROPE |= {"original_max_position_embeddings": 256, "partial_rotary_factor": 0.5, "rope_theta": 1e4}
GEMMA = {"head_dim": 16, "sliding_window": 6, "query_pre_attn_scalar": 7, "tie_word_embeddings": True}
GEMMA |= {"final_logit_softcapping": 3.0, "layer_types": ["sliding_attention", "full_attention"]}
MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
AWKWARD = {
    "qwen3": {"head_dim": 16, "attention_bias": True, "num_key_value_heads": 1},
    "qwen3_moe": MOE | {"head_dim": 16, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "mistral": {"sliding_window": 6, "head_dim": 12},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA,
    "phi3": {"sliding_window": 9, "rope_parameters": LONGROPE, "original_max_position_embeddings": 256},
    "olmo2": {"num_key_value_heads": 1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": True, "num_key_value_heads": 4},
}
UNLISTED = {
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.2},
    "gpt_neox": {"num_key_value_heads": 4},
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda name: make_model(tmp_path_factory.mktemp(name), name, **(AWKWARD | UNLISTED)[name]))


@pytest.mark.parametrize("family", [*AWKWARD, *UNLISTED])
def test_a_step_on_one_rank(tmp_path, tiny, family):
    assert_trained_as_sampled(one_step(tmp_path, tiny(family)).train())


@pytest.mark.parametrize("family", AWKWARD)
def test_a_step_on_two_tensor_ranks(tmp_path, tiny, family):
    settings = {f"{R}.tensor_model_parallel_size": 2}
    assert_trained_as_sampled(one_step(tmp_path, tiny(family), settings).train_on(2))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_moe"])
def test_a_step_on_two_stages(tmp_path, tiny, family):
    run = one_step(tmp_path, tiny(family), {f"{R}.pipeline_model_parallel_size": 2}).train_on(2)
    assert_trained_as_sampled(run)
    assert run.metrics[1].get("training/routing_mismatch", 0) < 0.01


def test_gemma_3_with_a_vision_tower_trains_on_text(tmp_path, tiny):
    from transformers import Gemma3ForConditionalGeneration

    text = AutoConfig.from_pretrained(tiny("gemma3_text")).to_dict() | {"final_logit_softcapping": None}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, image_token_index=271)
    folder = shutil.copytree(tiny("gemma3_text"), tmp_path / "model")
    Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    assert_trained_as_sampled(one_step(tmp_path, folder).train())


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_a_critic_learns(tmp_path, tiny, family):
    run = one_step(tmp_path, tiny(family), {"algorithm.adv_estimator": "gae"}).train()
    assert run.metrics[1]["critic/grad_norm"] > 0


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "recurrent or linear attention"),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}, "attention sinks"),
        ("bloom", {}, "ALiBi"),
        ("mamba", {}, "recurrent"),
        ("qwen3_5_text", {}, "linear attention"),
        ("deepseek_v2", {}, "latent attention"),
        ("gemma3n_text", {"num_kv_shared_layers": 0}, "per-layer input embeddings"),
        ("falcon", {}, "accept a custom attention function"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional attention"),
    ],
)
def test_a_family_that_we_would_get_wrong_is_refused_by_name(tmp_path, family, fields, words):
    AutoConfig.for_model(family, num_hidden_layers=2, **fields).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"'{family}' model.*{words}"):
        ModelSource.open(tmp_path)


@pytest.mark.parametrize(("family", "expected"), [("bert", ["bidirectional attention"]), ("gpt_neox", [])])
def test_only_an_encoder_is_bidirectional_by_is_decoder(family, expected):
    assert list_missing_features(AutoConfig.for_model(family, is_decoder=False)) == expected


def test_a_listed_family_never_runs_the_checkpoints_own_copy_of_its_code(tmp_path, tiny):
    folder = shutil.copytree(tiny("phi3"), tmp_path / "model")
    (folder / "old.py").write_text("raise SystemExit")
    config = json.loads((folder / "config.json").read_text()) | {
        "auto_map": {"AutoModelForCausalLM": "old.Model"}
    }
    (folder / "config.json").write_text(json.dumps(config))
    assert Engine.from_pretrained(folder, dtype="float32", trust_remote_code=True).is_ready


def test_an_unlisted_family_is_not_split(tmp_path, tiny, capsys):
    settings = {f"{R}.tensor_model_parallel_size": 2, "trainer.n_gpus_per_node": 2, "trainer.dry_run": True}
    assert one_step(tmp_path, tiny("granite"), settings).main() == 1
    assert "'granite' model cannot be split" in capsys.readouterr().err


def plain_routes(model, token_ids):
    logits = model(torch.tensor([token_ids]), output_router_logits=True).router_logits
    return torch.stack([layer.topk(2).indices.sort().values for layer in logits], dim=1).tolist()


@pytest.mark.parametrize("overlap", [False, True])
def test_routes_stay_with_their_tokens(tiny, overlap):
    """F39: through chunks, forks, drafts, preemption and the prefix cache."""
    sizes = {"num_blocks": 14, "block_size": 4, "max_num_batched_tokens": 16, "max_model_len": 48}
    engine = Engine.from_pretrained(
        tiny("qwen3_moe"), dtype="float32", device="cpu", overlap=overlap, **sizes
    )
    model, prompts = load_plain(tiny("qwen3_moe")), [list(range(10, 31)), list(range(10, 25)), [7]]
    for tokens in (1, 14):
        groups = engine.generate(prompts, SamplingParams(3, tokens, seed=0, routes=True))
        for prompt, group in zip(prompts, groups, strict=True):
            for reply in group:
                routes = torch.tensor(reply.routes[:, [0, 2]]).sort().values.tolist()
                assert routes == plain_routes(model, prompt + reply.token_ids[:-1])
    assert engine.stats.preemptions and engine.stats.cached_tokens


def test_an_expert_that_no_token_uses_is_synced_and_left_alone(tmp_path):
    """F39. A constant in the hidden state keeps the router from the first expert."""
    folder = make_model(tmp_path / "model", "qwen3_moe", **MOE)
    model = load_plain(folder)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 30
        for layer in model.model.layers:
            layer.mlp.gate.weight[:, 0] = torch.tensor([-9.0, *[0] * 7])
    model.save_pretrained(folder)
    run = one_step(tmp_path, folder).train()
    assert_trained_as_sampled(run)
    before, after = (
        m.model.layers[0].mlp.experts.down_proj for m in (model, load_plain(run.output / "huggingface"))
    )
    assert torch.equal(before[0], after[0]) and not torch.equal(before[1:], after[1:])


@pytest.mark.parametrize("mode", ["disabled", "R3"])
def test_replay_follows_the_engine_where_the_trainer_would_route_otherwise(tmp_path, tiny, monkeypatch, mode):
    """F39. The trainer's routers are made to choose the wrong experts."""
    route = Routing._route
    monkeypatch.setattr(Routing, "_route", lambda *a: route(*a[:4], (*a[4][:2], (a[4][2] + 1) % 8)))
    settings = {
        f"{A}.router_replay.mode": mode,
        "actor_rollout_ref.model.enable_gradient_checkpointing": True,
    }
    run = one_step(tmp_path, tiny("qwen3_moe"), settings).train()
    assert run.metrics[1]["training/routing_mismatch"] == 1
    if mode == "R3":
        assert_trained_as_sampled(run)
    else:
        assert run.metrics[1]["training/rollout_log_prob_gap"] > 0.01


@pytest.mark.long
@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "phi3"])
def test_compiled_layers(tiny, family, recwarn):
    engine = Engine.from_pretrained(tiny(family), dtype="float32", device="cpu", compile=True)
    prompt = list(range(10, 31))
    for reply in engine.generate([prompt], SamplingParams(3, 9, seed=0))[0]:
        exact = plain_log_probs(load_plain(tiny(family)), prompt, reply.token_ids)
        assert reply.log_probs == pytest.approx(exact.tolist(), abs=2e-4)
    assert not [warning for warning in recwarn if "uncompiled" in str(warning.message)]


@pytest.mark.long
def test_the_real_gpt2():
    engine, text = Engine.from_pretrained("openai-community/gpt2", dtype="float32"), "The ship left port and"
    [[reply]] = engine.generate([text], SamplingParams(1, 24, seed=0))
    exact = plain_log_probs(
        load_plain("openai-community/gpt2"), engine.tokenizer.encode(text), reply.token_ids
    )
    assert reply.log_probs == pytest.approx(exact.tolist(), abs=1e-3)
