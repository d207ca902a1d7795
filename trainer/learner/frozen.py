"""Fingerprints of frozen weights, which a resumed run reads from the original model again."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from sharding.errors import UserError
from sharding.world import World
from trainer.config import Config
from trainer.config.keys import M
from trainer.outputs import saves
from trainer.outputs.checksums import CHECKSUM_THREADS
from trainer.outputs.config_changes import are_equivalent, flatten_config
from trainer.outputs.resume import ResumePoint
from trainer.outputs.run_state import NEW_RUN_ADVICE

_PATH_KEYS = {
    "actor": f"{M}.path",
    "reference": f"{M}.path",
    "critic": "critic.model.path",
    "reward model": "reward.reward_model.model_path",
}


def compute_weights_fingerprint(weights: Mapping[str, Tensor], world: World) -> str:
    """A digest of every byte of `weights`, which does not depend on the layout of ranks or of files.

    Every rank must call this with the same weights, and reads only its part of them.
    """
    local_names = sorted(weights)[world.rank :: world.size]
    local_checksums = {}
    with ThreadPoolExecutor(CHECKSUM_THREADS) as pool:
        checksums = pool.map(_compute_tensor_checksum, [weights[name] for name in local_names])
        for name, checksum in zip(local_names, checksums, strict=True):
            local_checksums[name] = checksum
            world.progress()
    entries = sorted(entry for part in world.gather(local_checksums) for entry in part.items())
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()


def check_frozen_weights(config: Config, start: ResumePoint, fingerprints: Mapping[str, str]) -> None:
    """Reject frozen weights, given as `fingerprints` by role, that differ from those of the checkpoint."""
    if start.checkpoint is None:
        return
    path, record = start.checkpoint
    settings = flatten_config(config)
    for role, fingerprint in fingerprints.items():
        if record.frozen_weights.get(role, fingerprint) == fingerprint:
            continue
        key = _PATH_KEYS[role]
        # A branch may change its objective by naming another reference or reward model.
        names_another_model = not are_equivalent(record.settings.get(key), settings[key])
        if role not in record.learners and path == saves.origin(config) and names_another_model:
            continue
        raise UserError(
            f"The weights in {key}={settings[key]} are not the frozen weights of the {role} that {path} "
            f"was trained with. Restore the original model. {NEW_RUN_ADVICE}"
        )


def _compute_tensor_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
