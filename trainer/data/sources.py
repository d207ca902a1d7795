"""What an entry of `data.train_files` may name: a file, a `datasets` folder or a hub data set."""

import re
from pathlib import Path
from types import ModuleType
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from sharding.errors import UserError, brief
from trainer.data.csv_table import CsvTable
from trainer.data.json_table import read_json
from trainer.data.tables import ArrowTable, DatasetTable, Table, batch_rows, compute_file_digest
from trainer.data.text_files import decode_text

Split = Literal["train", "val"]
SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
DEFAULT_SPLITS = {"train": ("train",), "val": ("test", "validation")}
DATASET = re.compile(r"(?P<name>.*?)(?::(?P<config>[^:@/]+))?(?:@(?P<split>[^:@/]+))?", re.DOTALL)
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_table(source: str, split: Split, prompt_key: str | None) -> Table:
    path = Path(source).expanduser()
    if path.is_file():
        table = _read_file(path, prompt_key)
        table.file_digest = compute_file_digest(path)
    else:
        table = _read_dataset(source, split)
    if not len(table):
        raise UserError(f"{source} has no rows. Fill it, or take it out of data.{split}_files.")
    return table


def import_datasets(purpose: str) -> ModuleType:
    try:
        import datasets
    except ImportError:
        raise UserError(f"{purpose} needs the datasets library: pip install 'hotbunk[hub]'.") from None
    return datasets


def _read_file(path: Path, prompt_key: str | None) -> Table:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path} is in no known format. Give a file that ends in {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            return _read_parquet(path)
        if suffix in (".csv", ".tsv"):
            text = decode_text(path.read_bytes(), str(path))
            return CsvTable(text, "," if suffix == ".csv" else "\t", prompt_key, str(path))
        return read_json(path.read_bytes(), prompt_key, str(path))
    except (OSError, pa.ArrowException) as error:
        raise UserError(
            f"Cannot read {path}: {brief(error)}. Check that it is a whole, readable {suffix} file."
        ) from None


def _read_parquet(path: Path) -> Table:
    # In batches, because decoding a large row group at once briefly takes twice its memory.
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        size = sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups))
        batches = file.iter_batches(4 * batch_rows(size, file.metadata.num_rows))
        return ArrowTable(pa.Table.from_batches(batches, file.schema_arrow), str(path))


def _read_dataset(source: str, split: Split) -> Table:
    match = DATASET.fullmatch(source)
    assert match
    name, config, chosen = (source, None, None) if Path(source).expanduser().is_dir() else match.groups()
    folder = Path(name).expanduser()
    local = bool(name) and folder.is_dir()
    if not local and (folder.suffix.lower() in SUFFIXES or not HUB_NAME.fullmatch(name)):
        raise UserError(
            f"There is no file {Path(source).expanduser().absolute()}. Correct data.{split}_files."
        )
    what = (
        f"The folder {source}" if local else f"{source} is no file or folder here, and as a hub data set it"
    )
    datasets = import_datasets(what)
    try:
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            found = datasets.load_from_disk(str(folder))
        else:
            found = datasets.load_dataset(str(folder) if local else name, config)
    except Exception as error:  # The hub, the network and every builder have their own.
        raise UserError(
            f"{what} does not load: {brief(error.__cause__ or error)}. Correct data.{split}_files: "
            "it takes files, folders and owner/name[:config][@split]."
        ) from None
    if not isinstance(found, dict):
        return DatasetTable(found, source)
    wanted = (chosen,) if chosen else DEFAULT_SPLITS[split]
    for candidate in wanted:
        if candidate in found:
            return DatasetTable(found[candidate], f"{source.removesuffix(f'@{chosen}')}@{candidate}")
    raise UserError(
        f"{source} has no split {' or '.join(wanted)}; it has {', '.join(found)}. "
        f"End the entry of data.{split}_files in @ and one of these."
    )
