"""All that a run takes from its user, opened and checked before any weights are read."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch

from rollout.episodes import EpisodeThread
from sharding.errors import UserError
from trainer.config.keys import A
from trainer.config.schema import Config
from trainer.data import Prompts, PromptStream, load_prompts
from trainer.draws import get_filter_value
from trainer.learner import optimizer
from trainer.objective import Objective
from trainer.plugins import PluginError, load_module
from trainer.preflight import check_objective, check_optimizer
from trainer.records import Answer
from trainer.rewards.grader import Grader
from trainer.sources import Sources
from trainer.turns.player import Player
from trainer.turns.verl_classes import provide_verl_classes


@dataclass(frozen=True)
class Inputs:
    config: Config
    objective: Objective
    sources: Sources
    thread: EpisodeThread
    grader: Grader
    player: Player
    training: Prompts | None
    validation: Prompts | None
    total_steps: int  # Dynamic sampling can use up the data sooner.

    def describe(self) -> list[str]:
        lines = [
            f"{len(prompts):,} {name} prompts"
            + (
                f", after dropping {prompts.dropped:,} of over {self.config.prompt_limit} tokens"
                * bool(prompts.dropped)
            )
            for name, prompts in (("training", self.training), ("validation", self.validation))
            if prompts is not None
        ]
        return ["; ".join([*lines, f"{self.total_steps:,} steps."])]

    def try_grader(self) -> list[str]:
        """Grade made-up answers to one prompt. A function may reject some of them, but not all."""
        if self.config.rollout.has_turns or self.player.may_score:  # The function may need a whole episode.
            return ["The reward function was loaded but not tried, as it may need a whole episode."]
        if self.sources.reward_model and self.sources.reward_model.alone:
            return []
        prompts = self.training or self.validation
        assert prompts is not None
        [prompt] = PromptStream(prompts, 1, 1, shuffle=False, seed=0).next_round()
        truth = prompt.ground_truth
        texts = [
            str(truth),
            f"<think>So.</think> <answer>{truth}</answer> \\boxed{{{truth}}}\n#### {truth}",
            "1",
        ]
        encode = self.sources.actor.tokenizer.encode
        answers = [Answer(encode(text), text) for text in texts]
        [grades] = self.thread.run(self.grader.grade([(prompt, answers)], 0, self.total_steps))
        if (failure := grades[0].failure) and all(grade.failure for grade in grades):
            raise UserError(
                f"The reward function fails on every trial answer to {prompt.origin}:\n"
                f"{failure.detail.strip()}\nCorrect the function or the row."
            )
        rules = self.config.algorithm
        for grade in grades:
            for name in rules.gdpo_reward_keys if rules.adv_estimator == "gdpo" else ():
                grade.number(name, "algorithm.gdpo_reward_keys")
            if rules.filter_groups.enable:
                get_filter_value(grade, rules.filter_groups.metric)
        return [f"Trial answers to {prompt.origin} score {', '.join(f'{g.reward:g}' for g in grades)}."]


@contextmanager
def open_inputs(config: Config, ranks: int, say: Callable[[str], None]) -> Iterator[Inputs]:
    _import_libraries(config)
    objective = Objective(config)
    for node in (config.actor, config.critic):
        optimizer.build(node.optim, [torch.zeros(1, 1, requires_grad=True)])
    with ExitStack() as stack:
        thread = EpisodeThread()
        stack.callback(thread.close)
        replicas = 1 if config.rollout.server_url else max(1, ranks // config.replica_size)
        grader = Grader(config, replicas)
        stack.callback(lambda: thread.run(grader.close()))
        thread.run(grader.start())

        sources, trainer = Sources.open(config), config.trainer
        if not trainer.val_only:
            check_optimizer(f"{A}.optim", config.actor.optim, sources.blueprints["actor"])
        if config.has_critic:
            check_optimizer("critic.optim", config.critic.optim, sources.blueprints["critic"])
        if trainer.dry_run and not trainer.val_only:
            check_objective(config)
        player = Player(config, sources.actor)
        stack.callback(lambda: thread.run(player.close()))
        thread.run(player.start(replicas, say))
        load = partial(
            load_prompts, config, sources.actor.tokenizer, offer=player.tools_for, media=sources.actor.media
        )
        training, validation = None, None
        if not trainer.val_only:
            training = load("train", check_all=trainer.dry_run)
        if config.data.val_files and (trainer.val_before_train or trainer.val_only or trainer.test_freq > 0):
            validation = load("val")
        for prompts in (training, validation):
            if prompts is not None and (config.reward.custom_reward_function.path or not player.may_score):
                _check_gradable(grader, prompts, say)
        steps = 0 if training is None else _count_steps(config, len(training))
        yield Inputs(config, objective, sources, thread, grader, player, training, validation, steps)


def _check_gradable(grader: Grader, prompts: Prompts, say: Callable[[str], None]) -> None:
    """Raise UserError for a row that cannot be graded, and report one that is probably a mistake."""
    missing_origin = prompts.first_row_without_ground_truth
    for notice in grader.check(prompts.data_sources, missing_origin is None, prompts.columns, missing_origin):
        say(notice)
    required_columns = grader.list_required_columns()
    if row := prompts.find_row_without(required_columns):
        missing_columns = ", ".join(sorted(required_columns - row.columns.keys()))
        raise UserError(
            f"{row.origin} lacks {missing_columns}, which the reward function requires. Add it to the row, "
            "or give that parameter a default."
        )


def _import_libraries(config: Config) -> None:
    provide_verl_classes()
    if (config.rollout.agent.path or config.rollout.server_url) and not find_spec("aiohttp"):
        raise UserError("Agents and server mode need more packages. Run `pip install 'hotbunk[serve]'`.")
    for name in config.model.external_lib:
        try:
            load_module(f"pkg://{name}")
        except PluginError as error:
            raise UserError(f"actor_rollout_ref.model.external_lib: {error}") from None


def _count_steps(config: Config, rows: int) -> int:
    batch, size = config.data.train_batch_size, config.round_size
    if rows < max(batch, size):
        key = "gen_batch_size" if size > batch else "train_batch_size"
        raise UserError(
            f"The training data has {rows:,} usable rows, fewer than data.{key} ({max(batch, size):,}). "
            "Lower that, or add rows."
        )
    steps = rows // max(batch, size) * config.trainer.total_epochs
    return min(steps, config.trainer.total_training_steps or steps)
