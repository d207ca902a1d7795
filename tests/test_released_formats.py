"""What earlier releases wrote must open whole. Never change the files under `released/`: add to them."""

import shutil
from pathlib import Path

import pytest
import torch
from runs import REWARD, A, Run
from safetensors.torch import load_file
from test_resume import truncate_file, zero_block
from tiny import make_model

from sharding.world import Team
from trainer.main import main
from trainer.verification import find_damaged_checkpoints

RELEASED = Path(__file__).parent / "released"
PPO = {"algorithm.adv_estimator": "gae", "critic.optim.lr": 1e-2, "trainer.rollout_data_dir": None}
# The reward function of these runs received the response without its stop string.
LEGACY_REWARD = "import re\n" + REWARD.replace(
    "solution_str.encode()", "re.split('[aeiouxyzAEIOUXYZ]', solution_str)[0].encode()"
)


def small_model(folder):
    return make_model(folder, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=2)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """Two ranks wrote it after step 2 of these settings, and went on to the weights in step_3.safetensors."""
    checkpoint = shutil.copytree(RELEASED / "format_1" / "global_step_2", tmp_path / "global_step_2")
    settings = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": checkpoint}
    run = Run(
        tmp_path,
        small_model(tmp_path / "model"),
        PPO | settings | {"trainer.total_training_steps": 3},
        LEGACY_REWARD,
    )
    assert list(run.train().metrics) == [3]
    expected = load_file(RELEASED / "format_1" / "step_3.safetensors")
    torch.testing.assert_close(run.weights, expected, atol=2e-5, rtol=0)


@pytest.fixture
def legacy_run(tmp_path, monkeypatch):
    """Commit c04ce9a wrote this finished run of 2 steps, and extended it to step_3.safetensors."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASED / "format_1_run" / "run", "run")
    settings = {"trainer.rollout_data_dir": None, "data.shuffle": True, f"{A}.use_kl_loss": True}
    return Run(Path(), small_model(Path("model")), settings, LEGACY_REWARD)


def test_a_legacy_run_is_recognised_as_finished_and_extends_to_the_same_weights(legacy_run, capsys):
    assert legacy_run.main() == 0
    assert "already finished at step 2" in capsys.readouterr().out
    assert main([*legacy_run.arguments, f"{A}.optim.lr=0.5"]) == 1
    assert f"another result:\n  {A}.optim.lr: 0.001 -> 0.5\nTo start" in capsys.readouterr().err
    legacy_run.settings["trainer.total_training_steps"] = 3
    expected = load_file(RELEASED / "format_1_run" / "step_3.safetensors")
    torch.testing.assert_close(legacy_run.train().weights, expected, atol=2e-5, rtol=0)
    assert "command:\n  trainer.total_training_steps: 2 -> 3\n40 training" in capsys.readouterr().out


def test_a_truncated_legacy_export_is_rebuilt(legacy_run, capsys):
    truncate_file(Path("run/huggingface/model.safetensors"))
    expected = load_file(RELEASED / "format_1_run" / "run/huggingface/model.safetensors")
    torch.testing.assert_close(legacy_run.train().weights, expected, atol=0, rtol=0)
    assert "model.safetensors is missing or incomplete" in capsys.readouterr().out


def flip_weight_bit(path):
    """Change one value of the first tensor in the file, and leave the structure around it intact."""
    content = bytearray(path.read_bytes())
    name_end = content.index(b"data/0") + len(b"data/0")
    padding_length = int.from_bytes(content[name_end + 2 : name_end + 4], "little")
    content[name_end + 4 + padding_length] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage_file", [zero_block, truncate_file, flip_weight_bit, Path.unlink])
def test_damage_is_found_in_a_checkpoint_without_checksums(tmp_path, damage_file):
    checkpoint = shutil.copytree(RELEASED / "format_1" / "global_step_2", tmp_path / "global_step_2")
    assert find_damaged_checkpoints([checkpoint], Team()) == {}
    damage_file(checkpoint / "critic/__1_0.distcp")
    assert (
        str(checkpoint / "critic/__1_0.distcp") in find_damaged_checkpoints([checkpoint], Team())[checkpoint]
    )
