"""What a run needs of each device, from configs alone, and the sizes and offloads that follow."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from rollout import compiler, engine_parameters, kv_bytes_per_token
from sharding.errors import UserError
from sharding.hardware import DTYPES, memory_bytes, pick_device, pick_dtype, round_down
from sharding.tuning import TUNING, DeviceTuning, get_tuning
from trainer.config.checks import check_layout
from trainer.config.schema import Config, Sharding, UpdateConfig
from trainer.learner.blueprint import Blueprint
from trainer.learner.heads import LOGITS_AT_ONCE, keeps_logits
from trainer.learner.network import Placement
from trainer.learner.packing import PackLimit
from trainer.sources import Sources

_GIB = 2**30
# A GPU's pack is halved if it does not fit, but one that is too small would stay so.
_FEWEST_TOKENS = {"cpu": 1, "cuda": 2048}
_RUNTIME_BYTES = {"cpu": 550 << 20, "cuda": 2 << 30}  # Libraries, or CUDA's context and buffers.
_SLACK = {
    "cpu": 1.25,
    "cuda": 1.1,
}  # Lost between the allocator's blocks, as a factor on what comes and goes.
_ROOMY_SHARE = 0.5  # While all the models fit in this much of a GPU, none is offloaded.


@dataclass(frozen=True)
class Machine:
    kind: str  # "cpu" or "cuda"
    dtype: torch.dtype
    ranks: int
    capacity: int  # Bytes for each rank.
    tuning: DeviceTuning
    compiles: bool = True

    @classmethod
    def at_hand(cls, config: Config, ranks: int, device: torch.device) -> Self:
        given = config.trainer.device_memory_gb
        capacity = int(given * _GIB) if given else memory_bytes(device)[0] + _RUNTIME_BYTES[device.type]
        dtype = pick_dtype(config.rollout.dtype, device)
        return cls(device.type, dtype, ranks, capacity, get_tuning(device, dtype), compiler.works_on(device))


class ModelPlan:
    """One model's bytes on a rank. `node` is its part of the config. `update` is None for the reference."""

    def __init__(
        self,
        blueprint: Blueprint,
        machine: Machine,
        sharding: Sharding,
        node: Any,
        update: UpdateConfig | None,
    ) -> None:
        self.machine, self.sharding, self.update = machine, sharding, update
        source, self.has_lora = blueprint.source, bool(blueprint.lora)
        degree = sharding.fsdp_size if 0 < sharding.fsdp_size < machine.ranks else machine.ranks
        compiled = node.use_torch_compile and machine.compiles and compiler.pays(source.config)
        ulysses = node.ulysses_sequence_parallel_size
        self.placement = Placement(machine.dtype, fsdp=degree, ulysses=ulysses, compiled=compiled)
        model, shape, size = blueprint.skeleton(machine.dtype), source.shape, machine.dtype.itemsize
        layers = source.family.layers(model)

        def split(trained: bool) -> tuple[int, int, int]:
            """All such parameters, those of the largest layer, and those that stay gathered throughout."""
            whole, *each = (
                sum(p.numel() for p in module.parameters() if p.requires_grad == trained)
                for module in (model, *layers)
            )
            return whole, max(each), whole - sum(each)

        (trained, layer, outer), (frozen, frozen_layer, frozen_outer) = split(True), split(False)
        self.trained = 4 * trained // degree
        self.weights, self.moments = self.trained + size * frozen // degree, 2 * self.trained
        self._fixed = size * (trained if degree == 1 else outer + frozen_outer + 2 * (layer + frozen_layer))
        self._fixed += 2 * size * LOGITS_AT_ONCE[machine.kind]
        # The shard's gradient, and one group's whole gradient on its way there.
        self._fixed += self.trained + (size + 4) * max(outer, layer)
        # These three are for each token.
        hidden, mlp = shape.hidden, shape.mlp
        self._layer_bytes = size * (8 * hidden + 4 * mlp) + 8 * hidden
        has_logits = keeps_logits(shape) and not blueprint.value_head
        kept = size * (7 * hidden + 3 * mlp) if compiled else self._layer_bytes
        self._stored_bytes = len(layers) * kept + size * shape.vocab * has_logits
        self._recomputed_bytes = len(layers) * size * hidden + 2 * self._layer_bytes

    @property
    def parked_weights(self) -> int:
        return self.weights * self.placement.param_offload

    @property
    def parked(self) -> int:
        return self.parked_weights + self.moments * self.placement.optimizer_offload

    def choose_offload(self, crowded: bool) -> None:
        sharding, placement = self.sharding, self.placement
        for name in ("param_offload", "optimizer_offload"):
            given = getattr(sharding, name)
            # The engine has a copy of the base, and nothing has to be written back.
            wanted = crowded or (name == "param_offload" and self.has_lora and self.machine.kind == "cuda")
            setattr(placement, name, sharding.offload_policy or (wanted if given is None else given))

    def choose_sizes(self, config: Config, room: float, recompute: bool | None) -> int:
        """`room` is the memory beside the models at rest. Returns the tokens to give a rank at a time."""
        room = (room - self.parked_weights) / _SLACK[self.machine.kind] - self._fixed
        stored, recomputed = (
            round_down(0.9 * room / b) for b in (self._stored_bytes, self._recomputed_bytes)
        )
        self.placement.recompute_above = {None: stored, True: 0, False: math.inf}[recompute]
        # A pack that is mostly prompt would spend its time on repeating that prompt.
        wanted = max(
            self.machine.tuning.micro_batch_tokens, 2 * config.prompt_limit // self.placement.ulysses
        )
        # Recomputing costs a third more, but packs of under a quarter of `wanted` cost more still.
        recomputes = recompute or not self.update or (recompute is None and stored < wanted / 4)
        return max(_FEWEST_TOKENS[self.machine.kind], min(wanted, recomputed if recomputes else stored))

    def limit(self, per_rank: int | None, overall: int | None, tokens: int, dynamic: bool) -> PackLimit:
        ulysses = self.placement.ulysses
        if not dynamic and (
            responses := per_rank or (overall and max(1, overall * ulysses // self.machine.ranks))
        ):
            return PackLimit(responses=responses)
        return PackLimit(tokens=tokens * ulysses)

    def largest_pack(self, config: Config) -> int:
        """Tokens on a rank, if every prompt and response is as long as it may be."""
        placement, n, prompt = self.placement, config.rollout.n, config.prompt_limit
        limit = placement.train_limit if self.update else placement.read_limit
        prompts = self.update.ppo_mini_batch_size if self.update else config.data.train_batch_size
        responses = min(math.ceil(prompts * n * placement.ulysses / self.machine.ranks), limit.responses)
        tokens = math.ceil(responses / n) * prompt + responses * (config.sequence_limit - prompt)
        return math.ceil(max(min(tokens, limit.tokens), config.sequence_limit) / placement.ulysses)

    def working_bytes(self, config: Config) -> int:
        tokens = self.largest_pack(config)
        stores = tokens <= self.placement.recompute_above
        each = (
            (self._stored_bytes if stores else self._recomputed_bytes) if self.update else self._layer_bytes
        )
        return int((self._fixed + tokens * each) * _SLACK[self.machine.kind])


class MemoryPlan:
    def __init__(self, config: Config, sources: Sources, machine: Machine) -> None:
        self._config, self._source, self.machine = config, sources.actor, machine
        actor, ref, critic = config.actor, config.actor_rollout_ref.ref, config.critic
        nodes: dict[str, tuple[Any, ...]] = {
            "actor": (actor.fsdp_config, actor, actor),
            "reference": (ref.fsdp_config, ref, None),
            "critic": (critic.fsdp, critic, critic),
        }
        self.models = {
            name: ModelPlan(own, machine, *nodes[name]) for name, own in sources.blueprints.items()
        }
        self._judge = (
            sources.reward_model.parameters() * machine.dtype.itemsize if sources.reward_model else 0
        )
        self._degrees = config.rollout.tensor_model_parallel_size, config.rollout.pipeline_model_parallel_size
        self._engine = engine_parameters(sources.actor, *self._degrees) * machine.dtype.itemsize
        self._engine *= not config.rollout.server_url
        state = sum(model.weights + model.moments for model in self.models.values())
        for model in self.models.values():
            model.choose_offload(
                machine.kind == "cuda"
                and state + max(self._engine, self._judge) > _ROOMY_SHARE * machine.capacity
            )
        self.parked = sum(model.parked for model in self.models.values())
        # A CPU's offloaded shards are still in its memory.
        self.at_rest = _RUNTIME_BYTES[machine.kind] + state - self.parked * (machine.kind == "cuda")
        self._choose_sizes()

    def _choose_sizes(self) -> None:
        config, room = self._config, self.machine.capacity - self.at_rest
        for name, model in self.models.items():
            node = config.critic.model if name == "critic" else config.model
            planned, placement = (
                model.choose_sizes(config, room, node.enable_gradient_checkpointing),
                model.placement,
            )
            placement.reduce_dtype = DTYPES.get(
                config.actor.fsdp_config.mixed_precision.reduce_dtype, torch.float32
            )
            placement.bucket_bytes = config.rollout.update_weights_bucket_megabytes << 20
            if update := model.update:
                sizes = update.ppo_micro_batch_size_per_gpu, update.ppo_micro_batch_size
                tokens = update.ppo_max_token_len_per_gpu or planned
                placement.train_limit = model.limit(*sizes, tokens, update.use_dynamic_bsz)
            if name == "critic":
                sizes = config.critic.forward_micro_batch_size_per_gpu, config.critic.forward_micro_batch_size
                tokens = config.critic.forward_max_token_len_per_gpu or planned
                placement.read_limit = model.limit(*sizes, tokens, config.critic.use_dynamic_bsz)
            else:
                reads = config.rollout if name == "actor" else config.actor_rollout_ref.ref
                sizes = reads.log_prob_micro_batch_size_per_gpu, reads.log_prob_micro_batch_size
                tokens = reads.log_prob_max_token_len_per_gpu or planned
                placement.read_limit = model.limit(*sizes, tokens, reads.log_prob_use_dynamic_bsz)

    @property
    def moments_to_come(self) -> int:
        """What the first updates will add to a device at rest."""
        cpu = self.machine.kind == "cpu"
        return sum(m.moments for m in self.models.values() if cpu or not m.placement.optimizer_offload)

    def phases(self) -> dict[str, int]:
        """The peak of each phase."""
        config, on_gpu, actor = self._config, self.machine.kind == "cuda", self.models["actor"]
        working = {
            name: max(
                model.parked_weights * on_gpu + model.working_bytes(config),
                model.parked * on_gpu + model.trained,
            )
            for name, model in self.models.items()
        }
        buckets = min(2 * actor.placement.bucket_bytes, self._engine) * (actor.placement.fsdp > 1)
        sent = actor.weights if actor.placement.fsdp > 1 else actor.trained  # Frozen ones go one by one.
        sync = self._engine + buckets + sent * (on_gpu and actor.placement.param_offload)
        # A CPU keeps a second, packed copy of the engine's weights in the heap that training has grown.
        heap = 0 if on_gpu else max(self._engine, *working.values())
        cache = min(
            self._cache_wanted(),
            max(0, int(0.9 * self.machine.capacity) - self.at_rest - self._engine - heap),
        )
        phases = {"weight sync": heap + sync, "rollout": heap + self._engine + cache} | working
        if self._judge:
            phases["reward model"] = heap + int(self._judge * _SLACK[self.machine.kind])
        return {name: self.at_rest + size for name, size in phases.items()}

    def _cache_wanted(self) -> int:
        config, rollout = self._config, self._config.rollout
        replicas = self.machine.ranks // config.replica_size
        prompts = math.ceil(config.round_size / replicas)
        samples = min(prompts * rollout.n, rollout.max_num_seqs)
        tokens = math.ceil(samples / rollout.n) * config.prompt_limit + samples * rollout.response_length
        wanted = tokens * kv_bytes_per_token(self._source, self.machine.dtype, *self._degrees)
        share = rollout.gpu_memory_utilization or 1
        return (
            0
            if rollout.server_url
            else min(wanted, max(0, int(share * self.machine.capacity) - self._engine))
        )

    def require_room(self) -> None:
        """Refuse only what is certain to fail: the activations can still shrink."""
        busiest = max(m.parked * (self.machine.kind == "cuda") + m.trained for m in self.models.values())
        if self._judge and self.at_rest + self._judge > self.machine.capacity:
            raise UserError(f"{self.describe()}\nThe reward model must fit on one rank. Use a smaller one.")
        if self.at_rest + busiest > self.machine.capacity and not self._config.trainer.val_only:
            raise UserError(
                f"{self.describe()}\nWeights, gradients and optimizer state alone do not fit. Use more ranks "
                "(trainer.n_gpus_per_node, trainer.nnodes), a larger fsdp_size or a smaller model."
            )

    def describe(self) -> str:
        machine = self.machine
        lines = [
            f"Calculated memory on each of {machine.ranks} {machine.kind} rank(s) of "
            f"{machine.capacity / _GIB:.0f} GiB, computing in {str(machine.dtype).removeprefix('torch.')}:"
        ]
        for name, size in self.phases().items():
            line = f"  {name:<12}{size / _GIB:7.1f} GiB"
            if model := self.models.get(name):
                placement, tokens = model.placement, model.largest_pack(self._config)
                line += (
                    f"  fsdp {placement.fsdp}, ulysses {placement.ulysses}, up to {tokens:,} tokens a rank"
                )
                line += ", recomputed" * (bool(model.update) and tokens > placement.recompute_above)
                line += f", {model.parked / _GIB:.1f} GiB offloaded" * bool(model.parked)
            lines.append(line + "  (does not fit)" * (size > machine.capacity))
        return "\n".join([*lines, f"  {'peak':<12}{max(self.phases().values()) / _GIB:7.1f} GiB"])


def describe_memory(config: Config, sources: Sources) -> str:
    """The plan for the cluster that the config asks for, whose GPUs need not be here."""
    trainer = config.trainer
    if trainer.device == "cuda" and not torch.cuda.is_available():
        dtype = DTYPES.get(config.rollout.dtype, torch.bfloat16)
        ranks = (trainer.n_gpus_per_node or 1) * trainer.nnodes
        machine = Machine(
            "cuda", dtype, ranks, int((trainer.device_memory_gb or 80) * _GIB), TUNING["hopper"]
        )
    else:
        device = pick_device(trainer.device)
        local = trainer.n_gpus_per_node or (torch.cuda.device_count() if device.type == "cuda" else 1)
        machine = Machine.at_hand(config, local * trainer.nnodes, device)
        if device.type == "cpu" and not trainer.device_memory_gb:
            machine = replace(machine, capacity=machine.capacity // local)
    check_layout(config, machine.ranks)
    plan = MemoryPlan(config, sources, machine)
    plan.require_room()
    return plan.describe()
