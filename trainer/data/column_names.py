"""Maps column names as files spell them, such as `Ground Truth`, to the names that the trainer reads."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from sharding.errors import UserError
from trainer.config.schema import DataConfig

NESTED_GROUND_TRUTH = "reward_model.ground_truth"
GROUND_TRUTH_COLUMNS = ("ground_truth", NESTED_GROUND_TRUTH)
DICT_COLUMNS = ("reward_model", "extra_info", "multi_modal_data", "tools_kwargs", "interaction_kwargs")
_FLATTENED_COLUMNS = ("reward_model", "extra_info")  # pandas' json_normalize writes `extra_info.index`.
_SEPARATORS = re.compile(r"(?<=[^\W_])[\W_]+(?=[^\W_])")
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\ufeff\u200b"))

ColumnPath = tuple[str, ...]  # A column name, followed by a key if the value belongs inside a dict column.


@lru_cache(4096)
def normalize_name(name: str) -> str:
    """The form in which names are compared: no letter case, surrounding spaces or word separators."""
    visible = unicodedata.normalize("NFKC", name).translate(_INVISIBLE_CHARACTERS)
    return _SEPARATORS.sub("", visible.strip()).casefold()


def find_matching_keys(keys: Iterable[Any], name: str) -> list[str]:
    expected = normalize_name(name)
    return [key for key in keys if isinstance(key, str) and normalize_name(key) == expected]


class ColumnNames:
    def __init__(self, config: DataConfig) -> None:
        self._prompt_key = config.prompt_key
        fixed_names = ("ground_truth", "agent_name", "image", "audio", *DICT_COLUMNS)
        media_keys = (config.image_key, config.audio_key, config.video_key)
        self._paths: dict[str, ColumnPath] = {
            normalize_name(NESTED_GROUND_TRUTH): ("reward_model", "ground_truth")
        }
        for name in (*fixed_names, *media_keys, config.reward_fn_key, config.prompt_key):
            self._paths[normalize_name(name)] = (name,)
        self._get_paths = lru_cache(1024)(self._resolve_paths)

    def __contains__(self, name: object) -> bool:
        """Whether checking a row for a single-turn run needs the file's column `name`."""
        path = self._find_path(name)
        return path is not None and path[0] != "extra_info"

    def normalize_row(self, row: Any) -> Any:
        """`row` under the trainer's column names. It is the same object if no name changes."""
        paths = self._get_paths(tuple(row)) if isinstance(row, dict) else None
        if paths is None:
            return row
        normalized: dict[str, Any] = {}
        for path, value in zip(paths, row.values(), strict=True):
            if len(path) == 1:
                normalized[path[0]] = value
            elif value is not None:
                normalized.setdefault(path[0], {})[path[1]] = value
        return normalized

    def _find_path(self, name: object) -> ColumnPath | None:
        if not isinstance(name, str):
            return None
        if path := self._paths.get(normalize_name(name)):
            return path
        parent, _, key = name.partition(".")
        for column in _FLATTENED_COLUMNS:
            if key and normalize_name(parent) == normalize_name(column):
                return column, key.strip()
        return None

    def _resolve_paths(self, names: tuple[str, ...]) -> list[ColumnPath] | None:
        """The destination of each column, or None if all keep their names."""
        paths: dict[str, ColumnPath] = {}
        for name in names:
            if path := self._find_path(name):
                _check_unique(name, path, paths)
                paths[name] = path
        # If the prompt column differs in case, that is the file's naming style, and it applies to all.
        is_recased = any(
            path == (self._prompt_key,) and name != name.lower() and self._prompt_key.islower()
            for name, path in paths.items()
        )
        for name in names:
            if name in paths:
                continue
            lowercase = re.sub(r"\s+", "_", str(name).strip()).lower()
            is_available = lowercase not in names and (lowercase,) not in paths.values()
            paths[name] = (lowercase,) if is_recased and is_available else (name,)
        if all(path == (name,) for name, path in paths.items()):
            return None
        return [paths[name] for name in names]


def _check_unique(name: str, path: ColumnPath, earlier_paths: dict[str, ColumnPath]) -> None:
    for other_name, other_path in earlier_paths.items():
        overlaps = path[: len(other_path)] == other_path[: len(path)]
        if overlaps or {".".join(path), ".".join(other_path)} == set(GROUND_TRUTH_COLUMNS):
            target = ".".join(path if len(path) < len(other_path) else other_path)
            raise UserError(
                f"the columns {other_name!r} and {name!r} both match {target!r}. Rename or remove one."
            )
