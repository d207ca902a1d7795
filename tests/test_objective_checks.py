"""A setting never trains another objective silently, and the dry run finds what training would reject."""

import pytest
import torch
from runs import A, M, R, Run
from test_objective import batch_of, episode, objective_of

from algorithms.aggregation import Totals
from algorithms.losses import LossInputs
from sharding.errors import UserError
from trainer.config import load_settings
from trainer.draws import get_filter_value
from trainer.objective import Readings
from trainer.records import Grade

PLUGINS = """
import torch

def summed(x):
    return (-x.advantages * x.log_probs).sum()

def column(x):
    return (-x.advantages * x.log_probs)[:, None]

def detached(x):
    return (-x.advantages * x.log_probs).detach()

def reads_missing_field(x):
    return -x.advantages * x.entropies

def valid(x):
    return -x.advantages * x.log_probs

def mean_kl(log_probs, ref_log_probs):
    return (log_probs - ref_log_probs).mean()

def reads_missing_values(x):
    return x.values - x.token_rewards
"""
CONSTANT_REWARD = """
def compute_score(solution_str, ground_truth):
    return float(solution_str == ground_truth)
"""
LOSS_KEY = f"{A}.policy_loss.loss_mode"


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugins") / "plugins.py"
    path.write_text(PLUGINS)
    return path


def compute_policy_terms(objective):
    """Two responses of 3 and 1 tokens, with advantages 1 and -2 and every ratio 1."""
    log_probs = torch.full((4,), -1.0, requires_grad=True)
    inputs = LossInputs(
        log_probs=log_probs,
        old_log_probs=log_probs.detach(),
        advantages=torch.tensor([1.0, 1, 1, -2]),
        response=torch.tensor([0, 0, 0, 1]),
        settings=objective.settings,
    )
    return objective.policy_terms(inputs, torch.ones(4), log_probs.detach() - 1, None, Totals(4, 2, 8))


@pytest.mark.parametrize(
    ("key", "function", "message"),
    [
        (LOSS_KEY, "summed", r"summed must return one value per token, with shape \(4,\).* shape \(\)"),
        (LOSS_KEY, "column", r"one value per token.* shape \(4, 1\)"),
        (LOSS_KEY, "detached", "without a gradient"),
        (f"{A}.kl_loss_type", "mean_kl", "kl_loss_type=.*mean_kl must return one value per token"),
    ],
)
def test_a_loss_that_would_broadcast_or_not_train_is_rejected(plugins, key, function, message):
    objective = objective_of(f"{key}={plugins}:{function}", f"{A}.use_kl_loss=true")
    with pytest.raises(UserError, match=message):
        compute_policy_terms(objective)


def test_a_reward_kl_that_would_broadcast_is_rejected(plugins):
    objective = objective_of(f"algorithm.kl_penalty={plugins}:mean_kl", "algorithm.use_kl_in_reward=true")
    readings = Readings(log_probs=torch.zeros(2), ref_log_probs=torch.ones(2))
    with pytest.raises(UserError, match="kl_penalty=.*mean_kl must return one value per token"):
        objective.reward_kl(batch_of([episode(1, [1, 1])]), readings)


@pytest.mark.parametrize(
    ("loss_mode", "aggregation", "expected"),
    [
        ("gspo", "null", (-1 + 2) / 2),
        ("gspo", "token-mean", (-3 + 2) / 4),
        ("gspo", "seq-mean-token-sum", (-3 + 2) / 2),
        ("vanilla", "null", (-3 + 2) / 4),
        ("geo_mean", "token-mean", (-1 + 2) / 2),
    ],
)
def test_an_explicit_aggregation_applies_to_gspo(loss_mode, aggregation, expected):
    objective = objective_of(f"{LOSS_KEY}={loss_mode}", f"{A}.loss_agg_mode={aggregation}")
    assert compute_policy_terms(objective).policy.item() == pytest.approx(expected)


@pytest.mark.parametrize(("loss_mode", "is_reported"), [("gspo", False), ("sapo", True), ("geo_mean", True)])
def test_an_aggregation_that_a_loss_overrides_is_reported(loss_mode, is_reported):
    settings = load_settings([f"{LOSS_KEY}={loss_mode}", f"{A}.loss_agg_mode=token-mean"])
    assert ([f"{A}.loss_agg_mode"] in settings.without_effect.values()) == is_reported


def test_the_filter_metric_reward_is_the_reward_before_kl(tmp_path, tiny_llama):
    assert get_filter_value(Grade(0.25, {"acc": 1.0}), "reward") == 0.25
    assert get_filter_value(Grade(0.25, {"reward": 3}), "reward") == 3
    settings = {
        "algorithm.filter_groups.enable": True,
        "algorithm.filter_groups.metric": "reward",
        "custom_reward_function.reward_kwargs.tied": "[1,2]",
        "trainer.total_training_steps": 1,
    }
    run = Run(tmp_path, tiny_llama, settings).train()
    assert {row["gts"] for row in run.rollouts(1)} == {0, 3, 4, 5}


@pytest.mark.parametrize("override", ["distillation.enabled=true", "algorithm.use_pf_ppo=true"])
def test_a_missing_objective_is_rejected_without_advice_that_would_train_another(override):
    with pytest.raises(UserError, match="not supported") as error:
        load_settings([override])
    assert "remove" not in str(error.value).lower()


@pytest.mark.parametrize(("estimator", "sample_count"), [("grpo", 4), ("gae", 1)])
def test_rewards_that_never_vary_stop_the_run_and_the_count_survives_a_resume(
    tmp_path, tiny_llama, capsys, estimator, sample_count
):
    settings = {
        "algorithm.adv_estimator": estimator,
        "algorithm.filter_groups.max_tied_groups": 8,
        f"{R}.n": sample_count,
        "trainer.total_training_steps": 1,
    }
    run = Run(tmp_path, tiny_llama, settings, CONSTANT_REWARD).train()
    assert "nothing was learned" in capsys.readouterr().err.lower().splitlines()[-1]

    run.settings["trainer.total_training_steps"] = 5
    assert run.main() == 1
    message = capsys.readouterr().err
    assert "in all 8 groups since the first step" in message
    assert "score: 0\n" in message
    assert "ground truth: 4, of type int" in message
    assert list(run.metrics) == [1]


def test_rewards_that_differ_only_by_rounding_are_tied(tmp_path, tiny_llama, capsys):
    reward = "def compute_score(solution_str):\n    return 0.1 + 0.2 if len(solution_str) % 2 else 0.3"
    run = Run(tmp_path, tiny_llama, {"algorithm.filter_groups.max_tied_groups": 4}, reward)
    assert run.main() == 1
    assert "Nothing can be learned" in capsys.readouterr().err


def test_tied_groups_after_an_informative_one_do_not_stop_the_run(tmp_path, tiny_llama, capsys):
    settings = {
        "algorithm.filter_groups.max_tied_groups": 4,
        "custom_reward_function.reward_kwargs.tied": "[1,2,3,4,5,6,7]",
    }
    assert Run(tmp_path, tiny_llama, settings).train().metrics[2]["train/tied_ratio"] == 1
    assert "nothing was learned" not in capsys.readouterr().err.lower()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({f"{A}.optim.optimizer": "Muon"}, "Muon only supports 2D"),
        ({f"{A}.optim.optimizer": "Adafactor"}, f"{A}.optim.optimizer=Adafactor cannot update"),
        ({"algorithm.adv_estimator": "gae", "critic.optim.optimizer": "Adafactor"}, "critic.optim.optimizer"),
        ({LOSS_KEY: "{}:reads_missing_field"}, "reads_missing_field"),
        ({LOSS_KEY: "{}:summed"}, "one value per token"),
        ({"algorithm.adv_estimator": "{}:reads_missing_values"}, "adv_estimator="),
        ({f"{A}.optim.optimizer": "Muon", f"{M}.lora_rank": "4", LOSS_KEY: "{}:valid"}, None),
        ({"algorithm.adv_estimator": "remax", LOSS_KEY: "clip_cov"}, None),
    ],
)
def test_the_dry_run_rejects_what_training_would(tmp_path, tiny_llama, plugins, capsys, settings, message):
    settings = {key: value.format(plugins) for key, value in settings.items()}
    exit_status = Run(tmp_path, tiny_llama, settings | {"trainer.dry_run": True}).main()
    assert exit_status == (1 if message else 0)
    assert message is None or message in capsys.readouterr().err


def test_training_rejects_an_optimizer_before_it_loads_weights(tmp_path, tiny_llama, monkeypatch, capsys):
    monkeypatch.delattr("rollout.model.ModelSource.mapped_weights")
    assert Run(tmp_path, tiny_llama, {f"{A}.optim.optimizer": "Adafactor"}).main() == 1
    assert "cannot update sharded parameters" in capsys.readouterr().err
