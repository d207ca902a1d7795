import datetime
import html
import io
import json
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
from tiny import END, make_tokenizer

from sharding.errors import UserError
from trainer.config import Config
from trainer.outputs.dashboards import check_loggers
from trainer.outputs.dumps import dump
from trainer.outputs.loggers import Loggers
from trainer.outputs.values import REDACTED, redact
from trainer.records import Episode, Failure, Grade, Group, Prompt, Trajectory

TOKENIZER = make_tokenizer()
MARKUP = "<think>2 * 3 * 4</think>\n\n```\n![x](y.png) </pre> <b>"


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No test sees the settings or the login of whoever runs it."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "XDG_", "NETRC", "TENSORBOARD_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def configure(*loggers, kwargs=None):
    trainer = {"logger": loggers, "project_name": "p", "experiment_name": "e", "log_val_generations": 2}
    return Config(trainer=trainer, reward={"custom_reward_function": {"reward_kwargs": kwargs}})


def group(draw, text="yes", truth="7", **grade):
    ids, answer = TOKENIZER.encode(f"<|user|>q{draw}"), [*TOKENIZER.encode(text), END]
    prompt = Prompt(ids, [{"role": "user", "content": f"q{draw}"}], "s", truth, {}, "file:1")
    row = Trajectory(ids, answer, [True] * len(answer), [-0.5] * len(answer), [0.0] * len(answer), 0)
    return Group(draw, prompt, [Episode([row], text, "stop", Grade(0.5, **grade))])


def read(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def test_each_step_is_flushed_as_strict_json(tmp_path, capsys):
    with Loggers(configure("file"), tmp_path, 2) as loggers:
        loggers.log(1, {"a": np.float32(0.5), "b": float("nan"), "c": -np.inf})
        assert read(tmp_path / "metrics.jsonl") == [{"step": 1, "a": 0.5, "b": None, "c": None}]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(("done", "kept"), [(0, []), (1, [0, 1]), (2, [0, 1, 2])])
def test_a_resumed_log_has_each_step_once(tmp_path, capsys, done, kept):
    lines = [{"step": step, "old": step} for step in range(3)]
    (tmp_path / "metrics.jsonl").write_text(
        "".join(f"{json.dumps(line)}\n" for line in lines) + '{"step": 3, "o'
    )
    with Loggers(configure(), tmp_path, 4, done) as loggers:
        assert [line["step"] for line in read(tmp_path / "metrics.jsonl")] == kept
        loggers.log(done, {"val": 1})
        loggers.log(done + 1, {"new": 1})
    newest = (lines[done] if done else {"step": 0}) | {"val": 1}
    assert read(tmp_path / "metrics.jsonl") == [*lines[:done], newest, {"step": done + 1, "new": 1}]
    assert capsys.readouterr().err.startswith(f"step {done + 1}/4")


def test_lines_that_a_full_disk_held_up_are_written_later(tmp_path, monkeypatch, capsys):
    with Loggers(configure(), tmp_path, 4) as loggers:
        loggers.log(1, {})
        with monkeypatch.context() as patch:
            patch.setattr("os.pwrite", lambda file, text, at, write=os.pwrite: write(file, text[:15], at))
            loggers.log(2, {"a": 1})
            loggers.log(3, {"a": 1})
        loggers.log(4, {})
    assert [line["step"] for line in read(tmp_path / "metrics.jsonl")] == [1, 2, 3, 4]
    assert capsys.readouterr().err.count("metrics.jsonl failed: The disk is full") == 1


def test_the_console_leads_with_the_reward_and_stays_plain_in_a_file(tmp_path, capsys):
    with Loggers(configure("console"), tmp_path, 4) as loggers:
        loggers.log(0, {"val": 1.0})
        loggers.log(1, {"lr": 1e-6, "tokens": 123456.0, "critic/score/mean": 1 / 3, "kl": float("nan")})
        loggers.note("careful")
    out, err = capsys.readouterr()
    assert out == "step:0 - val:1\nstep:1 - critic/score/mean:0.3333 - lr:1e-06 - tokens:123456 - kl:nan\n"
    assert err.startswith("step 1/4, ") and err.endswith(" left, reward 0.333\ncareful\n") and "\r" not in err


def test_a_terminal_gets_a_bar_that_notes_do_not_tear(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with Loggers(configure(), tmp_path, 4) as loggers:
        loggers.log(1, {"critic/score/mean": 0.5})
        loggers.note("careful")
    note, bar = (line.rpartition("\r")[2] for line in terminal.getvalue().rstrip("\n").split("\n"))
    assert note == "careful"
    assert bar.startswith("step 1/4 |") and bar.endswith(" left, reward 0.500")


def test_a_closed_pipe_does_not_end_the_run(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        with Loggers(configure("console"), tmp_path, 2) as loggers:
            loggers.log(1, {"a": 1.0})
            print("another writer", flush=True)
            loggers.log(2, {"a": 1.0})
    assert len(read(tmp_path / "metrics.jsonl")) == 2


@pytest.mark.parametrize("broken", ["__init__", "log"])
def test_a_failing_dashboard_is_reported_once(tmp_path, monkeypatch, capsys, broken):
    def fail(*_):
        raise OSError("unreachable")

    monkeypatch.setattr(f"trainer.outputs.dashboards._TensorBoard.{broken}", fail)
    with Loggers(configure("tensorboard"), tmp_path, 2) as loggers:
        loggers.log(1, {"a": 1.0})
        loggers.log(2, {"a": 1.0})
    assert capsys.readouterr().err.count("tensorboard failed: unreachable") == 1
    assert len(read(tmp_path / "metrics.jsonl")) == 2


@pytest.mark.parametrize("folder", [None, "elsewhere"])
def test_tensorboard_reads_back_scalars_and_literal_text(tmp_path, monkeypatch, folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    monkeypatch.setenv("TENSORBOARD_DIR", folder or "")
    groups = [group(draw, MARKUP) for draw in range(6)]
    with Loggers(configure("tensorboard"), tmp_path, 1) as loggers:
        for step, order in enumerate([groups, groups[::-1]]):
            loggers.log(step, {"val-core/s/acc/mean@1": step / 2})
            loggers.log_generations(step, order)

    events = EventAccumulator(folder or "tensorboard_log/p/e").Reload()
    assert [(e.step, e.value) for e in events.Scalars("val-core/s/acc/mean@1")] == [(0, 0), (1, 0.5)]
    first, second = (list(event.tensor_proto.string_val) for event in events.Tensors("val/generations"))
    assert first == second and len(first) == 2
    shown = markdown_to_safe_html(first[0])
    assert MARKUP in html.unescape(shown.replace("<br>", "\n")) and "<img" not in shown


def test_wandb_gets_metrics_and_samples_but_no_secret(tmp_path, monkeypatch, capsys):
    offline = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    for name, value in (offline | {"X_DISABLE_STATS": "true", "X_DISABLE_MACHINE_INFO": "true"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr(sys, "argv", ["hotbunk", "reward_kwargs.api_key=hunter2"])
    import wandb

    config = configure("wandb", kwargs={"api_key": "hunter2", "judge": "strict-judge"})
    check_loggers(config)
    try:
        with Loggers(config, tmp_path, 1, run_id="abc") as loggers:
            assert (wandb.run.project, wandb.run.name, wandb.run.id) == ("p", "e", "abc")
            for step in (0, 1):
                loggers.log(step, {"actor/pg_loss": 0.015625 * step})
                loggers.log_generations(step, [group(draw, MARKUP) for draw in range(6)])
    finally:
        wandb.teardown()

    assert "failed" not in capsys.readouterr().err
    [history] = [file.read_bytes() for file in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert all(text in history for text in (b"actor/pg_loss", b"0.015625", b"strict-judge"))
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    tables = tmp_path.glob("wandb/offline-run-*/files/media/table/val/generations_1_*")
    [rows] = [json.loads(file.read_text())["data"] for file in tables]
    assert [row[0] for row in rows] == [0, 0, 1, 1]
    assert rows[0][1:] == rows[2][1:] and rows[0][2:] == [MARKUP, 0.5]


def test_only_what_looks_secret_is_redacted():
    plain = configure().model_dump(mode="json")
    assert redact(plain) == plain
    secret = {"apiKey": "a", "HF_TOKEN": "b", "db_password": 1234, "headers": {"Authorization": "c"}}
    harmless = {"max_tokens": 64, "tokenizer": "gpt2", "keywords": ["x"]}
    urls = [{"url": "db://user:word@host/path?token=d&n=1"}]
    assert redact({**secret, **harmless, "judges": urls}) == {
        **dict.fromkeys(secret, REDACTED),
        **harmless,
        "headers": {"Authorization": REDACTED},
        "judges": [{"url": f"db://{REDACTED}@host/path?token={REDACTED}&n=1"}],
    }


@pytest.mark.parametrize("name", ["wandb", "tensorboard"])
def test_a_missing_logger_names_its_extra(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match=rf"hotbunk\[{name}\]"):
        check_loggers(configure(name))


@pytest.mark.parametrize(
    ("place", "text"),
    [
        ("WANDB_API_KEY", "made-up"),
        (".netrc", "machine api.wandb.ai login user password made-up"),
        (".netrc", "machine api.forge.coreweave.com login user password made-up"),
        ("wandb/settings", "[default]\nmode = offline"),
    ],
)
def test_wandb_needs_a_login_or_offline_mode(tmp_path, monkeypatch, place, text):
    with pytest.raises(UserError, match="wandb login.*WANDB_MODE=offline"):
        check_loggers(configure("wandb"))
    if place.isupper():
        monkeypatch.setenv(place, text)
    else:
        (tmp_path / place).parent.mkdir(exist_ok=True)
        (tmp_path / place).write_text(text)
    check_loggers(configure("wandb"))


def test_a_dump_has_a_line_per_row_and_extras_replace_nothing(tmp_path):
    clashing = dict.fromkeys(["score", "uid", "output", "log_probs", "failure"], "theirs")
    [episode] = (graded := group(3, "no", extras={"acc": True, **clashing})).episodes
    [row] = episode.rows
    rows = [row, replace(row, response_mask=[True, False, True])]
    dump(
        tmp_path / "5.jsonl",
        5,
        [replace(graded, episodes=[replace(episode, rows=rows)])],
        TOKENIZER,
        validation=False,
    )
    expected = {
        "input": "q3",
        "output": "no",
        "gts": "7",
        "score": 0.5,
        "step": 5,
        "uid": "3",
        "finish_reason": "stop",
        "acc": True,
        "prompt_ids": row.prompt_ids,
        "response_ids": row.response_ids,
        "log_probs": [-0.5] * 3,
    }
    masks = ([1, 1, 1], [1, 0, 1])
    assert read(tmp_path / "5.jsonl") == [{**expected, "response_mask": mask} for mask in masks]


def test_a_validation_dump_adds_the_reward_and_a_failure_its_cause(tmp_path):
    dump(tmp_path / "1.jsonl", 1, [group(0)], TOKENIZER, validation=False)
    dump(tmp_path / "1-1.jsonl", 1, [group(0, failure=Failure("system", "lost"))], TOKENIZER, validation=True)
    [first], [second] = read(tmp_path / "1.jsonl"), read(tmp_path / "1-1.jsonl")
    assert second == first | {"reward": 0.5, "failure": {"blame": "system", "detail": "lost"}}


@pytest.mark.parametrize(
    ("truth", "written"),
    [
        (datetime.date(2024, 2, 29), "2024-02-29"),
        (b"a\xff", "a\\xff"),
        ("\ud83d é\u2028", "\\ud83d é\u2028"),
        ({(1, 2): [float("nan"), {3}]}, {"(1, 2)": [None, [3]]}),
        (np.array([1.5, np.inf]), [1.5, None]),
    ],
    ids=["date", "bytes", "surrogate", "nested", "array"],
)
def test_any_ground_truth_becomes_strict_json(tmp_path, truth, written):
    dump(tmp_path / "1.jsonl", 1, [group(0, truth=truth, extras={"pred": truth})], TOKENIZER, validation=True)
    [line] = read(tmp_path / "1.jsonl")
    assert line["gts"] == line["pred"] == written
