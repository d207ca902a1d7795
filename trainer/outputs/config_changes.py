"""Compares the config of a command with that of an earlier run, in the keys that affect the result."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from algorithms.losses import POLICY_LOSSES
from trainer.config import Config, keys
from trainer.config.compose import DEFAULTS, flatten
from trainer.config.keys import REF, A, M, R
from trainer.outputs.values import redact

FlatConfig = dict[str, Any]  # Values by dotted key.

EPOCHS_KEY = "trainer.total_epochs"
STEPS_KEY = "trainer.total_training_steps"
_ACTOR_AGGREGATION_KEY = f"{A}.loss_agg_mode"
_LOSS_MODE_KEY = f"{A}.policy_loss.loss_mode"
_METRIC_KEY = "algorithm.filter_groups.metric"
_TOOL_FORMAT_KEY = f"{R}.multi_turn.format"
_OPEN_NODES = [key for key, default in DEFAULTS.items() if default == {}]
_MAX_VALUE_CHARACTERS = 200
# `redact` also hides values under names such as answer_key and stop_token, which do affect the result.
_AMBIGUOUS_NAME = re.compile(r"(?!.*(?:api|access|auth|bearer|secret))\w+_(?:key|token)s?", re.IGNORECASE)
_CREDENTIAL_VALUE = re.compile(r"[\w.+/=-]{16,}")

# These change the trained model by rounding at most. Any other key affects the result, so a new key does
# until it is listed here.
_NEUTRAL_NAMES = {
    ("data",): "val_* validation_shuffle",
    (M, "critic.model", "reward.reward_model"): "trust_remote_code enable_gradient_checkpointing",
    (A, REF, "critic"): "ulysses_* use_torch_compile use_dynamic_bsz checkpoint",
    (A, "critic"): "ppo_micro_batch_size* ppo_max_token_len_per_gpu forward_*",
    (f"{A}.fsdp_config", f"{REF}.fsdp_config", "critic.fsdp"): "fsdp_size *offload*",
    (R, REF): "log_prob_*",
    (R,): "*_parallel_size gpu_memory_utilization max_num_* enforce_eager update_weights_* server_* val_*",
    (f"{R}.agent", "reward"): "num_workers max_concurrent",
    (f"{R}.multi_turn",): "max_parallel_calls",
    ("algorithm.filter_groups",): "max_num_gen_batches max_tied_groups",
    ("reward",): "retries max_worker_memory_mb max_failure_share overlong_buffer.log",
    ("reward.reward_model",): "micro_batch_size_per_gpu use_dynamic_bsz forward_*",
    ("trainer",): "val_* test_freq log* *_name *_dir resume_* save_* max_*_ckpt_to_keep dry_run "
    "n_gpus_per_node nnodes max_restarts *_timeout device*",
}
_NEUTRAL_KEYS = [
    f"{node}.{name}" for nodes, names in _NEUTRAL_NAMES.items() for node in nodes for name in names.split()
]
# Free-form dicts can hold secrets that `redact` does not recognise, and a checkpoint is not private.
_UNRECORDED_KEYS = [key for key in _OPEN_NODES if not key.endswith("override_optimizer_config")]


class ConfigChange(NamedTuple):
    key: str
    previous: Any
    current: Any

    def __str__(self) -> str:
        return f"{self.key}: {format_value(self.previous)} -> {format_value(self.current)}"


def format_value(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _MAX_VALUE_CHARACTERS else f"{text[:_MAX_VALUE_CHARACTERS]}..."


def flatten_config(config: Config) -> FlatConfig:
    return dict(flatten(config.model_dump(mode="json")))


def extract_settings(config: Config) -> FlatConfig:
    """The values that a checkpoint records of the config that trained it."""
    return {
        key: redact(value, key)
        for key, value in flatten_config(config).items()
        if not keys.matches(key, [*_NEUTRAL_KEYS, *_UNRECORDED_KEYS])
    }


def restore_settings(settings: FlatConfig, config: Config) -> FlatConfig:
    """The inverse of `extract_settings`. Free-form keys, which it omits, take their values from `config`."""
    current = flatten_config(config)
    return {key: value for key, value in current.items() if keys.matches(key, _UNRECORDED_KEYS)} | settings


def upgrade_legacy_config(previous: FlatConfig, config: Config) -> FlatConfig:
    """Translate the values of a legacy run directory into those that mean the same now."""
    upgraded = dict(previous)
    if config.rollout.multi_turn.format is None:  # It holds "hermes", then the only value.
        upgraded[_TOOL_FORMAT_KEY] = None
    # GSPO then ignored the key.
    if upgraded.get(_LOSS_MODE_KEY) == "gspo" and upgraded[_ACTOR_AGGREGATION_KEY] != "seq-mean-token-mean":
        upgraded[_ACTOR_AGGREGATION_KEY] = None
    return upgraded


def find_changes(previous: Mapping[str, Any], config: Config) -> list[ConfigChange]:
    """The keys that affect the result and differ. One that `previous` lacks counts as its default."""
    before = DEFAULTS | dict(previous)
    after = flatten_config(config)
    inactive_keys = [
        key
        for _, applies, patterns in keys.IDLE
        if applies(config)
        for key in patterns
        if key != _ACTOR_AGGREGATION_KEY  # Its rule depends on its own value, and other terms still use it.
    ]
    changes = []
    for key in after | before:
        is_retired = key not in DEFAULTS and not keys.matches(key, _OPEN_NODES)
        if is_retired or keys.matches(key, [*_NEUTRAL_KEYS, *inactive_keys]):
            continue
        if not are_equivalent(_normalize_value(key, before), _normalize_value(key, after)):
            changes.append(ConfigChange(key, redact(before.get(key), key), redact(after.get(key), key)))
    return changes


def are_equivalent(previous: Any, current: Any) -> bool:
    """Equal, both unset, or two spellings of one path."""
    if previous == current or (previous in (None, {}) and current in (None, {})):
        return True
    if isinstance(previous, list) and isinstance(current, list):
        return len(previous) == len(current) and all(map(are_equivalent, previous, current))
    if isinstance(previous, str) and isinstance(current, str):
        return _resolve_path(previous) == _resolve_path(current)
    return False


def _normalize_value(key: str, flat_config: FlatConfig) -> Any:
    """One form for the values of `key` that train alike. A secret may be renewed, so it is redacted."""
    value = flat_config.get(key)
    if key == _METRIC_KEY and value in ("reward", "seq_reward"):
        return None
    if key.endswith(".loss_agg_mode") and value is None:
        loss = POLICY_LOSSES.get(flat_config[_LOSS_MODE_KEY]) if key == _ACTOR_AGGREGATION_KEY else None
        if loss is None or loss.select_aggregation(None) == loss.select_aggregation("token-mean"):
            return "token-mean"
    return value if _is_ordinary_argument(key, value) else redact(value, key)


def _is_ordinary_argument(key: str, value: Any) -> bool:
    """Whether an entry of a free-form dict has a name that resembles a secret's, but is not one."""
    if not keys.matches(key, _UNRECORDED_KEYS) or not _AMBIGUOUS_NAME.fullmatch(key.rpartition(".")[2]):
        return False
    return not _CREDENTIAL_VALUE.search(json.dumps(value))


def _resolve_path(text: str) -> Path | str:
    try:
        path = Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111, as Path.expanduser can raise.
    except ValueError:  # It holds a NUL, so it is no path.
        return text
    # Concurrent calls of `trainer.train` write their plugins to inputs/reward.py, inputs/reward_1.py, ...
    return path.with_name("reward.py") if path.match("inputs/reward_[0-9]*.py") else path
