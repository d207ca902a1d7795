"""No setting is silently ignored (F47): it is refused with a remedy, or reported as idle."""

from functools import cache

import pytest

from sharding.errors import UserError
from trainer.config import compose, keys, load_settings
from trainer.config.checks import check_inputs_given, rejection_tests
from trainer.config.compose import DEFAULTS
from trainer.config.keys import REF, A, M, R

C, FILTER, FUNCTION = "algorithm.rollout_correction", "algorithm.filter_groups", "custom_reward_function"
GRPO, KL = "algorithm.adv_estimator=grpo", "algorithm.use_kl_in_reward=true"
compose_once = cache(compose._compose)


@pytest.fixture(autouse=True)
def _compose_once(monkeypatch):
    monkeypatch.setattr(compose, "_compose", compose_once)


def refusal(overrides):
    with pytest.raises(UserError) as caught:
        load_settings(overrides.split())
    return str(caught.value)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("data.train_batchsize", "data.train_batch_size"),
        ("+data.shufle", "data.shuffle"),
        ("~data.shufle", "data.shuffle"),
        ("trainer.total_epoch", "trainer.total_epochs"),
        ("trainer.n_gpu_per_node", "trainer.n_gpus_per_node"),
        ("algoritm.gamma", "algorithm.gamma"),
        (f"{A}.lr", f"{A}.optim.lr"),
        (f"{A}.grad_clp", f"{A}.grad_clip"),
        ("actor.optim.lr", f"{A}.optim.lr"),
        ("rollout.temperature", f"{R}.temperature"),
        (f"{M}.use_remove_pading", f"{M}.use_remove_padding"),
        (f"{R}.multi_turn.enabled", f"{R}.multi_turn.enable"),
        ("distillation.enable", "distillation.enabled"),
        ("reward_model.enabled", "reward_model.enable"),
        ("reward_model.reward_manger", "reward_model.reward_manager"),
        ("reward_model.overlong_bufer.enable", "reward_model.overlong_buffer.enable"),
        (f"{FUNCTION}.pth", f"{FUNCTION}.path"),
    ],
)
def test_a_misspelling_is_refused_with_the_nearest_name(written, meant):
    assert refusal(f"{written}=nan") == f"{written.lstrip('+~')} is not a known key. Did you mean {meant}?"


@pytest.mark.parametrize(
    "override",
    [
        "data.train_batch_size=0",
        "data.train_batch_size=1.5",
        "data.train_batch_size=true",
        "data.shuffle=2",
        "data.truncation=both",
        "trainer.seed=-1",
        "trainer.logger=[console,mlflow]",
        "trainer.resume_mode=always",
        "algorithm.gamma=1.1",
        f"{A}.optim.lr=-1e-6",
        f"{A}.optim.lr=nan",
        f"{A}.optim.lr=inf",
        f"{A}.optim.lr=fast",
        f"{A}.optim.betas=[0.9,1]",
        f"{A}.optim.betas=[0.9]",
        f"{A}.grad_clip=0",
        f"{A}.clip_ratio=-0.2",
        f"{A}.clip_ratio_c=1",
        f"{A}.loss_agg_mode=mean",
        f"{R}.temperature=0",
        f"{R}.top_p=0",
        f"{R}.top_k=-2",
        f"{R}.gpu_memory_utilization=60",
        "reward_model.overlong_buffer.len=-1",
    ],
)
def test_a_value_out_of_range_gets_one_line_under_the_users_spelling(override):
    (line,) = refusal(override).splitlines()
    assert line.startswith(f"{override.partition('=')[0]} is ")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("zzz=1", "`--cfg job` prints every key"),
        ("data.shuffle", "Write key=value"),
        ("data.train_files=[a,b", "Cannot parse"),
        ("data.train_files=a,b", "Write a list as"),
        ("data.shuffle@trainer=false", "Hydra package"),
        ("data=3", "group of keys"),
        ("data.shuffle.on=true", "takes a value"),
        ("data.seed=${absent}", "Cannot resolve data.seed"),
        ("trainer.seed=${data.seed}", "Cannot resolve"),
        ("reward.reward_kwargs.a=${data} data.apply_chat_template_kwargs.b=${reward}", "Cannot resolve"),
        (f"{R}.quantization=fp8", "trainer's precision"),
        (f"{R}.repetition_penalty=1.1", "another policy"),
        (f"{R}.do_sample=false", "needs sampling"),
        (f"{R}.server_url=localhost:8000", "server_url"),
        (f"{R}.server_url=http://127.0.0.1:1 {R}.tensor_model_parallel_size=2", "Give it -tp"),
        (f"data.train_batch_size=8 {A}.ppo_mini_batch_size=16", f"{A}.ppo_mini_batch_size (16) is larger"),
        ("data.train_batch_size=8 critic.ppo_mini_batch_size=16", "critic.ppo_mini_batch_size (16)"),
        ("data.train_max_samples=0", "-1 for all rows"),
        ("data.val_max_samples=0", "-1 for all rows"),
        ("data.custom_cls.path=rows.py", "both a path and a name"),
        (f"{R}.stop=['']", "empty string"),
        (f"{A}.policy_loss.clip_cov_lb=5", "not below clip_cov_ub"),
        ("critic.enable=false", "needs a critic"),
        (f"{GRPO} trainer.critic_warmup=2", "there is none"),
        ("algorithm.adv_estimator=grpo_passk", f"{R}.n is 1"),
        ("algorithm.adv_estimator=rloo_vectorized", f"{R}.n is 1"),
        ("algorithm.adv_estimator=gdpo", "needs algorithm.gdpo_reward_keys"),
        ("algorithm.gdpo_reward_keys=[a,b] algorithm.gdpo_reward_weights=[1]", "differ in length"),
        (f"{A}.kl_loss_type=full", "whole distributions"),
        ("algorithm.kl_penalty=full", "whole distributions"),
        (f"{KL} algorithm.kl_ctrl.type=adaptive {R}.n=64", "Raise it above 13107"),
        (f"{FILTER}.enable=true {FILTER}.max_num_gen_batches=3 data.gen_batch_size=256", "cannot fill"),
        (f"{FUNCTION}.name=[]", "Name a function"),
        (f"{FUNCTION}.name=grade", "Give the file"),
        (f"{FUNCTION}.path=r.py {FUNCTION}.weights=[1,2]", "2 entries for 1"),
        ("reward_model.reward_manager=batch", "takes lists"),
        ("reward_model.overlong_buffer.enable=true", "len is 0"),
        ("reward_model.overlong_buffer={enable:true,len:513}", "response limit of 512"),
        (f"{C}.rollout_is_threshold=2_1", "two rising ones"),
        (f"{C}.rollout_rs=seq_max_k1", "no test named 'seq_max_k1'"),
        (f"{C}.rollout_rs=token_k1", "0 values for 1 tests"),
        (f"{C}.rollout_rs=token_k1 {C}.rollout_rs_threshold=2,3", "2 values for 1 tests"),
        (f"{C}.rollout_rs=token_k1 {C}.rollout_rs_threshold=0.5", "does not suit token_k1"),
        (f"{C}.rollout_rs=token_k2 {C}.rollout_rs_threshold=0.5_2", "does not suit token_k2"),
        (f"{C}.loss_type=reinforce", "only with bypass_mode"),
        (f"{C}.loss_type=reinforce {C}.bypass_mode=true {A}.loss_mode=gspo", "replaces the policy loss"),
    ],
)
def test_what_makes_no_run_is_refused(overrides, message):
    assert message in refusal(overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.train_files=a", "No model"),
        (f"{M}.path=m", "No training data"),
        (f"{M}.path=m trainer.val_only=true", "data.val_files is not set"),
        (f"{M}.path=m data.train_files=a trainer.test_freq=5", "data.val_files is not set"),
    ],
)
def test_a_run_needs_its_inputs(overrides, message):
    with pytest.raises(UserError, match=message):
        check_inputs_given(load_settings(overrides.split()).config)


@pytest.mark.parametrize("overrides", ["data.train_files=a", "data.val_files=a trainer.val_only=true"])
def test_a_run_needs_only_the_data_that_it_reads(overrides):
    check_inputs_given(load_settings([f"{M}.path=m", *overrides.split()]).config)


def test_one_threshold_serves_every_rejection_test():
    config = load_settings([f"{C}.rollout_rs=token_k1,seq_sum_k3", f"{C}.rollout_rs_threshold=2"]).config
    tests = rejection_tests(config.algorithm.rollout_correction)
    assert tests == [("token_k1", (None, 2)), ("seq_sum_k3", (None, 2))]


@pytest.mark.parametrize(
    ("override", "idle_with", "active_with"),
    [
        ("critic.grad_clip=2", GRPO, f"{GRPO} critic.enable=true"),
        (f"{REF}.log_prob_micro_batch_size=2", "", KL),
        (f"{A}.kl_loss_coef=0.1", KL, f"{A}.use_kl_loss=true"),
        ("algorithm.kl_penalty=abs", "", KL),
        ("algorithm.kl_ctrl.target_kl=1", KL, f"{KL} algorithm.kl_ctrl.type=adaptive"),
        ("data.gen_batch_size=8", "", f"{FILTER}.enable=true"),
        ("reward_model.overlong_buffer.len=8", "", "reward.overlong_buffer.enable=true"),
        ("reward.reward_kwargs.k=1", "", f"reward.reward_manager=batch {FUNCTION}.path=r.py"),
        (f"{C}.rollout_is_threshold=3", "", f"{C}.rollout_is=token"),
        (f"{C}.rollout_is=token", f"{C}.bypass_mode=true", f"{C}.bypass_mode=true {C}.loss_type=reinforce"),
        (f"{C}.rollout_rs_threshold=3", "", f"{C}.rollout_rs=token_k2"),
        ("algorithm.lam=0.9", GRPO, ""),
        ("algorithm.gamma=0.9", GRPO, "algorithm.adv_estimator=reinforce_plus_plus"),
        ("algorithm.gamma=0.9", GRPO, "algorithm.adv_estimator=mine.py:estimate"),
        ("algorithm.gdpo_reward_keys=a", "", "algorithm.adv_estimator=gdpo"),
        ("algorithm.norm_adv_by_std_in_grpo=false", "", GRPO),
        (f"{A}.clip_ratio_c=10", f"{A}.loss_mode=gspo", ""),
        (f"{A}.clip_ratio_high=0.3", f"{A}.loss_mode=sapo", f"{A}.loss_mode=gspo"),
        (f"{A}.clip_ratio=0.1", f"{A}.clip_ratio_low=0.2 {A}.clip_ratio_high=0.3", f"{A}.clip_ratio_low=0.2"),
        (f"{A}.tau_pos=2", "", f"{A}.loss_mode=mine.py:loss"),
        (f"{A}.clip_cov_ub=9", "", f"{A}.loss_mode=clip_cov"),
        (f"{A}.ppo_kl_coef=1", "", f"{A}.loss_mode=kl_cov"),
        (f"{A}.loss_scale_factor=9", "", f"{A}.loss_agg_mode=seq-mean-token-sum-norm"),
        (f"{A}.optim.min_lr_ratio=0.1", "", f"{A}.optim.warmup_style=cosine"),
        ("critic.optim.num_cycles=1", "", "critic.optim.warmup_style=cosine"),
        (f"{R}.val_kwargs.top_p=0.7", f"{R}.val_kwargs.do_sample=true", f"{R}.val_kwargs.temperature=1"),
        (f"{A}.ppo_micro_batch_size_per_gpu=2", f"{A}.use_dynamic_bsz=true", ""),
        (f"{R}.log_prob_micro_batch_size=2", f"{A}.use_dynamic_bsz=true", ""),
        ("critic.ppo_max_token_len_per_gpu=99", "critic.ppo_micro_batch_size=2", ""),
    ],
)
def test_a_key_is_reported_once_while_another_leaves_it_idle(override, idle_with, active_with):
    def reports(others):
        reported = load_settings([*others.split(), override]).without_effect.values()
        return sum(names.count(override.partition("=")[0]) for names in reported)

    assert (reports(idle_with), reports(active_with)) == (1, 0)


def test_switching_the_critic_off_is_not_idle():
    assert load_settings([GRPO, "critic.enable=false"]).without_effect == {}


def test_no_pattern_is_stale_and_none_hides_a_key_of_the_tree():
    for pattern in [*keys.IDENTITY, *(pattern for _, _, patterns in keys.IDLE for pattern in patterns)]:
        assert any(keys.matches(key, [pattern]) for key in DEFAULTS), pattern
    assert not [key for key in DEFAULTS if keys.matches(key, compose._OUTSIDE_THE_TREE)]
