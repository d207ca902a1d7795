"""Converts sampled token ids to text in the context of their prompt, and matches stop strings."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_REPLACEMENT_CHARACTER = "\ufffd"
MAX_CONTEXT_TOKENS = 8  # A character has at most 4 bytes, each of which can be a token.


class TokenDecoder:
    """The stateless part of detokenization. All sequences of a model share one instance."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # A tokenizer that is implemented in Python has no backend.
        self.backend = getattr(tokenizer, "backend_tokenizer", None)
        added_tokens = tokenizer.added_tokens_decoder.items()
        self.special_tokens: dict[int, str] = {
            token_id: token.content for token_id, token in added_tokens if token.special
        }
        self._has_byte_fallback = self.backend is not None and self.backend.token_to_id("<0x80>") is not None

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text of `token_ids`, including special tokens."""
        return (self.backend or self._tokenizer).decode(list(token_ids), skip_special_tokens=False)

    def select_context(self, prompt_ids: Sequence[int]) -> list[int]:
        """Return the shortest suffix of `prompt_ids` that decodes to complete characters, or [].

        A Metaspace decoder removes the space at the start of a text, so a continuation needs one.
        """
        for length in range(1, min(len(prompt_ids), MAX_CONTEXT_TOKENS) + 1):
            context_ids = list(prompt_ids[-length:])
            text = self.decode(context_ids)
            if text and _REPLACEMENT_CHARACTER not in text:
                return context_ids
        return []

    def decode_continuation(
        self, prompt_ids: Sequence[int], token_ids: Sequence[int], *, skip_special_tokens: bool
    ) -> str:
        """Return the text that `token_ids` add to the prompt, as `IncrementalDetokenizer` does in steps."""
        if skip_special_tokens:
            special_tokens = self.special_tokens
            token_ids = [token_id for token_id in token_ids if token_id not in special_tokens]
        context_ids = self.select_context(prompt_ids)
        text = self.decode([*context_ids, *token_ids])
        if self._has_byte_fallback and _REPLACEMENT_CHARACTER in text:
            # One invalid byte makes such a decoder replace the valid characters next to it too.
            detokenizer = IncrementalDetokenizer(self, context_ids)
            detokenizer.extend(token_ids)
            detokenizer.flush()
            return detokenizer.text
        return text.removeprefix(self.decode(context_ids))

    def create_stream(self, prompt_ids: Sequence[int]) -> Any:
        """Return a `DecodeStream`, or its equivalent for a tokenizer without a backend."""
        context_ids = self.select_context(prompt_ids)
        if self.backend is None:
            return _PythonDecodeStream(self, context_ids)
        return DecodeStream(ids=context_ids, skip_special_tokens=False)


class _PythonDecodeStream:
    def __init__(self, decoder: TokenDecoder, context_ids: list[int]) -> None:
        self._decoder = decoder
        self._token_ids = context_ids
        self._prefix = decoder.decode(context_ids)

    def step(self, _backend: None, token_id: int) -> str | None:
        self._token_ids.append(token_id)
        text = self._decoder.decode(self._token_ids)
        if text.endswith(_REPLACEMENT_CHARACTER):
            return None
        new_text = text.removeprefix(self._prefix)
        self._token_ids = self._decoder.select_context(self._token_ids)
        self._prefix = self._decoder.decode(self._token_ids)
        return new_text


class IncrementalDetokenizer:
    """The text of one sequence while it is generated. All offsets refer to `text`.

    A stop string matches with special tokens, as it may name one, and without, as one may interrupt it.
    """

    def __init__(
        self, decoder: TokenDecoder, prompt_ids: Sequence[int], stop_strings: Sequence[str] = ()
    ) -> None:
        self.text = ""  # With special tokens.
        self.special_spans: list[tuple[int, int]] = []
        self.stop_offset: int | None = None  # Where the first stop string starts.
        self._decoder = decoder
        self._stream = decoder.create_stream(prompt_ids)
        self._stop_strings = stop_strings
        self._max_stop_length = max(map(len, stop_strings), default=0)
        self._plain_text = ""  # Without special tokens.
        self._pending_ids: list[int] = []  # They end inside a character.
        # Special tokens that followed pending ids, each with the text of the ids before it.
        self._pending_special_tokens: list[tuple[str, str]] = []

    def extend(self, token_ids: Iterable[int]) -> None:
        for token_id in token_ids:
            self.append(token_id)

    def append(self, token_id: int) -> None:
        special_token = self._decoder.special_tokens.get(token_id)
        if special_token is None:
            self._append_plain_token(token_id)
        elif self._pending_ids:
            self._pending_special_tokens.append((self._decoder.decode(self._pending_ids), special_token))
        else:
            self._append_text(special_token, is_special=True)
        if self._pending_ids and self._stop_strings and self._has_pending_stop_string():
            self.flush()

    def flush(self) -> None:
        """Append the pending ids, with U+FFFD for an incomplete character."""
        if self._pending_ids:
            self._stream = self._decoder.create_stream(self._pending_ids)
            self._resolve_pending_ids(self._decoder.decode(self._pending_ids))

    def get_plain_text(self) -> str:
        """Return the text before the first stop string, without special tokens."""
        end = len(self.text) if self.stop_offset is None else self.stop_offset
        special_length = sum(min(stop, end) - start for start, stop in self.special_spans if start < end)
        return self._plain_text[: end - special_length]

    def get_stable_length(self) -> int:
        """Return the length of the prefix of `text` that no stop string or final special token can cut."""
        length = self.stop_offset
        if length is None:
            plain_offset = find_partial_match(self._plain_text, self._stop_strings)
            length = min(find_partial_match(self.text, self._stop_strings), self._map_offset(plain_offset))
        for start, end in reversed(self.special_spans):
            if end < length:
                break
            if start < length < end or length == end == len(self.text):
                return start
        return length

    def _append_plain_token(self, token_id: int) -> None:
        self._pending_ids.append(token_id)
        try:
            text = self._stream.step(self._decoder.backend, token_id)
        except Exception:  # A byte-fallback decoder would rewrite earlier text around invalid UTF-8.
            self.flush()
            return
        if text is not None:
            self._resolve_pending_ids(text)

    def _resolve_pending_ids(self, text: str) -> None:
        offset = 0
        for preceding_text, special_token in self._pending_special_tokens:
            end = max(offset, len(os.path.commonprefix([preceding_text, text])))  # noqa: RUF071
            self._append_text(text[offset:end])
            self._append_text(special_token, is_special=True)
            offset = end
        self._append_text(text[offset:])
        self._pending_ids = []
        self._pending_special_tokens = []

    def _append_text(self, text: str, is_special: bool = False) -> None:
        if is_special:
            self.special_spans.append((len(self.text), len(self.text) + len(text)))
        else:
            self._plain_text += text
        self.text += text
        if self._stop_strings:
            self._match_stop_strings(len(text) + self._max_stop_length)

    def _match_stop_strings(self, window: int) -> None:
        offsets = [] if self.stop_offset is None else [self.stop_offset]
        for stop_string in self._stop_strings:
            if (offset := self.text.find(stop_string, -window)) >= 0:
                offsets.append(offset)
            if self.special_spans and (offset := self._plain_text.find(stop_string, -window)) >= 0:
                offsets.append(self._map_offset(offset))
        self.stop_offset = min(offsets, default=None)

    def _has_pending_stop_string(self) -> bool:
        """A token can complete a stop string and also start a character."""
        pending_text = self._decoder.decode(self._pending_ids)
        tail = self._plain_text[-self._max_stop_length :] + pending_text.rstrip(_REPLACEMENT_CHARACTER)
        special_text = "".join(token for _, token in self._pending_special_tokens)
        return any(stop_string in tail or stop_string in special_text for stop_string in self._stop_strings)

    def _map_offset(self, plain_offset: int) -> int:
        """Convert an offset in the text without special tokens to one in `text`."""
        offset = len(self.text) - (len(self._plain_text) - plain_offset)
        for start, end in reversed(self.special_spans):
            if end <= offset:
                break
            offset -= end - start
        return offset


def find_partial_match(text: str, markers: Iterable[str]) -> int:
    """Return the start of the longest suffix of `text` that is a proper prefix of a marker, or its length."""
    earliest = len(text)
    for marker in markers:
        offset = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= offset < earliest and not marker.startswith(text[offset:]):
            offset = text.find(marker[0], offset + 1)
        if 0 <= offset < earliest:
            earliest = offset
    return earliest
