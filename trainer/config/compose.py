"""Compose the YAML with Hydra, apply the overrides, and account for every key that was set."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from sharding.errors import UserError, brief, nearest
from sharding.sanitize import REDACTED
from trainer.config import keys
from trainer.config.checks import check_combinations
from trainer.config.schema import Config

SHIPPED_CONFIGS = Path(__file__).resolve().parents[2] / "configs"
OmegaConf.register_new_resolver("shipped", lambda name: str(SHIPPED_CONFIGS / name), replace=True)


def _types(node: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in node.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _types(type(field.default), f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field.annotation


_TEXT_KEYS = {key for key, kind in _types(Config) if kind in (str, str | None, list[str])}
_OPEN_NODES = [key for key, kind in _types(Config) if kind == dict[str, Any]]  # They take any key below them.
_COMMA_LISTS = [f"algorithm.rollout_correction.{name}" for name in ("rollout_rs", "rollout_rs_threshold")]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping) and value and not _must_stay_whole(f"{prefix}{name}", value):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _must_stay_whole(key: str, value: Mapping[Any, Any]) -> bool:
    """A user's own dict may have names, such as 0 or "qwen2.5", that a dotted key cannot spell."""
    unspellable = any(not isinstance(name, str) or "." in name for name in value)
    return unspellable and keys.matches(keys.canonical(key), _OPEN_NODES)


DEFAULTS = dict(flatten(Config().model_dump(mode="json")))
_OUTSIDE_THE_TREE = [
    *keys.HINTS,
    *keys.MASTER_DTYPES,
    *(key for feature in keys.MISSING for key in (*feature.switches, *feature.details)),
]


def as_yaml(tree: Mapping[str, Any]) -> str:
    """A resolved tree as a config file that loads back. A literal ${ would be looked up again."""

    def escaped(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: escaped(entry) for name, entry in value.items()}
        if isinstance(value, list):
            return list(map(escaped, value))
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value

    return yaml.safe_dump(escaped(tree), sort_keys=False, allow_unicode=True)


@dataclass(frozen=True)
class Settings:
    config: Config
    without_effect: dict[str, list[str]]  # Why, and the keys as the user spelt them.


def load_settings(
    overrides: Sequence[str] = (),
    config_name: str = "ppo_trainer",
    config_path: str | None = None,
    typed: Mapping[str, Any] | None = None,
) -> Settings:
    """`typed` are further overrides, with Python's own values."""
    exact = ((key, os.fspath(v) if isinstance(v, os.PathLike) else v) for key, v in flatten(typed or {}))
    values: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    for written, value in (*_compose(config_name, config_path).items(), *_parse(overrides), *exact):
        key = keys.canonical(written.removeprefix("~"))
        if value in (None, {}):
            values = {k: v for k, v in values.items() if not k.startswith(f"{key}.")}
            if _is_group(key):
                continue
        if written.startswith("~"):
            _why_without_effect(key, written[1:], None)  # Refuses a misspelling.
            values.pop(key, None)
        else:
            values[key], spelling[key] = value, written

    resolved = _resolve(values)
    for key, value in resolved.items():
        if REDACTED in str(value):
            raise UserError(
                f"{spelling.get(key, key)} holds {REDACTED}, as `--cfg job` prints it. Set its real value."
            )
    without_effect: dict[str, list[str]] = defaultdict(list)
    effective = {key: value for key, value in resolved.items() if key in DEFAULTS}
    for key in values:
        for leaf in [key] if key in resolved else [k for k in resolved if k.startswith(f"{key}.")]:
            written = spelling.setdefault(leaf, leaf)
            if resolved["data.custom_cls.path"] and _is_dataset_option(leaf):
                effective[f"data.custom_cls.options.{leaf.removeprefix('data.')}"] = resolved[leaf]
            elif reason := _why_without_effect(leaf, written, resolved[leaf]):
                without_effect[reason].append(written)
            else:
                effective[leaf] = resolved[leaf]

    config = _validate(effective, spelling)
    for key in (f"{keys.A}.ppo_mini_batch_size", "critic.ppo_mini_batch_size"):
        if values.get(key) is None:
            effective[key] = min(config.actor.ppo_mini_batch_size, config.data.train_batch_size)
    config = _validate(effective, spelling)
    check_combinations(config)

    given = [key for key in values if key in effective and values[key] is not None]
    rules = [(when, patterns) for when, applies, patterns in keys.IDLE if applies(config)]
    for key in given:
        if reasons := [when for when, patterns in rules if keys.matches(key, patterns)]:
            without_effect[f"unused because {reasons[0]}"].append(spelling[key])
    return Settings(config, {reason: list(dict.fromkeys(names)) for reason, names in without_effect.items()})


def _is_group(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in (*DEFAULTS, *_OUTSIDE_THE_TREE))


def _find(name: str, path: str | None) -> Path:
    file = Path(path or "", name.removesuffix(".yaml") + ".yaml").expanduser()
    if path is None and not (name.endswith(".yaml") and file.is_file()):
        file = SHIPPED_CONFIGS / file
    if not file.is_file():
        shipped = ", ".join(sorted(config.stem for config in SHIPPED_CONFIGS.glob("*.yaml")))
        raise UserError(
            f"There is no config named {name} in {path or 'the package'}. "
            f"Choose one of {shipped}, or give the folder of your own with --config-path."
        )
    return file


def _compose(name: str, path: str | None) -> dict[str, Any]:
    """The keys that a file and its `defaults` set, with ${...} left in place."""
    file = _find(name, path)
    try:
        document = yaml.load(file.read_text(encoding="utf-8-sig"), yaml.BaseLoader) or {}
        if not isinstance(document, dict):
            raise ValueError("it must hold keys and values")
        as_written = dict(flatten(document))
        # Ours come first, so that ppo_trainer is ours even when verl's folder is on the file's own list.
        folders = [f"file://{SHIPPED_CONFIGS}", *as_written.get("hydra.searchpath", [])]
        quoted = ",".join(QuotedString(str(folder), Quote.single).with_quotes() for folder in folders)
        with warnings.catch_warnings(), initialize_config_dir(str(file.parent.resolve()), version_base=None):
            warnings.simplefilter("ignore")  # Hydra's advice is for the authors of applications.
            tree: Any = OmegaConf.to_container(compose(file.name, [f"hydra.searchpath=[{quoted}]"]))
    except RecursionError:
        raise UserError(f"The config {file} includes itself through `defaults`. Rename the file.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        detail = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else brief(error)
        raise UserError(f"Cannot read the config {file}: {detail}. Correct the file.") from None
    values = dict(flatten(tree))
    for key, text in as_written.items():
        if _is_misread(key, values.get(key)) and yaml.safe_load(str(text)) in (values[key], text):
            values[key] = text
    return values


def _is_misread(key: str, value: Any) -> bool:
    """Hydra and YAML take the bounds 0.5_2 for 0.52, and the name 2025_01 for 202501."""
    return isinstance(value, int | float) and keys.canonical(key) in _TEXT_KEYS


def _parse(overrides: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Keys and values. `+` and `++` mean the same as a bare key, and `~key` restores the default."""
    parser = OverridesParser.create()
    for text in overrides:
        key, _, raw = text.lstrip("+").partition("=")
        if key in _COMMA_LISTS and ("," in raw or raw.startswith("[")):
            yield key, re.sub(r"""[][\s'"]""", "", raw)
            continue
        try:
            override = parser.parse_override(text)
        except (HydraException, ValueError, RecursionError) as error:
            takes_text = keys.canonical(key) in _TEXT_KEYS or keys.canonical(key) not in DEFAULTS
            if takes_text and re.fullmatch(r"""\+{0,2}\w[\w.]*=[^][{}'",]+""", text):
                yield key, raw  # Hydra's grammar has no place for ~/data, lr=1e-6 or most alphabets.
                continue
            raise UserError(
                f"Cannot parse the override {text!r}: {brief(error)}. Write key=value, and quote a value "
                "with unusual characters twice, as in key=\"'a b'\"."
            ) from None
        if override.is_sweep_override():
            raise UserError(f"{text!r} is a sweep, which is not supported. Write a list as key=[a,b].")
        if override.package is not None:
            raise UserError(f"{text!r} names a Hydra package, which is not supported. Write key=value.")
        if override.is_delete():
            yield f"~{override.key_or_group}", None
        elif _is_misread(key, override.value()):
            yield key, raw.strip()
        else:
            yield from flatten({override.key_or_group: override.value()})


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        if not isinstance(node.get(name), dict) or value not in (None, {}):
            node[name] = dict(value) if isinstance(value, dict) else value
    return tree


def _resolve(values: dict[str, Any]) -> dict[str, Any]:
    """Every key's value, with defaults filled in and ${...} looked up."""
    for key, value in values.items():
        if value not in (None, {}) and any(known.startswith(f"{key}.") for known in DEFAULTS):
            example = next(known for known in DEFAULTS if known.startswith(f"{key}."))
            raise UserError(f"{key} is a group of keys, not a value. Set one of them, such as {example}.")
        if key not in DEFAULTS and any(key.startswith(f"{k}.") for k in DEFAULTS if k not in _OPEN_NODES):
            raise UserError(f"{key} is not a key: {key.rpartition('.')[0]} takes a value, not further keys.")
    flat = DEFAULTS | {
        key: _respell(value) for key, value in values.items() if value is not None or key not in DEFAULTS
    }
    flat |= {key: f"${{{leader}}}" for key, leader in keys.FOLLOWS.items() if values.get(key) is None}
    flat |= {key: None for key in ("trainer.logger",) if key in values and values[key] is None}
    try:
        tree: Any = OmegaConf.to_container(OmegaConf.create(_nest(flat)), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Cannot resolve {error.full_key}: {brief(error)}. Give it a value.") from None
    except RecursionError:
        raise UserError("Some ${...} values refer to each other in a circle. Give one a value.") from None
    return dict(flatten(tree))


def _respell(value: Any) -> Any:
    """Let ${...} name a key by its second spelling."""
    if isinstance(value, list):
        return [_respell(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(?<!\\)\$\{([\w.]+)\}", lambda found: f"${{{keys.canonical(found[1])}}}", value)
    return value


def _is_dataset_option(key: str) -> bool:
    """A data set class reads keys of its own from `data`. One that is nearly ours is a misspelling."""
    if not key.startswith("data.") or keys.matches(key, [*DEFAULTS, *_OUTSIDE_THE_TREE, "data.custom_cls"]):
        return False
    return not get_close_matches(key, DEFAULTS, cutoff=0.94)


def _why_without_effect(key: str, written: str, value: Any) -> str | None:
    """None for a key that takes effect. Raises for one that is neither that nor harmless."""
    if key in DEFAULTS:
        return None
    if keys.matches(key, keys.HINTS):
        return "hints for verl's machinery"
    if keys.matches(key, _OPEN_NODES):
        return None
    if key in keys.MASTER_DTYPES:
        return f"unused because trained weights are kept in fp32, and {keys.R}.dtype sets the compute type"
    for feature in keys.MISSING:
        if key in feature.switches and value not in (None, feature.switches[key]):
            raise UserError(f"{written}={value} cannot be honoured. {feature.reason}.")
        if key in feature.switches or keys.matches(key, feature.details):
            return "part of a feature that is off"
    guess = _nearest_key(written)
    advice = f"Did you mean {guess}?" if guess else "`--cfg job` prints every key."
    raise UserError(f"{written} is not a known key. {advice}")


def _nearest_key(written: str) -> str | None:
    """The key that is a slip of the finger away, or else one of the same name in another group."""
    known = [*DEFAULTS, *(key for key in _OUTSIDE_THE_TREE if "*" not in key)]
    for spelling in keys.SECOND_SPELLINGS:
        name = keys.canonical(spelling)
        known += [spelling + key[len(name) :] for key in known if keys.matches(key, [name])]
    known += ["reward_model.reward_manager"]
    group, _, name = written.rpartition(".")
    siblings = [key.rpartition(".")[2] for key in known if key.rpartition(".")[0] == group]
    if group and (close := get_close_matches(name, siblings, n=1, cutoff=0.8)):
        return f"{group}.{close[0]}"
    same_name = [key for key in known if key.endswith(f".{written}")]
    same_name = same_name or [key for key in known if key.rpartition(".")[2] == name]
    return nearest(written, same_name) or next(iter(same_name), None) or nearest(written, known)


def _validate(flat: dict[str, Any], spelling: dict[str, str]) -> Config:
    try:
        return Config.model_validate(_nest(flat))
    except ValidationError as error:
        problems = {}
        for problem in error.errors():
            key = ".".join(part for part in problem["loc"] if isinstance(part, str))
            expected = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
            problems[key] = f"{spelling.get(key, key)} is {problem['input']!r}, but {expected}."
        # A key that merely follows a bad one is not worth a line of its own.
        raise UserError(
            "\n".join([t for k, t in problems.items() if k in spelling] or problems.values())
        ) from None
