"""Decides what a command does with the run in its directory: nothing, resume it, or reject the command.

Nothing here writes a file.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sharding.errors import UserError
from trainer.config import Config, keys
from trainer.config.compose import DEFAULTS
from trainer.outputs import saves
from trainer.outputs.config_changes import (
    EPOCHS_KEY,
    STEPS_KEY,
    ConfigChange,
    FlatConfig,
    find_changes,
    format_value,
    restore_settings,
)
from trainer.outputs.export_files import inspect_export
from trainer.outputs.fingerprints import InputFingerprint, RunInputs
from trainer.outputs.run_state import NEW_RUN_ADVICE, RunState, read_state

_DATA_ORDER_KEYS = ("data.shuffle", "data.seed")


@dataclass(frozen=True)
class ResumePlan:
    """The outcome of comparing a command with its run directory, before any checkpoint is verified."""

    directory: Path
    inputs: RunInputs
    earlier: RunState | None = None
    is_restart: bool = False  # The launcher restarted the job after a lost rank.
    finished: bool = False  # There is nothing left to do.
    candidates: list[Path] = field(default_factory=list)  # Checkpoints to start from, in order of preference.
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ResumePoint:
    directory: Path
    checkpoint: tuple[Path, saves.Record] | None = None
    damaged_checkpoints: list[Path] = field(default_factory=list)  # Newer than `checkpoint`.
    notices: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.checkpoint[1].step if self.checkpoint else 0


def check_identity(config: Config, directory: Path, earlier: RunState) -> None:
    """Reject a command with another model, dataset or objective than the run in `directory`."""
    changes = find_changes(earlier.get_flat_config(config), config)
    conflict = next((change for change in changes if keys.matches(change.key, keys.IDENTITY)), None)
    if conflict is None:
        return
    summary = (
        f"{directory} holds a run with {conflict.key}={format_value(conflict.previous)}, "
        f"but this command has {format_value(conflict.current)}."
    )
    if other_changes := [str(change) for change in changes if change is not conflict]:
        summary += f" It also differs in:{_format_list(other_changes)}"
    raise UserError(f"{summary}\n{NEW_RUN_ADVICE}")


def plan_resume(
    config: Config, directory: Path, earlier: RunState | None, inputs: RunInputs, *, is_restart: bool
) -> ResumePlan:
    notices: list[str] = []
    if earlier and earlier.finished and not earlier.is_validation_only:
        is_complete, notices = _check_finished_run(config, directory, earlier, inputs)
        if is_complete:
            return ResumePlan(directory=directory, inputs=inputs, finished=True, notices=notices)
    return ResumePlan(
        directory=directory,
        inputs=inputs,
        earlier=earlier,
        is_restart=is_restart,
        candidates=_list_candidates(config, directory, earlier),
        notices=notices,
    )


def select_resume_point(config: Config, plan: ResumePlan, damage: Mapping[Path, str]) -> ResumePoint:
    """Take the first candidate that has no entry in `damage`, and check that `config` may continue it."""
    notices = list(plan.notices)
    if not plan.candidates:
        if plan.earlier and not plan.earlier.is_validation_only:
            previous = plan.earlier.get_flat_config(config)
            notices += _announce_changes([str(change) for change in find_changes(previous, config)])
        return ResumePoint(directory=plan.directory, notices=notices)
    path = next((candidate for candidate in plan.candidates if candidate not in damage), None)
    if path is None:
        problems = " ".join(str(saves.DamagedCheckpointError(*entry)) for entry in damage.items())
        raise UserError(
            f"{problems} Restore the file from a copy, or name another checkpoint as "
            f"trainer.resume_from_path. {NEW_RUN_ADVICE}"
        )
    notices += [f"{checkpoint} is damaged, and is not used: {damage[checkpoint]}." for checkpoint in damage]
    is_named = path == saves.origin(config)
    try:
        record = saves.to_load(path, config, everything=plan.is_restart and not is_named)
    except UserError as error:
        raise UserError(" ".join([*notices, str(error)])) from None
    if config.trainer.val_only:
        notices.append(f"Validating {path}.")
    else:
        notices.append(f"Resuming from {path}.")
        notices += _compare_with_checkpoint(config, plan, path, record)
    return ResumePoint(
        directory=plan.directory, checkpoint=(path, record), damaged_checkpoints=list(damage), notices=notices
    )


def _check_finished_run(
    config: Config, directory: Path, earlier: RunState, inputs: RunInputs
) -> tuple[bool, list[str]]:
    """Whether the run already has the result that the command asks for, and the notices to print."""
    export = directory / earlier.model
    checkpoints = saves.list_with_damaged(directory)
    if not export.is_dir() and not checkpoints:
        return False, []

    changes = find_changes(earlier.get_flat_config(config), config)
    if _is_extension(earlier, changes, inputs.total_steps):
        if not checkpoints:
            raise UserError(
                f"The run in {directory} cannot be extended to {inputs.total_steps} steps, as it has no "
                f"checkpoint. To train its model further, set {keys.M}.path={export} and another "
                "trainer.experiment_name."
            )
        return False, []

    step = earlier.exported_step or 0
    differences = [str(change) for change in changes if _affects_finished_run(config, change)]
    if inputs.total_steps < step:
        differences.append(f"number of steps: {step} -> {inputs.total_steps}")
    differences += _find_input_changes(earlier.inputs, inputs.fingerprint, changes)
    record = saves.read_if_intact(checkpoints[-1]) if checkpoints else None
    if record and record.step == step:
        differences += _find_row_changes(record, inputs)
    if differences:
        raise _make_finished_error(directory, step, differences)

    if not export.is_dir():
        return False, []
    status = inspect_export(export, earlier.export_files)
    if status.damage:
        problem = f"The export in {export} is damaged: {'; '.join(status.damage)}."
        if not checkpoints:
            raise UserError(f"{problem} No checkpoint is left to rebuild it from. {NEW_RUN_ADVICE}")
        return False, [f"{problem} It is rebuilt from the checkpoint."]
    notices = [f"The run in {directory} already finished at step {step}. Its model is in {export}."]
    if status.edited:
        notices.append(f"These files were edited after the export: {', '.join(status.edited)}.")
    if checkpoints and (problem_file := saves.find_incomplete_file(checkpoints[-1])):
        notices.append(f"Its checkpoint {checkpoints[-1]} is damaged: {problem_file}.")
    return True, [*notices, NEW_RUN_ADVICE]


def _is_extension(earlier: RunState, changes: list[ConfigChange], total_steps: int) -> bool:
    """A smaller batch also gives more steps, but that is another experiment and not a longer one."""
    raised_keys = [change.key for change in changes if _raises_length(change)]
    if EPOCHS_KEY in raised_keys:  # It can extend a run that ran out of data, without changing the plan.
        return total_steps > (earlier.exported_step or 0)
    return total_steps > earlier.total_steps and (bool(raised_keys) or not changes)


def _raises_length(change: ConfigChange) -> bool:
    """None stands for no limit."""
    if change.key not in (EPOCHS_KEY, STEPS_KEY) or change.previous is None:
        return False
    return change.current is None or change.current > change.previous


def _affects_finished_run(config: Config, change: ConfigChange) -> bool:
    """The keys for the length of a run may change while the steps that were taken stay the same."""
    if change.key not in (EPOCHS_KEY, STEPS_KEY):
        return True
    if change.key == EPOCHS_KEY and config.algorithm.filter_groups.enable and not _raises_length(change):
        return True  # Dynamic sampling can use up the data in fewer steps than planned.
    sets_schedule_length = change.key == STEPS_KEY or config.trainer.total_training_steps is None
    return sets_schedule_length and any(
        node.optim.lr_scheduler_type != "constant" or node.optim.lr_warmup_steps_ratio
        for node in saves.learners(config).values()
    )


def _list_candidates(config: Config, directory: Path, earlier: RunState | None) -> list[Path]:
    origin = saves.origin(config)
    if config.trainer.val_only and config.trainer.resume_mode == "auto":
        root = Path(config.trainer.default_local_dir).expanduser().absolute()
        checkpoints = saves.list_with_damaged(root)
        state = read_state(root) if checkpoints else None
        if state is None:
            return []
        changed_keys = [change.key for change in find_changes(state.get_flat_config(config), config)]
        return [] if f"{keys.M}.path" in changed_keys else checkpoints[-1:]
    candidates = saves.list_with_damaged(directory)[::-1] if earlier else []
    if origin in candidates:  # Nothing older than the named checkpoint is used.
        return candidates[: candidates.index(origin) + 1]
    return [*candidates, origin] if origin else candidates


def _compare_with_checkpoint(config: Config, plan: ResumePlan, path: Path, record: saves.Record) -> list[str]:
    """Reject other data, and return the notices about what changed. It updates `record.counters`."""
    previous = _get_checkpoint_config(config, path, record)
    changes = [] if previous is None else find_changes(previous, config)
    input_changes = _find_input_changes(record.inputs, plan.inputs.fingerprint, changes)
    notices = _announce_changes([*map(str, changes), *input_changes])
    if replaced_data := _find_replaced_data(config, plan.inputs, record, changes):
        if path != saves.origin(config):
            raise UserError(
                f"{path} was trained on {replaced_data}. To train it further on the new rows, name it as "
                "trainer.resume_from_path, with trainer.resume_mode=resume_path and more steps. "
                + NEW_RUN_ADVICE
            )
        notices.append(f"{path} was trained on {replaced_data}. They are drawn from the start.")
        record.counters.pop("data_position", None)
        record.counters.pop("data_order", None)
    elif previous is not None:  # A legacy checkpoint lacks this counter.
        record.counters.setdefault("data_order", [(DEFAULTS | previous)[key] for key in _DATA_ORDER_KEYS])

    differences = [str(change) for change in changes if change.key not in (EPOCHS_KEY, STEPS_KEY)]
    # With no step left, new settings would be ignored. New reward code can still fix the last validation.
    is_own = path.parent == plan.directory.resolve()
    if is_own and record.step >= plan.inputs.total_steps and differences:
        raise _make_finished_error(plan.directory, record.step, differences)
    return notices


def _get_checkpoint_config(config: Config, path: Path, record: saves.Record) -> FlatConfig | None:
    """The config that trained the checkpoint. For a legacy one, only its run directory has it."""
    if record.settings:
        return restore_settings(record.settings, config)
    with suppress(UserError):
        if state := read_state(path.parent):
            return state.get_flat_config(config)
    return None


def _find_replaced_data(
    config: Config, inputs: RunInputs, record: saves.Record, changes: list[ConfigChange]
) -> str | None:
    is_subset = config.data.train_max_samples == inputs.row_count
    for change in changes if is_subset else ():
        if change.key == "data.shuffle" or (change.key == "data.seed" and config.data.shuffle):
            return (
                f"the rows that data.train_max_samples selected with {change.key}="
                f"{format_value(change.previous)}, but this command has {format_value(change.current)}"
            )
    if other_rows := record.other_rows(inputs.row_count, inputs.row_checksums):
        return other_rows
    return record.inputs.find_replaced_data(inputs.fingerprint) if record.inputs else None


def _find_input_changes(
    previous: InputFingerprint | None, current: InputFingerprint, changes: list[ConfigChange]
) -> list[str]:
    """The inputs whose content changed, other than those for which `changes` has another path."""
    changed_keys = {change.key for change in changes}
    input_changes = previous.find_changes(current) if previous else []
    return [text for text in input_changes if text.partition(":")[0] not in changed_keys]


def _find_row_changes(record: saves.Record, inputs: RunInputs) -> list[str]:
    if record.rows != inputs.row_count:
        return [f"data.train_files: {record.rows:,} rows -> {inputs.row_count:,}"]
    pairs = list(zip(record.checksums, inputs.row_checksums, strict=False))
    changed_count = sum(previous != current for previous, current in pairs)
    return [f"data.train_files: {changed_count} of {len(pairs)} samples differ"] if changed_count else []


def _make_finished_error(directory: Path, step: int, differences: list[str]) -> UserError:
    return UserError(
        f"The run in {directory} ended at step {step}, and this command would give another result:"
        f"{_format_list(differences)}\n{NEW_RUN_ADVICE} To continue this run with the new values, "
        f"raise {STEPS_KEY} or {EPOCHS_KEY}."
    )


def _announce_changes(changes: list[str]) -> list[str]:
    return [f"Changed since the earlier command:{_format_list(changes)}"] if changes else []


def _format_list(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
