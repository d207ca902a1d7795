"""Recognizes sampled responses in a later chat, so that their token ids are reused and not encoded again."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollout import Completion
from rollout.chat import ChatFormat, Messages
from rollout.media.files import Media
from rollout.media.insets import PromptIds
from rollout.media.parts import text_of
from rollout.text.response_parser import ResponseOptions
from rollout.text.scanner import ParsedResponse
from rollout.text.tool_messages import get_reasoning
from rollout.text.tool_parser import ToolCall

# Takes the place of a call that could not be parsed, for a template that requires a call for each result.
_PLACEHOLDER_CALL = ToolCall("invalid_call", {})


class TokenizedChat(PromptIds):
    """A prompt's ids, with the chat and the text that they stand for."""

    messages: Messages
    text: str  # As the template rendered it, without `options.forced_prefix`.
    options: ResponseOptions


@dataclass(frozen=True)
class SampledResponse:
    prompt: TokenizedChat
    token_ids: PromptIds  # Of the prompt and the response.
    text: str  # With special tokens and any stop string, but without `end_token`.
    end_token: str  # Empty if a stop string or the token limit ended the response.
    parsed: ParsedResponse


@dataclass(frozen=True)
class RestoredChat:
    """A chat in which each unchanged response has its reasoning and calls as fields for the template."""

    messages: Messages
    responses: list[tuple[SampledResponse, ParsedResponse]]  # Each with the fields that it was given.


class ResponseHistory:
    """The responses of one episode."""

    def __init__(self, chat_format: ChatFormat, eos_ids: frozenset[int]) -> None:
        self._format = chat_format
        self._parser = chat_format.response_parser
        self._eos_ids = eos_ids
        self._prefixes: list[tuple[str, PromptIds]] = []  # Texts whose token ids are fixed.
        self._responses: dict[str, list[SampledResponse]] = {}  # By the message that a client sends back.

    def add_prefix(self, text: str, token_ids: PromptIds) -> None:
        self._prefixes.append((text, token_ids))

    def add_response(self, prompt: TokenizedChat, completion: Completion, content: str) -> ParsedResponse:
        """Record a response, which the built-in loop sends back as `content`, and return it parsed."""
        options = prompt.options
        decoder = self._parser.decoder
        token_ids = completion.token_ids
        has_end_token = bool(token_ids) and token_ids[-1] in self._get_end_token_ids(options)
        end_token = decoder.decode(token_ids[-1:]) if has_end_token else ""
        text_ids = token_ids[:-1] if has_end_token else token_ids
        text = options.forced_prefix + decoder.decode_continuation(
            prompt, text_ids, skip_special_tokens=False
        )
        response = SampledResponse(
            prompt=prompt,
            token_ids=PromptIds(prompt + token_ids, prompt.insets),
            text=text,
            end_token=end_token,
            parsed=self._parse_text(prompt, text, end_token),
        )
        self.add_prefix(prompt.text + self._format.defuse(text) + end_token, response.token_ids)
        delivered = self._parser.create_stream(prompt, options).finish(token_ids, completion.finish_reason)
        for key in {_build_key(content, []), _build_key(delivered.content, delivered.tool_calls)}:
            self._responses.setdefault(key, []).append(response)
        return response.parsed

    def restore_chat(self, messages: Messages) -> RestoredChat:
        """Clients omit reasoning and never see a stop string, so the sampled response replaces their copy."""
        unused = {key: list(responses) for key, responses in self._responses.items()}
        restored = RestoredChat(messages=[], responses=[])
        for index, message in enumerate(messages):
            response = _pop_matching_response(message, unused) if message["role"] == "assistant" else None
            if response:
                fields = self._select_fields(response, _count_results(messages, index + 1))
                restored.responses.append((response, fields))
                message = _build_message(fields, message.get("tool_calls") or ())
            restored.messages.append(message)
        return restored

    def find_prefix(self, chat: RestoredChat, text: str, media: Sequence[Media]) -> tuple[int, PromptIds]:
        """Return the length and the token ids of the longest known prefix of `text`, which renders `chat`."""

        def has_same_media(token_ids: PromptIds) -> bool:
            return [inset.media for inset in token_ids.insets] == list(media[: len(token_ids.insets)])

        matches = [
            (len(prefix), token_ids)
            for prefix, token_ids in self._prefixes
            if text.startswith(prefix) and has_same_media(token_ids)
        ]
        for response, fields in reversed(chat.responses):
            if has_same_media(response.token_ids) and (end := self._find_rendering(response, fields, text)):
                matches.insert(0, (end, response.token_ids))
                break
        return max(matches, key=lambda match: match[0], default=(0, PromptIds()))

    def _find_rendering(self, response: SampledResponse, fields: ParsedResponse, text: str) -> int | None:
        """Return where `response` ends in `text`, if the template has changed only its layout."""
        if not text.startswith(response.prompt.text):
            return None
        start = len(response.prompt.text)
        end_token_ids = self._get_end_token_ids(response.prompt.options)
        end_tokens = [self._parser.decoder.decode([token_id]) for token_id in end_token_ids]
        occurrences = [(text.find(token, start), token) for token in end_tokens if token]
        end, end_token = min((found for found in occurrences if found[0] >= 0), default=(None, ""))
        if end is None or response.end_token not in ("", end_token):
            return None
        rendered = self._parse_text(response.prompt, text[start:end], end_token)
        is_equivalent = _normalize(rendered) in (_normalize(fields), _normalize(response.parsed))
        return end + len(response.end_token) if is_equivalent else None

    def _select_fields(self, response: SampledResponse, result_count: int) -> ParsedResponse:
        probe = self._format.probe
        parsed = response.parsed
        unanswered_count = min(len(parsed.call_errors), result_count - len(parsed.tool_calls))
        if unanswered_count > 0 and probe.renders_results and not probe.renders_results_without_calls:
            calls = parsed.tool_calls + [_PLACEHOLDER_CALL] * unanswered_count
            return ParsedResponse(reasoning=parsed.reasoning, tool_calls=calls)
        if not parsed.tool_calls and probe.reasoning_key is None:
            parsed = ParsedResponse(content=response.text)
        return replace(parsed, content=parsed.content.removeprefix(self._format.reply_gap))

    def _parse_text(self, prompt: TokenizedChat, text: str, end_token: str) -> ParsedResponse:
        options = replace(prompt.options, skip_special_tokens=True)
        return self._parser.create_scanner(prompt, options).finish(text, suffix=end_token)

    def _get_end_token_ids(self, options: ResponseOptions) -> frozenset[int]:
        return self._eos_ids.union(self._parser.call_stop_token_ids if options.tools else ())


def _pop_matching_response(
    message: dict[str, Any], unused: dict[str, list[SampledResponse]]
) -> SampledResponse | None:
    """Responses that look alike are taken in order. Other reasoning makes a message an edited one."""
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls = [ToolCall(function["name"], function.get("arguments", {})) for function in functions]
    candidates = unused.get(_build_key(text_of(message), calls), [])
    reasoning = get_reasoning(message).strip()
    for index, response in enumerate(candidates):
        if reasoning in ("", response.parsed.reasoning):
            return candidates.pop(index)
    return None


def _count_results(messages: Messages, start: int) -> int:
    end = start
    while end < len(messages) and messages[end]["role"] == "tool":
        end += 1
    return end - start


def _build_message(fields: ParsedResponse, client_calls: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The client's call ids stay, because its results refer to them."""
    message: dict[str, Any] = {"role": "assistant", "content": fields.content}
    if fields.reasoning:
        message["reasoning_content"] = fields.reasoning
    for index, call in enumerate(fields.tool_calls):
        call_id = client_calls[index].get("id") if index < len(client_calls) else None
        message.setdefault("tool_calls", []).append({"id": call_id, "function": call._asdict()})
    return message


def _build_key(content: str, calls: list[ToolCall]) -> str:
    return json.dumps([content.strip(), calls], sort_keys=True, default=str)


def _normalize(parsed: ParsedResponse) -> list[str]:
    texts = (parsed.reasoning, parsed.content, json.dumps(parsed.tool_calls, sort_keys=True))
    return ["".join(text.split()) for text in texts]
