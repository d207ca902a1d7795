"""The checkpoints that a run starts from, opened as far as can be done without their weights."""

from dataclasses import dataclass
from typing import Self

from rollout import check_degrees
from rollout.model import ModelSource
from sharding.errors import UserError
from trainer.config.keys import REF, A, M
from trainer.config.schema import Checkpoint, Config
from trainer.learner.blueprint import Blueprint
from trainer.learner.lora import Lora
from trainer.rewards.model import RewardModel


@dataclass(frozen=True)
class Sources:
    """Configs and tokenizers, checked against the run's settings. No weights are read."""

    actor: ModelSource
    blueprints: dict[str, Blueprint]  # Of the actor, and of any reference and critic with weights of its own.
    reward_model: RewardModel | None

    @classmethod
    def open(cls, config: Config) -> Self:
        actor = _open(config.model, config)
        if config.model.custom_chat_template:
            actor.tokenizer.chat_template = config.model.custom_chat_template
        rollout, judge = config.rollout, config.reward.reward_model
        check_degrees(actor, rollout.tensor_model_parallel_size, rollout.pipeline_model_parallel_size)
        _check_ulysses(actor, A, config.actor.ulysses_sequence_parallel_size)
        if config.actor.router_replay.mode != "disabled" and not actor.family.router:
            raise UserError(
                f"{actor.path} has no routes that can be replayed. Remove {A}.router_replay.mode."
            )
        lora = Lora(config.model, M) if config.model.has_lora else None
        blueprints = {"actor": Blueprint(actor, frozen_encoders=config.actor.freeze_vision_tower, lora=lora)}
        if config.has_reference and not lora:
            _check_ulysses(actor, REF, config.actor_rollout_ref.ref.ulysses_sequence_parallel_size)
            blueprints["reference"] = Blueprint(actor, learns=False)
        if config.has_critic:
            blueprints["critic"] = _critic(config, actor)
        alone = not config.reward.custom_reward_function.path
        return cls(actor, blueprints, RewardModel(judge, alone) if judge.enable else None)


def _critic(config: Config, actor: ModelSource) -> Blueprint:
    node = config.critic.model
    same = node.path == config.model.path and not node.override_config
    source = actor if same else _open(node, config)
    _check_ulysses(source, "critic", config.critic.ulysses_sequence_parallel_size)
    if not same and not (
        actor.tokenizer.get_vocab().items() <= source.tokenizer.get_vocab().items()
        and _sees_alike(actor, source)
    ):
        raise UserError(
            f"The critic {node.path} has another vocabulary than the actor, or another processor, but must "
            "read the actor's tokens. Choose a model of the same family, or remove critic.model.path."
        )
    lora = Lora(node, "critic.model") if node.has_lora else None
    return Blueprint(source, value_head=True, frozen_encoders=config.critic.freeze_vision_tower, lora=lora)


def _sees_alike(actor: ModelSource, critic: ModelSource) -> bool:
    return not actor.media or bool(critic.media and critic.media.sense.settings == actor.media.sense.settings)


def _open(node: Checkpoint, config: Config) -> ModelSource:
    source = ModelSource.open(
        node.path,
        tokenizer_path=config.model.tokenizer_path,
        override_config=node.override_config,
        trust_remote_code=node.trust_remote_code,
        processor_options=config.data.mm_processor_kwargs,
        media_limit=config.rollout.limit_images,
    )
    if config.sequence_limit > source.context_length:
        raise UserError(
            f"A prompt and its response can reach {config.sequence_limit:,} tokens, but the context of "
            f"{node.path} holds {source.context_length:,}. Lower data.max_prompt_length or "
            "data.max_response_length, or cap their sum with actor_rollout_ref.rollout.max_model_len."
        )
    return source


def _check_ulysses(source: ModelSource, node: str, degree: int) -> None:
    heads = source.shape.heads
    if heads % degree:
        valid = ", ".join(str(size) for size in range(1, heads + 1) if heads % size == 0)
        raise UserError(
            f"{node}.ulysses_sequence_parallel_size is {degree}, which does not divide the {heads} "
            f"attention heads of {source.path}. Choose from {valid}."
        )
