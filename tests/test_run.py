"""Runs as a user sees them: reruns, validation, metric names, dashboards and the command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from runs import A, M, R, Run, read_lines, write_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import load_plain, plain_distributions

REWARD = "val-core/toy/reward/mean@1"


def responses(run, step=1):
    return [tuple(row["response_ids"]) for row in run.rollouts(step)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def validation(folder):
    return {
        "data.val_files": write_rows(folder / "val.jsonl", 3, first=100),
        "trainer.validation_data_dir": folder / "validation",
    }


def assert_identical(one, other):
    assert [one.rollouts(step) for step in (1, 2)] == [other.rollouts(step) for step in (1, 2)]
    torch.testing.assert_close(one.weights, other.weights, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{}, {f"{R}.dtype": "bfloat16", f"{R}.max_num_seqs": 6}], ids=str)
def test_a_rerun_is_bit_exact_and_another_seed_is_not(tmp_path, tiny_llama, settings):
    """F16."""
    settings = settings | {"data.shuffle": True}
    first, again = (Run(tmp_path / name, tiny_llama, settings).train() for name in ("first", "again"))
    other = Run(tmp_path / "other", tiny_llama, settings | {"trainer.seed": 2}).train()
    assert_identical(first, again)
    assert not set(responses(first)) & set(responses(other))
    assert [row["gts"] for row in first.rollouts(1)] != [row["gts"] for row in other.rollouts(1)]


def test_samples_of_one_prompt_differ_across_groups_and_steps(tmp_path, tiny_llama):
    """F16."""
    run = Run(tmp_path, tiny_llama, {f"{A}.optim.lr": 0, f"{R}.stop": None, f"{R}.ignore_eos": True}, rows=1)
    (tmp_path / "train.jsonl").write_text(4 * (tmp_path / "train.jsonl").read_text())
    run.train()
    assert len({*responses(run, 1), *responses(run, 2)}) == 32
    assert len({row["uid"] for row in run.rollouts(1)}) == 4


def test_the_checkpoints_sampling_defaults_change_nothing(tmp_path, tiny_llama):
    """F15."""
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    extremes = {"temperature": 0.01, "top_k": 1, "top_p": 0.1, "repetition_penalty": 9.0, "max_new_tokens": 1}
    (model / "generation_config.json").write_text(json.dumps(extremes))
    run = Run(tmp_path / "extreme", model).train()
    assert_identical(run, Run(tmp_path / "plain", tiny_llama).train())
    assert json.loads((run.output / "huggingface" / "generation_config.json").read_text()) == extremes


def test_validation_follows_test_freq_and_leaves_training_alone(tmp_path, tiny_llama):
    steps = {"trainer.total_training_steps": 3}
    run = Run(tmp_path / "with", tiny_llama, steps | validation(tmp_path) | {"trainer.test_freq": 2}).train()
    assert [step for step, line in run.metrics.items() if REWARD in line] == [0, 2, 3]
    assert_identical(run, Run(tmp_path / "without", tiny_llama, steps).train())


def test_validation_can_be_turned_off(tmp_path, tiny_llama):
    run = Run(tmp_path, tiny_llama, validation(tmp_path) | {"trainer.val_before_train": False}).train()
    assert not any(REWARD in line for line in run.metrics.values())


@pytest.mark.parametrize(
    ("sampling", "greedy"),
    [
        ({}, True),
        ({"do_sample": True}, True),
        ({"temperature": 1}, False),
        ({"temperature": 1, "do_sample": False}, True),
        ({"temperature": 1, "top_k": 1}, True),
        ({"temperature": 1, "top_p": 0.001}, True),
    ],
    ids=str,
)
def test_validation_has_its_own_sampling_settings(tmp_path, tiny_llama, sampling, greedy):
    """F46."""
    settings = {f"{R}.val_kwargs.{key}": value for key, value in (sampling | {"n": 2}).items()}
    settings |= {"trainer.val_only": True, "data.train_files": None, f"{R}.top_k": -1 if greedy else 1}
    run = Run(tmp_path, tiny_llama, settings | validation(tmp_path)).train()
    rows, model = read_lines(tmp_path / "validation" / "0.jsonl"), load_plain(tiny_llama)
    best = [plain_distributions(model, r["prompt_ids"], r["response_ids"])[:, :268].argmax(1) for r in rows]
    assert ([ids.tolist() for ids in best] == [row["response_ids"] for row in rows]) == greedy
    assert run.metrics[0]["val-core/toy/reward/mean@2"] == pytest.approx(sum(r["score"] for r in rows) / 6)
    assert list(run.metrics) == [0]
    assert not (run.output / "huggingface").exists()


def test_no_later_command_overwrites_a_finished_run(tmp_path, tiny_llama, capsys):
    run = Run(tmp_path, tiny_llama).train()
    before = contents(run.output) | contents(tmp_path / "rollouts")
    for change, status, words in [
        ({}, 0, "already finished at step 2"),
        ({"algorithm.adv_estimator": "rloo"}, 1, "algorithm.adv_estimator"),
        ({"trainer.resume_mode": "disable"}, 0, "run-1"),
        ({"trainer.val_only": True} | validation(tmp_path), 0, "validation-1"),
    ]:
        capsys.readouterr()
        assert Run(tmp_path, tiny_llama, change).main() == status
        assert words in "".join(capsys.readouterr())
        assert before.items() <= contents(tmp_path).items()


def names(prefix, words):
    return {
        f"{prefix}/{name}"
        for word in words.split()
        for name in ([word[:-1] + stat for stat in ("mean", "max", "min")] if word.endswith("*") else [word])
    }


ALWAYS = (
    names("actor", "pg_loss pg_clipfrac pg_clipfrac_lower ppo_kl grad_norm lr entropy")
    | names("critic", "score/* rewards/* advantages/* returns/*")
    | names("response_length", "* clip_ratio")
    | names("prompt_length", "* clip_ratio")
    | names("timing_s", "step gen reward old_log_prob adv update_actor testing save_checkpoint")
    | names("timing_per_token_ms", "gen adv update_actor")
    | names("perf", "total_num_tokens time_per_step throughput mfu/actor cpu_memory_used_gb")
    | names("perf", "max_memory_allocated_gb max_memory_reserved_gb")
    | names("training", "global_step epoch num_turns/*")
    | names("training", "rollout_probs_diff_max rollout_probs_diff_mean rollout_probs_diff_std")
    | names("global_seqlen", "* minmax_diff balanced_min balanced_max")
    | names("val-core/toy", "reward/mean@1 acc/mean@1")
    | {"train/num_gen_batches", "response/aborted_ratio", "rollout_corr/kl", "val-aux/toy/other/mean@1"}
)
WITH_CRITIC_AND_KL = (
    names("actor", "kl_loss kl_coef reward_kl_penalty reward_kl_penalty_coeff")
    | names("critic", "values/* vf_loss vf_clipfrac vpred_mean vf_explained_var grad_norm lr")
    | names("timing_s", "ref values update_critic")
    | names("timing_per_token_ms", "ref values update_critic")
    | {"perf/mfu/critic"}
)
PPO = {"algorithm.adv_estimator": "gae", "algorithm.use_kl_in_reward": True, f"{A}.use_kl_loss": True}


@pytest.mark.parametrize(("settings", "extra"), [({}, set()), (PPO, WITH_CRITIC_AND_KL)], ids=["grpo", "ppo"])
def test_every_metric_of_verl_that_applies_is_logged(tmp_path, tiny_llama, settings, extra):
    line = (
        Run(tmp_path, tiny_llama, settings | validation(tmp_path) | {"trainer.test_freq": 2})
        .train()
        .metrics[2]
    )
    assert (ALWAYS | extra) - line.keys() == set()
    assert WITH_CRITIC_AND_KL & line.keys() == extra
    assert all(isinstance(value, int | float) for value in line.values())


@pytest.mark.parametrize(
    "module", [pytest.param(False, marks=pytest.mark.long), True], ids=["hotbunk", "python -m"]
)
def test_the_command_works_among_the_users_own_files(tmp_path, tiny_llama, module):
    """The first form also logs to both dashboards."""
    for name in ("rollout.py", "algorithms.py", "sharding.py", "configs/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise RuntimeError('this file belongs to the user')")
    (tmp_path / "configs" / "ppo_trainer.yaml").write_text("not: ours")
    (tmp_path / "my_library.py").write_text("print('my library was imported')")
    settings = {
        f"{M}.external_lib": "my_library",
        "custom_reward_function.path": "reward.py",
        "trainer.logger": "[console]" if module else "[console,wandb,tensorboard]",
        "trainer.log_val_generations": 2,
    }
    run = Run(tmp_path, tiny_llama, settings | validation(tmp_path))
    command = (
        [sys.executable, "-m", "trainer.main"] if module else [Path(sys.executable).with_name("hotbunk")]
    )
    wandb = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    wandb |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    environment = os.environ | wandb | {"OMP_NUM_THREADS": "1", "TENSORBOARD_DIR": "board"}
    done = subprocess.run(
        [*command, *run.arguments], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert "my library was imported" in done.stdout
    assert "step:2 - critic/score/mean:" in done.stdout
    assert "failed" not in done.stderr
    if not module:
        events = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("critic/score/mean")
        scores = {step: run.metrics[step]["critic/score/mean"] for step in (1, 2)}
        assert {event.step: event.value for event in events} == pytest.approx(scores)
        [log] = tmp_path.glob("wandb/offline-run-*/*.wandb")
        assert all(name in log.read_bytes() for name in (b"actor/grad_norm", b"val/generations"))
