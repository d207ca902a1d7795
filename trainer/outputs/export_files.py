"""Tells the files of an export from those that were damaged, edited or added since."""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trainer.outputs.checksums import CHECKSUM_THREADS, FileChecksum, compute_checksums, find_mismatch
from trainer.outputs.disk import sync

Manifest = Mapping[str, FileChecksum]  # By path relative to the export.

_INDEX_FILE = "model.safetensors.index.json"
# The names from which transformers and PEFT load weights.
_WEIGHTS_NAME = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"
    r"|lora_adapter/adapter_model\.safetensors"
)


@dataclass(frozen=True)
class ExportStatus:
    damage: list[str]  # A description of each damaged file.
    edited: list[str]  # The names of files that differ, but are well-formed.


@dataclass(frozen=True)
class UserFiles:
    added: list[str]  # They stay in the export.
    conflicting: list[str]  # The new export replaces them, or they would be loaded instead of it.


def seal_export(directory: Path) -> dict[str, FileChecksum]:
    """Flush a new export to disk, and compute its manifest during that wait."""
    paths = [directory / name for name in _list_files(directory)]
    with ThreadPoolExecutor(1) as pool:
        manifest = pool.submit(compute_checksums, directory, paths)
        sync(*directory.rglob("*"), directory)
    return manifest.result()


def inspect_export(directory: Path, manifest: Manifest | None) -> ExportStatus:
    """Without a `manifest`, as in a legacy run directory, only the structure of the files can be checked."""
    if manifest is None:
        paths = [directory / name for name in _list_required_files(directory)]
        damage = [f"{path} is missing or incomplete" for path in paths if not _is_well_formed(path)]
        return ExportStatus(damage=damage, edited=[])
    mismatches = _find_mismatches(directory, manifest)
    edited = [
        name for name in mismatches if not _WEIGHTS_NAME.fullmatch(name) and _is_well_formed(directory / name)
    ]
    damage = [mismatch for name, mismatch in mismatches.items() if name not in edited]
    return ExportStatus(damage=damage, edited=edited)


def find_user_files(directory: Path, manifest: Manifest | None, new_export: Path) -> UserFiles:
    """The files in `directory` that its export did not write, or that changed after it did."""
    names = _list_files(directory)
    if manifest is None:
        exported = {name for name in names if _WEIGHTS_NAME.fullmatch(name)}
    else:
        exported = manifest.keys() - _find_mismatches(directory, manifest).keys()
    user_files = UserFiles(added=[], conflicting=[])
    for name in names:
        if name in exported or _have_same_content(directory / name, new_export / name):
            continue
        if _WEIGHTS_NAME.fullmatch(name) or os.path.lexists(new_export / name):
            user_files.conflicting.append(name)
        else:
            user_files.added.append(name)
    return user_files


def link_files(names: list[str], source: Path, destination: Path) -> None:
    """Make the files appear in `destination`, by hard link where the file system allows it."""
    for name in names:
        target = destination / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source / name, target, follow_symlinks=False)
        except OSError:
            shutil.copy2(source / name, target, follow_symlinks=False)
            if not target.is_symlink():
                sync(target)


def copy_empty_directories(source: Path, destination: Path) -> None:
    """A Git repository, for example, is not valid without its empty `refs` directory."""
    root = source.resolve()
    for directory, directory_names, file_names in root.walk():
        if not directory_names and not file_names:
            with suppress(FileExistsError, NotADirectoryError):  # The new export has a file of that name.
                (destination / directory.relative_to(root)).mkdir(parents=True, exist_ok=True)


def _list_files(directory: Path) -> list[str]:
    """A symbolic link counts as a file, even if it leads to a directory."""
    paths = [parent / name for parent, _, names in directory.resolve().walk() for name in names]
    return sorted(path.relative_to(directory.resolve()).as_posix() for path in paths)


def _list_required_files(directory: Path) -> list[str]:
    names = ["config.json"]
    if _is_well_formed(directory / _INDEX_FILE):
        index = json.loads((directory / _INDEX_FILE).read_bytes())
        names += sorted(set(index.get("weight_map", {}).values()))
    else:
        names.append(_INDEX_FILE if (directory / _INDEX_FILE).exists() else "model.safetensors")
    optional_names = ("tokenizer.json", "tokenizer_config.json", "lora_adapter/adapter_model.safetensors")
    return names + [name for name in optional_names if (directory / name).exists()]


def _find_mismatches(directory: Path, manifest: Manifest) -> dict[str, str]:
    with ThreadPoolExecutor(CHECKSUM_THREADS) as pool:
        mismatches = pool.map(find_mismatch, [directory / name for name in manifest], manifest.values())
    return {name: mismatch for name, mismatch in zip(manifest, mismatches, strict=True) if mismatch}


def _is_well_formed(path: Path) -> bool:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy"):  # It compares the header with the size of the file.
                return True
        content = path.read_bytes()
        if path.suffix == ".json":
            json.loads(content)
        return bool(content) and b"\0" not in content
    except (OSError, ValueError, SafetensorError):
        return False


def _have_same_content(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)
