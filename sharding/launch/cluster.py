"""Start or join Ray, and reserve whole nodes' worth of devices on it."""

import logging
import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from sharding.errors import UserError, brief
from sharding.launch import node
from sharding.links import START_SECONDS

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}


class Shape(NamedTuple):
    nodes: int
    per_node: int
    resource: str  # Ray's name for what a rank takes: GPU or CPU.

    @property
    def per_actor(self) -> dict[str, Any]:
        return {"num_cpus": 0, "num_gpus": 0, f"num_{self.resource.lower()}s": self.per_node}


class Host(NamedTuple):
    actor: Any
    address: str
    name: str
    gpus: list[str]
    cores: int


def connect(alone: dict[str, float], fit: Callable[[list[dict[str, float]]], Shape]) -> Shape:
    """Join the cluster at RAY_ADDRESS, or start one on this machine, which `alone` offers so much.

    `fit` shapes the job to what the nodes offer. If it refuses, nothing is started.
    """
    if address := os.environ.get("RAY_ADDRESS"):
        join(address)
        return fit(capacity())
    start_local(shape := fit([alone]))
    return shape


def start_local(shape: Shape) -> None:
    os.environ |= {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this binds every port to loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Without one, Ray writes its own to the home folder.
        "RAY_enable_worker_prestart": "0",
        "RAY_worker_niceness": "0",
        "RAY_memory_monitor_refresh_ms": "0",
    }
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # It was read on import.
    earlier = psutil.Process().children(recursive=True)
    # Ray's processes inherit the mask, so a signal to all of them leaves the ranks time to save.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP])
    try:
        # Even with no dashboard or statistics, the API server asks for cloud metadata. So does TPU detection.
        with patch.object(ray._private.node.Node, "start_api_server", lambda self, **_: None):
            ray.init("local", resources={"TPU": 0}, object_store_memory=80 << 20, **shape.per_actor, **_QUIET)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # Ray's agents would outlive a killed launcher by a minute. The pipe closes however we end.
    pids = [str(child.pid) for child in psutil.Process().children(recursive=True) if child not in earlier]
    guard = ["/bin/sh", "-c", 'read _; kill -9 "$@" 2>/dev/null', "guard", *pids]
    subprocess.Popen(guard, stdin=os.pipe()[0], start_new_session=True)


def join(address: str) -> None:
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray would keep trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
        ray.init(address, **_QUIET)
    except Exception as error:
        raise UserError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address}: {brief(error)}. On one of its nodes, "
            "give the host:port that `ray start --head` printed. Unset it to run on this machine alone."
        ) from None


def capacity() -> list[dict[str, float]]:
    return [entry["Resources"] for entry in ray.nodes() if entry["Alive"]]


def choose_shape(nodes: int, per_node: int | None, device: str, offered: Sequence[dict[str, float]]) -> Shape:
    """Fill in what the user left open, and refuse what these nodes cannot hold."""
    on_gpus = device == "cuda" or (device == "auto" and any(entry.get("GPU") for entry in offered))
    resource = "GPU" if on_gpus else "CPU"
    counts = sorted((int(entry.get(resource, 0)) for entry in offered), reverse=True)
    smallest = counts[nodes - 1] if nodes <= len(counts) else 0
    per_node = per_node or (on_gpus and smallest) or 1
    if smallest < per_node:
        raise UserError(
            f"trainer.nnodes={nodes} and trainer.n_gpus_per_node={per_node} ask for more than there is: "
            f"{len(counts)} node(s), with {', '.join(map(str, counts))} {resource}s. Lower them or add nodes."
        )
    return Shape(nodes, per_node, resource)


def fewest_nodes(ranks: int, device: str, offered: Sequence[dict[str, float]]) -> Shape:
    """So many ranks, in equal shares on as few nodes as can hold them."""
    for nodes in range(1, ranks + 1):
        with suppress(UserError):
            if ranks % nodes == 0:
                return choose_shape(nodes, ranks // nodes, device, offered)
    counts = ", ".join(f"{entry.get('GPU', 0):g} GPUs and {entry.get('CPU', 0):g} CPUs" for entry in offered)
    raise UserError(
        f"{ranks} ranks do not fit evenly on the node(s), which have {counts}. "
        "Lower the parallel sizes, or set RAY_ADDRESS to a larger cluster."
    )


@contextmanager
def reserve(shape: Shape, seconds: float, stopped: Callable[[], None]) -> Iterator[list[Host]]:
    """A host for each node, once there is room for all. `stopped` ends the wait by raising."""
    ray.cloudpickle.register_pickle_by_value(node)
    group = ray.util.placement_group([{shape.resource: shape.per_node}] * shape.nodes, "STRICT_SPREAD")
    try:
        ready, deadline = group.ready(), time.monotonic() + seconds
        while not ray.wait([ready], timeout=0.2)[0]:
            stopped()
            if time.monotonic() > deadline:
                raise UserError(
                    f"After {seconds:g} s, Ray has no room for {shape.per_node} {shape.resource}s on each of "
                    f"{shape.nodes} node(s). It has {len(capacity())} live node(s), with "
                    f"{ray.available_resources().get(shape.resource, 0):g} {shape.resource}s free in all. "
                    "Free or add some, and give the command again."
                )
        kind, folder = ray.remote(**shape.per_actor)(node.Node), str(Path.cwd())
        bundles = [PlacementGroupSchedulingStrategy(group, index) for index in range(shape.nodes)]
        actors: list[Any] = [kind.options(scheduling_strategy=bundle).remote(folder) for bundle in bundles]
        facts = ray.get([actor.describe.remote() for actor in actors], timeout=START_SECONDS)
        yield [Host(actor, *fact) for actor, fact in zip(actors, facts, strict=True)]
    finally:
        ray.util.remove_placement_group(group)  # This also ends the actors, and with them the ranks.


def assign(hosts: list[Host], per_node: int, here: str) -> list[tuple[Host, list[dict[str, str]]]]:
    """Each host with its ranks' variables. Bundles come in any order, and so do the GPUs of one."""
    plan = []
    for number, host in enumerate(sorted(hosts, key=lambda host: (host.address != here, host.address))):
        shared = {
            "WORLD_SIZE": str(len(hosts) * per_node),
            "LOCAL_WORLD_SIZE": str(per_node),
            "CUDA_VISIBLE_DEVICES": ",".join(sorted(host.gpus, key=lambda gpu: (len(gpu), gpu))),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, host.cores // per_node))),
        }
        own = [
            {"RANK": str(number * per_node + local), "LOCAL_RANK": str(local)} for local in range(per_node)
        ]
        plan.append((host, [shared | variables for variables in own]))
    return plan
