"""report.html: a run's curves, responses and warning signs in one file, with no script and no link."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from rollout.media.parts import text_of
from trainer.config import Config
from trainer.outputs.charts import Series, line_chart
from trainer.outputs.disk import write_atomically
from trainer.outputs.folder import METRICS, REPORT
from trainer.outputs.values import as_text
from trainer.records import Group

_SAMPLES = ".report.json"  # What a resumed run needs to show its earlier responses.
_SECONDS = 15  # Between two writes.
_RECENT, _SHOWN_STEPS, _SHOWN_CHARACTERS = 5, 24, 4000
_CHARTS = {
    "Reward": {"mean": "critic/score/mean"},
    "Response length, in tokens": {"mean": "response_length/mean", "longest": "response_length/max"},
    "Entropy": {"mean": "actor/entropy"},
    "KL": {
        "in the loss": "actor/kl_loss",
        "in the reward": "actor/reward_kl_penalty",
        "updates": "actor/ppo_kl",
    },
    "Log-prob gap, engine to trainer": {"mean": "training/rollout_log_prob_gap"},
    "Shares": {
        "groups tied": "train/tied_ratio",
        "responses cut off": "response_length/clip_ratio",
        "gradings failed": "reward/failure_ratio",
    },
}
_PHASES = {
    "Rollout and grading": "gen",
    "Old log-probs": "old_log_prob",
    "Reference": "ref",
    "Values": "values",
    "Actor update": "update_actor",
    "Critic update": "update_critic",
    "Validation": "testing",
    "Saving": "save_checkpoint",
}
_NOT_FINITE = "actor/skipped_updates", "critic/skipped_updates"
_KEPT = {name for lines in _CHARTS.values() for name in lines.values()}
_KEPT |= {"training/step_skipped", *_NOT_FINITE}
_KEPT |= {f"timing_s/{phase}" for phase in _PHASES.values()}
_PAGES = Environment(
    loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
)


class Report:
    def __init__(self, config: Config, folder: Path, total_steps: int, done: int) -> None:
        """It takes up what the folder holds of the steps up to `done`."""
        self._config, self._folder, self._total_steps = config, folder, total_steps
        self._series: dict[str, Series] = {}
        self._samples: list[dict[str, Any]] = []
        self._step, self._written_at = done, -float("inf")
        with (folder / METRICS).open("rb") as lines:
            for text in lines:
                with suppress(ValueError):  # A kill can have torn one.
                    self._take((line := json.loads(text))["step"], line)
        with suppress(OSError, ValueError):
            stored = json.loads((folder / _SAMPLES).read_bytes())
            self._samples = [sample for sample in stored if sample["step"] <= done]

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._take(step, metrics)
        self._step = step
        if time.monotonic() > self._written_at + _SECONDS:
            self.write("Running")

    def show(self, step: int, groups: Sequence[Group]) -> None:
        """Keep the step's best and worst response. Earlier steps are thinned evenly."""
        graded = [(group, e) for group in groups for e in group.episodes if not e.grade.failure]
        if not graded:
            return
        chosen = {
            "Best": max(graded, key=lambda p: p[1].grade.reward),
            "Worst": min(graded, key=lambda p: p[1].grade.reward),
        }
        responses = [
            {
                "label": label,
                "reward": e.grade.reward,
                "prompt": _clip(prompt_text(group)),
                "text": _clip(e.text),
            }
            for label, (group, e) in chosen.items()
        ]
        stride = 1 << (step // _SHOWN_STEPS).bit_length()
        earlier = [sample for sample in self._samples if (sample["step"] - 1) % stride == 0]
        self._samples = [*earlier, {"step": step, "responses": responses}]

    def write(self, state: str) -> None:
        series, trainer = self._series, self._config.trainer
        named = {
            title: {k: series[n] for k, n in lines.items() if n in series} for title, lines in _CHARTS.items()
        }
        scores = {name: points for name, points in series.items() if name.startswith("val-core/")}
        # A plain score is logged both as `acc` and as `reward`.
        held_out = {
            n[9:]: p
            for n, p in scores.items()
            if "/acc/" in n or n.replace("/reward/", "/acc/") not in scores
        }
        named = {"Reward": {}, "Validation": held_out} | named
        seconds = {label: sum(series.get(f"timing_s/{name}", {}).values()) for label, name in _PHASES.items()}
        page = _PAGES.get_template("report.jinja").render(
            name=as_text(f"{trainer.project_name} / {trainer.experiment_name}"),
            model=as_text(self._config.model.path),
            state=f"{state}, at step {self._step:,} of {self._total_steps:,}",
            written=time.strftime("%Y-%m-%d %H:%M %Z"),
            findings=list(findings(series, self._config)),
            charts={title: line_chart(lines) for title, lines in named.items() if lines},
            phases={
                label: spent for label, spent in seconds.items() if spent >= 0.005 * sum(seconds.values()) > 0
            },
            seconds=sum(seconds.values()),
            samples=self._samples[::-1],
        )
        write_atomically(self._folder / _SAMPLES, json.dumps(self._samples))
        write_atomically(self._folder / REPORT, page)
        self._written_at = time.monotonic()

    def _take(self, step: int, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            is_shown = name in _KEPT or (name.startswith("val-core/") and "/mean@" in name)
            if is_shown and value is not None and abs(value) < float("inf"):
                self._series.setdefault(name, {})[step] = value


def findings(series: dict[str, Series], config: Config) -> Iterator[tuple[str, str]]:
    """What looks wrong in the latest steps, and what to do about it."""

    def recent(name: str) -> float:
        return fmean(list(series.get(name, {}).values())[-_RECENT:] or [0])

    if (share := recent("reward/failure_ratio")) > 0.05:
        yield f"{share:.0%} of gradings are failing.", "The run's output has the first error in full."
    if (share := recent("train/tied_ratio")) > 0.5:
        yield (
            f"In {share:.0%} of groups every response scores the same.",
            "Those teach nothing. The prompts are too easy or too hard by now, or the reward is too coarse.",
        )
    if (share := recent("response_length/clip_ratio")) > 0.5 and not config.rollout.ignore_eos:
        yield (
            f"{share:.0%} of responses are cut off.",
            "Raise data.max_response_length, or reward those that end.",
        )
    first = list(series.get("actor/entropy", {}).values())[:-_RECENT][:_RECENT]
    if first and (entropy := recent("actor/entropy")) < 0.2 * fmean(first):
        yield (
            f"Entropy has collapsed, from {fmean(first):.2g} to {entropy:.2g}.",
            "The model has stopped exploring. Unless the task is solved, lower the learning rate or raise "
            "clip_ratio_high.",
        )
    if recent("training/step_skipped"):
        yield (
            "Updates were skipped, as the engine and the trainer disagreed on log-probs.",
            "Lower the learning rate, or set actor_rollout_ref.rollout.dtype=float32.",
        )
    if any(map(recent, _NOT_FINITE)):
        yield (
            "Updates were skipped, as their gradients were not finite.",
            "In fp16 a few are normal, while the loss scale settles. Otherwise lower the learning rate.",
        )


def prompt_text(group: Group) -> str:
    """Media show as tags."""
    content = group.prompt.content
    if not isinstance(content, str):
        content = "\n".join(f"{message.get('role')}: {text_of(message, '<{}>')}" for message in content)
    return as_text(content)


def _clip(text: str) -> str:
    half, extra = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    return as_text(f"{text[:half]}\n[{extra:,} characters left out]\n{text[-half:]}" if extra > 0 else text)
