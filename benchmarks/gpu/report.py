"""Figures judged against their targets, as a table and as JSON."""

import json
import math
import time
from dataclasses import dataclass, field, fields
from pathlib import Path

from gpu.plan import Card, Part, Target

# A part of the second kind is for larger cards. Any other that did not run counts against the check.
_HARMLESS = ("passed", "not for this card")
_PRINTED_KERNEL_COUNT = 5  # For each profile. The JSON has more.


@dataclass(frozen=True)
class PartResults:
    """What a part recorded, each by name."""

    figures: dict[str, float] = field(default_factory=dict)
    profiles: dict[str, dict] = field(default_factory=dict)
    best: dict[str, str] = field(default_factory=dict)  # Values for `sharding/tuning.py`.


def read_results(part_directory: Path) -> PartResults:
    results = PartResults()
    for kind in fields(results):
        path = part_directory / f"{kind.name}.jsonl"
        if path.exists():
            getattr(results, kind.name).update(map(json.loads, path.read_text().splitlines()))
    return results


class Report:
    """Written out after every part. The logs go into one file beside the JSON, each under a heading."""

    def __init__(self, path: Path, card: Card, parts: list[Part]) -> None:
        self._path, self._log, self._card = path, path.with_suffix(".log"), card
        self._start = time.monotonic()
        self._parts = {part.name: self._entry(part, "not run", PartResults(), 0, "") for part in parts}
        path.parent.mkdir(parents=True, exist_ok=True)
        self._log.write_text("")
        self._write()

    @property
    def passed(self) -> bool:
        statuses = [entry["status"] for entry in self._parts.values()]
        return "passed" in statuses and all(status in _HARMLESS for status in statuses)

    def add(
        self,
        part: Part,
        status: str,
        why: str = "",
        results: PartResults | None = None,
        seconds: float = 0,
        log: str = "",
    ) -> None:
        """`status` is "passed" for a part that ran to its end. Its figures may still overrule that."""
        entry = self._parts[part.name] = self._entry(part, status, results or PartResults(), seconds, why)
        with self._log.open("a", encoding="utf-8") as file:
            file.write(f"===== {part.name}: {entry['status']}\n{log}\n")
        self._write()
        print(*_lines(part.name, entry), sep="\n", flush=True)
        if status == "failed":
            print(*(f"    | {line[:200]}" for line in log.splitlines()[-12:]), sep="\n", flush=True)

    def table(self) -> str:
        card, seconds = self._card, time.monotonic() - self._start
        lines = [line for name, entry in self._parts.items() for line in _lines(name, entry)]
        verdict = "PASSED" if self.passed else "FAILED"
        return "\n".join(
            [*lines, f"{verdict} on {card.name} in {seconds:.0f} s. See {self._path} and {self._log}."]
        )

    def _entry(self, part: Part, status: str, results: PartResults, seconds: float, why: str) -> dict:
        values = results.figures
        figures = {
            name: self._figure(values.get(name), part.targets.get(name)) for name in part.targets | values
        }
        if status == "passed" and any(f["verdict"] in ("missed", "no value") for f in figures.values()):
            status = "missed"
        return {
            "status": status,
            "why": why,
            "seconds": round(seconds, 1),
            "figures": figures,
            "profiles": results.profiles,
            "best": results.best,
        }

    def _figure(self, value: float | None, target: Target | None) -> dict:
        if value is None or not math.isfinite(value):
            value, verdict = None, "no value"
        elif target is None:
            verdict = ""
        elif not target.binds(self._card):
            verdict = "not judged"
        else:
            met = value <= target.bound if target.relation == "<=" else value >= target.bound
            verdict = "met" if met else "missed"
        return {"value": value, "target": target and f"{target.relation} {target.bound}", "verdict": verdict}

    def _write(self) -> None:
        seconds = round(time.monotonic() - self._start)
        whole = {
            "passed": self.passed,
            "card": self._card._asdict(),
            "seconds": seconds,
            "parts": self._parts,
        }
        self._path.write_text(json.dumps(whole, indent=1) + "\n")


def _lines(name: str, entry: dict) -> list[str]:
    lines = [f"{name}: {entry['status']} ({entry['seconds']:.0f} s) {entry['why']}".rstrip()]
    for label, figure in entry["figures"].items():
        value = "-" if figure["value"] is None else f"{figure['value']:.4g}"
        lines.append(f"    {label:<50}{value:>10}  {figure['target'] or '':<9}{figure['verdict']}".rstrip())
    lines += [f"    best {label}: {value}" for label, value in entry["best"].items()]
    for label, profile in entry["profiles"].items():
        lines.append(f"    {label}: {profile['kernel_ms']:.4g} ms in kernels, of {profile['wall_ms']:.4g} ms")
        for kernel in profile["kernels"][:_PRINTED_KERNEL_COUNT]:
            lines.append(
                f"        {kernel['name']:<46.45}{kernel['ms']:>10.4g}  ms, {kernel['calls']:.4g} calls"
            )
    return lines
