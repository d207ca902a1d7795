"""Which differences between two commands matter to a finished run."""

import pytest
from runs import A, R

from sharding.errors import UserError
from trainer.config import load_settings
from trainer.outputs.config_changes import (
    extract_settings,
    find_changes,
    flatten_config,
    upgrade_legacy_config,
)
from trainer.outputs.fingerprints import InputFingerprint, RunInputs
from trainer.outputs.resume import plan_resume
from trainer.outputs.run_state import RunState

GSPO = f"{A}.policy_loss.loss_mode=gspo"
COSINE = f"{A}.optim.lr_scheduler_type=cosine"


def load_config(*overrides):
    return load_settings(overrides, "grpo").config


def list_changed_keys(previous, config):
    return [change.key for change in find_changes(previous, config)]


@pytest.mark.parametrize(
    "override",
    [
        f"{R}.top_p=0.9",
        f"{R}.dtype=float16",
        f"{A}.ppo_epochs=2",
        f"{A}.optim.override_optimizer_config.eps=0.1",
        f"{A}.loss_agg_mode=seq-mean-token-sum",
        "data.shuffle=false",
        "reward.skip_special_tokens=false",
    ],
)
def test_a_key_that_affects_the_result_is_a_change(override):
    previous = flatten_config(load_config())
    assert list_changed_keys(previous, load_config(override)) == [override.partition("=")[0]]


def test_logging_layout_validation_and_inactive_keys_are_no_change():
    config = load_config(
        "trainer.logger=[file]",
        "trainer.test_freq=3",
        "trainer.n_gpus_per_node=4",
        "data.val_files=val.jsonl",
        f"{R}.tensor_model_parallel_size=2",
        f"{R}.val_kwargs.n=4",
        f"{A}.ppo_micro_batch_size_per_gpu=2",
        f"{A}.fsdp_config.param_offload=true",
        f"{A}.loss_agg_mode=token-mean",
        "reward.num_workers=2",
        "critic.optim.lr=0.5",
    )
    assert list_changed_keys(flatten_config(load_config()), config) == []


def test_gspo_has_another_default_aggregation_than_token_mean():
    previous = flatten_config(load_config(GSPO, f"{A}.loss_agg_mode=token-mean"))
    assert list_changed_keys(previous, load_config(GSPO)) == [f"{A}.loss_agg_mode"]


@pytest.mark.parametrize(
    "overrides",
    [[], [GSPO], ["algorithm.adv_estimator=gae"], [f"{R}.multi_turn.enable=true"]],
    ids=["grpo", "gspo", "ppo", "tools"],
)
def test_the_defaults_of_a_legacy_config_are_no_change(overrides):
    config = load_config(*overrides)
    legacy = flatten_config(config) | {f"{R}.multi_turn.format": "hermes"}
    legacy |= {f"{A}.loss_agg_mode": "token-mean", "critic.loss_agg_mode": "token-mean"}
    del legacy["reward.skip_special_tokens"], legacy["reward.max_worker_memory_mb"]
    assert list_changed_keys(upgrade_legacy_config(legacy, config), config) == []


def test_a_checkpoint_records_no_free_form_value():
    config = load_config("custom_reward_function.reward_kwargs.judge=hunter2")
    assert "hunter2" not in str(extract_settings(config))


@pytest.mark.parametrize(
    ("shared", "override", "total_steps", "outcome"),
    [
        ([], "trainer.total_epochs=2", 8, "extended"),
        ([], "trainer.total_training_steps=9", 4, "finished"),
        ([COSINE], "trainer.total_training_steps=9", 4, "total_training_steps: null -> 9"),
        ([], "data.train_batch_size=4", 8, "train_batch_size: 8 -> 4"),
    ],
)
def test_only_a_command_that_asks_for_more_steps_extends_a_run(
    tmp_path, shared, override, total_steps, outcome
):
    overrides = ["trainer.total_epochs=1", "data.train_batch_size=8", *shared]
    state = RunState(
        config=load_config(*overrides).model_dump(mode="json"),
        total_steps=4,
        exported_step=4,
        finished=True,
        inputs=InputFingerprint(),
        export_files={},
    )
    (tmp_path / "huggingface").mkdir()
    (tmp_path / "global_step_4").mkdir()
    (tmp_path / "global_step_4/checkpoint.json").touch()
    config = load_config(*overrides, override)
    inputs = RunInputs(total_steps=total_steps, row_count=32)
    if outcome in ("extended", "finished"):
        assert plan_resume(config, tmp_path, state, inputs, is_restart=False).finished == (
            outcome == "finished"
        )
    else:
        with pytest.raises(UserError, match=outcome):
            plan_resume(config, tmp_path, state, inputs, is_restart=False)
