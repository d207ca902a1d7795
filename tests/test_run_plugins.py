"""What a whole run gives its plugins, what it reports about their data, and what it cleans up after them."""

import json

import psutil
import pytest
from namespaces import wait_until
from runs import A, Run

STATE_REWARD = """
def compute_score(completions, trainer_state, log_extra):
    log_extra("state", [[trainer_state.global_step, trainer_state.epoch]] * len(completions))
    return [float(len(str(completion)) % 7) for completion in completions]
"""
DAEMON_LOSS = """
import pathlib, subprocess

null = subprocess.DEVNULL
child = subprocess.Popen(["/bin/sleep", "600"], env={}, start_new_session=True, stdout=null, stderr=null)
pathlib.Path(__file__).with_name("child.pid").write_text(str(child.pid))

def compute_loss(x):
    return -x.advantages * x.log_probs
"""


def write_jsonl(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def test_trainer_state_counts_finished_steps_and_epochs(tmp_path, tiny_llama):
    """Nine rows make two steps of four in each epoch."""
    settings = {
        "trainer.total_training_steps": 4,
        "data.val_files": tmp_path / "train.jsonl",
        "trainer.val_before_train": False,
        "trainer.test_freq": 3,
        "trainer.validation_data_dir": tmp_path / "validation",
    }
    run = Run(tmp_path, tiny_llama, settings, STATE_REWARD, rows=9).train()
    assert [run.rollouts(step)[0]["state"] for step in (1, 2, 3, 4)] == [[0, 0], [1, 0.5], [2, 1], [3, 1.5]]
    validation_line = (tmp_path / "validation/3.jsonl").read_text().splitlines()[0]
    assert json.loads(validation_line)["state"] == [3, 1.5]


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_missing_ground_truth_is_reported_with_the_columns(tmp_path, tiny_llama, capsys, dry_run):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"q{n}", "solution": n} for n in range(4)])
    settings = {"data.train_files": data, "trainer.dry_run": dry_run, "trainer.total_training_steps": 1}
    assert Run(tmp_path, tiny_llama, settings).main() == 0
    output = capsys.readouterr().out
    assert "takes 'ground_truth', but the data has rows without a ground truth" in output
    assert "'prompt', 'solution'" in output


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("def compute_score(solution_str, level): return level", "line 5 lacks level"),
        (None, "line 5. Add it to every row"),
    ],
)
def test_the_dry_run_names_a_later_row_that_cannot_be_graded(tmp_path, tiny_llama, capsys, reward, message):
    rows = [{"prompt": "q", "data_source": "openai/gsm8k", "ground_truth": "1", "level": 1}] * 4
    data = write_jsonl(tmp_path / "rows.jsonl", [*rows, {"prompt": "q", "data_source": "openai/gsm8k"}])
    settings = {"data.train_files": data, "trainer.dry_run": True}
    if reward is None:
        settings["custom_reward_function.path"] = None
    assert Run(tmp_path, tiny_llama, settings, reward or "").main() == 1
    assert message in capsys.readouterr().err


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_daemon_that_a_plugin_in_the_trainer_starts_ends_with_the_command(tmp_path, tiny_llama):
    (tmp_path / "loss.py").write_text(DAEMON_LOSS)
    settings = {f"{A}.policy_loss.loss_mode": f"{tmp_path}/loss.py:compute_loss", "trainer.dry_run": True}
    process = Run(tmp_path, tiny_llama, settings).spawn()
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    pid = int((tmp_path / "child.pid").read_text())
    wait_until(lambda: not is_running(pid))
