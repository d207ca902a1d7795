"""`make gpu-check`: how it judges, how it survives a part, and the whole of it at toy size."""

import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
from runs import ROOT

sys.path.append(str(ROOT / "benchmarks"))
from gpu import plan, processes
from gpu.plan import Card, Part, Target
from gpu.report import PartResults, Report

H100, A100, T4 = (
    Card("NVIDIA H100 80GB HBM3", 85),
    Card("NVIDIA A100-SXM4-80GB", 85),
    Card("Tesla T4", 16, False),
)
PART = Part("part", (), 60, {"error": Target("<=", 2), "rate": Target(">=", 360, "h100")})

# Takes the place of `gpu.bench`, which imports torch.
STAND_IN = """
import os, subprocess, sys, time
sys.stdin.read()
open("figures.jsonl", "w").write('["error", 1]\\n["rate", 400]\\n')
open("best.jsonl", "w").write('["rows_at_no_cost", "64"]')
open("profiles.jsonl", "w").write(
    '["update", {"wall_ms": 9, "kernel_ms": 7, "kernels": [{"name": "gemm", "ms": 7, "calls": 3}]}]'
)
print("reached", sys.argv[-1])
if sys.argv[-1] == "crash":
    os.kill(os.getpid(), 9)
if sys.argv[-1] == "hang":
    open("child", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("card", "figures", "passes"),
    [
        (H100, {"error": 2, "rate": 360, "other": 5}, True),
        (H100, {"error": 2.1, "rate": 360}, False),
        (H100, {"error": 2, "rate": 359}, False),
        (H100, {"error": math.nan, "rate": 360}, False),
        (A100, {"error": 2, "rate": 150}, True),
        (A100, {"error": 3, "rate": 150}, False),
        (A100, {"error": 2}, False),
    ],
)
def test_every_target_needs_a_figure_and_speed_is_judged_on_its_own_card(tmp_path, card, figures, passes):
    report = Report(tmp_path / "report.json", card, [PART])
    assert not report.passed
    report.add(PART, "passed", results=PartResults(figures=figures))
    written = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert report.passed == written["passed"] == passes
    assert written["parts"]["part"]["figures"]["rate"]["target"] == ">= 360"
    assert ">= 360" in report.table()


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "gpu").mkdir()
    (tmp_path / "gpu/bench.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(processes, "_sanitizer", lambda: None)

    def run(card, seconds=600, **changes):
        parts = [replace(PART, name=name, call=(name,), **fields) for name, fields in changes.items()]
        report = Report(tmp_path / "report.json", card, parts)
        processes.run_parts(parts, card, tmp_path, report, time.monotonic() + seconds)
        written = json.loads((tmp_path / "report.json").read_text())
        return written["passed"], [part["status"] for part in written["parts"].values()]

    return run


def test_a_crash_or_a_hang_costs_only_its_own_part(run, tmp_path):
    assert run(H100, crash={}, hang={"deadline": 3}, good={"alone": True}) == (
        False,
        ["failed", "failed", "passed"],
    )
    assert all(
        f"reached {name}" in (tmp_path / "report.log").read_text() for name in ("crash", "hang", "good")
    )
    assert (
        json.loads((tmp_path / "report.json").read_text())["parts"]["crash"]["figures"]["rate"]["value"]
        == 400
    )
    child = int((tmp_path / "hang/child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_profiles_and_best_values_are_printed_and_saved(run, tmp_path, capsys):
    assert run(H100, sweep={}) == (True, ["passed"])
    entry = json.loads((tmp_path / "report.json").read_text())["parts"]["sweep"]
    assert entry["best"] == {"rows_at_no_cost": "64"}
    assert entry["profiles"]["update"]["kernels"] == [{"name": "gemm", "ms": 7, "calls": 3}]
    output = capsys.readouterr().out
    assert "best rows_at_no_cost: 64" in output
    assert "update: 7 ms in kernels, of 9 ms" in output
    assert "gemm" in output


# A part that fails inside a graph's capture until the engine no longer captures graphs.
PART_WITH_BROKEN_GRAPHS = """
from pathlib import Path
from types import SimpleNamespace
from gpu.fallback import run_with_fallback
from rollout.graphs import Graphs
from rollout.runner import Runner

can_capture = Runner._can_capture
def run_part():
    Path("run").mkdir()
    if Runner._can_capture is can_capture:
        Graphs.run(SimpleNamespace(_graphs={}, _capture=lambda *_: 1 / 0), None, 1)
    print("measured")

run_with_fallback(run_part, Path.cwd())
"""


def test_a_part_whose_graphs_fail_gives_its_figures_without_them_and_still_fails(tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}
    command = [sys.executable, "-c", PART_WITH_BROKEN_GRAPHS]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stdout
    assert done.stdout.endswith("measured\n")
    assert "These figures were measured without graphs." in done.stderr


def test_a_part_that_cannot_run_is_no_pass_unless_it_is_for_a_larger_card(run):
    assert run(H100, first={}, checked={"sanitized": True}) == (False, ["passed", "not run"])
    assert run(H100, seconds=0, late={}) == (False, ["not run"])
    assert run(T4, large={"gigabytes": 70}, recent={"ampere": True}) == (False, ["not for this card"] * 2)
    assert run(T4, large={"gigabytes": 70}, small={}) == (True, ["not for this card", "passed"])


def test_parts_are_chosen_by_name():
    assert [part.name for part in plan.select(["trl", "sleep"])] == [
        "step",
        "sleep-plain",
        "sleep-expandable",
        "trl",
    ]
    assert len(plan.select(["kernels"])) > 1
    with pytest.raises(SystemExit, match="no part named sleeps"):
        plan.select(["sleeps"])


def check(folder, *parts, **env):
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--device=cpu", *parts]
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    return done, json.loads((folder / "gpu-check.json").read_text())


def test_a_failed_part_fails_the_command(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a broken installation')")
    done, report = check(tmp_path, "learning", PYTHONPATH=str(tmp_path))
    assert (done.returncode, report["passed"]) == (1, False)
    assert "a broken installation" in done.stdout


@pytest.mark.long
def test_the_whole_check_passes_at_toy_size(tmp_path):
    """`make test` has run the kernels' tests, so one file of them stands for all."""
    names = [part.name for part in plan.parts() if not part.name.startswith(("kernels", "trl"))]
    done, report = check(tmp_path, "kernels-head", *names)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [part["status"] for part in report["parts"].values()] == ["passed"] * (1 + len(names))
