"""A run: check everything cheap, load the models and any checkpoint, then step, validate and save."""

import socket
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from sharding.errors import UserError
from sharding.signals import Interrupted, StopSignal
from sharding.world import World, join_world
from trainer.checkpoint import Checkpoints
from trainer.collect import Collector, OutOfData
from trainer.config import Config, Settings
from trainer.disk_plan import require_disk_space
from trainer.export import Exporter, Write
from trainer.inputs import Inputs, open_inputs
from trainer.launch import ReportingSettings
from trainer.learner.frozen import check_frozen_weights
from trainer.memory_plan import describe_memory
from trainer.models import Models
from trainer.outputs import saves
from trainer.outputs.config_changes import extract_settings
from trainer.outputs.console import print_lines
from trainer.outputs.dashboards import check_loggers
from trainer.outputs.dumps import dump
from trainer.outputs.error_isolation import ErrorIsolator
from trainer.outputs.fingerprints import RunInputs, describe_inputs
from trainer.outputs.folder import RunFolder
from trainer.outputs.loggers import Loggers
from trainer.outputs.resume import ResumePlan, ResumePoint, select_resume_point
from trainer.records import Group
from trainer.step import Stepper
from trainer.updates import Metrics
from trainer.validation_stats import validation_metrics
from trainer.verification import find_damaged_checkpoints


def train(settings: Settings) -> None:
    config = settings.config
    saves.check_keys(config)
    idle = [f"No effect here ({why}): {', '.join(keys)}" for why, keys in settings.without_effect.items()]
    if config.trainer.dry_run:
        print_lines(*idle)
        return _dry_run(config)
    with ExitStack() as stack:
        timeouts = config.trainer.heartbeat_timeout, config.trainer.stall_timeout
        world = stack.enter_context(join_world(config.trainer.device, *timeouts))
        say = print_lines if world.is_first else lambda *_: None
        say(*idle)
        world.progress("load")
        world.on_first(lambda: check_loggers(config))
        held: list[RunFolder] = []  # On the first rank, which alone writes all but checkpoints.
        world.on_first(lambda: held.append(stack.enter_context(RunFolder(config))))
        folder = next(iter(held), None)
        _require_shared(folder, world)
        inputs = stack.enter_context(open_inputs(config, world.size, say))
        run_inputs = describe_inputs(config, inputs.training, inputs.total_steps)
        plan = world.on_first(lambda: held[0].plan(run_inputs))
        if isinstance(settings, ReportingSettings):
            settings.report_directory(plan.directory)
        if plan.finished:
            return say(*plan.notices)
        start = _find_resume_point(inputs, plan, world)
        say(*start.notices, *inputs.describe())
        models = Models(inputs, world)
        stack.callback(models.close)
        check_frozen_weights(config, start, models.frozen_fingerprints)
        world.on_first(lambda: held[0].begin(start))
        loggers = None
        if folder:
            say(*folder.pop_notices())
            loggers = Loggers(config, folder.path, inputs.total_steps, start.step, folder.state.run_id)
            stack.enter_context(loggers)
        stop = stack.enter_context(StopSignal())
        Run(inputs, run_inputs, models, world, stop, start, folder, loggers).fit()


def _find_resume_point(inputs: Inputs, plan: ResumePlan, world: World) -> ResumePoint:
    """The newest intact checkpoint, if the disk has space for the rest of the run."""
    config = inputs.config
    damage = find_damaged_checkpoints(plan.candidates, world)
    start = world.on_first(lambda: select_resume_point(config, plan, damage))
    # A restarted job has passed the check, and its checkpoints now occupy the space that it required.
    if not config.trainer.val_only and not (plan.is_restart and start.checkpoint):
        blueprints = inputs.sources.blueprints
        world.on_first(
            lambda: require_disk_space(config, blueprints, plan.directory, start.step, inputs.total_steps)
        )
    return start


def _dry_run(config: Config) -> None:
    check_loggers(config)
    if path := saves.origin(config):
        saves.to_load(path, config, everything=False)
    with open_inputs(config, 1, print_lines) as inputs:
        print_lines(*inputs.describe(), *inputs.try_grader(), describe_memory(config, inputs.sources))
    print_lines("Dry run: config, data and reward function are in order.")


def _require_shared(folder: RunFolder | None, world: World) -> None:
    """Every rank writes its own part of a checkpoint."""
    with ExitStack() as stack:
        file = folder and stack.enter_context(tempfile.NamedTemporaryFile(dir=folder.path, prefix=".probe"))
        probe = Path(world.gather(file and file.name)[0] or "")
        blind = world.gather(None if probe.exists() else f"rank {world.rank} on {socket.gethostname()}")
    if any(blind):
        raise UserError(
            f"{probe.parent} is not the same folder for {next(filter(None, blind))} as for rank 0. "
            "Set trainer.default_local_dir to a file system that all nodes share."
        )


class Run:
    """Every rank runs this loop. Only the first has a folder and loggers."""

    def __init__(
        self,
        inputs: Inputs,
        run_inputs: RunInputs,
        models: Models,
        world: World,
        stop: StopSignal,
        start: ResumePoint,
        folder: RunFolder | None,
        loggers: Loggers | None,
    ) -> None:
        self._config = config = inputs.config
        self._inputs, self._models, self._world = inputs, models, world
        self._folder, self._loggers = folder, loggers
        self._run_inputs = run_inputs
        self._settings = extract_settings(config)
        # An output's error, raised on rank 0 alone, would end the job unsaved.
        self._isolate_errors = ErrorIsolator(self._report_output_error).isolate_errors
        self._exporter = Exporter(inputs.sources.blueprints["actor"], models.actor, world)
        self._collector = Collector(inputs, models, world, stop)
        self._stepper = Stepper(inputs, models, self._collector, world, self._note)
        self._checkpoints = Checkpoints(config, self._stepper.learners, world, start.directory, self._note)
        if start.checkpoint:
            self._checkpoints.load(*start.checkpoint)
            self._stepper.restore(start.checkpoint[1].counters)
        self._first = self._done = start.step
        self._record = self._take_record()
        self._exported, validated = world.gather(
            (folder and folder.state.exported_step, loggers and loggers.has(start.step, "timing_s/testing"))
        )[0]
        self._validated = self._done if validated else -1
        self._rewards: list[float] = []

    def fit(self) -> None:
        trainer, layout = self._config.trainer, self._models.layout()
        if self._folder:
            self._folder.write_layout(layout)
        missed = self._done and self._validation_is_due(last=False)
        if self._inputs.validation and (trainer.val_before_train or trainer.val_only or missed):
            self._note(f"Validating on {len(self._inputs.validation):,} prompts.")
            self._log(self._validate())
        if trainer.val_only:
            return
        try:
            self._train()
        except Exception as error:
            # All ranks raise these two together. After any other, a collective could wait for ever.
            if isinstance(error, UserError | Interrupted) or self._world.size == 1:
                self._rescue()
            raise
        finally:
            self._checkpoints.wait()
        self._world.on_first(lambda: self._folder.finish() if self._folder else None)
        since = f" since step {self._first + 1}" if self._first else ""
        rewards = self._rewards
        trend = rewards and f" Mean reward went from {rewards[0]:.3f} to {rewards[-1]:.3f}{since}."
        summary = f"Finished {self._done} step{'s' * (self._done != 1)}.{trend or ''}"
        if not self._stepper.has_learning_signal:
            summary += " Nothing was learned, because every group had equal rewards."
        self._note(summary)

    def _train(self) -> None:
        total = self._inputs.total_steps
        for step in range(self._done + 1, total + 1):
            try:
                groups, metrics = self._stepper.run(step)
            except OutOfData as shortfall:
                if step == 1:
                    raise
                self._note(f"Step {self._done} is the last. {shortfall}")
                self._stepper.timer.drain()
                break
            self._done = step
            self._record = self._take_record()
            if "critic/score/mean" in metrics:  # Absent if every response was left out.
                self._rewards.append(metrics["critic/score/mean"])
            self._dump(groups, metrics, validation=False)
            self._wrap_up(metrics, last=step == total)
            if step == total:
                return
        self._wrap_up({}, last=True)

    def _wrap_up(self, metrics: Metrics, *, last: bool) -> None:
        """What matters most comes first, as the disk may fill up and validation may fail."""
        every, timer = self._config.trainer.save_freq, self._stepper.timer
        scheduled = every > 0 and (last or self._done % every == 0)
        try:
            if metrics:
                self._stepper.gap.stop_if_broken()
            if last or scheduled or self._checkpoints.is_overdue():
                with timer("save_checkpoint"):
                    if last:
                        self._export()
                    self._save(automatic=not scheduled)
            if self._validation_is_due(last=last):
                metrics |= self._validate()
            if last:
                self._checkpoints.wait()
        finally:
            self._log(metrics | timer.drain() | self._checkpoints.drain())

    def _rescue(self) -> None:
        """Keep the last finished step of a run that has to stop."""
        if self._done == self._first:
            return
        if not self._stepper.intact:
            return self._note(f"Step {self._done} cannot be saved, as the next one has changed the weights.")
        self._save(automatic=True)
        try:
            if self._done > (self._exported or 0):
                self._export()
        except UserError as problem:
            self._note(str(problem))

    def _validation_is_due(self, *, last: bool) -> bool:
        every = self._config.trainer.test_freq
        return every > 0 and (last or self._done % every == 0) and self._validated < self._done

    def _validate(self) -> Metrics:
        assert self._inputs.validation
        with self._stepper.phase("testing", "validate"):
            groups = self._collector.validation(
                self._done, self._inputs.validation.all(), self._stepper.consumed_epochs
            )
        self._validated = self._done
        self._dump(groups, {}, validation=True)
        with self._isolate_errors("val/generations"):
            if self._loggers:
                self._loggers.log_generations(self._done, groups)
        metrics: Metrics = {}
        with self._isolate_errors("the validation metrics"):
            failures = self._stepper.failures.count([e.grade for group in groups for e in group.episodes])
            counts = {f"val-aux/{name}": value for name, value in failures.items()}
            metrics = validation_metrics(groups) | counts
        return metrics | self._stepper.timer.drain()

    def _take_record(self) -> saves.Record:
        """Between steps, because one that is abandoned has already moved the data and the counters."""
        return saves.Record(
            step=self._done,
            rows=self._run_inputs.row_count,
            checksums=self._run_inputs.row_checksums,
            counters=self._stepper.counters(),
            learners=self._checkpoints.describe(),
            frozen_weights=self._models.frozen_fingerprints,
            settings=self._settings,
            inputs=self._run_inputs.fingerprint,
        )

    def _save(self, *, automatic: bool) -> None:
        record = self._record.model_copy(update={"automatic": automatic})
        self._checkpoints.save(record, partial(self._exporter.into_checkpoint, self._done))

    def _export(self) -> None:
        def publish(write: Write) -> None:
            assert self._folder
            directory = self._folder.export(write, self._done)
            for notice in self._folder.pop_notices():
                self._note(notice)
            self._note(f"The policy after step {self._done} is in {directory}")

        self._checkpoints.wait()
        self._exporter.run(self._done, publish)
        self._exported = self._done

    def _dump(self, groups: list[Group], metrics: Metrics, *, validation: bool) -> None:
        """The step's line comes first. It tells a resumed run which dumps are its own."""
        if not (self._folder and self._loggers):
            return
        with self._isolate_errors("the metrics"):
            self._loggers.record(self._done, metrics)
        if not validation:
            with self._isolate_errors("the report"):
                self._loggers.log_responses(self._done, groups)
        trainer, tokenizer = self._config.trainer, self._inputs.sources.actor.tokenizer
        rollouts = None if trainer.val_only else self._folder.dump_dir(trainer.rollout_data_dir)
        if folder := self._folder.dump_dir(trainer.validation_data_dir) if validation else rollouts:
            path = folder / f"{self._done}{'-1' * (validation and folder == rollouts)}.jsonl"
            with self._isolate_errors(str(path)):
                dump(path, self._done, groups, tokenizer, validation=validation)

    def _log(self, metrics: Metrics) -> None:
        if self._loggers:
            with self._isolate_errors("the metrics"):
                self._loggers.log(self._done, metrics)

    def _report_output_error(self, output_name: str, cause: str) -> None:
        self._note(f"At step {self._done}, {output_name} could not be written: {cause}.")

    def _note(self, text: str) -> None:
        if self._loggers:
            self._loggers.note(text)
