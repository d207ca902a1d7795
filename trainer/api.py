"""`trainer.train`: a run from Python, as in a notebook. It writes its arguments as files, and runs those."""

import base64
import hashlib
import itertools
import json
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

Rows = Iterable[Mapping[str, Any]] | str | os.PathLike[str]

_WRITE_ADVICE = "Set trainer.default_local_dir to a writable directory."
_PLUGIN = '''"""Works only during the call of trainer.train that wrote it."""

import pickle
import sys
from pathlib import Path

_folders, _functions = pickle.loads(Path(__file__).with_suffix(".pickle").read_bytes())
sys.path[:] = dict.fromkeys(_folders + sys.path)  # What the caller imported is pickled only by name.
globals().update(pickle.loads(_functions))
'''


def train(
    model: str | os.PathLike[str],
    rows: Rows,
    reward: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    *,
    val_rows: Rows | None = None,
    config_name: str = "grpo",
    overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Train, or resume, and return the run's folder. Bad input raises a ValueError.

    Args:
        rows: Dicts, a `datasets.Dataset`, a pandas DataFrame, or a file.
        reward: A function in verl's or TRL's style, or several. None leaves it to the config.
        overrides: By the keys of the command line.
    """
    from trainer.config import load_settings
    from trainer.launch import ReportingSettings
    from trainer.main import start

    values: dict[str, Any] = {"actor_rollout_ref.model.path": str(model), **(overrides or {})}
    functions = _name_functions([reward] if callable(reward) else reward or [])
    if functions:  # The path depends on the config, whose checks already need to know the functions.
        values["custom_reward_function.path"] = "reward.py"
        values["custom_reward_function.name"] = list(functions)
    trainer = load_settings((), config_name, typed=values).config.trainer
    root = Path(trainer.default_local_dir).expanduser().absolute()
    for split, given in ("train", rows), ("val", val_rows):
        if given is not None:
            values[f"data.{split}_files"] = _write_rows(given, root / "inputs")
    with ExitStack() as stack:
        if functions:
            values["custom_reward_function.path"] = _lend_reward(functions, root / "inputs", stack)
        loaded = load_settings((), config_name, typed=values)
        settings = ReportingSettings(**vars(loaded), result_file=root / f".result-{uuid.uuid4().hex}")
        stack.callback(_remove_file, settings.result_file)
        if status := start(settings):
            raise RuntimeError(f"The run ended with status {status}. Its output says why.")
        return settings.read_directory() or root


def _remove_file(path: Path) -> None:
    if path.exists():  # `missing_ok` would raise if the run was rejected because a parent is a file.
        path.unlink()


def _write_rows(rows: Any, folder: Path) -> str:
    """Named by content, so that other rows are not taken for those of an earlier run."""
    from sharding.errors import UserError

    if isinstance(rows, str | os.PathLike):
        return str(rows)
    if isinstance(rows, Mapping):
        raise UserError("Give the rows as a list of dicts. Of a DatasetDict, give one split.")
    if hasattr(rows, "iloc"):  # pandas writes NaN in an empty cell.
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    text = "".join(f"{json.dumps(row, default=_as_json)}\n" for row in rows)
    return _write(folder / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.jsonl", text)


def _as_json(value: Any) -> Any:
    from rollout.media.files import open_media
    from sharding.errors import UserError

    if isinstance(value, bytes) or hasattr(value, "getbands"):  # A file's content, or a PIL image.
        data = value if isinstance(value, bytes) else open_media("image", value).data
        return {"data": base64.b64encode(data).decode()}
    if isinstance(value, os.PathLike):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UserError(f"A row holds {value!r:.60}, which JSON cannot. Convert it, or give a Parquet file.")


def _name_functions(functions: Sequence[Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    named: dict[str, Callable[..., Any]] = {}
    for index, function in enumerate(functions):
        name = getattr(function, "__name__", "")
        if not name.isidentifier() or name in named:
            name = f"reward_{index}"
        while name in named:
            name += "_"
        named[name] = function
    return named


def _lend_reward(functions: Mapping[str, Callable[..., Any]], directory: Path, stack: ExitStack) -> str:
    """Write a plugin that defines `functions`, and return its path.

    The pickle may hold secrets, so it is private and lasts only until `stack` closes.
    """
    import cloudpickle

    from sharding.errors import UserError, brief
    from trainer.outputs.function_fingerprint import compute_function_fingerprint

    try:
        pickled = cloudpickle.dumps(functions)
    except Exception as error:  # It holds whatever the function refers to.
        remedy = "Open files, locks and connections inside the function."
        if isinstance(error, NameError):
            remedy = "Import what its annotations name, or quote them."
        raise UserError(
            f"The reward function cannot be sent to another process: {brief(error)}. {remedy}"
        ) from None
    plugin = _reserve_plugin_path(directory, stack)
    if plugin.is_file() and not plugin.read_bytes().startswith(_PLUGIN.partition("\n")[0].encode()):
        raise UserError(f"{plugin} would be overwritten. Move it, or set another trainer.default_local_dir.")
    # A run compares its plugin's text with that of the earlier command, which must reflect the functions.
    fingerprint = compute_function_fingerprint(list(functions.values()))
    path = _write(plugin, f"{_PLUGIN}# Fingerprint of the functions: {fingerprint}\n")
    file = plugin.with_suffix(".pickle")
    stack.callback(file.unlink, missing_ok=True)
    file.touch(0o600)
    file.write_bytes(pickle.dumps(([str(Path(entry).absolute()) for entry in sys.path], pickled)))
    return path


def _reserve_plugin_path(directory: Path, stack: ExitStack) -> Path:
    """Reward workers that start later read the pickle again, so each live call needs files of its own."""
    from trainer.outputs import lock
    from trainer.outputs.disk import explained

    with explained(f"Cannot write to {directory}", _WRITE_ADVICE):
        directory.mkdir(parents=True, exist_ok=True)
        suffixes = itertools.chain([""], (f"_{index}" for index in itertools.count(1)))
        suffix = next(suffix for suffix in suffixes if lock.hold(directory / f".lock{suffix}", stack))
    return directory / f"reward{suffix}.py"


def _write(path: Path, text: str) -> str:
    from trainer.outputs.disk import explained, write_atomically

    with explained(f"Cannot write to {path.parent}", _WRITE_ADVICE):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{uuid.uuid4().hex}")  # Another call may be writing the same rows.
        write_atomically(temporary, text)
        temporary.replace(path)
    return str(path.absolute())
