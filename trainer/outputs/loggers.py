"""Metrics go to metrics.jsonl, report.html, the console and any dashboards. None of them can fail a run."""

import json
import os
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from trainer.config import Config
from trainer.outputs.console import ProgressBar, print_lines
from trainer.outputs.dashboards import DASHBOARDS, Dashboard, Sample
from trainer.outputs.error_isolation import ErrorIsolator
from trainer.outputs.folder import METRICS, REPORT
from trainer.outputs.report import Report, prompt_text
from trainer.outputs.values import as_text, json_safe
from trainer.records import Group

_REWARD = "critic/score/mean"
_BAR = "step {n}/{total} |{bar}| {elapsed} elapsed, {remaining} left{postfix}"


class Loggers:
    def __init__(
        self, config: Config, folder: Path, total_steps: int, done: int = 0, run_id: str = ""
    ) -> None:
        """Lines of the steps after `done` are dropped, as those steps will be taken again."""
        self._trainer = config.trainer
        (folder / METRICS).touch()
        self._file = (folder / METRICS).open("r+b", buffering=0)
        # The newest line, after any that a full disk has held up, and where in the file they go.
        self._lines: dict[int, dict[str, float]] = {}
        self._offset = end = 0
        for text in self._file.readall().splitlines(keepends=True) if done else ():
            with suppress(ValueError):  # A kill can tear the last line.
                if (line := json.loads(text))["step"] > done:
                    break
                self._lines, self._offset = {line["step"]: line}, end
            end += len(text)
        self._file.truncate(self._offset + len(self._text()))
        os.pwrite(self._file.fileno(), self._text(), self._offset)
        self._dashboards: dict[str, Dashboard] = {}
        self._isolate_errors = ErrorIsolator(self._report_logger_error).isolate_errors
        self._report: Report | None = None
        with self._isolate_errors(REPORT):
            self._report = Report(config, folder, total_steps, done)
        for name, start in DASHBOARDS.items():
            if name in config.trainer.logger:
                with self._isolate_errors(name):
                    self._dashboards[name] = start(config, run_id)
        self._progress = _Progress(done, 0 if config.trainer.val_only else total_steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        self._progress.close()
        self._tell_report(Report.write, "Stopped" if error_type else "Finished")
        for name, dashboard in self._dashboards.items():
            with self._isolate_errors(name):
                dashboard.close(failed=error_type is not None)
        self._file.close()

    def has(self, step: int, name: str) -> bool:
        return name in self._lines.get(step, {})

    def record(self, step: int, metrics: dict[str, float]) -> None:
        """Write to the file alone. A second call for the newest step adds to its line."""
        self._lines[step] = self._lines.get(step, {"step": step}) | metrics
        with self._isolate_errors(METRICS):
            text = self._text()
            if os.pwrite(self._file.fileno(), text, self._offset) < len(text):
                raise OSError("The disk is full")
            self._file.truncate(self._offset + len(text))
            self._lines = {step: self._lines[step]}
            self._offset += len(text) - len(self._text())

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.record(step, metrics)
        if "console" in self._trainer.logger:
            names = sorted(metrics, key=lambda name: name != _REWARD)
            fields = [f"step:{step}", *(f"{_escape_name(name)}:{_compact(metrics[name])}" for name in names)]
            print_lines(" - ".join(fields))
        self._tell_report(Report.log, step, self._lines[step])
        self._progress.advance(step, metrics.get(_REWARD))
        for name, dashboard in self._dashboards.items():
            with self._isolate_errors(name):
                dashboard.log(step, metrics)

    def log_responses(self, step: int, groups: Sequence[Group]) -> None:
        self._tell_report(Report.show, step, groups)

    def log_generations(self, step: int, groups: Sequence[Group]) -> None:
        """Show the first response to a few prompts, chosen by their text so that they stay the same."""
        if not (self._dashboards and self._trainer.log_val_generations):
            return
        first = {prompt_text(group): group.episodes[0] for group in reversed(groups) if group.episodes}
        chosen = sorted(first, key=lambda text: (zlib.crc32(text.encode()), text))
        samples = [
            Sample(step, text, as_text(first[text].text), first[text].grade.reward)
            for text in chosen[: self._trainer.log_val_generations]
        ]
        for name, dashboard in self._dashboards.items():
            with self._isolate_errors(name):
                dashboard.log_samples(step, samples)

    def note(self, text: str) -> None:
        print_lines(text, stream=sys.stderr)

    def _tell_report(self, method: Callable[..., None], *arguments: Any) -> None:
        if self._report:
            with self._isolate_errors(REPORT):
                method(self._report, *arguments)

    def _text(self) -> bytes:
        return "".join(f"{json.dumps(json_safe(line))}\n" for line in self._lines.values()).encode()

    def _report_logger_error(self, logger_name: str, cause: str) -> None:
        self.note(f"Logging to {logger_name} failed: {cause}. The run goes on.")


class _Progress:
    """A bar on a terminal. Elsewhere a plain line per step, as redrawing would litter a log file."""

    def __init__(self, first: int, total: int) -> None:
        self._first = self._step = first
        self._total, self._started = total, time.monotonic()
        live = total > 0 and sys.stderr.isatty()
        options: dict[str, Any] = {"bar_format": _BAR, "dynamic_ncols": True, "smoothing": 0}
        self._bar = ProgressBar(total=total, initial=first, **options) if live else None

    def advance(self, step: int, reward: float | None) -> None:
        postfix = "" if reward is None else f"reward {reward:.3f}"
        if step == self._first:  # The initial validation says nothing about the time that a step takes.
            self._started = time.monotonic()
            if self._bar is not None:
                self._bar.unpause()
        elif step > self._step and self._bar is not None:
            self._bar.n = step
            self._bar.set_postfix_str(postfix)
        elif step > self._step:
            options = {
                "bar_format": _BAR.replace(" |{bar}|", ","),
                "postfix": postfix,
                "initial": self._first,
            }
            elapsed_seconds = time.monotonic() - self._started
            print_lines(
                ProgressBar.format_meter(step, self._total, elapsed_seconds, **options), stream=sys.stderr
            )
        self._step = step

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _escape_name(name: str) -> str:
    """A metric's name holds a data source or an extra's name, which must not start a line of its own."""
    return name.replace("\n", "\\n")


def _compact(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
