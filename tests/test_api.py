"""`trainer.train`, as a notebook calls it."""

import argparse
import asyncio
import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, partial

import datasets
import numpy as np
import pandas
import pytest
import torch
from namespaces import isolated
from runs import R, read_lines
from tiny import DEVICE, load_plain
from tiny_media import make_sensing, picture

import trainer
from trainer.loop import Run as Loop
from trainer.outputs import lock
from trainer.outputs.function_fingerprint import compute_function_fingerprint

ROWS = [{"prompt": f"q{number}", "answer": number} for number in range(8)]


@pytest.fixture
def train(tmp_path, tiny_llama):
    def train(*arguments, model=tiny_llama, steps=1, mode="auto", settings=None, **options):
        overrides = {"data.train_batch_size": 4, "data.max_response_length": 8, f"{R}.dtype": "float32"}
        overrides |= {"trainer.default_local_dir": tmp_path / "a, run", "trainer.total_training_steps": steps}
        overrides |= {"trainer.rollout_data_dir": tmp_path / "seen", "trainer.device": DEVICE}
        overrides |= {"trainer.resume_mode": mode} | (settings or {})
        return trainer.train(model, *arguments, overrides=overrides, **options)

    return train


def test_closures_and_rows_train_inside_a_running_loop_and_resume(train, tmp_path):
    bonus = 100

    def length(completions, **_):
        return list(map(len, completions))

    async def cell(rows, steps):
        return train(
            rows, [length, lambda solution_str, answer: answer + bonus], val_rows=ROWS[:2], steps=steps
        )

    asyncio.run(cell(ROWS, 1))
    folder = asyncio.run(cell(datasets.Dataset.from_list(ROWS).to_pandas(), 2))
    assert [line["step"] for line in read_lines(folder / "metrics.jsonl")] == [0, 1, 2]
    for row in read_lines(tmp_path / "seen/2.jsonl"):
        assert row["score"] == len(row["output"]) + int(row["input"][1:]) + bonus
    load_plain(folder / "huggingface")
    with pytest.raises(ValueError, match="holds a run with data.train_files"):
        asyncio.run(cell(ROWS[::-1], 3))
    assert train(ROWS, length, mode="disable") == folder / "run-1"
    assert not list(folder.rglob("*.pickle"))


def test_two_functions_take_two_weights_and_another_function_is_another_run(train):
    functions = [lambda solution_str: 1, lambda solution_str: 10]
    settings = {"custom_reward_function.weights": [2, 0.5]}
    directory = train(ROWS, functions, settings=settings)
    assert read_lines(directory / "metrics.jsonl")[-1]["critic/score/mean"] == 7
    assert train(ROWS, functions, settings=settings) == directory
    with pytest.raises(ValueError, match="custom_reward_function.path: the content changed"):
        train(ROWS, [functions[0], lambda solution_str: 20], settings=settings)


def test_a_call_beside_a_live_one_returns_its_own_directory(train, tmp_path, monkeypatch):
    """Its reward manager is one that the config accepts only together with a function."""
    root = tmp_path / "a, run"
    (root / "inputs").mkdir(parents=True)
    (root / "inputs/reward.pickle").write_text("of the live call")
    fit = Loop.fit

    def fit_before_a_later_run(self):
        fit(self)
        (root / "run-2").mkdir()
        (root / "run-2/hotbunk.json").write_text("{}")

    monkeypatch.setattr(Loop, "fit", fit_before_a_later_run)
    with ExitStack() as live_call:
        assert lock.hold(root / ".hotbunk.lock", live_call)
        assert lock.hold(root / "inputs/.lock", live_call)
        settings = {"reward.reward_manager.name": "batch"}
        directory = train(
            ROWS, lambda solution_strs: [3] * len(solution_strs), mode="disable", settings=settings
        )
    assert directory == root / "run-1"
    assert read_lines(directory / "metrics.jsonl")[-1]["critic/score/mean"] == 3
    assert (root / "inputs/reward.pickle").read_text() == "of the live call"
    assert not list(root.glob(".result*"))


def make_reward(target):
    return lambda solution_str: target in solution_str


@dataclass(slots=True)
class RewardOptions:
    bonus: int


class LengthReward:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, solution_str):
        return len(solution_str) < self.limit


@pytest.mark.parametrize(
    "make_function",
    [
        make_reward,
        lambda value: make_reward(re.compile(str(value))),
        lambda value: cache(make_reward(value)),
        LengthReward,
        lambda value: partial(max, value),
        lambda value: LengthReward(value).__call__,
        lambda value: make_reward(argparse.Namespace(bonus=value)),
        lambda value: make_reward(RewardOptions(value)),
        lambda value: make_reward(np.linspace(0, value, 3)),
        lambda value: make_reward(np.float32(value)),
        lambda value: make_reward(torch.tensor(value, dtype=torch.bfloat16)),
        lambda value: make_reward(Fraction(value, 3)),
        lambda value: make_reward(min if value == 1 else max),
    ],
    ids=[
        *("closure", "pattern", "cached", "object", "partial", "method"),
        *("namespace", "slots", "array", "numpy scalar", "tensor", "fraction", "builtin"),
    ],
)
def test_a_function_fingerprint_covers_the_values_that_it_uses(make_function):
    first, same, other = (compute_function_fingerprint([make_function(value)]) for value in (1, 1, 2))
    assert first == same != other


def test_a_function_fingerprint_visits_mutually_recursive_functions_once():
    names = [f"function_{index}" for index in range(20)]  # They have over 19! paths.
    namespace = {"__name__": "__main__"}
    exec("\n".join(f"def {name}(): return LIMIT, {', '.join(names)}" for name in names), namespace)
    fingerprints = set()
    for limit in 1, 1, 2:
        namespace["LIMIT"] = limit
        fingerprints.add(compute_function_fingerprint([namespace["function_0"]]))
    assert len(fingerprints) == 2


def test_a_function_fingerprint_is_the_same_in_another_process():
    script = """
from trainer.outputs.function_fingerprint import compute_function_fingerprint
WORDS = {"a", "b", "c", "d"}
MARKER = object()
def count_words(text): return len(WORDS & {text}) if text is not MARKER else count_words("")
print(compute_function_fingerprint([lambda text: count_words(text)]))
"""
    scripts = [script, f"\n\n{script}", script.replace('"d"', '"e"')]
    first, moved, edited = (subprocess.check_output([sys.executable, "-c", text]) for text in scripts)
    assert first == moved != edited


def test_a_reward_may_come_from_the_callers_own_modules(train, tmp_path, monkeypatch):
    (tmp_path / "own_rewards.py").write_text("def score(solution_str): return 7")
    monkeypatch.syspath_prepend(tmp_path)
    folder = train(ROWS, __import__("own_rewards").score)
    assert read_lines(folder / "metrics.jsonl")[-1]["critic/score/mean"] == 7


def test_a_users_file_is_not_overwritten(train, tmp_path):
    (own := tmp_path / "a, run/inputs/reward.py").parent.mkdir(parents=True)
    own.write_text("mine")
    with pytest.raises(ValueError, match="reward.py would be overwritten"):
        train(ROWS, lambda solution_str: 1)
    assert own.read_text() == "mine"


def test_rows_may_hold_pictures_and_empty_cells(train, tmp_path):
    rows = pandas.DataFrame([row | {"image": picture(row["answer"])} for row in ROWS[:3]] + ROWS[3:4])
    folder = train(
        rows, lambda solution_str: len(solution_str), model=make_sensing(tmp_path / "model", "idefics3")
    )
    last = read_lines(folder / "metrics.jsonl")[-1]
    assert last["prompt_length/min"] < 20 < last["prompt_length/mean"]


def test_what_cannot_travel_is_explained(train):
    mutex = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent to another process"):
        train(ROWS, lambda solution_str: mutex.locked())

    def annotated(solution_str: Unknown):  # noqa: F821
        return 1

    with pytest.raises(ValueError, match="Unknown.*annotations"):
        train(ROWS, annotated)
    with pytest.raises(ValueError, match="A row holds"):
        train([{"prompt": "q", "other": {1}}])


@pytest.mark.long
def test_a_call_that_starts_ranks_through_ray_returns_their_directory(tmp_path, tiny_llama):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").touch()
    overrides = {
        "data.train_batch_size": 4,
        "data.max_response_length": 8,
        f"{R}.dtype": "float32",
        "trainer.default_local_dir": str(tmp_path / "run"),
        "trainer.total_training_steps": 1,
        "trainer.resume_mode": "disable",
        "trainer.device": "cpu",
        "trainer.n_gpus_per_node": 2,
    }
    call = f"trainer.train({str(tiny_llama)!r}, {ROWS}, lambda solution_str: 1, overrides={overrides})"
    output = subprocess.check_output(
        isolated(sys.executable, "-c", f"import trainer; print({call})"), text=True
    )
    assert output.splitlines()[-1] == str(tmp_path / "run/run-1")
