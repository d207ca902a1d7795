"""The models of a run, loaded side by side as the memory plan places them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from rollout import Engine, EngineConfig, Replica
from rollout.model import ModelSource
from sharding.errors import UserError
from sharding.fsdp import local_bytes
from sharding.hardware import DTYPES
from sharding.manager import ShardingManager
from sharding.world import World
from trainer.config.checks import check_layout
from trainer.config.schema import Config, OptimConfig
from trainer.inputs import Inputs
from trainer.learner.blueprint import select_frozen_weights
from trainer.learner.frozen import compute_weights_fingerprint
from trainer.learner.groups import create_model_groups
from trainer.learner.heads import PolicyReadout, Readout, ValueReadout
from trainer.learner.network import Learner, Network, Placement, WithoutAdapters
from trainer.learner.optimizer import Optimizer
from trainer.learner.routing import Routing
from trainer.memory_plan import Machine, MemoryPlan

if TYPE_CHECKING:
    from trainer.remote import RemoteEngine


class Models:
    def __init__(self, inputs: Inputs, world: World) -> None:
        config, sources = inputs.config, inputs.sources
        self._config, self._world = config, world
        self._schedule_steps = config.trainer.total_training_steps or inputs.total_steps
        check_layout(config, world.size)
        machine = Machine.at_hand(config, world.size, world.device)
        machine = replace(machine, capacity=min(world.gather(machine.capacity)))
        plan = MemoryPlan(config, sources, machine)
        plan.require_room()
        # Before any weights load: ranks finish loading at different times, and NCCL's buffers need room.
        replica = _create_process_groups(config, plan, world)
        self.dtype = machine.dtype
        source, blueprints, seed = sources.actor, sources.blueprints, config.trainer.seed
        self.frozen_fingerprints: dict[str, str] = {}  # By role, for each model that has frozen weights.

        def parts(
            role: str, read: Callable[..., Readout], frozen_dtype: torch.dtype = self.dtype
        ) -> tuple[Readout, dict[str, torch.Tensor], World, Placement]:
            blueprint = blueprints[role]
            model = blueprint.skeleton(frozen_dtype)
            readout = read(model, blueprint.source.family, media=blueprint.source.media)
            weights = blueprint.weights(model, seed)
            if frozen_weights := select_frozen_weights(model, weights):
                self.frozen_fingerprints[role] = compute_weights_fingerprint(frozen_weights, world)
            return readout, weights, world, plan.models[role].placement

        policy = partial(PolicyReadout, temperature=config.rollout.temperature)
        acting = partial(policy, with_entropy=config.actor.entropy_coeff != 0)
        self.actor = Learner(*parts("actor", acting), self._optimizer(config.actor.optim))
        self.routing = None
        if source.family.router:
            replays = config.actor.router_replay.mode != "disabled"
            self.routing = self.actor.readout.routing = Routing(
                source.family.routers(self.actor.model), replays
            )
        self.reference: Network | WithoutAdapters | None = None
        if "reference" in blueprints:
            stored = DTYPES.get(config.actor_rollout_ref.ref.fsdp_config.model_dtype, self.dtype)
            self.reference = Network(*parts("reference", policy, stored))
        elif config.has_reference:
            self.reference = WithoutAdapters(self.actor)
        self.critic: Learner | None = None
        if "critic" in blueprints:
            self.critic = Learner(*parts("critic", ValueReadout), self._optimizer(config.critic.optim))
        if source.media and all(
            b.frozen_encoders for b in blueprints.values() if b.learns and b.source is source
        ):
            source.media.frozen = True
        if sources.reward_model:
            sources.reward_model.load(world, self.dtype)
            reward_weights = _copy_weights_from_files(sources.reward_model.model)
            self.frozen_fingerprints["reward model"] = compute_weights_fingerprint(reward_weights, world)

        self.engine: Engine | RemoteEngine
        self.manager: ShardingManager | RemoteEngine
        if config.rollout.server_url:
            from trainer import remote  # It needs an extra.

            self.engine = self.manager = remote.RemoteEngine(config, self.actor, world, inputs.thread)
        else:
            reserved_bytes = 0 if config.trainer.val_only else plan.moments_to_come
            self.engine = self._engine(source, replica, reserved_bytes)
            self.manager = ShardingManager(self.engine, self.actor)

    def close(self) -> None:
        if isinstance(self.engine, Engine):
            self.engine.runner.graphs = None  # NCCL cannot shut down while one holds a collective.
        else:
            self.engine.close()

    def layout(self) -> dict[str, Any]:
        """What really runs. All ranks must ask together."""
        rollout, placement = self._config.rollout, self.actor.placement
        engine_bytes = self.engine.runner.weights.nbytes if isinstance(self.engine, Engine) else 0
        held = self._world.gather((local_bytes(self.actor.model), engine_bytes))
        return {
            "world_size": self._world.size,
            "fsdp": placement.fsdp,
            "ulysses": placement.ulysses,
            "tensor": rollout.tensor_model_parallel_size,
            "pipeline": rollout.pipeline_model_parallel_size,
            "actor_bytes": [actor for actor, _ in held],
            "engine_bytes": [engine for _, engine in held],
        }

    def _optimizer(self, optim: OptimConfig) -> Callable[..., Optimizer]:
        return partial(Optimizer, config=optim, total_steps=self._schedule_steps, dtype=self.dtype)

    def _engine(self, source: ModelSource, replica: Replica, reserved_bytes: int) -> Engine:
        rollout, longest = self._config.rollout, self._config.sequence_limit
        sizes = EngineConfig(
            max_model_len=longest,
            max_num_seqs=rollout.max_num_seqs,
            max_num_batched_tokens=rollout.max_num_batched_tokens,
            gpu_memory_utilization=rollout.gpu_memory_utilization,
            reserved_bytes=reserved_bytes,
            lazy_release=True,
            graphs=not rollout.enforce_eager,
            compile=False if rollout.enforce_eager else None,
        )
        engine = Engine(source, sizes, dtype=self.dtype, device=self._world.device, replica=replica)
        engine.sleep(level=2)
        if (held := min(self._world.gather(engine.cache_tokens))) < longest:
            raise UserError(
                f"The KV cache holds {held:,} tokens, but one sequence can reach {longest:,}. Raise "
                f"rollout.gpu_memory_utilization (now {rollout.gpu_memory_utilization}), or lower "
                "data.max_prompt_length or data.max_response_length."
            )
        return engine


def _copy_weights_from_files(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Give `model` its own memory, so that overwriting its mapped files cannot change it during the run."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    return dict(model.named_parameters())


def _create_process_groups(config: Config, plan: MemoryPlan, world: World) -> Replica:
    """Create and connect the groups of every model in `plan`, and return those of the engine."""
    for model in plan.models.values():
        placement = model.placement
        groups = create_model_groups(world, fsdp_size=placement.fsdp, ulysses_size=placement.ulysses)
        groups.ulysses.connect_peers(world.device)
    rollout = config.rollout
    if rollout.server_url:
        return Replica()
    return Replica.of(world, rollout.tensor_model_parallel_size, rollout.pipeline_model_parallel_size)
