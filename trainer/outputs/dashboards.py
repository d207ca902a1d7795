"""TensorBoard and wandb."""

import configparser
import html
import importlib.util
import netrc
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from sharding.errors import UserError
from trainer.config import Config
from trainer.outputs.values import redact

_GENERATIONS = "val/generations"
_WANDB_HOSTS = ("api.wandb.ai", "api.forge.coreweave.com")  # The default differs between releases.


def check_loggers(config: Config) -> None:
    for name in config.trainer.logger:
        if name in DASHBOARDS and importlib.util.find_spec(name) is None:
            raise UserError(
                f"trainer.logger names {name}, which is not installed. "
                f"Run `pip install 'hotbunk[{name}]'`, or remove it from the list."
            )
    if "wandb" in config.trainer.logger and _wandb_lacks_login():
        raise UserError(
            "trainer.logger names wandb, but there is no login. Run `wandb login`, set WANDB_API_KEY, "
            "or keep the logs on this machine with WANDB_MODE=offline."
        )


class Sample(NamedTuple):
    step: int
    input: str
    output: str
    score: float


class Dashboard(Protocol):
    def log(self, step: int, metrics: dict[str, float]) -> None: ...
    def log_samples(self, step: int, samples: list[Sample]) -> None: ...
    def close(self, failed: bool) -> None: ...


class _Wandb:
    def __init__(self, config: Config, run_id: str) -> None:
        import wandb

        trainer, settings = config.trainer, redact(config.model_dump(mode="json"))
        self._run = wandb.init(
            project=trainer.project_name,
            name=trainer.experiment_name,
            config=settings,
            id=os.environ.get("WANDB_RUN_ID") or run_id or None,
            resume="allow",
            # wandb's metadata includes the command line, and with it any secret given as an override.
            settings=wandb.Settings(x_disable_meta=True),
        )
        self._rows: list[Any] = []

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if step >= self._run.step:  # Its history cannot be rewritten, so a redone step keeps its figures.
            self._run.log(dict(metrics), step=step)

    def log_samples(self, step: int, samples: list[Sample]) -> None:
        import wandb

        self._rows += map(list, samples)  # wandb shows only the newest table, so each holds all steps.
        self._run.log({_GENERATIONS: wandb.Table(columns=list(Sample._fields), data=self._rows)}, step=step)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _TensorBoard:
    def __init__(self, config: Config, run_id: str) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        default = Path("tensorboard_log", config.trainer.project_name, config.trainer.experiment_name)
        self._writer = EventFileWriter(os.environ.get("TENSORBOARD_DIR") or str(default))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._write(step, {"value": [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]})

    def log_samples(self, step: int, samples: list[Sample]) -> None:
        from tensorboard.plugins.text.summary_v2 import text_pb

        # TensorBoard renders Markdown, which would hide <think> tags and fetch a model's image links.
        blocks = [
            f"{sample.input}\n\noutput: {sample.output}\n\nscore: {sample.score:g}" for sample in samples
        ]
        self._write(
            step,
            text_pb(
                _GENERATIONS, [f"<pre>{html.escape(block)}</pre>".replace("\n", "<br>") for block in blocks]
            ),
        )

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write(self, step: int, summary: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
        self._writer.flush()


DASHBOARDS: dict[str, Callable[[Config, str], Dashboard]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}


def _wandb_lacks_login() -> bool:
    """Read what wandb would read. Asking its client starts a service that may use the network."""
    env, files = os.environ, configparser.ConfigParser(interpolation=None)
    user = Path(env.get("WANDB_CONFIG_DIR", "~/.config/wandb")).expanduser()
    with suppress(configparser.Error):
        files.read(
            [
                user / "settings",
                *(Path(env.get("WANDB_DIR", ""), name, "settings") for name in ("wandb", ".wandb")),
            ]
        )

    def setting(name: str) -> str:
        return env.get(f"WANDB_{name.upper()}") or files.get("default", name, fallback="")

    if (
        setting("mode") in ("offline", "dryrun", "disabled")
        or setting("api_key")
        or setting("identity_token_file")
    ):
        return False
    try:
        hosts = netrc.netrc(Path(env.get("NETRC", "~/.netrc")).expanduser()).hosts
    except (OSError, netrc.NetrcParseError):
        return True
    return hosts.keys().isdisjoint([*_WANDB_HOSTS, urlsplit(setting("base_url")).netloc])
