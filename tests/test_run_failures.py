"""Runs that meet trouble: bad input, failing graders and signals."""

import errno
import io
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr
from dataclasses import replace
from unittest.mock import Mock

import psutil
import pytest
import torch
from namespaces import isolated
from ranks import on_ranks
from runs import ROOT, A, M, R, Run, read_lines, write_rows

from rollout import Engine
from sharding.signals import StopSignal
from trainer.main import main
from trainer.outputs.folder import RunFolder
from trainer.outputs.loggers import Loggers
from trainer.records import Episode
from trainer.step import Stepper

BATCH = {"reward_model.reward_manager": "batch", "custom_reward_function.name": "score_all"}


def grader(trouble, when):
    return f"""
import os, pathlib, time, zlib

def hang():
    pathlib.Path(__file__).with_name(f"hung-{{os.getpid()}}").touch()
    time.sleep(600)

def compute_score(solution_str, ground_truth):
    noise = zlib.crc32(solution_str.encode()) % 1000
    if {when}:
        {trouble}
    return 1 + noise / 1000

def score_all(solution_strs, ground_truths):
    return list(map(compute_score, solution_strs, ground_truths))
"""


def exported_step(run):
    return json.loads((run.output / "hotbunk.json").read_text())["exported_step"]


def hung_graders(run):
    return [int(file.name.split("-")[1]) for file in run.folder.glob("hung-*")]


def assert_gone(pids):
    assert pids
    deadline = time.monotonic() + 30
    while alive := [
        p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"
    ]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.02)


@pytest.fixture(scope="module")
def weightless(tmp_path_factory, tiny_llama):
    """Any run that gets as far as reading these weights fails with a message about them."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("weightless") / "model")
    (folder / "model.safetensors").write_bytes(b"damaged")
    return folder


ROW = {"prompt": "hi", "data_source": "toy", "reward_model": {"ground_truth": 1}}
FILES = {
    "torn.jsonl": f"{json.dumps(ROW)}\n" * 5 + '{"prompt": \n',
    "promptless.jsonl": f"{json.dumps(ROW)}\n" * 5 + '{"question": "hi"}\n',
    "empty.jsonl": "",
    "unparsable.py": "def compute_score(:",
    "raising.py": "import no_such_module",
    "demanding.py": "def compute_score(solution_str, rubric): return 1",
}
PLUGIN = "custom_reward_function"
BAD_INPUT = [
    ({"data.train_batch_sise": 4}, ["train_batch_sise", "data.train_batch_size"]),
    ({f"{R}.top_p": 2}, ["top_p"]),
    ({"algorithm.adv_estimator": "grop"}, ["grop", "grpo"]),
    ({f"{A}.policy_loss.loss_mode": "gsp"}, ["gspo"]),
    ({f"{A}.optim.optimizer": "Adamw"}, ["Adamw"]),
    ({"data.train_files": "./absent.jsonl"}, ["absent.jsonl"]),
    ({"data.val_files": "./absent.jsonl"}, ["absent.jsonl"]),
    ({"data.train_files": "torn.jsonl"}, ["torn.jsonl", "6"]),
    ({"data.train_files": "promptless.jsonl"}, ["promptless.jsonl", "6", "prompt_key"]),
    ({"data.val_files": "empty.jsonl"}, ["empty.jsonl"]),
    ({"data.train_batch_size": 41}, ["40", "data.train_batch_size"]),
    ({"data.max_prompt_length": 20}, ["train.jsonl", "data.max_prompt_length"]),
    ({"data.max_response_length": 5000}, ["4,096", "data.max_response_length"]),
    ({"trainer.test_freq": 1}, ["data.val_files"]),
    ({"trainer.default_local_dir": "empty.jsonl"}, ["trainer.default_local_dir"]),
    ({"trainer.rollout_data_dir": "empty.jsonl"}, ["trainer.rollout_data_dir"]),
    ({f"{M}.path": "./absent"}, ["no model folder"]),
    ({f"{M}.tokenizer_path": "./absent"}, ["absent"]),
    ({f"{M}.override_config.hiden_size": 8}, ["hidden_size"]),
    ({f"{M}.custom_chat_template": "'{% for'"}, ["template"]),
    ({f"{M}.external_lib": "no_such_module"}, ["no_such_module", "external_lib"]),
    ({f"{M}.external_lib": "unparsable"}, ["invalid syntax", "external_lib"]),
    ({"critic.enable": True, "critic.model.path": "./absent"}, ["no model folder"]),
    ({f"{PLUGIN}.path": None}, ["toy", f"{PLUGIN}.path"]),
    ({f"{PLUGIN}.path": "absent.py"}, ["absent.py"]),
    ({f"{PLUGIN}.path": "unparsable.py"}, ["unparsable.py", "SyntaxError"]),
    ({f"{PLUGIN}.path": "raising.py"}, ["raising.py", "no_such_module"]),
    ({f"{PLUGIN}.path": "demanding.py"}, ["rubric"]),
    ({f"{PLUGIN}.name": "compute_scor"}, ["compute_score"]),
]


@pytest.mark.parametrize(("change", "words"), BAD_INPUT, ids=[str(change) for change, _ in BAD_INPUT])
def test_bad_input_is_explained_before_weights_load(tmp_path, weightless, monkeypatch, capfd, change, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    assert Run(tmp_path, weightless, change).main() == 1
    error = capfd.readouterr().err.replace(str(tmp_path), "")
    assert error.startswith("Error: ")
    assert "Cannot load the weights" not in error
    assert "Traceback" not in error
    assert len(error) < 600
    assert [word for word in words if word not in error] == []


def test_damaged_weights_are_explained_and_do_not_block_the_folder(tmp_path, weightless, tiny_llama, capsys):
    assert Run(tmp_path, weightless).main() == 1
    assert f"Cannot load the weights from {weightless}" in capsys.readouterr().err
    Run(tmp_path, tiny_llama).train()


@pytest.mark.parametrize("manager", [{}, BATCH], ids=["naive", "batch"])
def test_a_dry_run_loads_no_weights_and_writes_nothing(tmp_path, weightless, monkeypatch, capsys, manager):
    monkeypatch.chdir(tmp_path)
    settings = {"trainer.dry_run": True, "trainer.logger": "[tensorboard]", "algorithm.adv_estimator": "gae"}
    Run(tmp_path, weightless, settings | manager, grader("pass", False)).train()
    assert {path.name for path in tmp_path.iterdir()} <= {"reward.py", "train.jsonl", "__pycache__"}
    assert "40 training prompts; 2 steps." in capsys.readouterr().out


@pytest.mark.parametrize(
    "settings", [{}, BATCH, {"algorithm.filter_groups.enable": True}, {"trainer.dry_run": True}], ids=str
)
def test_a_grader_that_always_fails_stops_the_run(tmp_path, tiny_llama, capsys, settings):
    """F34."""
    run = Run(tmp_path, tiny_llama, settings, grader("raise KeyError('rubric')", True))
    assert run.main() == 1
    assert "KeyError: 'rubric'" in capsys.readouterr().err.partition("Error: ")[2]
    assert not (run.output / "huggingface").exists()


@pytest.mark.parametrize("trouble", ["raise KeyError('rubric')", "return None", "return float('nan')"])
def test_a_response_that_breaks_the_grader_gets_its_groups_lowest_score(
    tmp_path, tiny_llama, capsys, trouble
):
    """F34."""
    run = Run(tmp_path, tiny_llama, reward=grader(trouble, "noise % 4 == 0")).train()
    assert capsys.readouterr().err.count("could not be graded") == 1
    for step, line in run.metrics.items():
        rows = run.rollouts(step)
        failed = [row for row in rows if "failure" in row]
        assert line["reward/failures"] == len(failed) > 0
        for row in failed:
            assert row["score"] == min(r["score"] for r in rows if r["uid"] == row["uid"] and r not in failed)
        assert line["critic/score/mean"] == pytest.approx(sum(row["score"] for row in rows) / 16)


def test_a_hung_grader_is_killed_and_the_step_finishes(tmp_path, tiny_llama):
    """F35."""
    run = Run(tmp_path, tiny_llama, {"reward.timeout": 1}, grader("hang()", "ground_truth == 1")).train()
    assert [line["reward/failures"] for line in run.metrics.values()] == [4, 0]
    assert_gone(hung_graders(run))


def test_responses_lost_to_the_system_are_left_out(tmp_path, tiny_llama):
    """Losing the last group of four gives the update of the first three alone."""
    settings = {"reward.retries": 0, "trainer.total_training_steps": 1, f"{A}.optim.optimizer": "SGD"}
    reward = grader("raise ConnectionError", "ground_truth == 3")
    lossy = Run(tmp_path / "lossy", tiny_llama, settings, reward).train()
    three = Run(tmp_path / "three", tiny_llama, settings | {"data.train_batch_size": 3}, reward).train()
    assert lossy.metrics[1]["reward/left_out"] == 4
    for name in ("critic/score/mean", "actor/grad_norm"):
        assert lossy.metrics[1][name] == pytest.approx(three.metrics[1][name], rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm.adv_estimator": "remax"},
        {
            "algorithm.adv_estimator": "gae",
            "algorithm.use_kl_in_reward": True,
            "algorithm.kl_ctrl.type": "adaptive",
        },
    ],
    ids=str,
)
def test_a_step_may_lose_every_response(tmp_path, tiny_llama, capsys, settings):
    settings = settings | {"reward.retries": 0, "trainer.total_training_steps": 4}
    run = Run(
        tmp_path, tiny_llama, settings, grader("raise ConnectionError", "ground_truth // 4 % 2")
    ).train()
    lost = 20 if "remax" in settings.values() else 16
    assert [line["reward/left_out"] for line in run.metrics.values()] == [0, lost, 0, lost]
    assert run.metrics[2]["actor/grad_norm"] == 0
    assert None not in run.metrics[3].values()
    assert all(weight.isfinite().all() for weight in run.weights.values())
    assert "nan" not in capsys.readouterr().err.partition("Finished")[2]


def test_failures_over_several_steps_save_and_stop(tmp_path, tiny_llama, capsys):
    reward = grader("raise KeyError('rubric')", "ground_truth >= 4")
    run = Run(tmp_path, tiny_llama, {"trainer.total_training_steps": 8}, reward)
    assert run.main() == 1
    assert "reward.max_failure_share" in capsys.readouterr().err
    assert exported_step(run) == 3


def test_a_save_that_fails_is_reported_beside_the_cause_of_the_stop(
    tmp_path, tiny_llama, monkeypatch, capsys
):
    monkeypatch.setattr(RunFolder, "export", Mock(side_effect=OSError("No space left on device")))
    reward = grader("raise KeyError('rubric')", "ground_truth >= 4")
    assert Run(tmp_path, tiny_llama, {"trainer.total_training_steps": 8}, reward).main() == 1
    error = capsys.readouterr().err
    assert "could not be exported: No space left" in error
    assert "reward.max_failure_share" in error


def test_validation_keeps_failures_in_its_denominator(tmp_path, tiny_llama):
    settings = {"data.val_files": write_rows(tmp_path / "val.jsonl", 4, first=100), "trainer.val_only": True}
    reward = "def compute_score(ground_truth): return 1 / (ground_truth != 100)"
    line = Run(tmp_path, tiny_llama, settings, reward).train().metrics[0]
    assert (line["val-core/toy/reward/mean@1"], line["val-aux/reward/failures"]) == (0.75, 1)


@pytest.fixture
def hangup_handler():
    """The tests may themselves run under nohup."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.usefixtures("hangup_handler")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize(("phase", "saved"), [("rollout", 1), ("update", 2)])
def test_a_signal_saves_the_last_finished_step(tmp_path, tiny_llama, monkeypatch, number, phase, saved):
    """The signal comes in step 2."""
    whole = Run(tmp_path / "whole", tiny_llama, {"trainer.total_training_steps": saved}).train()
    run = Run(tmp_path / "stopped", tiny_llama, {"trainer.total_training_steps": 5})
    owner, name = (Engine, "step") if phase == "rollout" else (Stepper, "_update")
    method, sent = getattr(owner, name), []

    def signalling(*arguments):
        if run.metrics and not sent:
            sent.append(signal.raise_signal(number))
        return method(*arguments)

    monkeypatch.setattr(owner, name, signalling)
    assert run.main() == 128 + number
    assert exported_step(run) == max(run.metrics) == saved
    assert (run.output / "latest_checkpointed_iteration.txt").read_text() == str(saved)
    torch.testing.assert_close(run.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("number", "manager"), [(signal.SIGINT, {}), (signal.SIGTERM, BATCH)], ids=["naive", "batch"]
)
def test_a_signal_on_two_ranks_saves_without_waiting_for_the_grader(tmp_path, tiny_llama, number, manager):
    run = Run(tmp_path, tiny_llama, manager | {"reward.timeout": 600}, grader("hang()", "ground_truth == 5"))
    with run.spawn(ranks=2) as process:
        while not hung_graders(run):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        process.send_signal(number)
        output = process.communicate(timeout=300)[0]
    assert exported_step(run) == 1, output
    assert_gone(hung_graders(run))


def test_a_second_signal_exits_at_once_but_an_echo_of_the_first_does_not(monkeypatch):
    exit_now = Mock()
    monkeypatch.setattr("os._exit", exit_now)
    monkeypatch.setattr("sharding.signals.time", Mock(monotonic=Mock(side_effect=[10, 10.1, 12])))
    with StopSignal():
        for exits in (0, 0, 1):
            signal.raise_signal(signal.SIGINT)
            assert exit_now.call_count == exits
    exit_now.assert_called_with(130)


@pytest.mark.usefixtures("hangup_handler")
def test_sighup_stays_ignored_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with StopSignal() as stop:
        signal.raise_signal(signal.SIGHUP)
    assert stop.number == 0
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


@pytest.mark.usefixtures("hangup_handler")
@pytest.mark.parametrize("first_signal", [signal.SIGINT, signal.SIGHUP])
def test_a_closed_terminal_does_not_abort_the_save(monkeypatch, first_signal):
    fake_os = Mock(environ={}, write=Mock(side_effect=OSError(errno.EIO, "Input/output error")))
    monkeypatch.setattr("sharding.signals.os", fake_os)
    monkeypatch.setattr("sharding.signals.time", Mock(monotonic=Mock(side_effect=[10, 20])))
    with StopSignal() as stop:
        signal.raise_signal(first_signal)
        signal.raise_signal(signal.SIGHUP)
    assert stop.number == first_signal
    fake_os._exit.assert_not_called()


@pytest.mark.long
@pytest.mark.parametrize("rank_count", [1, 2], ids=["one process", "ray"])
def test_a_terminal_that_hangs_up_saves_the_run(tmp_path, tiny_llama, rank_count):
    settings = {"reward.timeout": 600, "trainer.n_gpus_per_node": rank_count}
    run = Run(tmp_path, tiny_llama, settings, grader("hang()", "ground_truth == 5"))
    controller, terminal = os.openpty()
    command = isolated(
        "env", "--default-signal=HUP", "setsid", "--ctty", sys.executable, "-m", "trainer.main"
    )
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen([*command, *run.arguments], cwd=ROOT, **streams) as process:
        os.close(terminal)
        while not hung_graders(run):
            if select.select([controller], [], [], 0.05)[0]:
                os.read(controller, 1 << 16)
        os.close(controller)
        os.killpg(process.pid, signal.SIGHUP)  # The shell passes the hangup on to all of its job.
        assert process.wait(300) == 128 + signal.SIGHUP
    assert exported_step(run) == 1
    assert (run.output / "global_step_1/checkpoint.json").exists()
    assert_gone(hung_graders(run))


def train_with_failing_outputs(arguments):
    """The exit status and stderr of a run in which every output but the checkpoint and the export fails."""
    failure = Mock(side_effect=OverflowError("int too large"))
    with pytest.MonkeyPatch.context() as patch, redirect_stderr(io.StringIO()) as stderr:
        for name in ("record", "log", "log_responses", "log_generations"):
            patch.setattr(Loggers, name, failure)
        for name in ("dump", "validation_metrics"):
            patch.setattr(f"trainer.loop.{name}", failure)
        return main(arguments), stderr.getvalue()


def test_errors_in_dumps_and_logs_cost_no_step(tmp_path, tiny_llama):
    settings = {"data.val_files": write_rows(tmp_path / "val.jsonl", 2), "trainer.test_freq": 1}
    run = Run(tmp_path, tiny_llama, settings)
    [(status, stderr), (other_status, _)] = on_ranks(2, train_with_failing_outputs, run.arguments)
    assert status == other_status == 0
    assert stderr.count("the validation metrics could not be written: int too large") == 1
    assert exported_step(run) == 2
    assert (run.output / "global_step_2/checkpoint.json").exists()


@pytest.mark.parametrize(("score", "has_signal"), [("1", False), ("len(solution_str)", True)])
def test_the_last_line_says_if_nothing_was_learned(tmp_path, tiny_llama, capsys, score, has_signal):
    Run(tmp_path, tiny_llama, reward=f"def compute_score(solution_str): return {score}").train()
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("Finished 2 steps.")
    assert last_line.endswith("Nothing was learned, because every group had equal rewards.") != has_signal


@pytest.mark.long
def test_an_error_that_one_rank_meets_saves_and_ends_both(tmp_path, tiny_llama):
    reward = grader("return {'score': 1, 'style': noise}", "ground_truth != 5")
    settings = {"algorithm.filter_groups.enable": True, "algorithm.filter_groups.metric": "style"}
    run = Run(tmp_path, tiny_llama, settings, reward)
    process = run.spawn(ranks=2)
    output = process.communicate(timeout=300)[0]
    assert process.returncode != 0
    assert "Error: algorithm.filter_groups.metric names 'style'" in output
    assert "[rank" not in output  # torch's prefix for a rank's own traceback.
    assert exported_step(run) == len(read_lines(run.output / "metrics.jsonl")) == 1


def test_a_wide_gap_in_the_only_group_that_is_run_is_judged_with_the_rest(tmp_path, tiny_llama, monkeypatch):
    """Late in a run, the groups that do not tie are a few on which rounding decides."""
    single_turn = Episode.single_turn

    def noisy(prompt, reply):
        off = 0.1 * (prompt.ground_truth == 3)
        return single_turn(prompt, replace(reply, log_probs=[value + off for value in reply.log_probs]))

    monkeypatch.setattr(Episode, "single_turn", noisy)
    settings = {"custom_reward_function.reward_kwargs.tied": "[0,1,2]", f"{R}.stop": None}
    metrics = Run(tmp_path, tiny_llama, settings | {"trainer.total_training_steps": 1}).train().metrics[1]
    assert metrics["actor/grad_norm"] > 0 and 0.01 < metrics["training/rollout_log_prob_gap"] < 0.05
