"""A step's responses as JSON lines, with the tokens that were trained."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sharding.sanitize import redact_text
from trainer.outputs.values import json_safe
from trainer.records import Group


def dump(path: Path, step: int, groups: Sequence[Group], tokenizer: Any, *, validation: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)  # Redaction cannot recognize every secret that a reward function's error may quote.
    with path.open("w", encoding="utf-8") as file:
        for group in groups:
            # Escaping all but ASCII keeps characters such as U+2028 from splitting a line for some readers.
            file.writelines(json.dumps(line) + "\n" for line in _lines(group, step, tokenizer, validation))


def _lines(group: Group, step: int, tokenizer: Any, validation: bool) -> Iterator[dict[str, Any]]:
    for number, episode in enumerate(group.episodes):
        grade = episode.grade
        for row in episode.rows:
            line = {
                "input": tokenizer.decode(row.prompt_ids, skip_special_tokens=True),
                "output": tokenizer.decode(list(row.response_ids), skip_special_tokens=True),
                "gts": group.prompt.ground_truth,
                "score": grade.reward,
                **({"reward": grade.reward} if validation else {}),
                "step": step,
                "uid": str(group.draw),
                "finish_reason": episode.finish_reason,
                **({"episode": number, "end_reason": episode.facts["end_reason"]} if episode.facts else {}),
                **({"failure": _redact_strings(asdict(grade.failure))} if grade.failure else {}),
            }
            tokens = {
                "prompt_ids": row.prompt_ids,
                "response_ids": list(row.response_ids),
                "response_mask": list(map(int, row.response_mask)),
                "log_probs": json_safe(row.log_probs),
            }
            extras = {name: value for name, value in grade.extras.items() if name not in (*line, "failure")}
            yield json_safe(line | _redact_strings(extras)) | tokens


def _redact_strings(value: Any) -> Any:
    """A reward function's errors and extras may quote its credentials."""
    if isinstance(value, dict):
        return {name: _redact_strings(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact_strings(item) for item in value]
    return redact_text(value) if isinstance(value, str) else value
