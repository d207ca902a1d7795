"""Checkpoints as folders: their names, their record, and how they appear and go."""

import json
import re
import shutil
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sharding.errors import UserError
from trainer.config import Config, keys
from trainer.config.schema import UpdateConfig
from trainer.outputs.checksums import FileChecksum, find_size_mismatch
from trainer.outputs.disk import explained, sync, write_atomically
from trainer.outputs.fingerprints import InputFingerprint

VERSION = 1
RECORD, TRACKER = "checkpoint.json", "latest_checkpointed_iteration.txt"
FROM_VERL = (
    "verl's checkpoints, which cannot be resumed here. To start from their weights, merge "
    "global_step_N/actor with `python -m verl.model_merger merge`, give the result as "
    f"{keys.M}.path, and set another trainer.default_local_dir."
)
_NODES = {"actor": keys.A, "critic": "critic"}
_RECORD_CHECKSUM = "record_checksum"  # In checkpoint.json, of all its other fields.


class DamagedCheckpointError(UserError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"Cannot load {path}, which is damaged: {problem}.")
        self.path = path
        self.problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.problem)


class Part(BaseModel):
    """What a checkpoint holds of one learner, beside the tensors in the folder of its name."""

    contents: list[str]
    optimizer: str
    schedule: dict[str, Any] = {}
    scalars: dict[str, Any] = {}  # The entries of the optimizer's state that are not tensors.


class Record(BaseModel):
    """What checkpoint.json holds. A change that old readers would get wrong needs a new VERSION."""

    version: int = VERSION
    step: int
    automatic: bool = False  # The next checkpoint replaces it.
    rows: int  # Of the training data.
    checksums: list[int] = []  # Of some of those rows.
    counters: dict[str, Any]
    learners: dict[str, Part]
    # Legacy checkpoints have none of these.
    files: dict[str, FileChecksum] = {}  # Of those that a resume reads, by relative path.
    frozen_weights: dict[str, str] = {}  # A fingerprint for each model that has any.
    settings: dict[str, Any] = {}  # The config's keys that affect the result.
    inputs: InputFingerprint | None = None

    def other_rows(self, rows: int, checksums: Sequence[int]) -> str | None:
        """How the training data differs from this record's, unless only a few rows were mended."""
        if rows != self.rows:
            return f"{self.rows:,} rows, but data.train_files now has {rows:,}"
        changed = [old != new for old, new in zip(self.checksums, checksums, strict=False)]
        if 2 * sum(changed) > len(changed):
            return f"other rows than data.train_files has: {sum(changed)} of {len(changed)} samples differ"
        return None


def learners(config: Config) -> dict[str, Any]:
    nodes: dict[str, UpdateConfig] = {"actor": config.actor}
    return nodes | ({"critic": config.critic} if config.has_critic else {})


def origin(config: Config) -> Path | None:
    path = config.trainer.resume_from_path
    return Path(path).expanduser().resolve() if path else None


def check_keys(config: Config) -> None:
    if (config.trainer.resume_mode == "resume_path") != bool(origin(config)):
        raise UserError("trainer.resume_mode=resume_path and trainer.resume_from_path go together. Set both.")
    for role, node in learners(config).items():
        key, contents = f"{_NODES[role]}.checkpoint", node.checkpoint
        saved, loaded = set(contents.save_contents), set(contents.load_contents) - {"hf_model"}
        if "model" not in saved & loaded:
            raise UserError(f"A run cannot resume without weights. Put model in {key}.*_contents.")
        if loaded - saved and not origin(config):
            raise UserError(f"{key}.load_contents has {min(loaded - saved)}. Add that to save_contents.")
        if role == "critic" and "hf_model" in saved:
            raise UserError(f"Only the policy can be exported. Remove hf_model from {key}.save_contents.")


def listed(folder: Path) -> list[Path]:
    """Our checkpoints, oldest first. Each is complete, because it got its name last."""
    found = [file.parent for file in folder.resolve().glob(f"global_step_*/{RECORD}")]
    steps = {path: re.fullmatch(r"global_step_(\d+)", path.name) for path in found}
    return [path for _, path in sorted((int(step[1]), path) for path, step in steps.items() if step)]


def list_with_damaged(directory: Path) -> list[Path]:
    """As `listed`, with those that have lost their record. Oldest first."""
    paths = {
        *listed(directory),
        *(file.parents[1] for file in directory.resolve().glob("global_step_*/*/*.distcp")),
    }
    matches = {path: re.fullmatch(r"global_step_(\d+)", path.name) for path in paths}
    return [path for _, path in sorted((int(match[1]), path) for path, match in matches.items() if match)]


def is_from_verl(path: Path) -> bool:
    return (path / "data.pt").exists() or any(path.glob("actor/*.pt"))


def read(path: Path) -> Record:
    if is_from_verl(path):
        raise UserError(f"{path} is one of {FROM_VERL}")
    file = path / RECORD
    if not file.exists() and any(path.glob("*/*.distcp")):
        raise DamagedCheckpointError(path, f"{file} is missing")
    with explained(f"{path} is not a usable checkpoint", "Name a global_step_N as trainer.resume_from_path."):
        content = file.read_bytes()
    try:
        fields = json.loads(content)
        version = fields["version"]
        record = Record.model_validate(fields) if version == VERSION else None
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpointError(path, f"{file} is incomplete or malformed") from None
    if record is None:
        raise UserError(
            f"{path} has checkpoint format {version}, but this release reads format {VERSION}. "
            "Resume it with the release that wrote it."
        )
    checksum = fields.pop(_RECORD_CHECKSUM, None)
    if checksum is not None and checksum != _compute_record_checksum(fields):
        raise DamagedCheckpointError(path, f"{file} does not match its checksum")
    return record


def read_if_intact(path: Path) -> Record | None:
    try:
        return read(path)
    except DamagedCheckpointError:
        return None


def find_incomplete_file(path: Path) -> str | None:
    """Describe a file of the checkpoint that is missing or has the wrong size. No tensor is read."""
    try:
        files = read(path).files
    except DamagedCheckpointError as error:
        return error.problem
    mismatches = (
        find_size_mismatch(path / name, checksum.size)
        for name, checksum in files.items()
        if (path / name).parent.is_dir()
    )
    return next(filter(None, mismatches), None)


def _compute_record_checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def to_load(path: Path, config: Config, *, everything: bool) -> Record:
    """The record, cut down to what this run takes from it."""
    record, parts = read(path), {}
    for role, node in learners(config).items():
        if role not in record.learners or not (path / role).is_dir():
            raise UserError(f"{path} holds no {role}. Name another checkpoint as trainer.resume_from_path.")
        part, key = record.learners[role], f"{_NODES[role]}.checkpoint.load_contents"
        asked = part.contents if everything else node.checkpoint.load_contents
        wanted = {"model"} if config.trainer.val_only else set(asked) - {"hf_model"}
        if missing := wanted - set(part.contents):
            raise UserError(f"{path / role} was saved without {min(missing)}. Remove that from {key}.")
        if "optimizer" in wanted and part.optimizer != node.optim.optimizer:
            raise UserError(
                f"{path / role} holds the state of {part.optimizer}, but optim.optimizer is "
                f"{node.optim.optimizer}. Change that back, or remove optimizer from {key}."
            )
        parts[role] = part.model_copy(update={"contents": sorted(wanted)})
    return record.model_copy(update={"learners": parts})


def staging(folder: Path, step: int) -> Path:
    return folder / f".global_step_{step}.partial"


def publish(folder: Path, record: Record) -> Path:
    """Once every rank has written its files. The rename fails on a folder that someone else filled."""
    staged, path = staging(folder, record.step), folder / f"global_step_{record.step}"
    fields = json.loads(json.dumps(record.model_dump()))  # As `read` will see them.
    fields[_RECORD_CHECKSUM] = _compute_record_checksum(fields)
    (staged / RECORD).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
    sync(*staged.rglob("*"), staged, *folder.glob("metrics.jsonl"))
    if not (path / RECORD).exists():
        staged.rename(path)
    sync(folder)
    write_atomically(folder / TRACKER, str(record.step))
    return path


def prune(folder: Path, config: Config) -> None:
    """Never the newest, the one that the user named, or one that cannot be read."""
    paths, automatic = listed(folder), {}
    for path in paths:
        with suppress(UserError):
            automatic[path] = read(path).automatic
    scheduled = [path for path in automatic if not automatic[path]]
    limits = {
        "actor": config.trainer.max_actor_ckpt_to_keep,
        "critic": config.trainer.max_critic_ckpt_to_keep,
    }
    for path in automatic.keys() - {paths[-1], origin(config)}:
        held = [role for role in limits if (path / role).exists()]
        over = [role for role in held if path in scheduled[: -(limits[role] or len(paths))]]
        for doomed in [path] if automatic[path] or over == held else [path / role for role in over]:
            # Renamed first, so that a kill cannot leave half of it under a good name.
            shutil.rmtree(doomed.rename(folder / f".{path.name}.{doomed.name}.pruned"))


def clear_debris(folder: Path) -> None:
    for path in folder.glob(".global_step_*"):
        shutil.rmtree(path, ignore_errors=True)
