"""Secrets and control characters stay out of the output, and no value from a plugin fails a step."""

import json
import subprocess
import sys

import pytest
import yaml
from runs import Run

from sharding import sanitize
from sharding.sanitize import REDACTED, sanitize_text
from trainer.main import main
from trainer.outputs.values import list_secrets

URL_KEY = "Zx81secretQ"
PLAIN_KEY = "correct-horse-7"
API_KEY = "sk-abcdefghijklmnop1234"
ENVIRONMENT_KEY = "env0123456789"

HOSTILE_REWARD = """
import os, zlib

def compute_score(solution_str, ground_truth, url, password):
    if ground_truth == 0:
        raise ValueError(f"\\x1b]0;title\\x07 {url} rejected {password} and {os.environ['JUDGE_API_KEY']}")
    return {
        "score": zlib.crc32(solution_str.encode()) % 100 / 100,
        "\\x1b[2Jname\\nstep:99": 1,
        "huge": 10**400 if ground_truth == 1 else 2,
        "note": f"asked {url}",
    }
"""


@pytest.fixture(autouse=True)
def forget_secrets(monkeypatch):
    monkeypatch.setattr(sanitize, "_known_secrets", set())


def test_a_run_prints_and_dumps_no_secret_or_escape(tmp_path, tiny_llama, capsys, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", ENVIRONMENT_KEY)
    settings = {
        "custom_reward_function.reward_kwargs.url": f"'http://127.0.0.1/v1?api_key={URL_KEY}&n=1'",
        "custom_reward_function.reward_kwargs.password": PLAIN_KEY,
        "trainer.total_training_steps": 1,
    }
    run = Run(tmp_path, tiny_llama, settings, HOSTILE_REWARD).train()

    captured = capsys.readouterr()
    console = captured.out + captured.err
    dump = json.dumps(run.rollouts(1))
    for text in (console, dump, (run.output / "report.html").read_text()):
        assert not any(secret in text for secret in (URL_KEY, PLAIN_KEY, ENVIRONMENT_KEY))
    for text in (console, dump):
        assert f"api_key={REDACTED}&n=1 rejected {REDACTED} and {REDACTED}" in text
    assert (run.folder / "rollouts/1.jsonl").stat().st_mode & 0o777 == 0o600
    assert "\x1b" not in console and "\x07" not in console
    assert r"reward_extra/\x1b[2Jname\nstep:99/mean:" in console

    assert run.metrics[1]["reward_extra/huge/mean"] == pytest.approx(
        (4 * 0 + 8 * 2) / 12
    )  # One group failed.
    assert (run.output / "global_step_1").is_dir()


def test_an_error_in_the_metrics_does_not_cost_the_step(tmp_path, tiny_llama, capsys, monkeypatch):
    monkeypatch.setattr("trainer.step.lesson_metrics", lambda *_: 1 / 0)
    run = Run(tmp_path, tiny_llama, {"trainer.total_training_steps": 1}).train()
    assert "Some metrics of step 1 are missing: division by zero" in capsys.readouterr().err
    assert run.metrics[1]["actor/grad_norm"] > 0
    assert (run.output / "global_step_1").is_dir()


def test_the_printed_config_is_redacted_and_cannot_be_run_as_it_is(tmp_path, capsys):
    prefix = "custom_reward_function.reward_kwargs"
    assert main(["--cfg", "job", f"{prefix}.bearer=abc", f"{prefix}.judge={API_KEY}", f"{prefix}.n=3"]) == 0
    printed = capsys.readouterr().out
    options = yaml.safe_load(printed)["reward"]["custom_reward_function"]["reward_kwargs"]
    assert options == {"bearer": REDACTED, "judge": REDACTED, "n": 3}

    (tmp_path / "printed.yaml").write_text(printed)
    assert main(["--config-name", str(tmp_path / "printed.yaml")]) == 1
    assert "reward_kwargs.bearer holds <redacted>" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\x1b[31mb\rc\x9bd\u202ee", r"a\x1b[31mb\rc\x9bd\u202ee"),
        ("line\n\tindented é 漢", "line\n\tindented é 漢"),
        ("postgres://user:pw@db/x", f"postgres://{REDACTED}@db/x"),
        ("url: /v1?token=abc&n=1", f"url: /v1?token={REDACTED}&n=1"),
        ("Authorization: Bearer abcdefgh123", f"Authorization: Bearer {REDACTED}"),
        ("authorization: bearer abcdefgh123", f"authorization: bearer {REDACTED}"),
        ("Authorization: Basic dXNlcjpwYXNz", f"Authorization: Basic {REDACTED}"),
        ("the bearer receives basic arithmetic", "the bearer receives basic arithmetic"),
        ("http://h/?auth=abc&pwd=def", f"http://h/?auth={REDACTED}&pwd={REDACTED}"),
        ("redis://user:a/b+c@db/0", f"redis://{REDACTED}@db/0"),
        ("http://host:80/models/name@main", "http://host:80/models/name@main"),
        (f"Incorrect API key: {API_KEY}.", f"Incorrect API key: {REDACTED}."),
        (
            "sorted(rows, key=len), data.prompt_key=question",
            "sorted(rows, key=len), data.prompt_key=question",
        ),
    ],
)
def test_sanitize_text(text, expected):
    assert sanitize_text(text) == expected


def test_only_distinctive_values_are_searched_for_in_other_text():
    values = {"answer_key": "ground_truth", "PWD": "/home/x", "api_key": "plainword", "token": "A1b2C3d4"}
    assert list(list_secrets(values)) == ["plainword", "A1b2C3d4"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"stop_token": "</answer>", "pad_token": "[unused]", "MAX_TOKENS": "100000"}, []),
        ({"max_tokens": 1000000, "api_key": None, "secret_number": 1234567}, []),
        ({"judge_token": "qwertyuiopasdfghjkl"}, ["qwertyuiopasdfghjkl"]),
        ({"api_key": 12345678}, ["12345678"]),
    ],
)
def test_secrets_are_told_from_markup_and_counts(values, expected):
    assert list(list_secrets(values)) == expected


def test_printing_leaves_the_start_method_of_multiprocessing_unset():
    program = (
        "import multiprocessing\n"
        "from trainer.outputs.console import print_lines\n"
        "print_lines('text')\n"
        "print(multiprocessing.get_start_method(allow_none=True))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "text\nNone\n"


def test_an_uncaught_error_is_sanitized_too():
    program = (
        "from sharding.errors import exit_status\n"
        "def fail():\n"
        "    raise RuntimeError(chr(27) + 'http://h/?key=' + 'abc' * 2)\n"
        "exit_status(fail)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith(f"RuntimeError: \\x1bhttp://h/?key={REDACTED}\n")
