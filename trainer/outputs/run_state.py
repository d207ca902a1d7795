"""hotbunk.json: the record of the run that a run directory holds."""

import json
import uuid
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from sharding.errors import UserError
from trainer.config import Config
from trainer.config.compose import flatten
from trainer.outputs.checksums import FileChecksum
from trainer.outputs.config_changes import FlatConfig, upgrade_legacy_config
from trainer.outputs.disk import write_atomically
from trainer.outputs.fingerprints import InputFingerprint

STATE_FILE = "hotbunk.json"
EXPORT_DIRECTORY = "huggingface"
NEW_RUN_ADVICE = (
    "To start a new run, set another trainer.experiment_name (or trainer.default_local_dir, if you set "
    "that), or trainer.resume_mode=disable to use a subdirectory."
)


class RunState(BaseModel):
    """A field added later needs a default, so that old files stay readable."""

    version: Literal[1] = 1
    config: dict[str, Any]
    total_steps: int = 0  # As planned. Dynamic sampling may run out of data and finish sooner.
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex[:16])
    job: str | None = None  # The launch that last wrote here.
    folder: str | None = None  # Where this file was written. A copy does not own the original's dumps.
    origin: str | None = None  # The checkpoint that trainer.resume_from_path named.
    dump_dirs: dict[str, str] = {}  # From the configured directory to the one in use.
    model: str = EXPORT_DIRECTORY
    exported_step: int | None = None
    finished: bool = False
    # A legacy run directory has neither of these.
    inputs: InputFingerprint | None = None
    export_files: dict[str, FileChecksum] | None = None

    @property
    def is_validation_only(self) -> bool:
        return self.config["trainer"].get("val_only", False)

    def get_flat_config(self, current: Config) -> FlatConfig:
        """The run's config, in the form that is compared with `current`."""
        flat_config = dict(flatten(self.config))
        return upgrade_legacy_config(flat_config, current) if self.inputs is None else flat_config


def read_state(directory: Path) -> RunState | None:
    path = directory / STATE_FILE
    try:
        return RunState.model_validate(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except PermissionError:
        raise UserError(
            f"{path} is readable only by the user who started that run. {NEW_RUN_ADVICE}"
        ) from None
    except ValueError:
        raise UserError(f"{path} is damaged, or is from a later release. {NEW_RUN_ADVICE}") from None


def write_state(directory: Path, state: RunState) -> None:
    """The file is private, because the config in it can hold secrets."""
    write_atomically(directory / STATE_FILE, json.dumps(state.model_dump(), indent=2) + "\n", private=True)
