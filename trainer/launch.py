"""Decides where the ranks run: in this process, under torchrun, or through Ray."""

import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from sharding.errors import UserError
from sharding.launch import require_ray
from sharding.signals import StopSignal
from trainer.config import Config, Settings
from trainer.config.checks import check_layout
from trainer.config.compose import flatten

_RANK = "from trainer.main import rank_main; sys.exit(rank_main())"


@dataclass(frozen=True)
class ReportingSettings(Settings):
    """Settings whose caller must learn the run's directory, which the ranks choose in other processes."""

    result_file: Path

    def report_directory(self, directory: Path) -> None:
        """Every rank calls this, because under torchrun each has a caller of its own."""
        self.result_file.write_bytes(bytes(directory))

    def read_directory(self) -> Path | None:
        """None after a dry run."""
        return Path(os.fsdecode(self.result_file.read_bytes())) if self.result_file.exists() else None


def needs_launcher(config: Config) -> bool:
    """False if this process is itself a rank."""
    trainer = config.trainer
    if trainer.dry_run:
        return False
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        size = int(os.environ["WORLD_SIZE"])
        local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if trainer.n_gpus_per_node not in (None, local) or trainer.nnodes not in (1, size / local):
            raise UserError(
                f"torchrun started {size} rank(s), {local} on this node. That contradicts "
                f"trainer.n_gpus_per_node={trainer.n_gpus_per_node} with trainer.nnodes={trainer.nnodes}. "
                "Make them agree, or remove both keys."
            )
    else:
        size = (trainer.n_gpus_per_node or _gpus(config) or 1) * trainer.nnodes
        if size > 1:
            return True
    check_layout(config, size)
    return False


def launch(settings: Settings) -> int:
    """Train on several ranks, and return the exit status."""
    config, trainer = settings.config, settings.config.trainer
    if trainer.nnodes > 1 and not os.environ.get("RAY_ADDRESS"):
        raise UserError(
            f"trainer.nnodes={trainer.nnodes} needs a cluster. Set RAY_ADDRESS to its head, or use torchrun."
        )
    if trainer.n_gpus_per_node:
        check_layout(config, trainer.n_gpus_per_node * trainer.nnodes)
    require_ray()
    from sharding.launch import cluster
    from sharding.launch.job import Job

    def fit(offered: list[dict[str, float]]) -> cluster.Shape:
        shape = cluster.choose_shape(trainer.nnodes, trainer.n_gpus_per_node, trainer.device, offered)
        check_layout(config, shape.nodes * shape.per_node)
        return shape

    shape = cluster.connect({"GPU": _gpus(config), "CPU": trainer.n_gpus_per_node or 1.0}, fit)
    if trainer.device == "auto" and shape.resource == "CPU":
        print(f"No GPU was found, so the {shape.nodes * shape.per_node} ranks run on CPUs.", file=sys.stderr)
    limits = trainer.max_restarts, trainer.heartbeat_timeout, trainer.stall_timeout
    with StopSignal() as stop:
        return Job(_RANK, pickle.dumps(settings), _local_paths(config), shape, *limits).run(stop)


def _gpus(config: Config) -> int:
    return 0 if config.trainer.device == "cpu" else torch.cuda.device_count()


def _local_paths(config: Config) -> dict[str, str]:
    """What the config names on this machine. The rest is a hub name, or for the ranks to refuse."""
    named = {
        entry.removeprefix("file://"): key
        for key, value in flatten(config.model_dump(mode="json"))
        if value and key.endswith(("_files", ".path", "_path"))
        for entry in (value if isinstance(value, list) else [value])
        if isinstance(entry, str)
    }
    return {path: key for path, key in named.items() if os.path.exists(os.path.expanduser(path))}  # noqa: PTH110, PTH111
