"""`data.custom_cls`: a user's torch Dataset as a table, and the base class that verl gives it."""

import copy
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress, dropwhile
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
from omegaconf import DictConfig, OmegaConf
from torch.utils.data import Dataset

from sharding.errors import UserError, brief
from trainer.config.schema import DataConfig
from trainer.data.arrow_values import find_padded_columns, remove_null_fields
from trainer.data.sources import Split, import_datasets, open_table
from trainer.data.tables import Row, Table, compute_file_digest
from trainer.plugins import PluginError, describe, load_object
from trainer.rewards.scorers.verl_names import provide

MODEL_INPUTS = ("input_ids", "attention_mask", "position_ids", "raw_prompt_ids", "dummy_tensor")
_MAY_HOLD_MEDIA = ("image", "audio", "multi_modal_data", "raw_prompt")


class RLHFDataset(Dataset):
    """Rows in `dataframe`, a `datasets.Dataset`. Sampling, filtering and truncation act on its items."""

    def __init__(
        self,
        data_files: Any,
        tokenizer: Any,
        config: DictConfig,
        processor: Any = None,
        max_samples: int = -1,
    ) -> None:
        self.data_files = [data_files] if isinstance(data_files, str) else list(data_files)
        self.original_data_files = list(self.data_files)
        self.tokenizer, self.processor, self.config = tokenizer, processor, config
        self.max_samples, self.num_workers = max_samples, None
        for key, field in DataConfig.model_fields.items():  # verl's subclasses read these as attributes.
            vars(self).setdefault(key, config.get(key, field.default))
        self._download()
        self._read_files_and_tokenize()

    def __len__(self) -> int:
        return len(self.dataframe)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = dict(self.dataframe[index])
        row["raw_prompt"] = self._build_messages(row)
        extra = row["extra_info"] = row.get("extra_info") or {}
        for key, default in (("index", 0), ("tools_kwargs", {}), ("interaction_kwargs", {})):
            row.setdefault(key, extra.get(key, default))
        return row

    def _download(self, use_origin_parquet: bool = False) -> None:
        """Files are read where they are."""

    def _read_files_and_tokenize(self) -> None:
        datasets = import_datasets("A data.custom_cls that extends RLHFDataset")
        split = self.config.get("hub_split", "train")
        tables = [open_table(str(source), split, None) for source in self.data_files]
        rows = [row for table in tables for row in table.scan()]
        names = dict.fromkeys(name for row in rows for name in row)
        self.dataframe = datasets.Dataset.from_dict({name: [row.get(name) for row in rows] for name in names})
        self.dataframe = self.maybe_filter_out_long_prompts(self.dataframe)

    def maybe_filter_out_long_prompts(self, dataframe: Any = None) -> Any:
        return dataframe

    def _build_messages(self, example: dict[str, Any]) -> Any:
        return example[self.config.get("prompt_key", "prompt")]


class CustomTable(Table):
    def __init__(self, dataset: Any, name: str, tokenizer: Any, data: DataConfig) -> None:
        self._dataset, self._name, self._tokenizer, self._prompt_key = (
            dataset,
            name,
            tokenizer,
            data.prompt_key,
        )
        self._media = {data.image_key, data.audio_key, data.prompt_key, *_MAY_HOLD_MEDIA}
        self._length = len(dataset)
        # Items that come from a `datasets.Dataset` have Arrow's null padding.
        table = getattr(getattr(getattr(dataset, "dataframe", dataset), "data", None), "table", None)
        self._is_padded = isinstance(table, pa.Table) and bool(find_padded_columns(table))

    def __len__(self) -> int:
        return self._length

    def row(self, index: int) -> Row:
        origin = f"{self._name}, item {index}"
        with _blamed_on(origin):
            item = self._dataset[index]
            if not isinstance(item, Mapping):
                return Row(item, origin)
            item = {
                key: _plain(value, key in self._media)
                for key, value in item.items()
                if key != "multi_modal_inputs"
            }
            ids = self._token_ids(item)
        columns = {key: value for key, value in item.items() if key not in MODEL_INPUTS}
        if self._is_padded:
            columns = {key: remove_null_fields(value) for key, value in columns.items()}
        self.has_token_ids |= bool(ids)
        if "raw_prompt" in columns:
            columns[self._prompt_key] = columns.pop("raw_prompt")
        elif ids and self._prompt_key not in columns:
            columns[self._prompt_key] = self._tokenizer.decode(ids)
        return Row(columns, origin, ids)

    def _token_ids(self, item: dict[str, Any]) -> list[int]:
        if ids := item.get("raw_prompt_ids"):
            return ids
        padded = item.get("input_ids") or []
        if mask := item.get("attention_mask"):
            return list(compress(padded, mask))
        return list(dropwhile(lambda token: token == self._tokenizer.pad_token_id, padded))


def open_custom(
    data: DataConfig, tokenizer: Any, processor: Any, sources: Sequence[str], split: Split, max_samples: int
) -> Table:
    assert data.custom_cls.path and data.custom_cls.name
    package = ModuleType("verl.utils.dataset")
    vars(package).update(__path__=[], RLHFDataset=RLHFDataset)
    provide({package.__name__: package, f"{package.__name__}.rl_dataset": sys.modules[__name__]})
    try:
        build = load_object(data.custom_cls.path, data.custom_cls.name)
    except PluginError as error:
        raise UserError(f"data.custom_cls: {error}") from None
    name = f"{data.custom_cls.name} on data.{split}_files"
    arguments = {
        "data_files": [str(Path(source).expanduser()) if source[:1] == "~" else source for source in sources],
        "tokenizer": tokenizer,
        "processor": processor,
        "config": OmegaConf.create(data.model_dump() | data.custom_cls.options | {"hub_split": split}),
    }
    with _blamed_on(name):
        signature = describe(build)
        if "max_samples" in signature["keywords"] or signature["any_keyword"]:
            arguments["max_samples"] = max_samples
        table = CustomTable(build(**arguments), name, tokenizer, data)
    if not len(table):
        raise UserError(f"{name} has no items. Correct data.custom_cls or its files.")
    # Items are not hashed, because a class may generate other ones in every process.
    paths = [Path(source).expanduser() for source in sources]
    table.file_digest = b"".join(compute_file_digest(path) for path in paths if path.is_file())
    return table


@contextmanager
def _blamed_on(origin: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A plugin raises what it likes.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"{origin}: {type(error).__name__} at {frame.filename}:{frame.lineno}: {brief(error)}. "
            "Correct data.custom_cls or its files."
        ) from error


def _plain(value: Any, is_media: bool) -> Any:
    """A copy without tensors, as rows travel to graders. They become lists, or arrays if they are media."""
    if isinstance(value, Mapping):
        return {key: _plain(item, is_media) for key, item in value.items()}
    if isinstance(value, list) or (is_media and isinstance(value, tuple)):
        return type(value)(_plain(item, is_media) for item in value)
    if not hasattr(value, "tolist"):
        return copy.deepcopy(value)
    return np.asarray(value).copy() if is_media and np.ndim(value) else value.tolist()
