"""The command line: `python -m trainer.main [--config-name NAME] [key=value ...]`, or `hotbunk`."""

import argparse
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer.config import Settings


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_intermixed_args(arguments)
    return _exit_status(lambda: _run(options, owns_process=arguments is None))


def rank_main() -> int:
    """What the launcher runs on each rank. The settings arrive resolved, so that all have the same."""
    return _exit_status(lambda: _train(pickle.load(sys.stdin.buffer), owns_process=True))


def _exit_status(action: Callable[[], int]) -> int:
    from sharding.errors import exit_status
    from trainer.plugins import PluginError

    return exit_status(action, PluginError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hotbunk", description="RL post-training of language models (GRPO, DAPO, PPO) under verl's keys."
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in data.train_batch_size=64")
    parser.add_argument(
        "--config-name",
        "-cn",
        default="ppo_trainer",
        metavar="NAME",
        help="ppo_trainer (the default), grpo, dapo, ppo, quickstart, or a YAML file of your own",
    )
    parser.add_argument(
        "--config-path", "--config-dir", "-cp", "-cd", metavar="FOLDER", help="where that file is"
    )
    parser.add_argument("--cfg", "-c", choices=["job"], help="print every key with its value, and exit")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)
    return parser


def _run(options: argparse.Namespace, *, owns_process: bool) -> int:
    """Imports come as late as they can, so that help and most mistakes are quick."""
    from trainer.config import load_settings
    from trainer.config.compose import as_yaml
    from trainer.outputs.values import redact

    settings = load_settings(options.overrides, options.config_name, options.config_path)
    if options.cfg:
        print(as_yaml(redact(settings.config.model_dump(mode="json"))), end="")
        return 0
    return start(settings, owns_process=owns_process)


def start(settings: "Settings", *, owns_process: bool = False) -> int:
    """Launch ranks or train here. `owns_process` is False if this process goes on after the run."""
    from trainer.config.checks import check_inputs_given

    check_inputs_given(settings.config)

    from trainer.launch import launch, needs_launcher

    return (
        launch(settings) if needs_launcher(settings.config) else _train(settings, owns_process=owns_process)
    )


def _train(settings: "Settings", *, owns_process: bool) -> int:
    if owns_process:
        from trainer.orphan_guard import start_orphan_guard

        start_orphan_guard()
    # Its report on a critic's new head reads like a fault, and we refuse real ones ourselves.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers.utils import logging

    from trainer.loop import train
    from trainer.outputs.console import ProgressBar, register_secrets

    register_secrets(settings.config)
    logging.set_tqdm_hook(lambda _, args, kwargs: ProgressBar(*args, **kwargs | {"disable": True}))
    train(settings)
    return 0


if __name__ == "__main__":
    # `python -m` puts the working folder first, where a user's rollout.py would hide our package.
    if Path(sys.path[0]) == Path.cwd() != Path(__file__).parents[1]:
        sys.path.append(sys.path.pop(0))
    sys.exit(main())
