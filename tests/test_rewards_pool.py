"""Graders that raise, hang, crash or are cancelled."""

import asyncio
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from test_rewards import bench, completions, outcomes, prompt

__all__ = ["bench"]  # A fixture.


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_f34_a_failure_is_its_own_outcome(bench):
    bench.start("import sys\ndef compute_score(solution_str):\n    return eval(solution_str)")
    bad = ["1 / 0", "None", "float('nan')", "1e999", "10**400", "'1'", "{'acc': 1}", "[1]", "sys.exit(3)"]
    grades = bench.grade(*bad, "0.25")
    assert outcomes(grades) == ["response"] * len(bad) + [0.25]
    assert (
        'reward.py", line 3' in grades[0].failure.detail and "ZeroDivisionError" in grades[0].failure.detail
    )
    assert "compute_score returned None" in grades[1].failure.detail


def test_f34_plain_functions_may_use_alarms_and_event_loops(bench):
    source = """
        import asyncio, signal, time
        def compute_score(solution_str):
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.01)
                time.sleep(100)
            except KeyboardInterrupt:
                return asyncio.run(asyncio.sleep(0, 1.0))
    """
    bench.start(source)
    assert outcomes(bench.grade("a", "b")) == [1, 1]


def test_a_failure_after_retries_is_attributed_to_its_source(bench):
    source = """
        import os, urllib.error
        class APIConnectionError(Exception): pass
        class APITimeoutError(APIConnectionError): pass
        def compute_score(solution_str):
            with open(solution_str, "a") as calls:
                calls.write(".")
            first = os.path.getsize(solution_str) == 1
            if solution_str == "crash" or solution_str == "crash_once" and first:
                os._exit(7)
            if solution_str == "mixed" and not first:
                os._exit(7)
            if solution_str in ("down", "mixed"):
                raise APITimeoutError()
            if solution_str == "down_once" and first:
                raise urllib.error.URLError(ConnectionRefusedError())
            if solution_str == "pipe":
                raise BrokenPipeError()
            return 1
    """
    bench.start(source, "reward.retries=1")
    texts = ["crash", "crash_once", "down", "down_once", "pipe", "fine", "mixed"]
    grades = bench.grade(*texts)
    assert outcomes(grades) == ["response", 1, "system", 1, "response", 1, "system"]
    assert [len(Path(text).read_text()) for text in texts] == [2, 2, 2, 2, 1, 1, 2]
    assert "exit code 7" in grades[0].failure.detail


def test_a_plugin_that_stops_loading_fails_its_calls(bench):
    bench.start("import os\ndef compute_score(solution_str):\n    os._exit(1)", "reward.num_workers=1")
    Path("reward.py").unlink()
    grades = bench.grade("a", "b")
    assert outcomes(grades) == ["system"] * 2 and "does not exist" in grades[1].failure.detail


SPAWNS_AND_HANGS = """
    import asyncio, os, pathlib, subprocess
    def spawn():
        children = [subprocess.Popen(["sleep", "600"], start_new_session=new) for new in {sessions}]
        pathlib.Path("part").write_text(" ".join(map(str, [os.getpid(), *(c.pid for c in children)])))
        os.rename("part", "pids")
    {kind} compute_score(solution_str):
        if solution_str == "hang":
            spawn()
            {hang}
        return 1
"""


@pytest.mark.parametrize(
    ("kind", "hang"), [("def", "while True: pass"), ("async def", "await asyncio.sleep(600)")]
)
def test_f35_a_hung_call_is_killed_with_its_children(bench, kind, hang):
    source = SPAWNS_AND_HANGS.format(kind=kind, hang=hang, sessions=(False, True))
    bench.start(source, "reward.timeout=1", "reward.num_workers=1")
    grades = bench.grade("a", "hang", "b")
    assert outcomes(grades) == [1, "response", 1]
    assert grades[1].failure.detail == "timed out after 1 s"
    eventually(lambda: all(map(is_gone, Path("pids").read_text().split())))
    assert outcomes(bench.grade("c")) == [1]


def test_f35_graders_die_with_a_killed_trainer(tmp_path):
    # This expression never lets go of the interpreter lock.
    source = SPAWNS_AND_HANGS.format(kind="def", hang="sum(range(10**15))", sessions=(False, True))
    (tmp_path / "reward.py").write_text(textwrap.dedent(source))
    script = """
        import asyncio
        from trainer.rewards.pool import Pool, Request, Setup
        pool = Pool(Setup("reward.py", ["compute_score"], 600), 1, 1, 0)
        asyncio.run(pool.call(Request("compute_score", ("hang",), {}), shared=False))
    """
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path) as trainer:
        try:
            eventually((tmp_path / "pids").exists)
            family = [child.pid for child in psutil.Process(trainer.pid).children(recursive=True)]
        finally:
            trainer.send_signal(signal.SIGKILL)
    assert set(map(int, (tmp_path / "pids").read_text().split())) <= set(family)
    eventually(lambda: all(map(is_gone, family)))


def test_time_in_the_queue_is_free_and_workers_are_divided_among_ranks(bench):
    source = "import os, time\ndef compute_score(solution_str):\n    time.sleep(0.2)\n    return os.getpid()"
    bench.start(source, "reward.timeout=1", "reward.num_workers=5", ranks=2)
    pids = set(outcomes(bench.grade(*"a" * 14)))
    assert "response" not in pids and len(pids) <= 2


def test_slow_calls_get_more_processes(bench):
    source = """
        import os, pathlib, time
        def compute_score(solution_str):
            pathlib.Path(solution_str).touch()
            while not all(map(os.path.exists, "abc")):
                time.sleep(0.01)
            return 1
    """
    bench.start(source)
    assert outcomes(bench.grade(*"abc")) == [1, 1, 1]


def test_async_calls_share_a_process_up_to_the_limit(bench):
    source = """
        import asyncio, os
        running, full = 0, asyncio.Event()
        async def compute_score(solution_str):
            global running
            running += 1
            seen = running
            if running == 4:
                full.set()
            await full.wait()
            await asyncio.sleep(0.01)
            running -= 1
            return {"score": seen, "pid": os.getpid()}
    """
    bench.start(source, "reward.max_concurrent=8", ranks=2)
    grades = bench.grade(*"a" * 20)
    assert max(outcomes(grades)) == 4 and len({grade.extras["pid"] for grade in grades}) == 1


@pytest.mark.parametrize("crime", ["time.sleep(600)", "os._exit(1)"])
def test_only_the_async_call_that_took_its_process_down_is_blamed(bench, crime):
    source = f"""
        import asyncio, os, time
        async def compute_score(solution_str):
            if solution_str == "guilty":
                {crime}
            await asyncio.sleep(0.05)
            return 1
    """
    bench.start(source, "reward.timeout=1", "reward.retries=0")
    assert outcomes(bench.grade("a", "guilty", "b")) == [1, "response", 1]


@pytest.mark.parametrize(("kind", "sleep"), [("def", "time.sleep"), ("async def", "await asyncio.sleep")])
def test_cancelling_drops_queued_calls_and_keeps_the_process(bench, kind, sleep):
    source = f"""
        import asyncio, os, pathlib, time
        {kind} compute_score(solution_str):
            pathlib.Path(solution_str).touch()
            while solution_str == "held" and not os.path.exists("go"):
                {sleep}(0.01)
            return os.getpid()
    """
    bench.start(source, "reward.num_workers=1", "reward.max_concurrent=1")
    before = outcomes(bench.grade("first"))
    grading = bench.submit((prompt(), completions("held", "queued")))
    eventually(Path("held").exists)
    grading.cancel()
    bench.thread.run(asyncio.sleep(0.02))
    if kind == "def":  # An async call is cancelled in its process.
        Path("go").touch()
    assert outcomes(bench.grade("last")) == before
    assert not Path("queued").exists()


def test_a_cancelled_call_that_hangs_does_not_hold_its_process(bench):
    source = SPAWNS_AND_HANGS.format(kind="def", hang="while True: pass", sessions=())
    bench.start(source, "reward.num_workers=1", "reward.timeout=600")
    grading = bench.submit((prompt(), completions("hang")))
    eventually(Path("pids").exists)
    grading.cancel()
    assert outcomes(bench.grade("a")) == [1]


def test_closing_ends_calls_in_flight(bench):
    grader = bench.start(SPAWNS_AND_HANGS.format(kind="def", hang="while True: pass", sessions=(False,)))
    grading = bench.submit((prompt(), completions("hang")))
    eventually(Path("pids").exists)
    bench.thread.run(grader.close())
    assert outcomes(grading.result(timeout=60)[0]) == ["system"]
    eventually(lambda: all(map(is_gone, Path("pids").read_text().split())))
