"""Resumed runs, and what a checkpoint holds."""

import json
import shutil
import signal
import zlib

import pytest
import torch
import torch.distributed.checkpoint as dcp
from runs import REWARD, A, M, Run, read_lines, write_rows
from tiny import load_plain, make_model

from sharding.signals import Interrupted
from trainer.collect import Collector
from trainer.learner.optimizer import Optimizer
from trainer.loop import Run as Loop

STEPS, FREQ = "trainer.total_training_steps", "trainer.save_freq"
TRACKER = "latest_checkpointed_iteration.txt"
GRPO = {STEPS: 4, "data.shuffle": True, f"{A}.use_kl_loss": True, f"{A}.optim.lr_scheduler_type": "cosine"}
PPO = {
    STEPS: 4,
    "algorithm.adv_estimator": "gae",
    "algorithm.use_kl_in_reward": True,
    "algorithm.kl_ctrl.type": "adaptive",
    "algorithm.kl_ctrl.horizon": 50,
    "trainer.critic_warmup": 2,
    "critic.optim.lr_warmup_steps": 3,
    f"{A}.optim.lr_warmup_steps": 2,
    f"{A}.ppo_mini_batch_size": 2,
    f"{A}.fsdp_config.offload_policy": True,
}
DAPO = {
    STEPS: 4,
    "algorithm.filter_groups.enable": True,
    "data.gen_batch_size": 2,
    "reward_model.reward_manager": "batch",  # It refills in whole rounds, so timing cannot change rounding.
    "custom_reward_function.name": "score_all",
    f"{A}.optim.optimizer": "SGD",
    f"{A}.optim.override_optimizer_config.momentum": 0.9,
}
BOTH_STYLES = f"""{REWARD}
def score_all(solution_strs, ground_truths):
    return [compute_score(*pair, tied=(1, 6)) for pair in zip(solution_strs, ground_truths)]
"""


def saved_steps(run):
    return sorted(int(path.name.rpartition("_")[2]) for path in run.output.glob("global_step_*"))


def figures(run):
    """Every line of the log, less what depends on the clock."""
    lines = read_lines(run.output / "metrics.jsonl")
    return [{k: v for k, v in line.items() if not k.startswith(("timing", "perf"))} for line in lines]


def assert_same_run(one, other):
    assert figures(one) == figures(other)
    dumps = [
        {file.name: file.read_text() for file in (run.folder / "rollouts").iterdir()} for run in (one, other)
    ]
    assert dumps[0] == dumps[1]
    torch.testing.assert_close(one.weights, other.weights, rtol=0, atol=0)


def tensors(folder):
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {key: torch.empty(entry.size, dtype=entry.properties.dtype) for key, entry in stored.items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=folder)
    return state


def from_path(path):
    return {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": path}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_llama):
    """Two steps with a checkpoint of each. Tests must not change it."""
    return Run(tmp_path_factory.mktemp("finished"), tiny_llama, {FREQ: 1}).train()


def copy_of(finished, tmp_path, settings):
    shutil.copytree(finished.output, tmp_path / "run")
    record = json.loads((tmp_path / "run/hotbunk.json").read_text())
    (tmp_path / "run/hotbunk.json").write_text(json.dumps(record | {"dump_dirs": {}}))
    inputs = {key: finished.settings[key] for key in ("data.train_files", "custom_reward_function.path")}
    return Run(tmp_path, finished.model, inputs | settings)


@pytest.mark.parametrize("settings", [GRPO, PPO, DAPO], ids=["grpo", "ppo", "dapo"])
def test_interrupted_equals_uninterrupted(tmp_path, tiny_llama, monkeypatch, settings):
    """F43. The first epoch ends in step 2. Each stop comes once the next step has sampled its prompts."""
    whole = Run(tmp_path / "whole", tiny_llama, settings, BOTH_STYLES, rows=10).train()
    run, batch, stops = (
        Run(tmp_path / "parts", tiny_llama, settings, BOTH_STYLES, rows=10),
        Collector.batch,
        [2, 3],
    )

    def stopping(self, step, *arguments):
        harvest = batch(self, step, *arguments)
        if step in stops[:1]:
            stops.pop(0)
            raise Interrupted(signal.SIGTERM)
        return harvest

    monkeypatch.setattr(Collector, "batch", stopping)
    for step in (1, 2):
        assert run.main() == 128 + signal.SIGTERM
        assert saved_steps(run) == [step]
    assert_same_run(run.train(), whole)
    assert run.metrics[3]["training/epoch"] == 1


def test_weights_from_the_middle_of_a_step_are_never_saved(tmp_path, tiny_llama, monkeypatch, capsys):
    update = Optimizer.update

    def failing(self):
        return 1 / 0 if self.updates == 3 else update(self)

    monkeypatch.setattr(Optimizer, "update", failing)
    run = Run(tmp_path, tiny_llama, {f"{A}.ppo_mini_batch_size": 2})
    with pytest.raises(ZeroDivisionError):
        run.main()
    assert "Step 1 cannot be saved" in capsys.readouterr().err
    assert not saved_steps(run) and not (run.output / "huggingface").exists()


def test_more_steps_extend_a_finished_run_and_it_validates_first(tmp_path, finished):
    validation = {
        "data.val_files": write_rows(tmp_path / "val.jsonl", 2),
        "trainer.validation_data_dir": tmp_path / "rollouts",
    }
    run = copy_of(finished, tmp_path, validation | {STEPS: 3, f"{A}.optim.lr": 0.5}).train()
    assert [(line["step"], line["actor/lr"]) for line in figures(run)] == [(1, 1e-3), (2, 1e-3), (3, 0.5)]
    assert [step for step, line in run.metrics.items() if "timing_s/testing" in line] == [2]
    assert sorted(file.name for file in (tmp_path / "rollouts").iterdir()) == ["2-1.jsonl", "3.jsonl"]
    assert saved_steps(run) == [1, 2, 3]


def test_a_missing_export_and_last_validation_are_made_up_for(tmp_path, finished, monkeypatch):
    settings = {"data.val_files": write_rows(tmp_path / "val.jsonl", 2), "trainer.val_before_train": False}
    run = copy_of(finished, tmp_path, settings | {"trainer.test_freq": 5})
    shutil.rmtree(run.output / "huggingface")
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_validate", lambda _: (_ for _ in ()).throw(Interrupted(signal.SIGINT)))
        assert run.main() == 130
    torch.testing.assert_close(run.weights, finished.weights, rtol=0, atol=0)
    assert ["timing_s/testing" in line for line in run.train().metrics.values()] == [False, True]


def test_val_only_validates_the_checkpoint(tmp_path, finished):
    settings = {"data.val_files": write_rows(tmp_path / "val.jsonl", 2), "trainer.val_only": True}

    def log_probs(name, step, change):
        run.settings |= change | {"trainer.validation_data_dir": tmp_path / name}
        run.train()
        return [row["log_probs"] for row in read_lines(tmp_path / name / f"{step}.jsonl")]

    run = copy_of(finished, tmp_path, settings)
    newest = log_probs("newest", 2, {})
    assert newest != log_probs("named", 1, from_path(run.output / "global_step_1"))
    export = from_path(None) | {"trainer.resume_mode": None, f"{M}.path": run.output / "huggingface"}
    assert newest == log_probs("export", 0, export)
    assert figures(run) == figures(finished)


def test_a_save_from_two_ranks_resumes_on_one_and_on_three(tmp_path, tiny_llama):
    settings = {"algorithm.adv_estimator": "gae", FREQ: 1}
    two = Run(tmp_path / "two", tiny_llama, settings).train_on(2)
    for ranks in (1, 3):
        other = Run(tmp_path / str(ranks), tiny_llama, settings | from_path(two.output / "global_step_1"))
        other.train_on(ranks)
        assert list(other.metrics) == [2]
        for role in ("actor", "critic"):
            ours, theirs = (tensors(run.output / "global_step_2" / role) for run in (other, two))
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)


def test_copies_under_hybrid_sharding_are_written_once(tmp_path, finished):
    run = Run(tmp_path, finished.model, {f"{A}.fsdp_config.fsdp_size": 1}).train_on(2)
    sizes = [
        sum(f.stat().st_size for f in r.output.glob("global_step_2/actor/*.distcp")) for r in (run, finished)
    ]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)


def test_automatic_saves_replace_each_other_but_no_scheduled_one(tmp_path, tiny_llama, capsys):
    settings = {STEPS: 3, FREQ: 2, "trainer.save_minutes": 1e-9, "algorithm.adv_estimator": "gae"}
    run = Run(tmp_path, tiny_llama, settings).train()
    assert capsys.readouterr().err.count("The checkpoint of step") == 3
    assert saved_steps(run) == [2, 3]
    run.settings |= {STEPS: 6, FREQ: -1}
    assert saved_steps(run.train()) == [2, 3, 6]
    limits = {"trainer.max_actor_ckpt_to_keep": 2, "trainer.max_critic_ckpt_to_keep": 1}
    run.settings |= {STEPS: 7, FREQ: 1} | limits
    held = {
        str(path.relative_to(run.output))
        for path in run.train().output.glob("*global_step*/*")
        if path.is_dir()
    }
    assert held == {"global_step_3/actor", "global_step_7/actor", "global_step_7/critic"}
    assert saved_steps(run) == [3, 7]


def test_contents_choose_what_is_saved_and_loaded(tmp_path, finished, capsys):
    contents = f"{A}.checkpoint.save_contents"
    settings = from_path(finished.output / "global_step_1") | {contents: "[model,hf_model]"}
    run = Run(tmp_path, finished.model, settings | {f"{A}.optim.lr_warmup_steps": 2}).train()
    actor = run.output / "global_step_2/actor"
    assert run.metrics[2]["actor/lr"] == 0  # Without extra, the schedule starts again.
    exported = {f"model.{name}": x.data for name, x in load_plain(actor / "huggingface").named_parameters()}
    torch.testing.assert_close(tensors(actor), exported, rtol=0, atol=0)
    run.settings |= {contents: None, STEPS: 3}
    assert run.main() == 1
    assert "saved without extra" in capsys.readouterr().err


def test_the_names_of_format_1(finished):
    """A change here needs a new format version, unless it adds a field that may be absent."""
    folder = finished.output / "global_step_2"
    assert (finished.output / TRACKER).read_text() == "2"
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert files == {"checkpoint.json", "actor/.metadata", "actor/__0_0.distcp"}
    counters = {
        "draws": 8,
        "skipped_steps": 0,
        "graded_steps": 2,
        "failing_steps": 0,
        "data_position": [0, 8],
    }
    actor = {"contents": ["model", "optimizer", "extra"], "optimizer": "AdamW", "scalars": {}}
    record = json.loads((folder / "checkpoint.json").read_text())
    assert record.pop("files") == {
        name: {"size": (folder / name).stat().st_size, "crc32": zlib.crc32((folder / name).read_bytes())}
        for name in files - {"checkpoint.json"}
    }
    assert record.pop("settings")[f"{A}.optim.lr"] == 1e-3
    assert record.pop("inputs").keys() == {"data", "columns", "files"}
    assert isinstance(record.pop("record_checksum"), int)
    assert counters.items() <= record.pop("counters").items()
    assert record == {
        "version": 1,
        "step": 2,
        "automatic": False,
        "rows": 40,
        "checksums": [
            zlib.crc32(f"q{n}{'x' * (n * 7 % 23)}{n}".encode()) for n in (39 * i // 31 for i in range(32))
        ],
        "frozen_weights": {},
        "learners": {"actor": actor | {"schedule": {"steps": 2, "updates": 2}}},
    }
    norm = {key: tensor.dtype for key, tensor in tensors(folder / "actor").items() if ".norm." in key}
    moments = [f"optimizer.model.norm.weight.{field}" for field in ("step", "exp_avg", "exp_avg_sq")]
    assert norm == dict.fromkeys(["model.model.norm.weight", *moments], torch.float32)


def later_format(folder):
    (folder / "checkpoint.json").write_text('{"version": 2}')


def cut_short(folder):
    (file := folder / "actor/__0_0.distcp").write_bytes(file.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("harm", "settings", "words"),
    [
        (later_format, {}, "has checkpoint format 2, but this release reads format 1"),
        (cut_short, {}, "Cannot load"),
        (shutil.rmtree, {}, "not a usable checkpoint"),
        (lambda folder: (folder / "data.pt").touch(), {}, "verl.model_merger"),
        (None, {"algorithm.adv_estimator": "gae"}, "holds no critic"),
        (None, {f"{A}.optim.optimizer": "SGD"}, "state of AdamW"),
        (None, {"trainer.resume_mode": "auto"}, "go together"),
        (None, {"trainer.resume_from_path": None}, "go together"),
        (None, {f"{A}.checkpoint.save_contents": "[optimizer]"}, "without weights"),
        (
            None,
            {"critic.enable": True, "critic.checkpoint.save_contents": "[model,hf_model]"},
            "Only the policy",
        ),
        (
            lambda folder: make_model(folder.parent / "small", num_hidden_layers=1),
            {f"{M}.path": "./small"},
            "another model",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_resumed_is_explained(tmp_path, finished, monkeypatch, capsys, harm, settings, words):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(finished.output / "global_step_1", tmp_path / "global_step_1")
    if harm:
        harm(folder)
    assert Run(tmp_path, finished.model, from_path(folder) | settings).main() == 1
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("steps", [1, 2])
def test_a_file_rewritten_with_other_rows_is_refused_and_a_mended_one_is_not(
    tmp_path, tiny_llama, capsys, steps
):
    run, file = Run(tmp_path, tiny_llama, {STEPS: 1}).train(), tmp_path / "train.jsonl"
    run.settings[STEPS], original = steps, file.read_text()
    write_rows(file, 40, first=100)
    assert run.main() == 1
    assert "32 of 32 samples differ" in capsys.readouterr().err
    file.write_text(original.replace('"q0"', '"mended"'))
    assert run.main() == (1 if steps == 1 else 0)  # A finished run would have had another result.
    assert "data.train_files: the content changed" in "".join(capsys.readouterr())
    assert max(run.metrics) == steps


def test_new_rows_are_drawn_from_the_start_if_the_checkpoint_is_named(tmp_path, tiny_llama, capsys):
    run = Run(tmp_path, tiny_llama, {STEPS: 1}).train()
    first = {row["gts"] for row in run.rollouts(1)}
    write_rows(tmp_path / "train.jsonl", 40, first=100)
    run.settings |= from_path(run.output / "global_step_1") | {STEPS: 2}
    assert {row["gts"] - 100 for row in run.train().rollouts(2)} == first
    assert "drawn from the start" in capsys.readouterr().out
