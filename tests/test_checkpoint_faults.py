"""Saves that meet a full disk, a kill, or a node that cannot see the folder."""

import errno
import io
import itertools
import os
import pickle
import random
import shutil
import signal
import sys
import threading
import time
from contextlib import redirect_stderr, suppress
from pathlib import Path

import pytest
import torch
from ranks import on_ranks
from runs import Run
from test_checkpoint import FREQ, PPO, STEPS, TRACKER, assert_same_run, saved_steps, tensors
from test_resume import remove_checksums

from rollout.model import ModelSource
from trainer.checkpoint import Checkpoints
from trainer.loop import Run as Loop
from trainer.main import main
from trainer.outputs import saves

KEEP_ONE = {FREQ: 1, "trainer.max_actor_ckpt_to_keep": 1}


def test_a_kill_at_any_write_leaves_a_complete_checkpoint(tmp_path, tiny_llama, monkeypatch):
    """F44. The folder is copied as a kill would leave it, before each change that the second save makes."""
    run, images = Run(tmp_path, tiny_llama, KEEP_ONE), {}

    def imaging(function):
        def call(*arguments, **options):
            if threading.current_thread().name == "checkpoint" and (run.output / TRACKER).exists():
                files = {path: path.read_bytes() for path in run.output.rglob("*") if path.is_file()}
                images[(*sorted(files), files[run.output / TRACKER])] = files
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, imaging(getattr(os, name)))
        patch.setattr(torch, "save", imaging(torch.save))
        weights = run.train().weights
    final = tensors(run.output / "global_step_2/actor")
    assert len(images) >= 8

    for files in images.values():
        shutil.rmtree(run.output)
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        assert int(files[run.output / TRACKER]) in saved_steps(run)
        assert all(tensors(path / "actor").keys() == final.keys() for path in saves.listed(run.output))
        torch.testing.assert_close(run.train().weights, weights, rtol=0, atol=0)
        assert saved_steps(run) == [2] == [int((run.output / TRACKER).read_text())]
        assert not list(run.output.glob(".global_step*"))


class FullDisk(io.FileIO):
    def write(self, data):
        if self.tell() + len(data) > 20_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(data)


def with_full_disk(arguments, patterns):
    """The exit status and the messages of a run in which these files cannot grow."""
    plain = Path.open

    def opening(path, mode="r", *rest, **options):
        full = any(map(path.match, patterns))
        return FullDisk(path, "w") if full and mode == "wb" else plain(path, mode, *rest, **options)

    with pytest.MonkeyPatch.context() as patch, redirect_stderr(io.StringIO()) as messages:
        patch.setattr(Path, "open", opening)
        return main(arguments), messages.getvalue()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_leaves_the_earlier_checkpoint_and_the_run_goes_on(tmp_path, tiny_llama, ranks):
    run = Run(tmp_path, tiny_llama, KEEP_ONE | {STEPS: 3})
    [(status, messages), *_] = on_ranks(
        ranks, with_full_disk, run.arguments, [f".global_step_[23].partial/*/__{ranks - 1}_0.distcp"]
    )
    assert status == 0
    assert messages.count(f"on rank {ranks - 1}, [Errno 28] No space left") == 2, messages
    assert saved_steps(run) == [1] and not list(run.output.glob(".global_step*"))
    weights = {name: weight.clone() for name, weight in run.weights.items()}
    shutil.rmtree(run.output / "huggingface")
    run.train_on(1)  # On one thread, as before: their number changes the rounding.
    torch.testing.assert_close(run.weights, weights, rtol=0, atol=1e-4 * (ranks - 1))
    assert saved_steps(run) == [3]


def test_a_failed_export_is_an_error_that_the_same_command_mends(tmp_path, tiny_llama, monkeypatch, capsys):
    run = Run(tmp_path, tiny_llama)
    with monkeypatch.context() as patch:
        patch.setattr(ModelSource, "export", lambda *_: 1 / 0)
        assert run.main() == 1
    assert "Error: The policy after step 2 could not be exported" in capsys.readouterr().err
    assert saved_steps(run) == [2]
    assert run.train().weights and list(run.metrics) == [1, 2]


def test_training_goes_on_during_a_write_without_changing_it(tmp_path, tiny_llama, monkeypatch):
    plain = Run(tmp_path / "plain", tiny_llama, {STEPS: 1}).train()
    write, export, stepped = Checkpoints._write, Loop._export, threading.Event()
    monkeypatch.setattr(Checkpoints, "_write", lambda *given: stepped.wait(60) and write(*given))
    monkeypatch.setattr(Loop, "_export", lambda self: stepped.set() or export(self))
    run = Run(tmp_path / "slow", tiny_llama, {FREQ: 1}).train()
    one, other = (tensors(each.output / "global_step_1/actor") for each in (run, plain))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def unshared(arguments):
    exists = Path.exists
    with pytest.MonkeyPatch.context() as patch, redirect_stderr(io.StringIO()) as messages:
        if os.environ["RANK"] == "1":
            patch.setattr(Path, "exists", lambda path: path.parent.name != "run" and exists(path))
        return main(arguments), messages.getvalue()


def test_a_node_that_does_not_share_the_folder_is_named(tmp_path, tiny_llama):
    results = on_ranks(2, unshared, Run(tmp_path, tiny_llama).arguments)
    assert [status for status, _ in results] == [1, 1]
    assert "is not the same folder for rank 1 on" in results[0][1]


def until_killed(warm_up, arguments, moment):
    """SIGKILL before the n-th operation on a file, or some seconds after the models are loaded."""
    warm_up.train()  # Or every kill would land while the kernels load.
    count, fit = itertools.count(), Loop.fit

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def watch(event, _):
        if event in ("open", "os.rename", "os.remove", "os.mkdir") and next(count) == moment:
            kill()

    def doomed(self):
        if isinstance(moment, float):
            threading.Timer(moment, kill).start()
        else:
            sys.addaudithook(watch)
        fit(self)
        time.sleep(moment if isinstance(moment, float) else 0)

    Loop.fit = doomed
    return main(arguments)


@pytest.mark.long
def test_twenty_kills_end_as_an_uninterrupted_run(tmp_path, tiny_llama):
    limits = {f"trainer.max_{role}_ckpt_to_keep": 1 for role in ("actor", "critic")}
    settings = PPO | limits | {STEPS: 40, FREQ: 3, "trainer.save_minutes": 1e-9, "data.shuffle": True}
    # On a rank, like the killed runs: another number of threads would round differently.
    whole = Run(tmp_path / "whole", tiny_llama, settings).train_on(1)
    run, rng, torn, reached = Run(tmp_path / "killed", tiny_llama, settings), random.Random(4), 0, set()
    step_seconds = min(line["timing_s/step"] for line in whole.metrics.values())
    for number in range(20):
        moment = rng.randrange(10, 70) if number % 2 else rng.uniform(0, 3 * step_seconds)
        with suppress(EOFError):
            warm_up = Run(tmp_path / f"warm-{number}", tiny_llama, {STEPS: 1})
            on_ranks(1, until_killed, warm_up, run.arguments, moment)
            pytest.fail("The run outlived its kill")
        torn += any(run.output.glob(".global_step*"))
        reached.update(saved_steps(run))
    assert torn >= 3 and len(reached) >= 3
    assert_same_run(run.train_on(1), whole)


def test_a_checkpoint_cannot_run_code(tmp_path, tiny_llama, capsys):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    run = Run(tmp_path, tiny_llama, {"trainer.total_training_steps": 1}).train()
    (run.output / "global_step_1/actor/.metadata").write_bytes(pickle.dumps(Touch()))
    remove_checksums(run.output / "global_step_1")
    assert Run(tmp_path, tiny_llama).main() == 1
    assert "no checkpoint needs" in capsys.readouterr().err and not (tmp_path / "touched").exists()
