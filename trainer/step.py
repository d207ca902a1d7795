"""One training step, from top to bottom. Every rank runs it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from sharding.errors import UserError, brief
from sharding.world import World
from trainer.batch import Batch
from trainer.collect import Collector
from trainer.data import PromptStream
from trainer.gap import GapWatch
from trainer.inputs import Inputs
from trainer.metrics import Performance, Timer, lesson_metrics
from trainer.models import Models
from trainer.objective import Readings
from trainer.records import Group
from trainer.rewards.failures import FailureWatch
from trainer.updates import ActorUpdate, Lesson, Metrics, update_critic
from trainer.zero_variance import ZeroVarianceMonitor


class Stepper:
    def __init__(
        self,
        inputs: Inputs,
        models: Models,
        collector: Collector,
        world: World,
        report: Callable[[str], None],
    ) -> None:
        config, objective, data = inputs.config, inputs.objective, inputs.config.data
        self.intact = True  # The weights are those of the last finished step.
        self.timer = Timer(world.device)
        self.gap = GapWatch(config.trainer.max_log_prob_gap, report)
        self.failures = FailureWatch(config.reward.max_failure_share, report)
        self._report = report
        self._zero_variance = ZeroVarianceMonitor(config.algorithm.filter_groups.max_tied_groups)
        self._config, self._models, self._objective, self._collector = config, models, objective, collector
        self._actor_update = ActorUpdate(config, models.actor, objective, self.gap)
        self.learners = {"actor": models.actor} | ({"critic": models.critic} if models.critic else {})
        self._world, self._performance = world, Performance(world, models.dtype, self.learners)
        self._counters: dict[str, tuple[object, str]] = {
            "draws": (collector, "drawn"),
            "skipped_steps": (self.gap, "skips"),
            "graded_steps": (self.failures, "steps"),
            "failing_steps": (self.failures, "bad_steps"),
            "tied_groups": (self._zero_variance, "group_count"),
            "tied_reward": (self._zero_variance, "single_response_reward"),
        }
        if config.algorithm.kl_ctrl.type == "adaptive":
            self._counters["kl_coefficient"] = objective, "kl_coefficient"
        if inputs.training:
            self._stream = PromptStream(
                inputs.training,
                config.round_size,
                config.trainer.total_epochs,
                shuffle=data.shuffle,
                seed=data.seed,
            )
            self._counters["data_position"] = self._stream, "position"
            self._counters["data_order"] = self._stream, "order"

    @property
    def has_learning_signal(self) -> bool:
        """False if every group since the first step has had zero variance."""
        return self._zero_variance.has_signal

    @property
    def consumed_epochs(self) -> float:
        return 0.0 if self._config.trainer.val_only else self._stream.consumed_epochs

    def counters(self) -> dict[str, Any]:
        """All that one step leaves to the next, apart from the learners. Random numbers have no state."""
        return {name: getattr(*place) for name, place in self._counters.items()}

    def restore(self, counters: dict[str, Any]) -> None:
        for name in self._counters.keys() & counters.keys():
            setattr(*self._counters[name], counters[name])
        if "tied_groups" not in counters:  # The checkpoint predates this counter.
            self._zero_variance.disable()

    def phase(self, name: str, shown: str | None = None) -> AbstractContextManager[None]:
        self._world.progress(shown or name)
        return self.timer(name)

    def run(self, step: int) -> tuple[list[Group], Metrics]:
        """Sample from the current policy, then improve it on those samples."""
        stream, timer, trains_actor = self._stream, self.timer, step >= self._config.trainer.critic_warmup
        with timer("step"):
            with self.phase("gen"):
                harvest = self._collector.batch(step, stream, self._final_rewards)
            metrics = harvest.metrics | self.failures.count(harvest.grades)
            self.failures.check_step(harvest.grades)
            self._zero_variance.check_groups(harvest.groups)

            # The engine is asleep from here on, so activations may use its memory.
            batch = Batch.of(harvest.groups)
            readings = self._read(batch, log_probs=self._objective.needs_old_log_probs or not trains_actor)
            with self.phase("adv"):
                targets, figures = self._objective.targets(batch, readings)
            lesson = Lesson(step, batch, readings, targets)
            metrics |= figures | self._guarded_update(lesson, trains_actor)

        seconds = timer.drain()
        metrics |= self.gap.metrics | seconds
        metrics |= {"training/global_step": step, "training/epoch": stream.epoch}
        if routing := self._models.routing:
            differ, compared = self._world.sum(routing.drain()).tolist()
            metrics |= {"training/routing_mismatch": differ / compared} if compared else {}
        metrics = self._compute_batch_metrics(lesson, seconds) | metrics
        self.intact = True
        return harvest.groups, metrics

    def _compute_batch_metrics(self, lesson: Lesson, seconds: Metrics) -> Metrics:
        """These read values from plugins. An error in them must not discard the finished step."""
        try:
            return lesson_metrics(self._config, lesson) | self._performance.metrics(lesson.batch, seconds)
        except Exception as error:
            self._report(f"Some metrics of step {lesson.step} are missing: {brief(error)}.")
            return {}

    def _read(self, batch: Batch, *, log_probs: bool, values: bool = True) -> Readings:
        models, tokens = self._models, batch.everything()
        readers = {
            "old_log_prob": models.actor if log_probs else None,
            "ref": models.reference,
            "values": models.critic if values else None,
        }
        results = {}
        for phase, network in readers.items():
            if network:
                with self.phase(phase):
                    results[phase] = network.read(batch, tokens)
        return Readings(*map(results.get, readers))

    def _guarded_update(self, lesson: Lesson, trains_actor: bool) -> Metrics:
        versions = [learner.version for learner in self.learners.values()]
        self.intact = False
        try:
            return self._update(lesson, trains_actor)
        except UserError:  # Unlike other errors, it never comes from inside an optimizer's step.
            self.intact = versions == [learner.version for learner in self.learners.values()]
            raise

    def _update(self, lesson: Lesson, trains_actor: bool) -> Metrics:
        """The actor goes first, because its first forward decides whether the samples can be trusted."""
        metrics: Metrics = {}
        if trains_actor:
            plan = self._actor_update.plan(lesson)
            with self.phase("old_log_prob"):
                old, known = self._actor_update.old_log_probs(lesson, plan)
            with self.phase("update_actor"):
                metrics = self._actor_update.run(lesson, plan, old, known)
        else:
            assert lesson.readings.log_probs is not None
            self.gap.passes(lesson.batch, lesson.readings.log_probs, lesson.batch.everything())
        if self._models.critic and not self.gap.skips:
            with self.phase("update_critic"):
                metrics |= update_critic(self._config, self._models.critic, self._objective, lesson)
        return metrics

    def _final_rewards(self, groups: list[Group]) -> list[list[float]]:
        batch, objective = Batch.of(groups), self._objective
        readings = self._read(batch, log_probs=not objective.bypasses, values=False)
        rewards = objective.final_rewards(batch, objective.reward_kl(batch, readings))
        return [rewards[batch.group == index].tolist() for index in range(len(groups))]
