"""The disk space that a run's checkpoints and export need, calculated before any weights are read."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

from sharding.errors import UserError
from trainer.config.schema import ActorConfig, Config, CriticConfig, OptimConfig
from trainer.learner import optimizer
from trainer.learner.blueprint import Blueprint
from trainer.outputs import saves

_TENSOR_OVERHEAD_BYTES = 2048  # torch stores each tensor as a zip archive, with an entry in its index.
_PROBE_SHAPE = (64, 64)


def require_disk_space(
    config: Config, blueprints: Mapping[str, Blueprint], directory: Path, start_step: int, total_steps: int
) -> None:
    """Reject a run whose checkpoints and export do not fit on the file system of `directory`."""
    usage = shutil.disk_usage(directory)
    if usage.total == 0:  # Some FUSE file systems report no sizes.
        return
    export_bytes = estimate_export_bytes(blueprints["actor"])
    required_bytes = export_bytes
    max_checkpoint_count = 0
    for role, node in saves.learners(config).items():
        checkpoint_bytes = estimate_checkpoint_bytes(blueprints[role], node)
        if "hf_model" in node.checkpoint.save_contents:
            checkpoint_bytes += export_bytes
        checkpoint_count = _count_new_checkpoints(config, role, directory, start_step, total_steps)
        required_bytes += checkpoint_count * checkpoint_bytes
        max_checkpoint_count = max(max_checkpoint_count, checkpoint_count)
    if usage.free >= required_bytes:
        return
    advice = "Free some space, or set trainer.default_local_dir to a larger disk."
    if max_checkpoint_count > 1:
        advice += (
            " To keep fewer checkpoints, raise trainer.save_freq, or set trainer.max_actor_ckpt_to_keep and "
            "trainer.max_critic_ckpt_to_keep."
        )
    raise UserError(
        f"The run needs {required_bytes:,} bytes ({required_bytes / 2**30:.1f} GiB) of disk space for "
        f"{max_checkpoint_count} checkpoint(s) and the export, but {directory} has {usage.free:,} bytes "
        f"free. {advice}"
    )


def estimate_checkpoint_bytes(blueprint: Blueprint, node: ActorConfig | CriticConfig) -> int:
    parameters = [p for p in blueprint.skeleton(torch.float32).parameters() if p.requires_grad]
    weight_bytes = sum(parameter.nbytes for parameter in parameters)
    state = _probe_optimizer_state(node.optim) if "optimizer" in node.checkpoint.save_contents else []
    state_ratio = sum(tensor.nbytes for tensor in state) / torch.empty(_PROBE_SHAPE).nbytes
    copy_count = 2 if blueprint.lora else 1  # The adapter is also stored in PEFT's format.
    overhead_bytes = len(parameters) * (1 + len(state)) * _TENSOR_OVERHEAD_BYTES
    return int(weight_bytes * (copy_count + state_ratio)) + overhead_bytes


def estimate_export_bytes(blueprint: Blueprint) -> int:
    source = blueprint.source
    parameter_count = sum(p.numel() for p in blueprint.skeleton(torch.float32).parameters())
    backend = getattr(source.tokenizer, "backend_tokenizer", None)
    tokenizer_bytes = len(backend.to_str(pretty=True).encode()) if backend else 0
    return parameter_count * source.stored_dtype.itemsize + tokenizer_bytes


def _probe_optimizer_state(config: OptimConfig) -> list[torch.Tensor]:
    """The state that the optimizer keeps for a parameter of `_PROBE_SHAPE`."""
    parameter = torch.zeros(_PROBE_SHAPE, requires_grad=True)
    parameter.grad = torch.ones_like(parameter)
    try:
        probe = optimizer.build(config, [parameter])
        probe.step()
    except Exception:  # A third-party optimizer may step only on a GPU. The estimate is then a lower bound.
        return []
    return [value for value in probe.state[parameter].values() if torch.is_tensor(value)]


def _count_new_checkpoints(
    config: Config, role: str, directory: Path, start_step: int, total_steps: int
) -> int:
    """The most checkpoints of `role` that the directory holds at once, beyond those that it holds now."""
    if start_step >= total_steps:
        return 0
    frequency = config.trainer.save_freq
    if frequency <= 0:
        return 1
    scheduled_count = (total_steps - 1) // frequency - start_step // frequency + 1
    limit = getattr(config.trainer, f"max_{role}_ckpt_to_keep")
    if limit is None:
        return scheduled_count
    existing_count = sum((path / role).is_dir() for path in saves.listed(directory))
    # An old checkpoint is pruned only once the new one is complete.
    return min(scheduled_count, max(1, limit + 1 - existing_count))
