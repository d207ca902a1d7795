"""LoRA, against `peft` on plain `transformers` (F40)."""

import pytest
import torch
from callers import assert_trained_as_sampled, one_step
from peft import LoraConfig, PeftModel, get_peft_model
from runs import A, M, R, Run
from safetensors.torch import load_file
from tiny import load_plain, make_model, plain_log_probs
from tiny_media import Plain, make_sensing

from rollout import Engine, SamplingParams
from rollout.model import ModelSource
from sharding.manager import ShardingManager
from sharding.world import join_world
from trainer.config.schema import Checkpoint
from trainer.learner.blueprint import Blueprint
from trainer.learner.heads import PolicyReadout
from trainer.learner.lora import Lora, merged, plain_name
from trainer.learner.network import Learner, Placement

RANK = {f"{M}.lora_rank": 4, f"{A}.optim.lr": 1e-2}
PROMPT, RESPONSE = [5, 6, 7], [8, 9, 10, 11]


def make_adapter(folder, model, **fields):
    """Not zero, so that using it twice or never would show."""
    torch.manual_seed(1)
    config = LoraConfig(**{"r": 4, "lora_alpha": 2, "target_modules": "all-linear"} | fields)
    adapted = get_peft_model(load_plain(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    adapted.save_pretrained(folder)
    return folder


def with_adapter(model, adapter):
    return PeftModel.from_pretrained(load_plain(model), adapter, is_trainable=True).eval()


def assert_exports_agree(run):
    merged, adapted = (
        load_plain(run.output / "huggingface"),
        with_adapter(run.model, run.output / "huggingface/lora_adapter"),
    )
    ours, theirs, base = (
        plain_log_probs(m, PROMPT, RESPONSE) for m in (merged, adapted, load_plain(run.model))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert (ours - base).abs().max() > 1e-3
    return adapted


@pytest.mark.parametrize(
    ("family", "fields", "ranks", "settings"),
    [
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}},
            1,
            {f"{A}.fsdp_config.param_offload": True},
        ),
        ("gpt2", {"fan_in_fan_out": True}, 1, {f"{M}.enable_gradient_checkpointing": True}),
        ("qwen2", {"layers_to_transform": [1], "target_modules": ["q_proj"]}, 1, {}),
        ("qwen2", {}, 2, {f"{R}.tensor_model_parallel_size": 2, f"{A}.fsdp_config.param_offload": True}),
        ("qwen2", {}, 2, {f"{A}.fsdp_config.fsdp_size": 1}),
    ],
)
def test_a_step_from_an_adapter(tmp_path, family, fields, ranks, settings):
    model = make_model(tmp_path / "model", family, num_key_value_heads=4)
    adapter = make_adapter(tmp_path / "adapter", model, **fields)
    run = one_step(tmp_path, model, settings | {f"{M}.lora_adapter_path": adapter}).train_on(ranks)
    assert_trained_as_sampled(run, with_adapter(model, adapter), trained=assert_exports_agree(run))


def test_the_reference_is_the_actor_without_its_adapters(tmp_path, tiny_llama):
    adapter = make_adapter(tmp_path / "adapter", tiny_llama)
    settings = {f"{M}.lora_adapter_path": adapter, f"{A}.use_kl_loss": True, f"{A}.kl_loss_type": "k1"}
    run, base = one_step(tmp_path, tiny_llama, settings).train(), load_plain(tiny_llama)
    gaps = [
        torch.tensor(row["log_probs"])
        - plain_log_probs(base, row["prompt_ids"], row["response_ids"]).detach()
        for row in run.rollouts(1)
    ]
    assert run.metrics[1]["actor/kl_loss"] == pytest.approx(float(torch.cat(gaps).mean()), abs=1e-4)
    assert run.metrics[1]["actor/kl_loss"] > 0.01 > run.metrics[1]["training/rollout_log_prob_gap"]


def test_ppo_with_two_adapters_saves_only_those_and_resumes(tmp_path, tiny_qwen):
    settings = RANK | {
        "critic.model.lora_rank": 2,
        "algorithm.adv_estimator": "gae",
        "trainer.total_training_steps": 3,
    }
    whole = Run(tmp_path / "whole", tiny_qwen, settings).train()
    Run(tmp_path / "parts", tiny_qwen, settings | {"trainer.total_training_steps": 2}).train()
    torch.testing.assert_close(
        Run(tmp_path / "parts", tiny_qwen, settings).train().weights, whole.weights, atol=0, rtol=0
    )
    assert_exports_agree(whole)
    twice = {f"{M}.lora_adapter_path": whole.output / "huggingface/lora_adapter"}
    assert Run(tmp_path / "twice", whole.output / "huggingface", twice).main() == 1
    for role in ("actor", "critic"):
        names = torch.distributed.checkpoint.FileSystemReader(
            whole.output / "global_step_3" / role
        ).read_metadata()
        assert all("lora_" in name or "score" in name for name in names.state_dict_metadata)
    assert whole.metrics[3]["critic/values/max"] != 0
    assert load_file(whole.output / "global_step_3/actor/lora_adapter/adapter_model.safetensors")
    assert Run(tmp_path / "parts", tiny_qwen, settings | {f"{M}.lora_rank": 8}).main() == 1


def test_experts_and_frozen_encoders_get_no_adapters(tmp_path):
    moe = make_model(
        tmp_path / "moe", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    )
    assert_exports_agree(Run(tmp_path / "a", moe, RANK).train())
    seeing = make_sensing(tmp_path / "seeing", "qwen2_vl")
    run = Run(tmp_path / "b", seeing, RANK | {f"{A}.freeze_vision_tower": True}).train()
    adapted = PeftModel.from_pretrained(Plain(seeing).model, run.output / "huggingface/lora_adapter")
    assert {name.split(".")[3] for name, _ in adapted.named_parameters() if "lora_" in name} == {
        "language_model"
    }


def test_a_hundred_syncs_leave_the_base_as_it_was(tmp_path, tiny_llama):
    load_plain(tiny_llama).bfloat16().save_pretrained(tmp_path / "base")
    source = ModelSource.open(tmp_path / "base", tokenizer_path=tiny_llama)
    adapter = make_adapter(tmp_path / "adapter", tmp_path / "base")
    blueprint = Blueprint(source, lora=Lora(Checkpoint(lora_adapter_path=str(adapter)), M))
    with join_world("cpu") as world:
        model = blueprint.skeleton(torch.bfloat16)
        readout, weights = PolicyReadout(model, source.family, 1.0), blueprint.weights(model, 0)
        actor = Learner(readout, weights, world, Placement(torch.bfloat16), lambda *_, **__: StandIn())
        engine = Engine(source, dtype="float32", device="cpu")
        for _ in range(100):
            with ShardingManager(engine, actor).rollout():
                [[reply]] = engine.generate([PROMPT], SamplingParams(1, 2))
    exact = plain_log_probs(with_adapter(tmp_path / "base", adapter), PROMPT, reply.token_ids)
    assert reply.log_probs == pytest.approx(exact.tolist(), abs=0.1)
    for name, stored in load_file(tmp_path / "base/model.safetensors").items():
        assert torch.equal(actor._frozen[name], stored)


def test_in_16_bits_the_trainer_computes_with_the_weights_that_the_engine_gets(tmp_path, tiny_llama):
    adapter = make_adapter(tmp_path / "adapter", tiny_llama)
    blueprint = Blueprint(
        ModelSource.open(tiny_llama), lora=Lora(Checkpoint(lora_adapter_path=str(adapter)), M)
    )
    model, name = blueprint.skeleton(torch.bfloat16), "model.layers.0.mlp.up_proj"
    weights = {key: x.bfloat16() for key, x in blueprint.weights(model, 0).items()}
    model.load_state_dict({key: weights[plain_name(key)] for key, _ in model.named_parameters()}, False, True)
    layer, x = model.get_submodule(name), torch.randn(5, 32).bfloat16()
    assert torch.equal(layer(x), x @ merged(name, weights[f"{name}.weight"], layer, weights).T)


class StandIn:
    updates, state_shards = 0, list


def test_a_7b_model_fits_in_24_gb(tmp_path, tiny_qwen, capsys):
    sizes = {"vocab_size": 152_064, "hidden_size": 3584, "intermediate_size": 18_944, "num_hidden_layers": 28}
    sizes |= {"num_attention_heads": 28, "num_key_value_heads": 4}
    settings = {f"{M}.override_config.{name}": size for name, size in sizes.items()} | {
        f"{R}.dtype": "bfloat16"
    }
    settings |= {"trainer.device": "cuda", "trainer.device_memory_gb": 22.3, "trainer.dry_run": True}
    settings |= {"data.max_prompt_length": 512, "data.max_response_length": 1024, f"{A}.use_kl_loss": True}
    assert Run(tmp_path, tiny_qwen, settings | {f"{M}.lora_rank": 32}).main() == 0
    plan = capsys.readouterr().out
    assert "does not fit" not in plan and 15 < float(plan.split("peak")[1].split()[0]) < 22.3
    assert Run(tmp_path, tiny_qwen, settings).main() == 1


@pytest.mark.parametrize(
    ("fields", "settings", "words"),
    [
        (
            None,
            RANK | {f"{M}.target_modules": "[q_proj,v_prj]"},
            "v_prj. Use all-linear, or choose from down_proj",
        ),
        ({"use_dora": True}, {}, "use_dora"),
        ({}, {f"{M}.lora_rank": 8}, "has rank 4"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, {}, "does not suit"),
    ],
)
def test_what_cannot_be_adapted_is_explained(tmp_path, tiny_qwen, capsys, fields, settings, words):
    if fields is not None:
        settings = settings | {
            f"{M}.lora_adapter_path": make_adapter(tmp_path / "adapter", tiny_qwen, **fields)
        }
    assert Run(tmp_path, tiny_qwen, settings).main() == 1
    assert words in capsys.readouterr().err
