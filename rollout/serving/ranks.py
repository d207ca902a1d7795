"""Starts the ranks of a service, and joins each replica's leader to the pool on the first rank."""

import argparse
import os
import pickle
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from queue import Queue
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from transformers.utils import logging

from rollout.engine import Engine
from rollout.episodes import EpisodeThread
from rollout.layout import check_degrees
from rollout.model import ModelSource
from rollout.serving.pool import Pool
from rollout.serving.worker import Command, Worker
from rollout.types import EngineConfig
from sharding.errors import UserError, exit_status
from sharding.launch import require_ray
from sharding.pipeline import Outbox, Replica, receive_object
from sharding.signals import StopSignal
from sharding.world import LONGEST_WAIT, Team, World, join_world

_RANK = "from rollout.serving.ranks import rank_main; sys.exit(rank_main())"
_UNACKNOWLEDGED = 256  # Messages between the first rank and another leader.


class Service(NamedTuple):
    """What the first rank's program is given. The service ends when that program does."""

    options: argparse.Namespace
    source: ModelSource
    pool: Pool
    stop: StopSignal


def launch(program: str, options: argparse.Namespace) -> int:
    """`program` names a module with `async def run(service)`. Returns the exit status."""
    size = options.tensor_parallel_size * options.pipeline_parallel_size * options.data_parallel_size
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        if int(os.environ["WORLD_SIZE"]) != size:
            raise UserError(
                f"torchrun started {os.environ['WORLD_SIZE']} rank(s), but the parallel sizes multiply to "
                f"{size}. Make them agree."
            )
    elif size > 1:
        check_degrees(_open(options), options.tensor_parallel_size, options.pipeline_parallel_size)
        return _through_ray(program, options, size)
    return _run_rank(program, options)


def rank_main() -> int:
    return exit_status(lambda: _run_rank(*pickle.load(sys.stdin.buffer)), torch.OutOfMemoryError)


def _through_ray(program: str, options: argparse.Namespace, size: int) -> int:
    require_ray()
    from sharding.launch import cluster
    from sharding.launch.job import Job

    alone = {"GPU": torch.cuda.device_count(), "CPU": float(size)}
    shape = cluster.connect(alone, partial(cluster.fewest_nodes, size, options.device))
    paths = {options.model: "--model"} if os.path.exists(options.model) else {}  # noqa: PTH110
    limits = options.max_restarts, options.heartbeat_timeout, options.stall_timeout
    with StopSignal("Stopping.") as stop:
        return Job(_RANK, pickle.dumps((program, options)), paths, shape, *limits, "--max-restarts").run(stop)


def _open(options: argparse.Namespace) -> ModelSource:
    logging.disable_progress_bar()
    return ModelSource.open(
        options.model,
        trust_remote_code=options.trust_remote_code,
        processor_options=options.mm_processor_kwargs,
        media_limit=options.limit_mm_per_prompt,
    )


def _run_rank(program: str, options: argparse.Namespace) -> int:
    with ExitStack() as stack:
        world = stack.enter_context(
            join_world(options.device, options.heartbeat_timeout, options.stall_timeout)
        )
        world.progress("load")
        source = _open(options)
        engine = _load(source, options, world)
        # NCCL cannot shut down while a graph holds one of its collectives.
        stack.callback(setattr, engine.runner, "graphs", None)
        max_len = min(engine.max_model_len, *world.gather(engine.cache_tokens))
        # Threads use these links while the main thread is in the other groups.
        links = Team(world.rank, world.members, dist.new_group(backend="gloo", timeout=LONGEST_WAIT))
        stop, inbox = stack.enter_context(StopSignal("Stopping.")), Queue[Command]()
        if not world.is_first:
            _work_for_first(engine, world, links, inbox)
            return 0
        thread = EpisodeThread()
        stack.callback(thread.close)
        leaders = range(engine.replica.team.size, world.size, engine.replica.team.size)
        outboxes = [Outbox(links, [leader], _UNACKNOWLEDGED) for leader in leaders]
        senders: list[Callable[[Command], None]] = [inbox.put, *(outbox.post_object for outbox in outboxes)]
        pool = thread.run(_make_pool(senders, max_len, options.max_queued_seqs))
        pumps = [_pump(links, leader, partial(pool.receive, n)) for n, leader in enumerate(leaders, 1)]
        ending = thread.start(
            _then_stop(import_module(program).run(Service(options, source, pool, stop)), pool)
        )
        try:
            Worker(engine, world, inbox, partial(pool.receive, 0)).run()
        except BaseException:
            thread.run(pool.fail())
            raise
        try:
            ending.result()
        finally:
            for outbox, pump in zip(outboxes, pumps, strict=True):
                outbox.post_object(None)
                outbox.flush()
                pump.join()
    return 0


def _load(source: ModelSource, options: argparse.Namespace, world: World) -> Engine:
    config = EngineConfig(
        max_model_len=options.max_model_len,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
        gpu_memory_utilization=options.gpu_memory_utilization,
        num_blocks=options.num_gpu_blocks_override,
        graphs=not options.enforce_eager,
        compile=False if options.enforce_eager else None,
    )
    replica = Replica.of(world, options.tensor_parallel_size, options.pipeline_parallel_size)
    engine = Engine(source, config, dtype=options.dtype, device=world.device, replica=replica)
    engine.load_weights(source.mapped_weights().items())
    return engine


def _work_for_first(engine: Engine, world: World, links: Team, inbox: Queue[Command]) -> None:
    if not engine.replica.is_leader:
        return Worker(engine, world, inbox, lambda _: None).run()
    outbox, pump = Outbox(links, [0], _UNACKNOWLEDGED), _pump(links, 0, inbox.put)
    Worker(engine, world, inbox, outbox.post_object).run()
    outbox.post_object(None)
    outbox.flush()
    pump.join()


def _pump(links: Team, sender: int, deliver: Callable[[Any], None]) -> threading.Thread:
    def run() -> None:
        with suppress(RuntimeError):  # A lost rank is for the watch to report.
            while message := receive_object(links, sender):
                deliver(message)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


async def _make_pool(senders: list[Callable[[Command], None]], max_len: int, most_sequences: float) -> Pool:
    return Pool(senders, max_len, most_sequences)


async def _then_stop(program: Coroutine[Any, Any, None], pool: Pool) -> None:
    try:
        await pool.started()
        await program
    finally:
        await pool.stop()
