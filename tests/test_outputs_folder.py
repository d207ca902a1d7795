import errno
import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from itertools import count
from unittest.mock import Mock

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from sharding.errors import UserError
from trainer.config import Config
from trainer.outputs import saves
from trainer.outputs.fingerprints import RunInputs
from trainer.outputs.folder import RunFolder
from trainer.outputs.resume import select_resume_point


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


def configure(model="model", lr=1e-6, kwargs=None, **trainer):
    return Config(
        algorithm={"adv_estimator": "grpo"},
        actor_rollout_ref={"model": {"path": model}, "actor": {"optim": {"lr": lr}}},
        reward={"custom_reward_function": {"reward_kwargs": kwargs}},
        trainer={"default_local_dir": "run", **trainer},
    )


def weights(text):
    return lambda folder: (folder / "weights").write_text(text)


def save(folder, step):
    (saves.staging(folder, step) / "actor").mkdir(parents=True)
    part = saves.Part(contents=["model", "optimizer", "extra"], optimizer="AdamW")
    saves.publish(folder, saves.Record(step=step, rows=9, counters={}, learners={"actor": part}))


def begin_run(directory, config, total_steps, row_count=9):
    """Whether the run is finished, and the notices. The checkpoints here have no files to verify."""
    plan = directory.plan(RunInputs(total_steps=total_steps, row_count=row_count))
    if plan.finished:
        return True, " ".join(plan.notices)
    start = select_resume_point(config, plan, damage={})
    directory.begin(start)
    return False, " ".join(start.notices + directory.pop_notices())


def train(config, steps=(1, 2), total=2, finished=True, saved=(), rows=9):
    """Use the folder as the loop does. With `finished=None` the run dies before any export."""
    with RunFolder(config) as folder:
        is_finished, notices = begin_run(folder, config, total, rows)
        if is_finished:
            return folder.path, notices
        folder.write_layout({"world_size": 1})
        for step in steps:
            with (folder.path / "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": step}), file=file)
            if dumps := folder.dump_dir(config.trainer.rollout_data_dir):
                (dumps / f"{step}.jsonl").write_text(str(config.trainer.seed))
            if step in saved:
                save(folder.path, step)
        if finished is not None:
            folder.export(weights(str(config.trainer.seed)), steps[-1])
        if finished:
            folder.finish()
    return folder.path, " ".join([notices, *folder.pop_notices()]).strip()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_run_writes_its_config_layout_and_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = configure(default_local_dir="~/a/b")
    path, notices = train(config)
    assert (path, notices) == (tmp_path / "a/b", "")
    assert yaml.safe_load((path / "config.yaml").read_text()) == config.model_dump(mode="json")
    assert json.loads((path / "layout.json").read_text()) == {"world_size": 1}
    assert (path / "huggingface/weights").read_text() == "1"


@pytest.mark.parametrize(
    ("config", "total", "error", "message"),
    [
        (configure(), 5, None, "finished at step 2.*run/huggingface.*default_local_dir"),
        (configure("./model/", save_freq=1, logger=["file"], nnodes=2), 2, None, "already finished"),
        (configure(lr=0.1), 5, UserError, "optim.lr: 1e-06 -> 0.1\n.*trainer.experiment_name"),
        (configure(), 1, UserError, "number of steps: 2 -> 1"),
        (configure(), 6, UserError, "extended to 6.*model.path=.*run/huggingface and another"),
        (configure("other"), 5, UserError, 'model.path="model".*"other".\n.*resume_mode=disable'),
        (configure(kwargs={"bonus": 2}), 5, UserError, "reward_kwargs.bonus=null.*has 2"),
        (configure(kwargs={"api_key": "abc"}), 5, UserError, "api_key=null.*redacted"),
    ],
)
def test_a_finished_run_is_left_alone(run, config, total, error, message):
    train(configure(), total=5)  # It ends early, as dynamic sampling does when the data runs out.
    before = contents(run)
    with pytest.raises(error, match=message) if error else nullcontext():
        assert re.search(message, train(config, total=total)[1])
    assert contents(run) == before


@pytest.mark.parametrize(("saved", "kept"), [((), []), ((1,), ["1.jsonl"])])
def test_dumps_after_the_checkpoint_are_dropped(run, tmp_path, saved, kept):
    train(configure(rollout_data_dir="dumps"), finished=None, saved=saved)
    (tmp_path / "dumps/notes.jsonl").write_text("mine")
    with pytest.raises(UserError, match="model.path"):
        train(configure("other"))
    train(configure(rollout_data_dir="dumps"), steps=(), finished=None)
    assert sorted(path.name for path in (tmp_path / "dumps").iterdir()) == [*kept, "notes.jsonl"]


def test_another_runs_dumps_are_never_dropped(run, tmp_path):
    train(configure(rollout_data_dir="dumps"), steps=(), finished=None)
    train(configure(rollout_data_dir="dumps", default_local_dir="other", seed=2))
    train(configure(rollout_data_dir="dumps"))
    assert [(tmp_path / "dumps" / name / "2.jsonl").read_text() for name in (".", "run-1")] == ["2", "1"]


@pytest.mark.parametrize("finished", [None, True])
def test_data_of_another_size_is_refused_unless_the_checkpoint_is_named(run, finished):
    train(configure(), steps=[1], finished=finished, saved=[1])
    with pytest.raises(UserError, match="9 rows.*10"):
        train(configure(), rows=10)
    named = configure(resume_mode="resume_path", resume_from_path="run/global_step_1")
    assert "drawn from the start" in train(named, total=3, rows=10)[1]


def test_the_folder_of_a_finished_branch_is_found_again(run):
    train(configure(save_freq=1), steps=(1, 2, 3), total=3, saved=[1, 2, 3])
    branches = [configure(resume_mode="resume_path", resume_from_path=f"run/global_step_{n}") for n in (1, 2)]
    folders = [train(branch, total=3, saved=[3])[0] for branch in branches]
    directory, notices = train(branches[0], total=3)
    assert "already finished" in notices
    assert directory == folders[0] != folders[1]


def test_more_epochs_extend_a_run_that_ran_out_of_data(run):
    train(configure(total_epochs=1), total=5, saved=[2])
    assert "Resuming" in train(configure(total_epochs=2), steps=[3], total=5)[1]


def test_a_named_checkpoint_continues_its_run_or_branches_off(run):
    train(configure(), finished=None, saved=[1, 2])
    older, newest = (
        configure(resume_mode="resume_path", resume_from_path=f"run/global_step_{n}") for n in (1, 2)
    )
    assert train(older, [2], 9, None, saved=[2])[0] == run / "run-1"
    assert train(older, [], 9, None) == (run / "run-1", f"Resuming from {run}/run-1/global_step_2.")
    assert train(newest, [3], 9, None, saved=[3])[0] == run
    assert train(newest, [], 9, None) == (run, f"Resuming from {run}/global_step_3.")


@pytest.mark.parametrize("variable", ["HOTBUNK_JOB_ID", "TORCHELASTIC_RUN_ID"])
def test_a_restart_continues_its_own_folder_once_the_lock_is_free(run, monkeypatch, variable):
    config = configure(resume_mode="disable")
    for job in ("first", "ours", "last"):
        monkeypatch.setenv(variable, job)
        train(config, finished=None, saved=[1])
    monkeypatch.setenv(variable, "ours")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    with ExitStack() as dying:
        dying.enter_context(RunFolder(config))
        monkeypatch.setattr("time.sleep", lambda _: dying.close())
        assert train(config, steps=[2]) == (run / "run-1", f"Resuming from {run}/run-1/global_step_1.")


def test_an_attempt_without_a_step_guards_nothing(run):
    train(configure("misspelt"), steps=(), finished=None)
    assert train(configure())[0] == run
    assert not (run / "attempt-1").exists()


def test_a_config_that_the_user_has_replaced_is_kept(run):
    train(configure(), steps=(), finished=None)
    (run / "config.yaml").write_text("mine")
    train(configure())
    assert (run / "attempt-1/config.yaml").read_text() == "mine"


def test_a_finished_run_without_its_model_trains_again(run):
    train(configure())
    shutil.rmtree(run / "huggingface")
    train(configure())
    assert (run / "huggingface/weights").exists()


@pytest.mark.parametrize(
    ("setting", "name"), [({"resume_mode": "disable"}, "run"), ({"val_only": True}, "validation")]
)
def test_a_side_run_gets_a_subfolder(run, setting, name):
    train(configure(rollout_data_dir="run/dumps"))
    before, config = contents(run), configure("other", rollout_data_dir="run/dumps", seed=2, **setting)
    with RunFolder(config):
        pass
    assert contents(run) == before
    for number in (1, 2):
        path, notices = train(config)
        assert path == run / f"{name}-{number}" and str(path) in notices
    assert before.items() <= contents(run).items()
    assert (run / "dumps/run-2/1.jsonl").read_text() == "2"


def test_validation_does_not_block_training(run):
    assert train(configure("other", val_only=True), steps=[0], finished=None)[0] == run
    assert train(configure())[0] == run
    assert json.loads((run / "attempt-1/metrics.jsonl").read_text()) == {"step": 0}


def test_two_live_jobs_cannot_share_a_folder(run):
    with RunFolder(configure()):
        with pytest.raises(UserError, match="Another job"):
            RunFolder(configure())
        with RunFolder(configure(val_only=True)) as beside:
            assert beside.path == run / "validation-1"
    train(configure())


def test_a_killed_job_leaves_no_lock(run):
    train(configure(), finished=None)
    hold = "import fcntl; f = open('run/.hotbunk.lock', 'a'); fcntl.flock(f, fcntl.LOCK_EX); print(); input()"
    with subprocess.Popen(
        [sys.executable, "-uc", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        job.stdout.readline()
        with pytest.raises(UserError, match="Another job"):
            RunFolder(configure())
        job.kill()
    train(configure())


def test_a_job_that_was_taken_for_dead_ends(run):
    job = """
import time
from contextlib import ExitStack
from pathlib import Path
from trainer.outputs import lock

assert lock.hold(Path("lock"), stack := ExitStack())
Path("lock").write_text("another job")
time.sleep(60)
"""
    done = subprocess.run([sys.executable, "-c", job], capture_output=True, text=True)
    assert done.returncode == 1 and "has taken over" in done.stderr


@pytest.mark.parametrize("problem", [OSError(errno.ENOSYS, "No locks"), None])
def test_a_second_node_stays_out_where_locks_are_absent_or_local(run, monkeypatch, problem):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=problem))
    monkeypatch.setattr("socket.gethostname", map(str, count()).__next__)
    monkeypatch.setattr("trainer.outputs.lock.BEAT_SECONDS", 0.1)
    with RunFolder(configure()), pytest.raises(UserError, match="Another job"):
        RunFolder(configure())
    assert not (run / ".hotbunk.lock").read_bytes()
    (run / ".hotbunk.lock").write_text("from a killed job")
    assert train(configure()) == (run, "")


@pytest.mark.parametrize("kwargs", [{"api_key": "sk-1"}, {"unrecognised": "hunter2"}, None])
def test_only_the_owner_can_read_the_config(run, kwargs):
    train(configure(kwargs=kwargs))
    for name in ("config.yaml", "hotbunk.json"):
        assert (run / name).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "previous", "current", "is_secret"),
    [
        ("answer_key", "answer", "solution", False),
        ("stop_tokens", ["</answer>"], ["</result>"], False),
        ("judge_key", "a1" * 16, "b2" * 16, True),
        ("access_token", "old", "new", True),
    ],
)
def test_a_finished_run_compares_arguments_whose_names_resemble_secrets(name, previous, current, is_secret):
    train(configure(kwargs={name: previous}))
    with nullcontext() if is_secret else pytest.raises(UserError, match=name):
        assert "already finished" in train(configure(kwargs={name: current}))[1]


def test_a_secret_may_change_on_resume(run):
    train(configure(kwargs={"api_key": "old"}), finished=None, saved=[1])
    assert "Resuming" in train(configure(kwargs={"api_key": "new"}), steps=[2])[1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("latest_checkpointed_iteration.txt", "verl's checkpoints.*model.path"),
        ("global_step_20/data.pt", "verl's checkpoints.*model.path"),
        ("config.yaml", "config.yaml is not from a hotbunk run"),
        ("huggingface/weights", "huggingface is not from a hotbunk run"),
        ("hotbunk.json", "damaged"),
    ],
)
def test_foreign_results_are_refused_and_kept(run, name, message):
    (run / name).parent.mkdir(parents=True)
    (run / name).write_text("theirs")
    with pytest.raises(UserError, match=message):
        RunFolder(configure())
    assert train(configure(resume_mode="disable"))[0] == run / "run-1"
    assert (run / name).read_text() == "theirs"


def test_a_version_1_state_with_other_keys_stays_readable(run):
    (run / "huggingface").mkdir(parents=True)
    (run / "huggingface/config.json").write_text("{}")
    save_file({"weight": np.zeros(1)}, run / "huggingface/model.safetensors")
    config = {"actor_rollout_ref": {"model": {"path": "model"}}, "trainer": {"retired": 1}}
    config |= {"algorithm": {"adv_estimator": "grpo"}}
    state = {"version": 1, "config": config, "total_steps": 2, "exported_step": 2, "finished": True}
    (run / "hotbunk.json").write_text(json.dumps(state))
    assert "already finished" in train(configure())[1]


@pytest.mark.parametrize("key", ["default_local_dir", "rollout_data_dir", "validation_data_dir"])
@pytest.mark.parametrize("path", ["file", "file/below"])
def test_an_unwritable_path_names_its_key(tmp_path, key, path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=f"Cannot write to .*{path}.*trainer.{key}"):
        train(configure(**{key: path}))


def test_a_failed_export_keeps_the_one_before(run):
    def torn(folder):
        weights("half")(folder)
        raise OSError("disk full")

    with RunFolder(configure()) as folder:
        begin_run(folder, configure(), 3)
        folder.export(weights("first"), 1)
        before = contents(run)
        with pytest.raises(OSError, match="disk full"):
            folder.export(torn, 2)
        assert contents(run) == before
        assert folder.export(weights("last"), 3) == run / "huggingface"
    assert contents(run).keys() == before.keys()
    assert (run / "huggingface/weights").read_text() == "last"


def test_a_model_put_there_during_the_run_is_kept(run):
    with RunFolder(configure()) as folder:
        begin_run(folder, configure(), 1)
        (run / "huggingface").mkdir()
        weights("theirs")(run / "huggingface")
        assert folder.export(weights("ours"), 1) == run / "huggingface-1"
        folder.finish()
    assert (run / "huggingface/weights").read_text() == "theirs"
    assert "huggingface-1" in train(configure(), total=1)[1]


def test_a_result_without_a_checkpoint_is_moved_aside(run):
    train(configure(), finished=False)
    metrics = (run / "metrics.jsonl").read_text()
    train(configure(), steps=(1,), total=1)
    assert (run / "attempt-1" / "metrics.jsonl").read_text() == metrics
    assert (run / "attempt-1" / "huggingface" / "weights").exists()


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_text() for path in directory.rglob("*") if path.is_file()
    }


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_new_export_keeps_added_files_and_moves_edited_ones_aside(run, has_manifest):
    first = {"model.safetensors": "old", "generation_config.json": "{}", "lora_adapter/README.md": "card"}
    second = first | {"model.safetensors": "new"}
    added = {"model-int8.safetensors": "mine", "lora_adapter/notes.txt": "mine", "onnx/model.onnx": "mine"}
    edited = {"generation_config.json": '{"top_k": 5}', "lora_adapter/README.md": "my card"}
    with RunFolder(configure()) as directory:
        begin_run(directory, configure(), 3)
        export = directory.export(lambda staged: write_files(staged, first), 1)
        write_files(export, added | edited)
        (export / "link").symlink_to(run / "absent")
        if not has_manifest:
            directory.state.export_files = None
        directory.export(lambda staged: write_files(staged, second), 2)
        notices = " ".join(directory.pop_notices())
        directory.export(lambda staged: write_files(staged, second), 3)
    assert read_files(export) == second | added
    assert (export / "link").readlink() == run / "absent"
    assert read_files(run / "attempt-1/huggingface") == edited
    assert not (run / "attempt-2").exists()
    assert all(name in notices for name in [*added, *edited, "attempt-1"])


def test_a_new_export_keeps_empty_directories(run):
    with RunFolder(configure()) as directory:
        begin_run(directory, configure(), 2)
        export = directory.export(weights("old"), 1)
        (export / ".git/refs/heads").mkdir(parents=True)
        directory.export(weights("new"), 2)
    assert (export / ".git/refs/heads").is_dir()


def test_added_weights_that_would_hide_a_sharded_export_move_aside(run):
    shards = {"model-00001-of-00001.safetensors": "trained", "model.safetensors.index.json": "{}"}
    with RunFolder(configure()) as directory:
        begin_run(directory, configure(), 2)
        export = directory.export(lambda staged: write_files(staged, shards), 1)
        write_files(export, {"model.safetensors": "merged by the user"})
        directory.export(lambda staged: write_files(staged, shards), 2)
    assert read_files(export) == shards
    assert read_files(run / "attempt-1/huggingface") == {"model.safetensors": "merged by the user"}


def test_partial_saves_are_removed_before_the_disk_is_measured(run):
    train(configure(), finished=None, saved=[1])
    for name in (".global_step_2.partial", ".huggingface.partial"):
        (run / name).mkdir()
    with RunFolder(configure()) as directory:
        directory.plan(RunInputs(total_steps=2, row_count=9))
    assert not list(run.glob("*.partial"))


def test_a_kill_between_the_renames_of_an_export_loses_no_added_file(run):
    train(configure(), finished=False, saved=[2])
    (run / "huggingface/README.md").write_text("mine")
    (run / "huggingface").rename(run / ".huggingface.replaced")
    train(configure(), steps=(3,), total=3)
    assert (run / "huggingface/README.md").read_text() == "mine"


@pytest.mark.parametrize(
    "second_settings",
    [
        {"default_local_dir": "other", "rollout_data_dir": "dumps"},
        {"default_local_dir": "other", "validation_data_dir": "dumps"},
        {"resume_mode": "disable", "rollout_data_dir": "dumps"},
    ],
)
def test_two_live_runs_get_separate_dump_directories(tmp_path, second_settings):
    first_config = configure(rollout_data_dir="dumps")
    second_config = configure(**second_settings)
    with RunFolder(first_config) as first, RunFolder(second_config) as second:
        begin_run(first, first_config, 2)
        assert "dumps/run-1" in begin_run(second, second_config, 2)[1]
        assert first.dump_dir("dumps") == tmp_path / "dumps"
        assert second.dump_dir("dumps") == tmp_path / "dumps/run-1"
    assert not read_files(tmp_path / "dumps")


def test_a_resumed_run_leaves_its_former_dump_directory_to_a_live_run(tmp_path):
    config = configure(rollout_data_dir="dumps")
    train(config, finished=None, saved=[1])
    shutil.rmtree(tmp_path / "dumps")
    other_config = configure(rollout_data_dir="dumps", default_local_dir="other")
    with RunFolder(other_config) as other:
        begin_run(other, other_config, 2)
        (other.dump_dir("dumps") / "2.jsonl").write_text("other")
        train(config, steps=[2])
    assert read_files(tmp_path / "dumps") == {"2.jsonl": "other", "run-1/2.jsonl": "1"}


def test_a_killed_run_gets_its_dump_directory_back(run, tmp_path):
    train(configure(rollout_data_dir="dumps"), finished=None, saved=[1])
    (tmp_path / "dumps/.hotbunk.owner").write_text(str(run.resolve()))
    train(configure(rollout_data_dir="dumps"), steps=[2])
    assert read_files(tmp_path / "dumps") == {"1.jsonl": "1", "2.jsonl": "1"}


def test_a_copy_of_the_folder_leaves_the_originals_dumps(run, tmp_path):
    train(configure(rollout_data_dir="dumps"), finished=None, saved=[1])
    dumps = sorted((tmp_path / "dumps").iterdir())
    assert len(dumps) == 2
    shutil.copytree(run, tmp_path / "copy")
    train(configure(default_local_dir="copy"), steps=(2,))
    assert sorted((tmp_path / "dumps").iterdir()) == dumps
