"""Whole steps against the naive computation, in their metrics, gradient norms and weights."""

import json
from statistics import fmean

import pytest
import torch
from naive import Naive
from runs import A, M, R, Run, read_lines, write_rows
from tiny import load_plain, make_model

SGD = {f"{A}.optim.optimizer": "SGD", f"{A}.optim.lr": 0.1, "critic.optim.optimizer": "SGD"}
PPO = {"algorithm.adv_estimator": "gae", "critic.optim.lr": 0.05, "trainer.total_training_steps": 3}
TIED = {"custom_reward_function.reward_kwargs.tied": "[0,2,3,5]"}
EVERYTHING = {
    f"{R}.temperature": 0.6,
    f"{R}.top_p": 0.8,
    f"{A}.ppo_mini_batch_size": 3,
    f"{A}.ppo_epochs": 2,
    f"{A}.use_kl_loss": True,
    f"{A}.kl_loss_coef": 0.3,
    f"{A}.entropy_coeff": 0.05,
    f"{A}.clip_ratio_low": 0.1,
    f"{A}.clip_ratio_high": 0.28,
    f"{A}.clip_ratio_c": 1.2,
    f"{A}.loss_agg_mode": "seq-mean-token-mean",
}
NAIVE_EVERYTHING = {
    "temperature": 0.6,
    "mini_batch": 3,
    "epochs": 2,
    "kl_loss": 0.3,
    "entropy": 0.05,
    "low": 0.1,
    "high": 0.28,
    "dual": 1.2,
    "mode": "seq-mean-token-mean",
}


def assert_matches(run, **settings):
    """With SGD the weights show the gradient itself. Adam magnifies the rounding of one near zero."""
    sgd = f"{A}.optim.optimizer" in run.settings
    naive = Naive(run.model, run.settings[f"{A}.optim.lr"], sgd, critic_lr=0.05, **settings)
    metrics = run.metrics
    for step in filter(None, metrics):
        naive.step(run.rollouts(step))
        for name, values in naive.log[-1].items():
            assert metrics[step][name] == pytest.approx(fmean(values), rel=1e-3, abs=2e-5), (step, name)
        assert metrics[step]["training/rollout_log_prob_gap"] < 1e-4
    exported, start = load_plain(run.output / "huggingface").state_dict(), naive.reference.state_dict()
    ours, theirs = (
        torch.cat([(weights[name] - start[name]).flatten() for name in start])
        for weights in (exported, naive.actor.state_dict())
    )
    assert (ours - theirs).norm() < (2e-4 if sgd else 1e-2) * theirs.norm()


@pytest.mark.parametrize(
    "split",
    [
        {},
        {f"{A}.ppo_micro_batch_size_per_gpu": 1},
        {f"{A}.ppo_micro_batch_size": 6},
        {f"{A}.use_dynamic_bsz": True, f"{A}.ppo_max_token_len_per_gpu": 45},
        {f"{M}.enable_gradient_checkpointing": True},
    ],
    ids=str,
)
def test_grpo_matches_the_naive_step_for_any_split(tmp_path, tiny_llama, split):
    """F26, and F7: step 2 is sampled from the weights that step 1 left."""
    run = Run(tmp_path, tiny_llama, split).train()
    assert len({len(row["response_ids"]) for row in run.rollouts(1)}) > 4
    assert_matches(run)


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_qwen"])
@pytest.mark.parametrize("split", [{}, {f"{A}.ppo_micro_batch_size_per_gpu": 3}], ids=str)
def test_every_term_with_mini_batches_and_epochs(tmp_path, request, model, split):
    """F14: temperature and top-p leave the first ratios at 1."""
    run = Run(tmp_path, request.getfixturevalue(model), SGD | TIED | EVERYTHING | split).train()
    assert run.metrics[1]["actor/pg_clipfrac"] > 0
    assert any(run.metrics[step]["actor/pg_clipfrac_lower"] > 0 for step in (1, 2))
    assert_matches(run, **NAIVE_EVERYTHING)


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-sum"])
def test_skipping_tied_groups_changes_nothing(tmp_path, tiny_llama, mode):
    """Step 1 has a mini-batch with no advantage at all, which still moves Adam and decays the weights."""
    sizes = {f"{A}.ppo_mini_batch_size": 2, f"{A}.loss_agg_mode": mode}
    assert_matches(Run(tmp_path, tiny_llama, TIED | sizes).train(), mini_batch=2, mode=mode)


def test_truncated_responses_can_be_left_out(tmp_path, tiny_llama):
    run = Run(tmp_path, tiny_llama, SGD | {"algorithm.mask_truncated_responses": True}).train()
    assert 0 < run.metrics[1]["response_length/clip_ratio"] < 1
    assert_matches(run, mask_truncated=True)


def test_dropout_in_the_config_is_never_applied(tmp_path):
    """F31."""
    model = make_model(tmp_path / "model", attention_dropout=0.5)
    run = Run(tmp_path, model, SGD | {f"{A}.use_kl_loss": True, f"{A}.kl_loss_coef": 0.3}).train()
    assert run.metrics[1]["actor/kl_loss"] < 1e-9
    assert_matches(run, kl_loss=0.3)


PPO_IN_FULL = {
    "algorithm.gamma": 0.95,
    "algorithm.lam": 0.9,
    "algorithm.use_kl_in_reward": True,
    "algorithm.kl_ctrl.kl_coef": 0.2,
    "trainer.critic_warmup": 2,
    f"{A}.ppo_mini_batch_size": 2,
    "critic.ppo_micro_batch_size_per_gpu": 3,
}
NAIVE_PPO = {"ppo": True, "gamma": 0.95, "lam": 0.9, "beta": 0.2, "warmup": 2, "mini_batch": 2}


def test_ppo_matches_the_naive_step(tmp_path, tiny_qwen):
    run = Run(tmp_path, tiny_qwen, SGD | PPO | PPO_IN_FULL).train()
    assert "actor/grad_norm" not in run.metrics[1]
    assert run.metrics[3]["actor/reward_kl_penalty"] != 0
    assert_matches(run, **NAIVE_PPO)


def test_two_ranks_match_the_naive_step_and_validate_each_prompt_once(tmp_path, tiny_llama):
    """F26, F9, and F46: seven prompts on two ranks give seven results."""
    validation = {
        "data.val_files": write_rows(tmp_path / "val.jsonl", 7, first=100),
        "trainer.test_freq": 2,
        "trainer.validation_data_dir": tmp_path / "validation",
        f"{A}.ppo_micro_batch_size_per_gpu": 3,
    }
    run = Run(tmp_path, tiny_llama, SGD | TIED | EVERYTHING | validation).train_under_torchrun(ranks=2)
    assert_matches(run, **NAIVE_EVERYTHING)
    for step in (0, 2):
        rows = read_lines(tmp_path / "validation" / f"{step}.jsonl")
        assert [row["gts"] for row in rows] == list(range(100, 107))
        assert run.metrics[step]["val-core/toy/reward/mean@1"] == pytest.approx(
            fmean(r["score"] for r in rows)
        )
    layout = json.loads((run.output / "layout.json").read_text())
    assert layout["world_size"] == layout["fsdp"] == 2
    assert (
        sum(layout["actor_bytes"]) == layout["engine_bytes"][0] == 4 * load_plain(tiny_llama).num_parameters()
    )


def test_two_ranks_run_ppo_when_one_has_nothing_to_do(tmp_path, tiny_qwen):
    """F37: each mini-batch is a single response."""
    sizes = {f"{R}.n": 1, f"{A}.ppo_mini_batch_size": 1}
    run = Run(tmp_path, tiny_qwen, SGD | PPO | PPO_IN_FULL | sizes).train_on(ranks=2)
    assert_matches(run, **NAIVE_PPO | {"mini_batch": 1})
