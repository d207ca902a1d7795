"""Compares prompts with the token limit without tokenising all of their text."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from rollout.chat import ChatFormat, Messages
from rollout.media.parts import MARK, text_of
from rollout.text.tool_parser import Tool
from sharding.errors import UserError
from trainer.data.columns import Fields

UNKNOWN_TOKEN_COUNT = 1 << 40  # The bound of a prompt that must be tokenised to be measured.
MAX_BATCH_CHARACTERS = 1 << 19  # Tokenising takes up to about 300 bytes of memory for each.
_MIN_RETAINED_TOKENS = 4096
_BOUNDARY_TOKENS = 64  # Near the end of a slice, tokens may differ from those of the whole text.
_CHARACTERS_PER_TOKEN = 8  # More than ordinary text has.
_MAX_CACHED_WORDS = 100_000
_MAX_WORD_BYTES = 32
_MARGIN_PER_MESSAGE = 8  # Its first word has no space before it, and its last may merge with the template.
_PROBE_TEXT = ' "é" <a>\nb' * 8


class BoundedTokenizer:
    """A tokenizer that omits the middle of a text whose two ends each exceed `token_limit`.

    The result is overlong too, and every `data.truncation` mode retains only tokens from those ends.
    """

    def __init__(self, tokenizer: Any, token_limit: int, media_token: str | None) -> None:
        self._tokenizer = tokenizer
        self._retained_tokens = max(token_limit, _MIN_RETAINED_TOKENS)
        self._min_window = _CHARACTERS_PER_TOKEN * self._retained_tokens
        placeholders = [MARK, media_token] if media_token else [MARK]
        self._placeholder = re.compile(f"({'|'.join(map(re.escape, placeholders))})")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, texts: Any, **options: Any) -> Any:
        if not isinstance(texts, list):
            return self._tokenizer(texts, **options)
        token_ids = []
        for batch in _split_batches([self._shorten_text(text) for text in texts]):
            token_ids += self._tokenizer(batch, **options)["input_ids"]
        return {"input_ids": token_ids}

    def format_token_count(self, token_count: int) -> str:
        """For messages: a count that is large enough to come from a shortened text is a lower bound."""
        max_exact_count = 2 * self._retained_tokens
        return f"{token_count:,}" if token_count <= max_exact_count else f"more than {max_exact_count:,}"

    def shorten_prompt(self, fields: Fields) -> Messages | str:
        """The prompt to render. A template makes several copies of the text, so it is shortened first."""
        prompt = fields.to_render
        if len(fields.text) <= 32 * self._min_window:
            return prompt
        if isinstance(prompt, str):
            return self._shorten_text(prompt)
        return [message | {"content": self._shorten_text(text_of(message))} for message in prompt]

    def _shorten_text(self, text: str) -> str:
        if len(text) <= 4 * self._min_window:
            return text
        # Truncation retains all media, so their placeholders must remain.
        return "".join(map(self._shorten_segment, self._placeholder.split(text)))

    def _shorten_segment(self, text: str) -> str:
        window = self._min_window
        while 4 * window < len(text):
            ends = [text[:window], text[-window:]]
            _check_encodable(ends[0] + ends[1])
            encoded = self._tokenizer(ends, add_special_tokens=False, verbose=False)["input_ids"]
            if min(map(len, encoded)) > self._retained_tokens + _BOUNDARY_TOKENS:
                return "".join(ends)
            window *= 2
        return text


def _split_batches(texts: list[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    character_count = 0
    for text in texts:
        _check_encodable(text)
        if batch and character_count + len(text) > MAX_BATCH_CHARACTERS:
            yield batch
            batch = []
            character_count = 0
        batch.append(text)
        character_count += len(text)
    if batch:
        yield batch


def _check_encodable(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"the prompt holds {text[error.start]!r}, which is half of a character. Remove it."
        ) from None


class WordTokenCounts(dict[bytes, int]):
    """The token count of a word after a space. A word that is not cached counts one token for each byte."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        # Some tokenizers add a space at the start of a text, so words are measured after a prefix.
        self._prefix_token_count = self._count_tokens("a")

    def __missing__(self, word: bytes) -> int:
        if len(word) > _MAX_WORD_BYTES or len(self) >= _MAX_CACHED_WORDS:
            return len(word) + 1
        self[word] = max(1, self._count_tokens(f"a {word.decode()}") - self._prefix_token_count)
        return self[word]

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))


class TokenCountEstimator:
    """Upper bounds on the token counts of prompts: the template's tokens plus a bound for the text.

    The template is rendered once for each combination of roles, media and tools.
    """

    def __init__(self, chat: ChatFormat, tokenizer: Any, token_limit: int, *, truncates: bool) -> None:
        self._chat = chat
        self._token_limit = token_limit
        self._truncates = truncates
        self._word_counts = WordTokenCounts(tokenizer)
        self._template_counts: dict[Hashable, int] = {}

    def compute_upper_bound(self, fields: Fields, media_token_count: int, tools: list[Tool] | None) -> int:
        """If text will be truncated, the bound leaves it out: it cannot make the row fail."""
        fixed_count = media_token_count + self._count_template_tokens(fields, tools)
        if self._truncates:
            return fixed_count
        byte_count = len(fields.text)
        if fixed_count + byte_count <= self._token_limit or byte_count > _MAX_WORD_BYTES * self._token_limit:
            return fixed_count + byte_count
        return fixed_count + self._estimate_text_tokens(fields.text)

    def _estimate_text_tokens(self, text: bytes) -> int:
        return sum(map(self._word_counts.__getitem__, text.split(b" ")))

    def _count_template_tokens(self, fields: Fields, tools: list[Tool] | None) -> int:
        prompt = fields.to_render
        roles = None
        if not isinstance(prompt, str):
            roles = tuple([message["role"] for message in prompt])
            if len(roles) > self._token_limit or any(map(_has_extra_fields, prompt)):
                return UNKNOWN_TOKEN_COUNT
        media_counts = tuple(text_of(message).count(MARK) for message in fields.chat) if fields.chat else ()
        key = (roles, media_counts, None if tools is None else repr(tools))
        if key not in self._template_counts:
            self._template_counts[key] = self._measure_template(roles, media_counts, tools)
        return self._template_counts[key]

    def _measure_template(
        self, roles: tuple[str, ...] | None, media_counts: tuple[int, ...], tools: list[Tool] | None
    ) -> int:
        message_count = len(roles) if roles else 1
        counts = media_counts or (0,) * message_count
        texts = [f"x{index}y{MARK * count}" for index, count in enumerate(counts)]
        prompts = [_build_prompt(roles, texts), _build_prompt(roles, [text + _PROBE_TEXT for text in texts])]
        try:
            token_ids, probe_ids = self._chat.encode(prompts, [tools, tools])
        except UserError:  # Tokenising the row itself then reports the error with its origin.
            return UNKNOWN_TOKEN_COUNT
        max_probe_count = self._estimate_text_tokens(_PROBE_TEXT.encode()) + _MARGIN_PER_MESSAGE
        if len(probe_ids) - len(token_ids) > message_count * max_probe_count:
            return UNKNOWN_TOKEN_COUNT  # The template repeats or escapes the text.
        return len(token_ids) + _MARGIN_PER_MESSAGE * (message_count + sum(counts))


def _build_prompt(roles: tuple[str, ...] | None, texts: list[str]) -> Messages | str:
    if roles is None:
        return texts[0]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


def _has_extra_fields(message: dict[str, Any]) -> bool:
    """Whether the template may render more than the role and the content, such as tool calls."""
    if len(message) == 2 and "content" in message:
        return False
    return any(value is not None for key, value in message.items() if key not in ("role", "content"))
