"""Reward workers: their descendants, their memory limit, their shutdown and `multiprocessing`."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from test_rewards import bench, outcomes
from test_rewards_pool import is_gone

__all__ = ["bench"]  # A fixture.

# The shell exits at once, so `sleep` is an orphan in another session, with an empty environment.
STARTS_A_DAEMON = """
    import os, subprocess, time
    def compute_score(solution_str):
        command = ["/bin/sh", "-c", "/bin/sleep 600 & echo $! > daemon_pid"]
        subprocess.run(command, start_new_session=True, env={})
        if solution_str == "crash":
            os.killpg(0, 9)
        if solution_str == "hang":
            time.sleep(600)
        return 1
"""


@pytest.mark.parametrize(
    ("response", "expected"), [("return", 1), ("crash", "response"), ("hang", "response")]
)
def test_a_daemon_ends_with_its_worker(bench, response, expected):
    grader = bench.start(
        STARTS_A_DAEMON, "reward.retries=0", f"reward.timeout={2 if response == 'hang' else 60}"
    )
    assert outcomes(bench.grade(response)) == [expected]
    daemon_pid = Path("daemon_pid").read_text()
    if response == "return":
        assert not is_gone(daemon_pid)
        bench.thread.run(grader.close())
    assert is_gone(daemon_pid)


@pytest.mark.parametrize(
    ("definition", "pause"), [("def", "pass"), ("async def", "await asyncio.sleep(0.01)")]
)
def test_a_leaking_worker_is_replaced_without_losing_a_call(bench, definition, pause):
    source = f"""
        import asyncio, os
        leaked, log = [], open("calls", "a")
        {definition} compute_score(solution_str):
            leaked.append(b"x" * 8 * 2**20)
            print(solution_str, file=log)
            {pause}
            return {{"score": int(solution_str), "pid": os.getpid(), "leaked_blocks": len(leaked)}}
    """
    bench.start(source, "reward.max_worker_memory_mb=20", "reward.num_workers=1", "reward.max_concurrent=2")
    grades = bench.grade(*map(str, range(14)))
    assert outcomes(grades) == list(range(14))
    assert max(grade.extras["leaked_blocks"] for grade in grades) <= 6
    assert 3 <= len({grade.extras["pid"] for grade in grades}) <= 4
    bench.thread.run(bench.graders[-1].close())
    assert sorted(map(int, Path("calls").read_text().split())) == list(range(14))


def test_memory_from_the_first_call_is_not_a_leak(bench):
    source = """
        import functools, os
        load_model = functools.cache(lambda: b"x" * 40 * 2**20)
        def compute_score():
            load_model()
            return os.getpid()
    """
    bench.start(source, "reward.max_worker_memory_mb=20", "reward.num_workers=1")
    [pid] = set(outcomes(bench.grade("a", "b", "c")))
    assert not is_gone(pid)


def test_a_replacement_worker_ignores_edits_of_the_plugin(bench):
    source = """
        import os
        def compute_score(solution_str):
            return os._exit(1) if solution_str == "crash" else len("é")
    """
    bench.start(source, "reward.retries=0", "reward.num_workers=1")
    Path("reward.py").write_text("def compute_score(): return -1")
    assert outcomes(bench.grade("crash", "a")) == ["response", 1]


def test_closing_runs_exit_handlers_and_flushes_files(bench):
    source = """
        import atexit
        log = open("log", "w")
        atexit.register(log.write, " exit")
        def compute_score(solution_str):
            return log.write(solution_str)
    """
    grader = bench.start(source)
    assert outcomes(bench.grade("call")) == [4]
    bench.thread.run(grader.close())
    assert Path("log").read_text() == "call exit"


def test_loading_a_plugin_leaves_multiprocessing_unchanged_and_usable(tmp_path):
    plugin = """
        from concurrent.futures import ProcessPoolExecutor
        from pathlib import Path
        from verl.utils.reward_score import gsm8k
        def describe_number(text):
            return Path(__file__).name, gsm8k.extract_solution(text)
        def run_in_child():
            with ProcessPoolExecutor(1) as executor:
                return executor.submit(describe_number, "#### 7").result()
    """
    script = """
        import multiprocessing
        from trainer.plugins import load_module
        from trainer.rewards.scorers.verl_names import provide_reward_modules
        provide_reward_modules()
        set_start_method = multiprocessing.set_start_method
        plugin = load_module("dataset.py")
        assert multiprocessing.set_start_method is set_start_method
        assert multiprocessing.get_start_method(allow_none=True) is None
        multiprocessing.set_start_method("forkserver")
        assert plugin.run_in_child() == ("dataset.py", "7")
    """
    (tmp_path / "dataset.py").write_text(textwrap.dedent(plugin))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, env=environment, check=True)
