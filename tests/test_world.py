"""What the world does for NCCL's sake, as far as gloo can show it."""

import ctypes
import itertools
import os
import time
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch.distributed as dist
from ranks import on_ranks
from runs import A, R, Run

from rollout.model import ModelSource
from sharding.world import join_world
from trainer.main import main

HEARTBEAT_TIMEOUT = 6
SUBGROUP_LAYOUT = {
    f"{A}.fsdp_config.fsdp_size": 2,
    f"{A}.ulysses_sequence_parallel_size": 2,
    f"{R}.pipeline_model_parallel_size": 2,
    "trainer.total_training_steps": 1,
}


def collectives_of_new_teams():
    with join_world("cpu") as world:
        teams = world.split(2), world.split(2), world.split(2, stride=2)
        counts = [team.group._get_sequence_number_for_group() for team in teams]
        return counts, world.split(4).group is world.group


def test_a_team_connects_once_when_it_is_formed_and_all_ranks_need_no_second_group():
    assert on_ranks(4, collectives_of_new_teams) == [([1, 1, 1], True)] * 4


def count_group_creations():
    """The number of groups that all ranks create together, for teams of one and two ranks."""
    with join_world("cpu") as world:
        count_before = dist.distributed_c10d._world.group_count
        single = world.split(1)
        world.split(1, stride=world.size)
        pair = world.split(2)
        assert (single.members, single.group) == ((world.rank,), None)
        assert pair.gather(world.rank) == [world.rank // 2 * 2, world.rank // 2 * 2 + 1]
        return dist.distributed_c10d._world.group_count - count_before


@pytest.mark.parametrize("rank_count", [4, 8])
def test_the_number_of_process_groups_does_not_grow_with_the_number_of_ranks(rank_count):
    assert on_ranks(rank_count, count_group_creations) == [1] * rank_count


def train_with_a_slow_load(overrides, arrival_directory):
    """Train while rank 1 loads slowly, and return the order of group creations, transfers and loads.

    As NCCL's does, the creation of a group holds the GIL until every rank has arrived.
    """
    rank = int(os.environ["RANK"])
    events = []
    creation_indices = itertools.count()

    def hold_gil_in(create_group):
        def create_like_nccl(*arguments, backend=None, **options):
            if backend != "gloo":
                events.append("group")
                directory = arrival_directory / str(next(creation_indices))
                (directory / str(rank)).mkdir(parents=True)
                wait = f"until [ $(ls '{directory}' | wc -l) = {dist.get_world_size()} ]; do sleep 0.05; done"
                ctypes.PyDLL(None).system(wait.encode())
            return create_group(*arguments, backend=backend, **options)

        return create_like_nccl

    def record_call(name, function):
        def call(*arguments, **options):
            events.append(name)
            if name == "load" and rank == 1 and events.count("load") == 1:
                time.sleep(3 * HEARTBEAT_TIMEOUT)
            return function(*arguments, **options)

        return call

    for module in (dist, dist.distributed_c10d):
        module.new_group = hold_gil_in(module.new_group)
        module.split_group = hold_gil_in(module.split_group)
    for name in ("send", "recv", "all_to_all_single"):
        setattr(dist, name, record_call(name, getattr(dist, name)))
    ModelSource.mapped_weights = record_call("load", ModelSource.mapped_weights)
    assert main(overrides) == 0
    return events


def test_groups_connect_before_weights_load_and_a_slow_load_does_not_end_the_job(tmp_path, tiny_llama):
    run = Run(tmp_path, tiny_llama, SUBGROUP_LAYOUT | {"trainer.heartbeat_timeout": HEARTBEAT_TIMEOUT})
    for rank, events in enumerate(on_ranks(4, train_with_a_slow_load, run.arguments, tmp_path / "arrivals")):
        load_index = events.index("load")
        stage_transfer = "send" if rank % 2 else "recv"
        assert events[:load_index] == ["group", "group", "all_to_all_single", stage_transfer]
        assert "group" not in events[load_index:]
    assert run.metrics[1]["actor/grad_norm"] > 0


def test_nccl_never_aborts_a_rank_even_with_the_value_that_torchrun_sets(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    with join_world("cpu"):
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"


def test_nccl_defaults_yield_to_the_user_and_end_with_the_job(monkeypatch):
    monkeypatch.setenv("NCCL_GRAPH_REGISTER", "1")
    monkeypatch.delenv("NCCL_RUNTIME_CONNECT", raising=False)
    with join_world("cpu"):
        assert (os.environ["NCCL_GRAPH_REGISTER"], os.environ["NCCL_RUNTIME_CONNECT"]) == ("1", "0")
    assert "NCCL_RUNTIME_CONNECT" not in os.environ


def group_outlives_the_job(backend, stopped):
    with patch.object(dist, "get_backend", lambda: backend), suppress(KeyboardInterrupt), join_world("cpu"):
        if stopped:
            raise KeyboardInterrupt
    return dist.is_initialized()


@pytest.mark.parametrize(
    ("backend", "stopped", "outlives"),
    [("cpu:gloo,cuda:nccl", True, True), ("cpu:gloo,cuda:nccl", False, False), ("gloo", True, False)],
)
def test_only_a_whole_job_waits_for_nccl_to_shut_down(backend, stopped, outlives):
    assert on_ranks(2, group_outlives_the_job, backend, stopped) == [outlives] * 2
