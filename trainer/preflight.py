"""Runs the optimizers and the objective on made-up tensors, to find their errors before any weights load."""

import traceback
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from algorithms.losses import LossInputs
from sharding.errors import UserError, brief
from sharding.fsdp import create_local_group
from sharding.hardware import pick_device
from sharding.world import join_world
from trainer.batch import Batch
from trainer.config.schema import Config, OptimConfig
from trainer.learner import optimizer
from trainer.learner.blueprint import Blueprint
from trainer.objective import Objective, Readings
from trainer.records import Episode, Grade, Group, Trajectory

_PARAMETER_SIZE = 4  # Along each dimension.
_MAX_SAMPLE_COUNT = 64


def check_optimizer(key: str, config: OptimConfig, blueprint: Blueprint) -> None:
    """Update a sharded parameter for each number of dimensions that `blueprint` trains.

    `key` is the dotted name of `config`. Raises UserError if the optimizer fails.
    """
    if (config.optimizer_impl, config.optimizer) == ("torch.optim", "AdamW"):
        return
    model = blueprint.skeleton(torch.float32)
    dimension_counts = {parameter.ndim for parameter in model.parameters() if parameter.requires_grad}
    with ExitStack() as stack:
        if not dist.is_initialized():  # A dry run.
            stack.enter_context(join_world("cpu"))
        mesh = DeviceMesh.from_group(create_local_group(), "cpu")
        parameters = [_make_sharded_parameter(count, mesh) for count in sorted(dimension_counts)]
        trial_optimizer = optimizer.build(config, parameters)
        if not config.optimizer_impl.startswith("torch.") and torch.cuda.is_available():
            return  # Another library's optimizer may have kernels only for a GPU.
        try:
            trial_optimizer.step()
        except Exception as error:  # Optimizers share no error class.
            raise UserError(
                f"{key}.optimizer={config.optimizer} cannot update sharded parameters: {brief(error)}. "
                "Choose an elementwise optimizer, such as AdamW or SGD."
            ) from None


def _make_sharded_parameter(dimension_count: int, mesh: DeviceMesh) -> nn.Parameter:
    values = DTensor.from_local(torch.ones([_PARAMETER_SIZE] * dimension_count), mesh, [Shard(0)])
    parameter = nn.Parameter(values)
    parameter.grad = torch.ones_like(values)
    return parameter


def check_objective(config: Config) -> None:
    """Compute advantages, a loss and its gradient for a made-up batch. Raises UserError if that fails.

    Only a dry run calls it, because the trial would change the state of a plugin that keeps any.
    """
    try:
        _run_objective(config)
    except UserError:
        raise
    except Exception as error:  # A plugin raises what it likes.
        plugins = {
            "algorithm.adv_estimator": config.algorithm.adv_estimator,
            "algorithm.kl_penalty": config.algorithm.kl_penalty,
            "actor.policy_loss.loss_mode": config.actor.policy_loss.loss_mode,
            "actor.kl_loss_type": config.actor.kl_loss_type,
        }
        settings = ", ".join(f"{key}={name}" for key, name in plugins.items() if ":" in name)
        raise UserError(
            f"The objective fails on a trial batch, with {settings}:\n"
            f"{''.join(traceback.format_exception(error, limit=-2))}Correct that function."
        ) from None


def _run_objective(config: Config) -> None:
    objective = Objective(config)
    batch = Batch.of([_make_group(config, index) for index in range(2)])
    log_probs = batch.rollout_log_probs
    readings = Readings(
        log_probs=log_probs,
        ref_log_probs=log_probs - 0.1 if config.has_reference else None,
        values=torch.zeros_like(log_probs) if config.has_critic else None,
    )
    targets, _ = objective.targets(batch, readings)

    device = pick_device(config.trainer.device) if torch.cuda.is_available() else torch.device("cpu")
    log_probs = log_probs.to(device)
    inputs = LossInputs(
        log_probs=(log_probs + 0.1).requires_grad_(),
        old_log_probs=log_probs,
        advantages=targets.advantages.to(device),
        response=batch.response.to(device),
        settings=objective.settings,
        selected=torch.zeros_like(log_probs, dtype=torch.bool) if objective.loss.select else None,
    )
    totals = objective.totals(batch, targets.counted)
    terms = objective.policy_terms(inputs, targets.weights.to(device), log_probs - 0.1, None, totals)
    terms.total.backward()


def _make_group(config: Config, index: int) -> Group:
    """A group whose responses differ in reward and length."""
    episodes = []
    sample_count = min(config.rollout.n, _MAX_SAMPLE_COUNT)
    for sample_index in range(sample_count + 1):  # The last is ReMax's greedy response.
        length = 2 + sample_index % 3
        reward = float((index + sample_index) % 2)
        trajectory = Trajectory(
            prompt_ids=[0],
            response_ids=[0] * length,
            response_mask=[1] * length,
            log_probs=[-1.0] * length,
            entropies=[1.0] * length,
            weight_version=0,
        )
        grade = Grade(reward, extras=dict.fromkeys(config.algorithm.gdpo_reward_keys, reward))
        episodes.append(Episode([trajectory], text="", finish_reason="stop", grade=grade))
    return Group(index, prompt=None, episodes=episodes[:-1], greedy=episodes[-1])  # type: ignore[arg-type]
