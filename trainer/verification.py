"""Verifies the files of a checkpoint before they are loaded. Every rank makes the same calls."""

import io
import zipfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from sharding.errors import UserError, brief
from sharding.world import Team
from trainer.checkpoint import read_index
from trainer.outputs import saves
from trainer.outputs.checksums import find_mismatch

FileCheck = Callable[[], str | None]  # Returns a description of the damage, if there is any.


def find_damaged_checkpoints(candidates: Sequence[Path], team: Team) -> dict[Path, str]:
    """Verify `candidates` in order until one is intact. Returns the damage of those before it."""
    damage = {}
    for path in candidates:
        problem = _verify_checkpoint(path, team)
        if problem is None:
            break
        damage[path] = problem
    return damage


def _verify_checkpoint(path: Path, team: Team) -> str | None:
    """The ranks divide the files among themselves."""
    result: str | UserError | None = None
    try:
        checks = _list_checks(path)[team.rank :: team.size]
        result = next(filter(None, (check() for check in checks)), None)
    except saves.DamagedCheckpointError as error:
        result = error.problem
    except UserError as error:
        result = error
    except OSError as error:  # This is no proof of damage: a network file system can fail and recover.
        result = UserError(f"Cannot read the checkpoint {path}: {brief(error)}.")
    result = next(filter(None, team.gather(result)), None)
    if isinstance(result, UserError):
        raise result
    return result


def _list_checks(path: Path) -> list[FileCheck]:
    record = saves.read(path)
    # A limit on the number of checkpoints removes the directory of one model, which is not damage.
    roles = [role for role in record.learners if (path / role).is_dir()]
    if record.files:
        return [
            partial(find_mismatch, path / name, checksum)
            for name, checksum in record.files.items()
            if name.partition("/")[0] in roles
        ]
    return [check for role in roles for check in _list_archive_checks(path, role)]


def _list_archive_checks(path: Path, role: str) -> list[FileCheck]:
    """A legacy checkpoint records no checksums, but torch stores each tensor as a zip archive with a CRC."""
    try:
        locations = list(read_index(path / role).storage_data.values())
    except PermissionError:
        raise
    except Exception as error:  # A damaged pickle can raise any exception.
        problem = f"{path / role / '.metadata'} cannot be read: {brief(error)}"
        raise saves.DamagedCheckpointError(path, problem) from None
    extents = defaultdict(list)
    for location in locations:
        extents[location.relative_path].append((location.offset, location.length))
    return [partial(_verify_archives, path / role / name, sorted(extents[name])) for name in sorted(extents)]


def _verify_archives(path: Path, extents: Sequence[tuple[int, int]]) -> str | None:
    """`extents` holds the offset and length of each archive in the file."""
    if not path.is_file():
        return f"{path} is missing"
    with path.open("rb") as file:
        for offset, length in extents:
            file.seek(offset)
            if not _is_intact_archive(file.read(length)):
                return f"{path} is incomplete or does not match its checksum, at offset {offset:,}"
    return None


def _is_intact_archive(content: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return bool(archive.namelist()) and archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError):
        return False
