"""The run directory: one live job at a time, and no result overwritten."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from sharding.errors import UserError
from trainer.config import Config
from trainer.config.compose import as_yaml
from trainer.outputs import lock, saves
from trainer.outputs.disk import write_atomically
from trainer.outputs.dump_directory import claim_dump_directory, list_dumps
from trainer.outputs.export_files import copy_empty_directories, find_user_files, link_files, seal_export
from trainer.outputs.fingerprints import RunInputs
from trainer.outputs.resume import ResumePlan, ResumePoint, check_identity, plan_resume
from trainer.outputs.run_state import (
    EXPORT_DIRECTORY,
    NEW_RUN_ADVICE,
    STATE_FILE,
    RunState,
    read_state,
    write_state,
)

CONFIG = "config.yaml"
LAYOUT = "layout.json"
METRICS = "metrics.jsonl"
REPORT = "report.html"
_LOCK = ".hotbunk.lock"
_STAGED_EXPORT = ".huggingface.partial"
_REPLACED_EXPORT = ".huggingface.replaced"
_RUN_FILES = (EXPORT_DIRECTORY, METRICS, REPORT, LAYOUT, CONFIG, STATE_FILE, saves.TRACKER)
_FOLDER_KEY = "trainer.default_local_dir"
_DUMP_KEYS = "trainer.rollout_data_dir or trainer.validation_data_dir"
_LOCK_SECONDS = 60  # For which a restart waits for the process before it to die.


class RunFolder:
    def __init__(self, config: Config) -> None:
        """Take the lock, and refuse a folder that belongs to another run."""
        self._config, trainer, self._origin = config, config.trainer, saves.origin(config)
        job = os.environ.get("HOTBUNK_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID")
        self.state = RunState(config=config.model_dump(mode="json"), job=job)
        self._restarted = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0
        self._earlier: RunState | None = None
        self._notices: list[str] = []
        self.path = self._root = Path(trainer.default_local_dir).expanduser().absolute()
        with _writing(self.path, _FOLDER_KEY), ExitStack() as self._held:
            self.path.mkdir(parents=True, exist_ok=True)
            if not (continued := self._folder_to_continue()):
                if _occupied(self.path) or not self._lock():
                    self._use_subfolder()
            else:
                self.path = continued
                if not self._lock(_LOCK_SECONDS * self._restarted):
                    raise UserError(
                        f"Another job is running in {continued}. Wait or stop it. {NEW_RUN_ADVICE}"
                    )
                self._earlier = read_state(self.path)
                self._refuse_another_run()
            self._held = self._held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def plan(self, inputs: RunInputs) -> ResumePlan:
        """Compare the command with the run that is here, and reserve directories for its dumps."""
        self.state.total_steps = inputs.total_steps
        self.state.inputs = inputs.fingerprint
        self.state.origin = str(self._origin) if self._origin else None
        self.state.folder = str(self.path.resolve())
        if self._earlier:
            with _writing(self.path, _FOLDER_KEY):
                self._clean_up_after_kill(self._earlier)
        plan = plan_resume(self._config, self.path, self._earlier, inputs, is_restart=self._restarted)
        if not plan.finished:
            trainer = self._config.trainer
            self.dump_dir(None if trainer.val_only else trainer.rollout_data_dir)
            self.dump_dir(trainer.validation_data_dir)
        return replace(plan, notices=self.pop_notices() + plan.notices)

    def begin(self, start: ResumePoint) -> None:
        """Drop what came after `start`, and write the config. Until now, the earlier run is unchanged."""
        with _writing(self.path, _FOLDER_KEY):
            if start.damaged_checkpoints:
                self._move_aside([path.name for path in start.damaged_checkpoints])
            if self._earlier:
                self._take_over(self._earlier, start.step)
            write_state(self.path, self.state)
            write_atomically(self.path / CONFIG, as_yaml(self.state.config), private=True)

    def pop_notices(self) -> list[str]:
        notices = self._notices
        self._notices = []
        return notices

    def write_layout(self, layout: dict[str, Any]) -> None:
        write_atomically(self.path / LAYOUT, json.dumps(layout, indent=2) + "\n")

    def export(self, write: Callable[[Path], None], step: int) -> Path:
        """Publish what `write` puts in a staging directory. Only this run's own export is replaced."""
        state = self.state
        staged = self.path / _STAGED_EXPORT
        replaced = self.path / _REPLACED_EXPORT
        _remove_directory(staged)
        _remove_directory(replaced)
        try:
            staged.mkdir()
            write(staged)
            manifest = seal_export(staged)
            if state.exported_step is not None:
                self._keep_user_files(self.path / state.model, staged)
            elif (self.path / EXPORT_DIRECTORY).exists():
                state.model = _new_folder(self.path, EXPORT_DIRECTORY).name
            # Recorded first, or a kill could leave a model that the next start takes for a stranger's.
            state.exported_step = step
            state.export_files = manifest
            write_state(self.path, state)
            if (model := self.path / state.model).exists():
                model.rename(replaced)
            staged.rename(model)
        finally:
            _remove_directory(staged)
        _remove_directory(replaced)
        return model

    def finish(self) -> None:
        self.state.finished = True
        with _writing(self.path, _FOLDER_KEY):
            write_state(self.path, self.state)

    def dump_dir(self, configured: str | None) -> Path | None:
        """The one that this run used before, or the `configured` one, or else a new one inside that."""
        if not configured:
            return None
        given = Path(configured).expanduser().absolute()
        if str(given) not in self.state.dump_dirs:
            self._reserve_dump_dir(given)
        return Path(self.state.dump_dirs[str(given)])

    def _reserve_dump_dir(self, given: Path) -> None:
        with _writing(given, _DUMP_KEYS):
            directory = self._find_own_dump_dirs().get(str(given))
            if directory is None or not self._claim_dump_dir(directory):
                directory = given
                while not self._claim_dump_dir(directory, require_empty=True):
                    directory = _new_folder(given, "run")
                    self._held.callback(_remove_if_empty, directory)
                if directory != given:
                    self._notices.append(f"{given} is used by another run, so dumps go to {directory}.")
        self.state.dump_dirs[str(given)] = str(directory)

    def _claim_dump_dir(self, directory: Path, *, require_empty: bool = False) -> bool:
        with ExitStack() as claim:
            if not claim_dump_directory(directory, self.path, claim):
                return False
            if require_empty and list_dumps(directory):
                return False
            self._held.enter_context(claim.pop_all())
        return True

    def _find_own_dump_dirs(self) -> dict[str, Path]:
        """Those of the earlier attempt whose dumps this one continues, by configured directory."""
        earlier = self._earlier
        if earlier is None or earlier.folder != self.state.folder or self._is_superseded(earlier):
            return {}
        # A step is logged before it is dumped, so any later dump is another run's.
        last_step = max(_logged_steps(self.path), default=-1)
        return {
            given: Path(directory)
            for given, directory in earlier.dump_dirs.items()
            if max(list_dumps(Path(directory)).values(), default=-1) <= last_step
        }

    def _keep_user_files(self, export: Path, staged: Path) -> None:
        user_files = find_user_files(export, self.state.export_files, staged)
        link_files(user_files.added, export, staged)
        copy_empty_directories(export, staged)
        if user_files.added:
            self._notices.append(
                f"Files that were added to {export} after step {self.state.exported_step} are kept as they "
                f"are: {', '.join(user_files.added)}."
            )
        if user_files.conflicting:
            destination = _new_folder(self.path, "attempt") / export.name
            link_files(user_files.conflicting, export, destination)
            self._notices.append(
                f"Files in {export} that differed from its earlier export are now in {destination}: "
                f"{', '.join(user_files.conflicting)}."
            )

    def _clean_up_after_kill(self, earlier: RunState) -> None:
        """Remove partial saves, which would count against the free disk space."""
        saves.clear_debris(self.path)
        _remove_directory(self.path / _STAGED_EXPORT)
        # A kill between the two renames of `export` leaves the user's files under this name.
        replaced = self.path / _REPLACED_EXPORT
        if replaced.exists() and not os.path.lexists(self.path / earlier.model):
            replaced.rename(self.path / earlier.model)

    def _folder_to_continue(self) -> Path | None:
        """None for a command that wants a folder of its own and has not had one yet."""
        trainer, origin = self._config.trainer, self._origin
        if trainer.val_only or trainer.resume_mode == "auto":
            return None if trainer.val_only else self._root
        files = [*self._root.glob(STATE_FILE), *self._root.glob(f"run-*/{STATE_FILE}")]
        for file in sorted(files, key=lambda file: -file.stat().st_mtime_ns):
            with suppress(UserError):
                if not (state := read_state(file.parent)) or state.is_validation_only:
                    continue
                if self._restarted and state.job == self.state.job:
                    return file.parent
                if origin and (state.origin == str(origin) or origin in saves.listed(file.parent)[-1:]):
                    return file.parent
        return None

    def _lock(self, seconds: float = 0) -> bool:
        return lock.hold(self.path / _LOCK, self._held, seconds)

    def _use_subfolder(self) -> None:
        self.path = _new_folder(self.path, "validation" if self._config.trainer.val_only else "run")
        self._held.callback(_remove_if_unused, self.path)
        self._lock()
        self._notices.append(f"{self.path.parent} is in use, so this run writes to {self.path}.")

    def _refuse_another_run(self) -> None:
        earlier, ours = self._earlier, saves.listed(self.path)
        untracked = not (earlier or ours) and (self.path / saves.TRACKER).exists()
        if untracked or any(map(saves.is_from_verl, self.path.glob("global_step_*"))):
            raise UserError(f"{self.path} holds {saves.FROM_VERL}")
        if earlier is None:
            if ours:
                raise UserError(
                    f"{self.path} lacks {STATE_FILE}. Name {ours[-1]} as trainer.resume_from_path."
                )
            if foreign := _run_files(self.path):
                raise UserError(
                    f"{foreign[0]} is not from a hotbunk run and would be replaced. {NEW_RUN_ADVICE}"
                )
            return
        if self._has_trained(earlier):
            check_identity(self._config, self.path, earlier)

    def _has_trained(self, earlier: RunState) -> bool:
        traces = saves.listed(self.path) or earlier.exported_step or any(_logged_steps(self.path))
        return bool(traces) and not earlier.is_validation_only

    def _is_superseded(self, earlier: RunState) -> bool:
        """With no checkpoint, training starts again, and must not replace an earlier result."""
        return earlier.is_validation_only or bool(earlier.exported_step and not saves.listed(self.path))

    def _take_over(self, earlier: RunState, step: int) -> None:
        """What the earlier attempt wrote after `step` is about to be written again."""
        state = self.state
        config = self.path / CONFIG
        edited = config.exists() and config.read_text("utf-8", "replace") != as_yaml(earlier.config)
        superseded = self._is_superseded(earlier)
        if edited or superseded:
            self._move_aside([CONFIG, METRICS, REPORT, LAYOUT, earlier.model] if superseded else [CONFIG])
        if superseded:
            return
        state.model = earlier.model
        state.exported_step = earlier.exported_step
        state.export_files = earlier.export_files
        if paths := saves.listed(self.path):
            state.run_id = earlier.run_id
            state.origin = state.origin or earlier.origin
            write_atomically(self.path / saves.TRACKER, str(step))
            saves.prune(paths[-1].parent, self._config)
        for given, directory in self._find_own_dump_dirs().items():
            if state.dump_dirs.get(given, str(directory)) == str(directory) and self._claim_dump_dir(
                directory
            ):
                state.dump_dirs[given] = str(directory)
                for file, dump_step in list_dumps(directory).items():
                    if dump_step > step or step == 0:
                        file.unlink()

    def _move_aside(self, names: list[str]) -> None:
        aside = _new_folder(self.path, "attempt")
        self._notices.append(f"Files that this run would replace are now in {aside}.")
        for name in names:
            with suppress(FileNotFoundError):
                (self.path / name).rename(aside / name)


def _logged_steps(folder: Path) -> list[int]:
    """Read by pattern, because a kill can leave the last line torn."""
    text = (folder / METRICS).read_bytes() if (folder / METRICS).is_file() else b""
    return [int(step) for step in re.findall(rb'"step": *(\d+)', text)]


def _run_files(folder: Path) -> list[Path]:
    return [folder / name for name in _RUN_FILES if os.path.lexists(folder / name)]


def _occupied(folder: Path) -> bool:
    return bool(_run_files(folder)) or any(folder.glob("global_step_[0-9]*"))


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _remove_directory(path: Path) -> None:
    """A symbolic link is removed without its target."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def _new_folder(parent: Path, stem: str) -> Path:
    """Create the first free <stem>-N. Jobs that race get different ones."""
    numbers = itertools.count(1)
    while True:
        with suppress(FileExistsError):
            (folder := parent / f"{stem}-{next(numbers)}").mkdir()
            return folder


def _remove_if_unused(folder: Path) -> None:
    if [file.name for file in folder.glob("*")] == [_LOCK]:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _writing(folder: Path, key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "It is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(f"Cannot write to {folder}. {cause}. Set {key} to a writable folder.") from None
