"""Training against a separate server."""

import threading

import pytest
import torch
from callers import assert_trained_as_sampled, turn_run
from namespaces import wait_until
from runs import A, R, Run, read_lines
from servers import CONTROLLED, KEY, serving
from tiny import load_plain, make_model

from trainer.remote import RemoteEngine
from trainer.updates import ActorUpdate

SGD = {f"{A}.optim.optimizer": "SGD", f"{A}.optim.lr": 0.1, "trainer.total_training_steps": 3}


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


@pytest.fixture(scope="module")
def colocated(tmp_path_factory, tiny_llama):
    return Run(tmp_path_factory.mktemp("colocated"), tiny_llama, SGD).train()


def assert_same(run, colocated):
    for step in (1, 2, 3):
        assert [r["response_ids"] for r in run.rollouts(step)] == [
            r["response_ids"] for r in colocated.rollouts(step)
        ]
        assert run.metrics[step]["actor/entropy"] == pytest.approx(
            colocated.metrics[step]["actor/entropy"], 1e-4
        )
    torch.testing.assert_close(run.weights, colocated.weights, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_two_by_two_ranks_give_the_colocated_steps(tmp_path, tiny_llama, colocated, ranks):
    """The server starts with other weights, which must never be sampled."""
    with serving(make_model(tmp_path / "other", seed=5), *CONTROLLED, "-tp", 2, "-dp", 2, ranks=4) as server:
        run = Run(tmp_path, tiny_llama, SGD | {f"{R}.server_url": f"{server.url}/v1"})
        assert_same(run.train_on(ranks) if ranks > 1 else run.train(), colocated)


def test_turns_on_a_server_train_what_it_sampled(tmp_path, tiny_caller):
    files = {"multi_turn.function_tool_path": "def add(a, b): return a + b"}
    with serving(tiny_caller, *CONTROLLED) as server:
        settings = {f"{R}.multi_turn.enable": True, f"{R}.server_url": server.url}
        run = turn_run(tmp_path, tiny_caller, files, settings).train()
    assert run.metrics[1]["training/num_turns/max"] > 2
    assert_trained_as_sampled(run)


def test_each_side_waits_while_the_other_restarts(tmp_path, tiny_llama, colocated, monkeypatch):
    """The trainer is given a second command. The server goes away during its second step, and comes back."""
    gone, update = threading.Event(), ActorUpdate.run
    with serving(tiny_llama, *CONTROLLED) as server:
        settings = SGD | {f"{R}.server_url": server.url}
        Run(tmp_path, tiny_llama, settings | {"trainer.total_training_steps": 1}).train()
        monkeypatch.setattr(ActorUpdate, "run", lambda *given: gone.wait(120) and update(*given))
        run = Run(tmp_path, tiny_llama, settings)
        trainer = threading.Thread(target=run.train)
        trainer.start()
        wait_until(lambda: server.metric("weight_version") == 2)
    gone.set()
    with serving(tiny_llama, *CONTROLLED, port=server.port):
        trainer.join()
    assert len(read_lines(run.output / "metrics.jsonl")) == 3
    assert_same(run, colocated)


def test_another_trainers_weights_are_never_sampled(tmp_path, tiny_llama, colocated, monkeypatch):
    """They arrive under the same version number, between each of our pushes and its requests."""
    other, push, seen = (
        load_plain(make_model(tmp_path / "other", seed=5)).state_dict(),
        RemoteEngine._push,
        set(),
    )

    async def push_twice(engine):
        await push(engine)
        if engine._version not in seen:
            seen.add(engine._version)
            assert server.push(other, engine._version).is_success

    monkeypatch.setattr(RemoteEngine, "_push", push_twice)
    with serving(tiny_llama, *CONTROLLED) as server:
        assert_same(Run(tmp_path, tiny_llama, SGD | {f"{R}.server_url": server.url}).train(), colocated)


def test_a_server_that_cannot_serve_is_explained(tmp_path, tiny_llama, capsys, monkeypatch):
    def error(name, url, **more):
        assert Run(tmp_path / name, tiny_llama, {f"{R}.server_url": url} | more).main() == 1
        return capsys.readouterr().err

    with serving(tiny_llama, "--api-key", KEY, "--max-model-len=64") as server:
        assert "--enable-weight-updates" in error("closed", server.url)
        assert "--max-model-len" in error("short", server.url, **{"data.max_response_length": 99})
        monkeypatch.delenv("VLLM_API_KEY")
        assert "401" in error("keyless", server.url)
    assert "server_timeout" in error("down", server.url, **{f"{R}.server_timeout": 1})
