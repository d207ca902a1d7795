"""Finds out what a chat template does with tools and reasoning, by rendering small conversations."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rollout.text.registry import (
    DEFAULT_TOOL_PARSER,
    TOOL_PARSERS,
    detect_reasoning_format,
    get_tool_parser_name,
)
from rollout.text.response_template import ResponseTemplate
from rollout.text.scanner import ResponseScanner
from rollout.text.tool_parser import Tool, ToolCall, ToolParser, dump_json, get_tool_schemas
from sharding.errors import UserError

Message = dict[str, Any]
Renderer = Callable[[list[Message], Sequence[Tool], bool], str]  # Messages, tools, add_generation_prompt.

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "probe_function",
        "description": "Probes the template.",
        "parameters": {
            "type": "object",
            "properties": {
                "count": {"type": "integer", "description": "A number."},
                "label": {"type": "string", "description": "A text."},
            },
            "required": ["count", "label"],
        },
    },
}
_CALL = ToolCall("probe_function", {"count": 7, "label": "probe_label"})
_QUESTION = {"role": "user", "content": "probe_question"}
_RESULT = {"role": "tool", "content": "probe_result", "name": _CALL.name, "tool_call_id": "000000000"}


@dataclass(frozen=True)
class _RenderedCall:
    text: str  # From where the conversation differs from its prompt.
    has_string_arguments: bool


class TemplateProbe:
    """Each property is computed on first use, so a chat without tools or reasoning costs no probe."""

    def __init__(self, tokenizer: Any, render: Renderer, requested_parser: ToolParser | None) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.chat_template or "")
        self._render_or_raise = render
        self._requested_parser = requested_parser
        added_tokens = {token.content for token in tokenizer.added_tokens_decoder.values()}
        self.reasoning_format = detect_reasoning_format(self._source, added_tokens)

    @cached_property
    def tool_parsers(self) -> list[ToolParser]:
        """The format that the prompt asks for, and then the requested one if it differs."""
        prompted = self._detected_parser
        if prompted is None:
            is_described = self._has_requested_format and self._renders_tools
            prompted = self._requested_parser if is_described else None
        parsers = [prompted or DEFAULT_TOOL_PARSER, self._requested_parser]
        return list(dict.fromkeys(parser for parser in parsers if parser))

    def describe_parser_mismatch(self, setting: str) -> str | None:
        """Return a notice if `setting` names another format than the prompt asks for."""
        if len(self.tool_parsers) == 1:
            return None
        prompted, requested = map(get_tool_parser_name, self.tool_parsers)
        return (
            f"{setting} selects the tool call format {requested}, but the prompt asks for {prompted}. "
            "Calls in both formats are parsed."
        )

    @cached_property
    def response_template(self) -> ResponseTemplate | None:
        """The tokenizer's, unless it describes the detected format, whose own parser is more exact."""
        specification = getattr(self._tokenizer, "response_template", None)
        if not specification:
            return None
        template = ResponseTemplate(specification)
        if self._round_trip_parser and self._rendered_call:
            with suppress(ValueError):
                if template.parse_calls(self._rendered_call.text, "", [_TOOL]) == [_CALL]:
                    return None
        return template

    @cached_property
    def describes_tools(self) -> bool:
        return self._has_known_format and self._renders_tools

    @cached_property
    def renders_calls(self) -> bool:
        if self._rendered_call:
            return self._has_known_format and not self._omits_marker_of_second_call()
        # A template that names a format but fails on every probe gets the messages unchanged.
        return self._has_known_format and self._render([_QUESTION]) is None

    def _omits_marker_of_second_call(self) -> bool:
        """Some of DeepSeek's templates open the list of calls only in the first turn of a chat."""
        if not self._round_trip_parser or not self.renders_results_without_calls:
            return False
        turn = [self._build_call_message(_CALL), _RESULT]
        marker = self._round_trip_parser.start_markers[0]
        texts = (self._render([_QUESTION, *turn * turn_count]) or "" for turn_count in range(3))
        without_call, with_one_call, with_two_calls = (text.count(marker) for text in texts)
        return without_call < with_one_call == with_two_calls

    @cached_property
    def requires_string_arguments(self) -> bool:
        return bool(self._rendered_call and self._rendered_call.has_string_arguments)

    @cached_property
    def renders_parallel_calls(self) -> bool:
        message = self._build_call_message(_CALL, ToolCall(_CALL.name, {"count": 8, "label": "probe_second"}))
        return "probe_second" in (self._render([_QUESTION, message]) or "")

    @cached_property
    def accepts_any_call_id(self) -> bool:
        """Mistral's templates require nine characters."""
        message = self._build_call_message(_CALL)
        message["tool_calls"][0]["id"] = "call_probe_identifier"
        return self._rendered_call is None or self._render([_QUESTION, message]) is not None

    @cached_property
    def renders_results(self) -> bool:
        if not self.renders_calls:
            return self._has_known_format and self.renders_results_without_calls
        return "probe_result" in (self._render([_QUESTION, self._build_call_message(_CALL), _RESULT]) or "")

    @cached_property
    def renders_results_without_calls(self) -> bool:
        answer = {"role": "assistant", "content": "probe_answer"}
        result = {"role": "tool", "content": "probe_result"}
        return "probe_result" in (self._render([_QUESTION, answer, result]) or "")

    @cached_property
    def renders_system_message(self) -> bool:
        system = {"role": "system", "content": "probe_system"}
        return "probe_system" in (self._render([system, _QUESTION], tools=(), is_prompt=True) or "")

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of an assistant message from which the template takes reasoning."""
        messages = [{"role": "assistant", "content": "probe_answer"}, self._build_call_message(_CALL)]
        for key in REASONING_KEYS:
            for message in messages:
                if "probe_reasoning" in (self._render([_QUESTION, message | {key: "probe_reasoning"}]) or ""):
                    return key
        return None

    @cached_property
    def accepts_calls_with_reasoning_and_content(self) -> bool:
        fields = {"content": "probe_answer", self.reasoning_key or REASONING_KEYS[0]: "probe_reasoning"}
        return self._render([_QUESTION, self._build_call_message(_CALL) | fields]) is not None

    @cached_property
    def _renders_tools(self) -> bool:
        prompt = self._render([_QUESTION], is_prompt=True)
        return prompt is None or _CALL.name in prompt

    @property
    def _has_requested_format(self) -> bool:
        """verl's config passes hermes for every model, so that name says nothing about the template."""
        return self._requested_parser not in (None, DEFAULT_TOOL_PARSER)

    @cached_property
    def _has_known_format(self) -> bool:
        if self._detected_parser or (self._has_requested_format and self._renders_tools):
            return True
        return bool(self.response_template and self.response_template.has_tool_calls)

    @cached_property
    def _detected_parser(self) -> ToolParser | None:
        if self._round_trip_parser:
            return self._round_trip_parser
        if self._rendered_call:  # Its format is unknown, whatever markers it shares with a known one.
            return None
        return next((parser for parser in TOOL_PARSERS.values() if self._has_markers(parser)), None)

    @cached_property
    def _round_trip_parser(self) -> ToolParser | None:
        """The parser that reads the call which the template writes."""
        if self._rendered_call is None:
            return None
        schemas = get_tool_schemas([_TOOL])
        # Variants of one family read each other's calls, and their markers tell them apart.
        for parser in sorted(TOOL_PARSERS.values(), key=lambda parser: not self._has_markers(parser)):
            parsed = ResponseScanner([parser], schemas, None).finish(self._rendered_call.text)
            # A parser of bare JSON or Python also finds the call inside the tags of an unknown format.
            is_bare = any(len(marker) == 1 for marker in parser.start_markers)
            is_wrapped = not self._rendered_call.text.lstrip().startswith(parser.start_markers)
            if parsed.tool_calls == [_CALL] and (self._has_markers(parser) or not (is_bare and is_wrapped)):
                return parser
        return None

    def _has_markers(self, parser: ToolParser) -> bool:
        markers = parser.template_markers
        return bool(markers) and all(marker in self._source for marker in markers)

    @cached_property
    def _rendered_call(self) -> _RenderedCall | None:
        prompt = self._render([_QUESTION], is_prompt=True) or ""
        for has_string_arguments in (False, True):
            text = self._render([_QUESTION, _build_call_message([_CALL], has_string_arguments)]) or ""
            if "probe_label" in text:
                reply = (
                    text[len(prompt) :] if text.startswith(prompt) else text.rpartition("probe_question")[2]
                )
                return _RenderedCall(text=reply, has_string_arguments=has_string_arguments)
        return None

    def _build_call_message(self, *calls: ToolCall) -> Message:
        return _build_call_message(calls, self.requires_string_arguments)

    def _render(
        self, messages: list[Message], tools: Sequence[Tool] = (_TOOL,), is_prompt: bool = False
    ) -> str | None:
        try:
            return self._render_or_raise(messages, tools, is_prompt)
        except UserError:
            return None


def _build_call_message(calls: Sequence[ToolCall], has_string_arguments: bool) -> Message:
    tool_calls = []
    for index, call in enumerate(calls):
        arguments = dump_json(call.arguments) if has_string_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        tool_calls.append({"id": f"{index:09d}", "type": "function", "function": function})
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}
