"""The recipes as their READMEs run them. Those marked long train a real model, which is downloaded."""

import json
import os
import subprocess
import sys
from statistics import fmean

import pytest
import yaml
from runs import ROOT, M, R, read_lines
from tiny import load_plain
from tiny_media import make_sensing

RECIPES = ROOT / "recipes"


def call(*command, folder, **env):
    env = os.environ | {"PYTHON": sys.executable} | env
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("name", "prompts"), [("grpo", 1024), ("dapo", 512), ("ppo", 256)])
def test_the_published_scale_is_the_default_and_a_valid_config(tmp_path, name, prompts):
    config = yaml.safe_load(call(RECIPES / name / "run.sh", "--cfg", "job", folder=tmp_path))
    assert config["data"]["train_batch_size"] == prompts


def test_gsm8k_is_prepared_from_a_folder_and_trains(tmp_path, tiny_llama):
    rows = [{"question": f"What is {n} thousand?", "answer": f"It is so.\n#### {n},000"} for n in range(1, 5)]
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(
            "".join(f"{json.dumps(row)}\r\n" for row in rows), "utf-8-sig"
        )
    call(sys.executable, RECIPES / "gsm8k/prepare.py", "--source", tmp_path, folder=tmp_path)
    small = [f"{M}.path={tiny_llama}", "data.max_response_length=8", "trainer.total_training_steps=1"]
    call(RECIPES / "gsm8k/run.sh", *small, "trainer.validation_data_dir=seen", folder=tmp_path)
    assert sorted(row["gts"] for row in read_lines(tmp_path / "seen/1.jsonl")) == [
        "1000",
        "2000",
        "3000",
        "4000",
    ]
    load_plain(tmp_path / "checkpoints/hotbunk/gsm8k/huggingface")


@pytest.mark.long
def test_the_audio_recipe_runs_on_a_tiny_model(tmp_path):
    small = [f"{M}.path={make_sensing(tmp_path / 'model', 'qwen2_audio')}", "data.train_batch_size=8"]
    small += [
        "trainer.n_gpus_per_node=1",
        "trainer.total_training_steps=1",
        "algorithm.filter_groups.enable=false",
    ]
    call(RECIPES / "audio/run.sh", *small, f"{R}.dtype=float32", "data.val_max_samples=4", folder=tmp_path)
    last = read_lines(tmp_path / "checkpoints/hotbunk/audio/metrics.jsonl")[-1]
    assert last["prompt_length/min"] > 50 and last["training/rollout_log_prob_gap"] < 1e-4


def learning_curve(run_folder, source="sums"):
    lines = read_lines(run_folder / "metrics.jsonl")
    assert not any(line.get("training/step_skipped") for line in lines)
    held_out = [line[f"val-core/{source}/acc/mean@1"] for line in (lines[0], lines[-1])]
    return [line["critic/score/mean"] for line in lines[1:]], held_out


@pytest.mark.long
def test_the_quickstart_learns(tmp_path):
    call(sys.executable, "-m", "trainer.main", "--config-name", "quickstart", folder=tmp_path)
    rewards, (before, after) = learning_curve(tmp_path / "checkpoints/hotbunk/quickstart")
    assert rewards[0] < 0.25
    assert fmean(rewards[-3:]) > 0.6
    assert after > before + 0.4


@pytest.mark.long
@pytest.mark.parametrize("name", ["grpo", "dapo", "ppo"])
def test_each_algorithm_raises_reward_at_cpu_scale(tmp_path, name):
    call(RECIPES / name / "run.sh", folder=tmp_path, SCALE="cpu")
    rewards, (before, after) = learning_curve(tmp_path / f"checkpoints/hotbunk/{name}-cpu")
    assert fmean(rewards[-3:]) > fmean(rewards[:2]) + 0.2
    assert after > before + 0.3


@pytest.mark.long
@pytest.mark.parametrize("name", ["agent", "calculator"])
def test_several_turns_raise_reward(tmp_path, name):
    call(
        RECIPES / name / "run.sh",
        "trainer.total_training_steps=8",
        "data.val_files=[]",
        "trainer.test_freq=-1",
        folder=tmp_path,
    )
    lines = read_lines(tmp_path / f"checkpoints/hotbunk/{name}/metrics.jsonl")
    assert max(line["training/num_turns/max"] for line in lines) == 4
    assert fmean(line["critic/score/mean"] for line in lines[-2:]) > lines[0]["critic/score/mean"] + 0.25


@pytest.mark.long
def test_adapters_raise_reward(tmp_path):
    call(RECIPES / "lora/run.sh", folder=tmp_path)
    _, (before, after) = learning_curve(tmp_path / "checkpoints/hotbunk/lora")
    assert after > before + 0.4


@pytest.mark.long
def test_a_model_learns_to_look_and_its_export_still_does(tmp_path):
    call(RECIPES / "images/run.sh", folder=tmp_path)
    _, (before, after) = learning_curve(tmp_path / "checkpoints/hotbunk/images", "shapes")
    assert after > before + 0.25
    exported = [f"{M}.path=checkpoints/hotbunk/images/huggingface", "trainer.experiment_name=exported"]
    call(RECIPES / "images/run.sh", *exported, "trainer.val_only=true", folder=tmp_path)
    _, (kept, _) = learning_curve(tmp_path / "checkpoints/hotbunk/exported", "shapes")
    assert kept == pytest.approx(after, abs=0.07)
