"""From sampled tokens to OpenAI's choices. A plain reply is a stream with one piece."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from rollout.serving.protocol import Body, ChatBody
from rollout.text.response_parser import ResponseStream
from rollout.text.scanner import ParsedResponse
from rollout.types import Completion, Ranking, Tokens

Json = dict[str, Any]
Spell = Callable[[int], tuple[str, list[int]]]
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_LOWEST = -9999.0  # OpenAI's stand-in for a log-prob that JSON cannot hold.


class OutputDelta(NamedTuple):
    parsed: ParsedResponse
    tokens: Tokens
    finish_reason: str | None = None


class Choice:
    """One sample of a request."""

    prefix: str
    kinds: tuple[str, str]  # Plain and streamed.

    def __init__(
        self, body: Body, index: int, prompt_ids: list[int], spell: Spell, stream: ResponseStream
    ) -> None:
        self.sampled = 0
        self._body = body
        self._index = index
        self._prompt_ids = prompt_ids
        self._spell = spell
        self._stream = stream

    def _parse_update(self, update: Tokens | Completion) -> OutputDelta:
        if isinstance(update, Tokens):
            return OutputDelta(parsed=self._stream.feed(update.token_ids), tokens=update)
        start = self.sampled
        tokens = Tokens(update.token_ids[start:], update.log_probs[start:], update.top_log_probs[start:])
        parsed = self._stream.finish(tokens.token_ids, update.finish_reason)
        is_call = parsed.tool_calls and update.finish_reason == "stop"
        finish_reason = "tool_calls" if is_call else update.finish_reason
        return OutputDelta(parsed=parsed, tokens=tokens, finish_reason=finish_reason)

    def advance(self, update: Tokens | Completion) -> Json | None:
        """A chunk, if there is news."""
        if isinstance(update, Tokens) and not update.token_ids:
            return None
        piece = self._parse_update(update)
        choice = {"index": self._index, "finish_reason": piece.finish_reason} | self._show(piece)
        chunk: Json = {"choices": [choice]}
        if self._body.return_token_ids:
            choice["token_ids"] = piece.tokens.token_ids
            holder = chunk if isinstance(self, ChatChoice) else choice  # As in vLLM.
            holder |= {} if self.sampled else {"prompt_token_ids": self._prompt_ids}
        self.sampled += len(piece.tokens.token_ids)
        return chunk | ({"weight_version": update.weight_version} if isinstance(update, Completion) else {})

    def _show(self, piece: OutputDelta) -> Json:
        raise NotImplementedError


class ChatChoice(Choice):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    _body: ChatBody

    def _show(self, piece: OutputDelta) -> Json:
        parsed = piece.parsed
        calls = parsed.tool_calls if self._body.parallel_tool_calls else parsed.tool_calls[:1]
        message: Json = {"content": parsed.content or (None if calls else "")}
        message |= {} if self.sampled else {"role": "assistant"}
        if parsed.reasoning and self._body.include_reasoning:  # vLLM's name, and that of SGLang and DeepSeek.
            message |= {"reasoning": parsed.reasoning, "reasoning_content": parsed.reasoning}
        logprobs = None
        for index, call in enumerate(calls):
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            made = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(
                made | ({"index": index} if self._body.stream else {})
            )
        if self._body.ranked is not None:
            entries = _entries(piece.tokens, self._spell)
            logprobs = {"content": [own | {"top_logprobs": others} for own, *others in entries]}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}


class TextChoice(Choice):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    _offset = 0

    def _show(self, piece: OutputDelta) -> Json:
        if self._body.ranked is None:
            return {"text": piece.parsed.content, "logprobs": None}
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for own, *others in _entries(piece.tokens, self._spell):
            top = {entry["token"]: entry["logprob"] for entry in (*others, own)}
            for column, value in zip(
                columns.values(), (own["token"], own["logprob"], top, self._offset), strict=True
            ):
                column.append(value)
            self._offset += len(own["token"])
        return {"text": piece.parsed.content, "logprobs": columns}


def _entries(tokens: Tokens, spell: Spell) -> Iterator[list[Json]]:
    """For each position, the sampled token and then the likeliest ones."""
    rankings: Sequence[Ranking] = tokens.top_log_probs or [[]] * len(tokens.token_ids)
    for token, log_prob, ranking in zip(tokens.token_ids, tokens.log_probs, rankings, strict=True):
        yield [
            dict(zip(("token", "bytes"), spell(one), strict=True), logprob=max(_LOWEST, value))
            for one, value in ((token, log_prob), *ranking)
        ]


def spelling(tokenizer: Any, token: int) -> tuple[str, list[int]]:
    """A token's text, and its bytes, which may be only part of a character."""
    alone, name = tokenizer.decode([token]), tokenizer.convert_ids_to_tokens(token) or ""
    if "\ufffd" in alone and re.fullmatch("<0x[0-9A-F]{2}>", name):
        return alone, [int(name[1:-1], 16)]
    if "\ufffd" in alone and set(name) <= _BYTE_OF.keys():
        return alone, [_BYTE_OF[character] for character in name]
    text = tokenizer.decode([token, token])[len(alone) :]  # Some drop the space that starts a text.
    return text, list(text.encode())
