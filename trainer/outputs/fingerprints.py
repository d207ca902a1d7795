"""Fingerprints of a run's inputs, which can change while the config that names them stays the same."""

import datetime
import decimal
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from sharding.errors import UserError
from trainer.config import Config
from trainer.config.keys import A, M, R
from trainer.outputs.checksums import compute_checksum
from trainer.outputs.config_changes import flatten_config

if TYPE_CHECKING:
    from trainer.data import Prompts

_SAMPLED_ROWS = 32
_SAMPLED_BLOCKS = 256  # Of each weights file. Reading all of it would delay every start.
_SAMPLED_BLOCK_BYTES = 4096
_FILE_KEYS = [
    "reward.custom_reward_function.path",
    "data.custom_cls.path",
    f"{R}.multi_turn.tool_config_path",
    f"{R}.multi_turn.function_tool_path",
    f"{R}.multi_turn.interaction_config_path",
    f"{R}.agent.path",
    f"{R}.agent.agent_loop_config_path",
]
_FUNCTION_KEYS = [  # Their values can be `file.py:function`.
    "algorithm.adv_estimator",
    "algorithm.kl_penalty",
    f"{A}.kl_loss_type",
    f"{A}.policy_loss.loss_mode",
]
_MODEL_KEYS = [
    f"{M}.path",
    f"{M}.tokenizer_path",
    f"{M}.lora_adapter_path",
    "critic.model.path",
    "critic.model.lora_adapter_path",
    "reward.reward_model.model_path",
]
_WEIGHT_PATTERNS = ("model*.safetensors", "adapter_model.*", "pytorch_model*.bin")
_SETTING_PATTERNS = ("*config.json", "tokenizer.*", "chat_template.*")


class InputFingerprint(BaseModel):
    data: str | None = None  # Of every column of every training row.
    # For each column, its checksum in each sampled row. None where the row lacks it or is filtered out.
    columns: dict[str, list[int | None]] = {}
    files: dict[str, int] = {}  # Of plugins and models on local paths, by the key that names them.

    def find_changes(self, current: "InputFingerprint") -> list[str]:
        changes = []
        if self.data and current.data and self.data != current.data:
            changes.append("data.train_files: the content changed")
        for key, checksum in self.files.items():
            if current.files.get(key, checksum) != checksum:
                changes.append(f"{key}: the content changed")
        return changes

    def find_replaced_data(self, current: "InputFingerprint") -> str | None:
        """Describe how the data of `current` differs, unless only a few of its rows were corrected."""
        if not self.data or self.data == current.data:
            return None
        if not self.columns:
            return "other data than data.train_files has"
        for name, checksums in self.columns.items():
            if name not in current.columns:
                return f"rows with the column {name!r}, which data.train_files now lacks"
            pairs = [pair for pair in zip(checksums, current.columns[name], strict=False) if None not in pair]
            changed_count = sum(previous != checksum for previous, checksum in pairs)
            if 2 * changed_count > len(pairs):
                return (
                    f"other rows than data.train_files has: the column {name!r} differs in "
                    f"{changed_count} of {len(pairs)} samples"
                )
        return None


class RunInputs(BaseModel):
    """What a command trains on, in the form that is compared with an earlier run."""

    total_steps: int
    row_count: int
    row_checksums: list[int] = []  # Of the prompt, ground truth and media of sampled rows.
    fingerprint: InputFingerprint = InputFingerprint()


def describe_inputs(config: Config, prompts: "Prompts | None", total_steps: int) -> RunInputs:
    """Every rank must call this, because sampling rows of `prompts` can filter them out."""
    if prompts is None:
        return RunInputs(total_steps=total_steps, row_count=0)
    fingerprint = InputFingerprint(
        data=prompts.compute_fingerprint(),
        columns=_compute_column_checksums(_sample_rows(config, prompts)),
        files=compute_file_fingerprints(config),
    )
    return RunInputs(
        total_steps=total_steps,
        row_count=len(prompts.rows),
        row_checksums=prompts.checksums,
        fingerprint=fingerprint,
    )


def compute_file_fingerprints(config: Config) -> dict[str, int]:
    values = flatten_config(config)
    if not config.has_critic:
        values["critic.model.path"] = None
    fingerprints = {}
    for key in (*_FILE_KEYS, *_FUNCTION_KEYS, *_MODEL_KEYS):
        name = values[key].rpartition(":")[0] if key in _FUNCTION_KEYS else values[key]
        if not name:
            continue
        path = Path(name.removeprefix("file://")).expanduser()
        with suppress(OSError):  # The code that loads an unreadable file reports it.
            if path.is_file():
                fingerprints[key] = compute_checksum(path).crc32
            elif path.is_dir() and key in _MODEL_KEYS:
                fingerprints[key] = _compute_model_fingerprint(path)
    return fingerprints


def _compute_model_fingerprint(directory: Path) -> int:
    checksums = [compute_checksum(path).crc32 for path in _list_files(directory, _SETTING_PATTERNS)]
    checksums += [_compute_sampled_checksum(path) for path in _list_files(directory, _WEIGHT_PATTERNS)]
    return zlib.crc32(json.dumps(checksums).encode())


def _list_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in directory.glob(pattern) if path.is_file())


def _compute_sampled_checksum(path: Path) -> int:
    size = path.stat().st_size
    checksum = 0
    with path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(_SAMPLED_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_SAMPLED_BLOCK_BYTES), checksum)
    return checksum


def _sample_rows(config: Config, prompts: "Prompts") -> list[Mapping[str, Any]]:
    if config.data.custom_cls.path:
        return _sample_file_rows(config.data.train_files)
    rows: list[Mapping[str, Any]] = []
    for index in _spread_indices(len(prompts.rows)):
        taken = prompts.take([prompts.rows[index]])
        rows.append(taken[0].row if taken else {})
    return rows


def _sample_file_rows(sources: Sequence[str]) -> list[Mapping[str, Any]]:
    """A `custom_cls` may generate other items in every process, so its files are sampled instead."""
    from trainer.data.sources import open_table

    rows = []
    for source in sources:
        if not Path(source).expanduser().is_file():
            continue
        try:
            table = open_table(source, "train", None)
            rows += [table.row(index).columns for index in _spread_indices(len(table))]
        except UserError:  # Only the class can read this format.
            return []
    return [row for row in rows if isinstance(row, Mapping)]


def _spread_indices(count: int) -> list[int]:
    sample_count = min(count, _SAMPLED_ROWS)
    return [index * count // sample_count for index in range(sample_count)]


def _compute_column_checksums(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[int | None]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {
        str(name): [_compute_value_checksum(row[name]) if name in row else None for row in rows]
        for name in names
    }


def _compute_value_checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(_to_canonical_json(value)).encode())


def _to_canonical_json(value: Any) -> Any:
    """The result is stored, so it depends neither on the process nor on the order of keys."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return [[str(key), _to_canonical_json(value[key])] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return [_to_canonical_json(item) for item in value]
    if isinstance(value, bytes):
        return zlib.crc32(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    return type(value).__name__
