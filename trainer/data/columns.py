"""What a row must hold. Errors here say what is wrong; the caller adds where."""

import ast
import math
import re
import unicodedata
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from rollout.chat import Messages
from rollout.media.parts import require_kind, take_media
from sharding.errors import UserError, nearest
from trainer.config.schema import DataConfig
from trainer.data.column_names import find_matching_keys, normalize_name
from trainer.data.json_parser import JsonLimitError, parse_value
from trainer.records import row_options

CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
MESSAGE = '{"role": "user", "content": "..."}'
_ROLES = ("system", "user", "assistant", "tool")
_MAX_LITERAL_ITEMS = 100_000  # The syntax tree of a Python literal takes about 1 KB for each.


class Fields(NamedTuple):
    content: Messages | str
    text: bytes  # Its length is a cheap guess at which prompts have the most tokens.
    data_source: str
    ground_truth: Any
    chat: Messages | None  # With a mark for each of the `media`, if the model takes any.
    media: list[Any]

    @property
    def to_render(self) -> Messages | str:
        if self.chat is None:
            return self.content
        return self.chat[0]["content"] if isinstance(self.content, str) else self.chat


class Columns:
    def __init__(self, config: DataConfig, reader: Any, chat_template: str = "") -> None:
        """`reader` is the model's, if it takes media."""
        self._kind: str | None = reader.kind if reader else None
        self._tags: tuple[str, ...] = reader.tags if reader else ()
        self._prompt, self._source = config.prompt_key, config.reward_fn_key
        self._media = {config.image_key: "image", config.audio_key: "audio", config.video_key: "video"}
        self._media_columns = {*self._media, "image", "audio", "multi_modal_data"}
        self._chat_template = chat_template
        self._valid_roles = set(_ROLES)

    def read(self, row: Any) -> Fields:
        if not isinstance(row, dict):
            raise UserError(f"the row is {row!r:.60}. Write an object with a {self._prompt!r} key.")
        if self._prompt not in row:
            names = list(map(str, row))
            raise UserError(
                f"there is no column {self._prompt!r}; the row has {names}. Add it, or set "
                f"data.prompt_key={nearest(self._prompt, names) or 'the column that holds the prompt'}."
            )
        content = _content(row[self._prompt])
        text = content if isinstance(content, str) else "".join(map(_text, content))
        if not isinstance(content, str):
            self._check_roles(content)
        chat, media = self._take_media(row, content)
        if not (media or (text and not text.isspace())):
            raise UserError("the prompt is empty. Fill it in or remove the row.")
        try:
            encoded = text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"the prompt holds {text[error.start]!r}, which is half of a character. Remove it."
            ) from None
        source = "" if row.get(self._source) is None else str(row[self._source]).strip()
        if not source.isascii():
            source = _normalize_source(source)
        return Fields(content, encoded, source or "default", _ground_truth(row), chat, media)

    def _check_roles(self, messages: Messages) -> None:
        """Most templates print any role as it is, so `User` would become a role the model never saw."""
        for message in messages:
            role = message["role"]
            if role in self._valid_roles:
                continue
            expected = normalize_name(role).rstrip(".:")
            is_in_template = f"'{role}'" in self._chat_template or f'"{role}"' in self._chat_template
            if expected in _ROLES and not is_in_template:
                raise UserError(f"a message has the role {role!r}. Write it as {expected!r}.")
            self._valid_roles.add(role)

    def _take_media(self, row: dict[str, Any], content: Messages | str) -> tuple[Messages | None, list[Any]]:
        if not self._kind and self._media_columns.isdisjoint(row) and not _has_parts(content):
            return None, []
        column: list[Any] = []
        # TRL's columns of one item. To a model that does not take them, a name there is only data.
        named: list[Any] = [
            (k, k, row[k]) for k in ("image", "audio") if k in row and (k == self._kind or _is_file(row[k]))
        ]
        named += [(key, kind, row.get(key)) for key, kind in self._media.items()]
        if (by_modality := row.get("multi_modal_data")) not in (None, "", []):
            if not isinstance(by_modality, dict):
                raise UserError(f'multi_modal_data is {by_modality!r:.60}. Write it as {{"image": [...]}}.')
            named += [("multi_modal_data", *pair) for pair in by_modality.items()]
        for key, kind, cell in named:
            if items := _items(cell):
                require_kind(kind, self._kind, f"the column {key!r} holds")
                column = items  # The later wins: a data set's own items replace those of its file.
        chat = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if self._kind:
            return take_media(chat, self._kind, column, self._tags)
        if _has_parts(content):
            take_media(chat, None)  # To refuse any.
        return None, []


def _has_parts(content: Messages | str) -> bool:
    return not isinstance(content, str) and list in [type(message.get("content")) for message in content]


def _normalize_source(source: str) -> str:
    """Composed and decomposed accents name one data source."""
    if any(unicodedata.category(character) == "Cs" for character in source):
        raise UserError(f"the data source {source!r:.60} holds half of a character. Remove that.")
    return unicodedata.normalize("NFC", source)


def _is_file(cell: Any) -> bool:
    """Whether it is an Image or Audio feature of `datasets`, whose null field is removed."""
    return isinstance(cell, dict) and ("bytes" in cell or cell.keys() == {"path"})


def _items(cell: Any) -> list[Any]:
    """A list of items, one item alone, or a list as a CSV file spells it."""
    cell = parse_structure(cell) if isinstance(cell, str) else cell
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return []
    return [item for item in cell if item is not None] if isinstance(cell, list) else [cell]


def parse_structure(cell: str) -> Any:
    """The list or dict that a cell spells in JSON, or as pandas writes it. Otherwise the cell."""
    text = cell.strip()
    if text.startswith(("[", "{")):
        try:
            value, end = parse_value(text)
            if end == len(text):
                return value
        except JsonLimitError:
            return cell
        except ValueError:
            pass
        if text.count(",") < _MAX_LITERAL_ITEMS:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                # NumPy prints an array of messages with line breaks for commas.
                return ast.literal_eval(text.replace("}\n {", "}, {"))
    return cell


def _content(value: Any) -> Messages | str:
    if isinstance(value, str) and CHAT_AS_TEXT.match(value):
        value = parse_structure(value)
        if isinstance(value, str):
            raise UserError(
                "the prompt looks like a list of messages, but is not valid JSON. Write it as JSON."
            )
    if value is None:
        return ""
    if not isinstance(value, str | list):
        raise UserError(f"the prompt is {value!r:.60}. Write a string, or a list of messages: [{MESSAGE}].")
    return value


def _text(message: Any) -> str:
    if isinstance(message, dict) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, str):
            return content
        if isinstance(content, list):
            return "".join(map(_part_text, content))
        if content is None and message.get("tool_calls"):
            return ""
    raise UserError(f"the prompt has the message {message!r:.80}. Write each message as {MESSAGE}.")


def _part_text(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind == "text" or not isinstance(kind, str):
        raise UserError(
            f'a message has the part {part!r:.60}. Write it as {{"type": "text", "text": "..."}}.'
        )
    return ""


def _ground_truth(row: dict[str, Any]) -> Any:
    spec = row.get("reward_model")
    if isinstance(spec, str):
        spec = parse_structure(spec)
    if spec is not None and not isinstance(spec, dict):
        raise UserError(f'reward_model is {spec!r:.60}. Write it as {{"ground_truth": ...}}.')
    key = _find_ground_truth_key(tuple(spec)) if spec else None
    truth = spec[key] if spec and key else None
    return row.get("ground_truth") if truth is None else truth


@lru_cache(1024)
def _find_ground_truth_key(keys: tuple[str, ...]) -> str | None:
    matches = find_matching_keys(keys, "ground_truth")
    if len(matches) > 1:
        raise UserError(
            f"the keys {matches[0]!r} and {matches[1]!r} of reward_model both match 'ground_truth'. "
            "Rename or remove one."
        )
    return matches[0] if matches else None


def is_missing(ground_truth: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    if isinstance(ground_truth, str):
        return not ground_truth.strip()
    return ground_truth is None or (isinstance(ground_truth, float) and math.isnan(ground_truth))


def check_turn_options(row: dict[str, Any], *, per_tool: bool) -> None:
    """Check the columns that agent loops pass on as keyword arguments. `per_tool` checks each tool's too."""
    expected_dicts = {name: row_options(row, name) for name in ("tools_kwargs", "interaction_kwargs")}
    if per_tool:
        for tool, options in expected_dicts["tools_kwargs"].items():
            expected_dicts[f"tools_kwargs.{tool}"] = options or {}
    for name, value in expected_dicts.items():
        if not isinstance(value, dict):
            raise UserError(f"{name} is {value!r:.60}. Write it as an object.")
