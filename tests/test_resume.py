"""Commands on an existing run whose files, settings, data or base model have changed."""

import json
import os
import re
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ranks import on_ranks
from runs import REWARD, A, M, R, Run, read_lines
from safetensors.torch import load_file, save_file
from tiny import load_plain, make_model, make_tokenizer
from transformers import AutoConfig, AutoModelForSequenceClassification

from sharding.world import Team, join_world
from trainer import checkpoint
from trainer.loop import Run as Loop
from trainer.outputs import saves
from trainer.verification import find_damaged_checkpoints

STEPS = "trainer.total_training_steps"
SHARD = "actor/__0_0.distcp"
SETTINGS = {"trainer.save_freq": 1, "trainer.rollout_data_dir": None}


def zero_block(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 3)
        file.write(bytes(min(16 << 10, path.stat().st_size // 3)))


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def change_counter(path):
    path.write_text(path.read_text().replace('"draws": 8', '"draws": 9'))


def remove_checksums(checkpoint_path):
    record = json.loads((checkpoint_path / "checkpoint.json").read_text())
    del record["files"], record["record_checksum"]
    (checkpoint_path / "checkpoint.json").write_text(json.dumps(record))


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_answers(get_answer):
    rows = [
        {"prompt": f"q{index}", "ground_truth": index, "answer": get_answer(index)} for index in range(40)
    ]
    Path("train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def make_run(settings=None):
    """A run in the working directory. Its paths are relative, so that it can be copied."""
    run = Run(Path(), "model", SETTINGS | (settings or {}))
    write_answers(str)
    return run


def assert_rejected(run, capsys, *expected_texts):
    files = read_tree(run.output)
    capsys.readouterr()
    assert run.main() == 1
    error = capsys.readouterr().err
    assert [text for text in expected_texts if text not in error] == [], error
    assert read_tree(run.output) == files


def assert_same_weights(run, directory):
    torch.testing.assert_close(run.weights, load_file(directory / "model.safetensors"), rtol=0, atol=0)


@pytest.fixture(scope="module")
def template(tmp_path_factory, tiny_llama):
    """A finished run of two steps with a checkpoint of each. Tests must not change it."""
    directory = tmp_path_factory.mktemp("template")
    shutil.copytree(tiny_llama, directory / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        make_run().train()
    return directory


@pytest.fixture
def run(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "copy"))
    return make_run()


@pytest.fixture
def model(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(tiny_llama, Path("model"))


@pytest.mark.parametrize(
    ("name", "damage_file"),
    [
        *((name, damage) for name in (SHARD, "actor/.metadata") for damage in (zero_block, truncate_file)),
        *((name, Path.unlink) for name in (SHARD, "actor/.metadata", "checkpoint.json")),
        ("checkpoint.json", truncate_file),
        ("checkpoint.json", change_counter),
    ],
)
def test_damage_to_any_file_of_a_checkpoint_is_found_and_named(run, name, damage_file):
    newest = run.output.resolve() / "global_step_2"
    damage_file(newest / name)
    damage = find_damaged_checkpoints(saves.list_with_damaged(run.output)[::-1], Team())
    assert list(damage) == [newest]
    assert damage[newest].startswith(str(newest / name))


def test_a_damaged_checkpoint_gives_way_to_the_previous_one(run, template, capsys):
    shutil.rmtree(run.output / "huggingface")
    zero_block(run.output / "global_step_2" / SHARD)
    assert_same_weights(run.train(), template / "run/huggingface")
    output = capsys.readouterr().out
    assert f"global_step_2/{SHARD} does not match its checksum" in output
    assert re.search("Resuming from .*global_step_1", output)
    assert [line["step"] for line in read_lines(run.output / "metrics.jsonl")] == [1, 2]
    assert (run.output / "attempt-1/global_step_2" / SHARD).exists()
    assert find_damaged_checkpoints([run.output / "global_step_2"], Team()) == {}


@pytest.mark.parametrize(
    ("damaged_steps", "settings"),
    [
        ([1, 2], {}),
        ([2], {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": "run/global_step_2"}),
    ],
    ids=["all", "named"],
)
def test_damage_is_rejected_if_no_other_checkpoint_may_be_used(run, capsys, damaged_steps, settings):
    for step in damaged_steps:
        truncate_file(run.output / f"global_step_{step}" / SHARD)
    run.settings |= settings | {STEPS: 3}
    assert_rejected(run, capsys, "damaged", f"global_step_2/{SHARD} has")


@pytest.mark.parametrize("name", [f"global_step_2/{SHARD}", "hotbunk.json"])
def test_validation_never_falls_back_to_other_weights(run, capsys, name):
    truncate_file(run.output / name)
    run.settings |= {"trainer.val_only": True, "data.val_files": "train.jsonl"}
    assert_rejected(run, capsys, name, "damaged")


def verify_on_rank(path):
    with join_world("cpu") as world:
        return find_damaged_checkpoints([path], world)


def test_every_rank_learns_of_damage_in_the_file_of_any_rank(tmp_path, tiny_llama):
    path = Run(tmp_path, tiny_llama, {STEPS: 1}).train_on(2).output / "global_step_1"
    zero_block(path / "actor/__1_0.distcp")
    expected = {path: f"{path}/actor/__1_0.distcp does not match its checksum"}
    assert on_ranks(2, verify_on_rank, path) == [expected, expected]


def test_checksums_are_computed_on_the_writer_thread(run, monkeypatch):
    thread_names = []
    compute_checksums = checkpoint.compute_checksums

    def record_thread(*arguments):
        thread_names.append(threading.current_thread().name)
        return compute_checksums(*arguments)

    monkeypatch.setattr(checkpoint, "compute_checksums", record_thread)
    run.settings[STEPS] = 3
    run.train()
    assert thread_names == ["checkpoint"]


@pytest.mark.parametrize(
    ("name", "damage_file"),
    [
        ("model.safetensors", truncate_file),
        ("model.safetensors", zero_block),
        ("tokenizer.json", truncate_file),
    ],
)
def test_a_damaged_export_is_named_and_rebuilt(run, template, capsys, name, damage_file):
    damage_file(run.output / "huggingface" / name)
    run.train()
    assert re.search(f"is damaged: .*huggingface/{name}", capsys.readouterr().out)
    assert (run.output / "huggingface" / name).read_bytes() == (
        template / "run/huggingface" / name
    ).read_bytes()


def test_a_damaged_export_without_a_checkpoint_is_rejected(run, capsys):
    for path in saves.listed(run.output):
        shutil.rmtree(path)
    (run.output / "huggingface/model.safetensors").unlink()
    assert_rejected(run, capsys, "model.safetensors is missing", "No checkpoint is left")


def test_a_finished_run_names_edited_files_and_a_truncated_checkpoint(run, capsys):
    (run.output / "huggingface/generation_config.json").write_text('{"top_k": 5}')
    truncate_file(run.output / "global_step_2" / SHARD)
    files = read_tree(run.output)
    run.train()
    output = capsys.readouterr().out
    assert "already finished" in output
    assert "edited after the export: generation_config.json" in output
    assert re.search(f"is damaged: .*global_step_2/{SHARD}", output)
    assert read_tree(run.output) == files


def test_a_finished_run_lists_every_setting_that_differs(run, capsys):
    run.settings |= {f"{A}.optim.lr": 0.5, f"{R}.n": 2, f"{R}.temperature": 0.7, "trainer.seed": 5}
    expected = ["lr: 0.001 -> 0.5", "n: 4 -> 2", "temperature: 1.0 -> 0.7", "trainer.seed: 1 -> 5"]
    assert_rejected(run, capsys, *expected, "trainer.experiment_name")


@pytest.mark.parametrize(
    ("change_input", "key"),
    [
        (lambda: write_answers(lambda index: f"{index}!"), "data.train_files"),
        (
            lambda: Path("reward.py").write_text(REWARD.replace("% 100", "% 10")),
            "custom_reward_function.path",
        ),
        (lambda: make_model(Path("model"), seed=1), f"{M}.path"),
    ],
    ids=["answer column", "reward code", "base model"],
)
def test_a_finished_run_rejects_other_content_under_the_same_path(run, capsys, change_input, key):
    change_input()
    assert_rejected(run, capsys, f"{key}: the content changed", "trainer.experiment_name")


def test_an_extended_run_prints_what_changed_and_accepts_a_few_corrected_rows(run, capsys):
    write_answers(lambda index: "corrected" if index < 3 else str(index))
    run.settings |= {STEPS: 3, f"{A}.optim.lr": 0.5, "trainer.save_minutes": 5}
    assert run.train().metrics[3]["actor/lr"] == 0.5
    assert re.findall("^  (.*)", capsys.readouterr().out, re.MULTILINE) == [
        f"{A}.optim.lr: 0.001 -> 0.5",
        f"{STEPS}: 2 -> 3",
        "data.train_files: the content changed",
    ]


def test_a_resume_rejects_a_replaced_column(run, capsys):
    write_answers(lambda index: f"{index}!")
    run.settings[STEPS] = 3
    assert_rejected(run, capsys, "the column 'answer' differs in 32 of 32 samples")


def test_a_resume_rejects_replaced_files_of_a_custom_dataset(model, capsys):
    Path("dataset.py").write_text(
        "class Rows(list):\n"
        "    def __init__(self, **arguments):\n"
        "        super().__init__({'prompt': f'q{index}'} for index in range(40))\n"
    )
    run = make_run({STEPS: 1, "data.custom_cls.path": "dataset.py", "data.custom_cls.name": "Rows"}).train()
    write_answers(lambda index: f"{index}!")
    run.settings[STEPS] = 2
    assert_rejected(run, capsys, "the column 'answer' differs")


def test_a_resume_rejects_a_seed_that_selects_other_rows(model, capsys):
    run = make_run({STEPS: 1, "data.shuffle": True, "data.train_max_samples": 12}).train()
    run.settings |= {STEPS: 2, "trainer.seed": 2}
    assert_rejected(run, capsys, "data.train_max_samples selected with data.seed=1, but this command has 2")
    run.settings["data.seed"] = 1
    assert list(run.train().metrics) == [1, 2]


@pytest.mark.parametrize("change", [{"trainer.seed": 2}, {"data.shuffle": False}], ids=str)
def test_another_data_order_begins_with_the_next_epoch(tmp_path, tiny_llama, change):
    run = Run(tmp_path, tiny_llama, {"data.shuffle": True, STEPS: 1}, rows=12).train()
    run.settings |= change | {STEPS: 2}
    run.train()
    run.settings[STEPS] = 4
    run.train()
    rows = [row["gts"] for step in range(1, 5) for row in run.rollouts(step)[::4]]
    assert sorted(rows[:12]) == list(range(12))
    second_epoch = np.random.default_rng([2, 1, 1]).permutation(12) if "trainer.seed" in change else range(12)
    assert rows[12:] == list(second_epoch[:4])


def test_an_extension_that_took_no_step_does_not_hide_other_settings(run, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Loop, "fit", lambda _: 1 / 0)
        make_run({STEPS: 3, f"{A}.optim.lr": 0.5}).main()
    assert_rejected(make_run({f"{A}.optim.lr": 0.5}), capsys, "lr: 0.001 -> 0.5")
    assert run.main() == 0


def make_reward_model(directory, seed):
    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained("model", num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    make_tokenizer().save_pretrained(directory)


REWARD_MODEL = {"reward_model.enable": True, "reward_model.model_path": "scorer"}
FROZEN_MODELS = {
    "actor": ({f"{M}.lora_rank": 2}, "model"),
    "reference": ({f"{A}.use_kl_loss": True}, "model"),
    "critic": ({"algorithm.adv_estimator": "gae", "critic.model.lora_rank": 2}, "model"),
    "reward model": (REWARD_MODEL, "scorer"),
}


@pytest.mark.parametrize("role", FROZEN_MODELS)
def test_a_resume_rejects_other_frozen_weights(model, capsys, role):
    settings, directory = FROZEN_MODELS[role]
    make_reward_model("scorer", seed=1)
    run = make_run(settings | {STEPS: 1}).train()
    path = Path(directory, "model.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    weights["model.layers.1.mlp.up_proj.weight"][17, 5] += 1e-3
    save_file(weights, path)
    run.settings[STEPS] = 2
    assert_rejected(run, capsys, f"path={directory} are not the frozen weights of the {role}")


@pytest.mark.long
def test_the_same_weights_in_other_files_resume_on_other_ranks(model):
    run = make_run({f"{A}.use_kl_loss": True, STEPS: 1}).train()
    resharded = load_plain(model)
    (model / "model.safetensors").unlink()
    resharded.save_pretrained(model, max_shard_size="20KB")
    run.settings = {
        key: Path(value).absolute() if key.endswith(("path", "_files", "local_dir")) else value
        for key, value in run.settings.items()
    }
    run.settings[STEPS] = 2
    assert list(run.train_on(2).metrics) == [1, 2]


@pytest.mark.long
def test_a_branch_may_name_another_reference(model):
    make_run({f"{A}.use_kl_loss": True, STEPS: 1}).train()
    settings = {"trainer.resume_mode": "resume_path", "trainer.resume_from_path": "run/global_step_1"}
    settings |= {
        f"{A}.use_kl_loss": True,
        f"{M}.path": "run/huggingface",
        "trainer.default_local_dir": "branch",
    }
    make_run(settings).train()
    [line] = read_lines(Path("branch/metrics.jsonl"))
    assert line["actor/kl_loss"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {f"{M}.lora_rank": 2},
        {f"{M}.lora_rank": 2, f"{R}.dtype": "bfloat16", STEPS: 1},
        {f"{A}.use_kl_loss": True, f"{A}.kl_loss_coef": 1} | REWARD_MODEL,
    ],
    ids=["lora", "lora in a coarser dtype", "reference and reward model"],
)
def test_overwriting_model_files_does_not_change_a_live_run(model, monkeypatch, settings):
    make_reward_model("scorer", seed=1)
    make_run(settings | {"trainer.default_local_dir": "undisturbed"}).train()
    fit = Loop.fit

    def overwrite_and_fit(self):
        for path in Path().glob("*/model.safetensors"):
            zero_block(path)
        fit(self)

    monkeypatch.setattr(Loop, "fit", overwrite_and_fit)
    assert_same_weights(make_run(settings).train(), Path("undisturbed/huggingface"))


def set_free_bytes(monkeypatch, free_bytes):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=free_bytes))


@pytest.mark.parametrize(
    ("settings", "checkpoint_count"),
    [
        ({"trainer.save_freq": -1}, 1),
        ({"trainer.save_freq": 2, STEPS: 3, "algorithm.adv_estimator": "gae"}, 2),
        ({"trainer.save_freq": -1, f"{A}.optim.optimizer": "SGD"}, 1),
    ],
    ids=["default", "scheduled with a critic", "no optimizer state"],
)
def test_a_small_disk_is_rejected_with_the_bytes_that_the_run_writes(
    model, monkeypatch, capsys, settings, checkpoint_count
):
    run = make_run(settings)
    set_free_bytes(monkeypatch, 1000)
    assert run.main() == 1
    error = capsys.readouterr().err
    assert f"{checkpoint_count} checkpoint(s) and the export" in error
    assert "has 1,000 bytes free" in error
    assert not (run.output / "metrics.jsonl").exists()
    required_bytes = int(re.search(r"needs ([\d,]+) bytes", error)[1].replace(",", ""))
    set_free_bytes(monkeypatch, required_bytes)
    run.train()
    directories = [run.output / "huggingface", *saves.listed(run.output)]
    written_bytes = sum(len(content) for path in directories for content in read_tree(path).values())
    assert required_bytes == pytest.approx(written_bytes, rel=0.1)


def test_a_limit_on_checkpoints_lowers_the_required_space(run, monkeypatch, capsys):
    set_free_bytes(monkeypatch, 0)
    run.settings[STEPS] = 100
    assert_rejected(run, capsys, "98 checkpoint(s)", "trainer.max_actor_ckpt_to_keep")
    run.settings["trainer.max_actor_ckpt_to_keep"] = 3
    assert_rejected(run, capsys, "for 2 checkpoint(s)")


def test_a_restart_does_not_require_the_disk_space_of_its_checkpoint_again(run, monkeypatch):
    set_free_bytes(monkeypatch, 0)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    run.settings[STEPS] = 3
    assert list(run.train().metrics) == [1, 2, 3]
