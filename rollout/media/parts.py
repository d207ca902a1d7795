"""Takes the media out of a chat. What is left is plain text, with a mark wherever an item stood."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import repeat
from typing import Any

from rollout.media.files import BadMedia
from sharding.errors import UserError

Messages = list[dict[str, Any]]

MARK = f"<media {secrets.token_hex(8)}>"  # No text can hold it by chance, or by design.
KINDS = {
    "image": "image",
    "image_url": "image",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
}
_PAYLOADS = (*KINDS, "bytes", "url", "path", "array")


class WrongKind(UserError):
    pass


def take_media(
    messages: Messages, kind: str | None, column: Sequence[Any] = (), tags: Sequence[str] = ()
) -> tuple[Messages, list[Any]]:
    """`kind` is what the model takes. The items of `column` fill empty parts, and `tags` in the text.

    If there are neither, they open the first user message.
    """
    found: list[Any] = []

    def marked(part: dict[str, Any]) -> str:
        if part["type"] == "text":
            text = reduce(lambda text, tag: text.replace(tag, MARK), tags, part["text"])
            found.extend([None] * text.count(MARK))
            return text
        require_kind(KINDS.get(part["type"], part["type"]), kind)
        found.append(part if any(part.get(key) is not None for key in _PAYLOADS) else None)
        return MARK

    chat = [message | {"content": "".join(map(marked, _parts(message)))} for message in messages]
    places = sum(item is None for item in found)
    # A data set may leave its column beside the parts that it made of it.
    if not places and len(column) in (0, len(found)):
        return chat, found
    if column and not found:
        first = next((message for message in chat if message["role"] == "user"), chat[0])
        first["content"] = MARK * len(column) + first["content"]
        return chat, list(column)
    if places != len(column):
        raise BadMedia(
            f"the prompt has {places} <{kind}> tag(s) or empty part(s), but {len(column)} {kind} item(s) "
            f"come with it. Give one for each, in the column that data.{kind}_key names."
        )
    items = iter(column)
    return chat, [next(items) if item is None else item for item in found]


def require_kind(given: str, kind: str | None, where: str = "there is") -> None:
    if given != kind:
        takes = f"text and {kind} input" if kind else "only text"
        raise WrongKind(f"{where} {given} input, but the model takes {takes}. Remove it.")


def with_parts(messages: Messages, kind: str, items: Iterable[Any] = repeat("")) -> Messages:
    """Every message as a list of parts, which is what the template of a multimodal model reads."""
    values = iter(items)

    def parts(content: str) -> Iterator[dict[str, Any]]:
        for number, text in enumerate(content.split(MARK)):
            if number:
                yield {"type": kind, kind: next(values)}
            if text or not content:
                yield {"type": "text", "text": text}

    return [message | {"content": list(parts(message["content"]))} for message in messages]


def with_tags(messages: Messages, kind: str | None) -> Messages:
    """For the user's code to read."""
    if not kind:
        return messages
    return [message | {"content": message["content"].replace(MARK, f"<{kind}>")} for message in messages]


def text_of(message: dict[str, Any], tag: str = "") -> str:
    """With `tag` for each part that is not text. It may have a place for the part's type."""
    return "".join(
        str(part.get("text") or "") if part["type"] == "text" else tag.format(part["type"])
        for part in _parts(message)
    )


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content") or ""
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
