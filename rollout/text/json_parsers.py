"""Tool call formats whose arguments are a JSON object."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

from rollout.text.arguments import read_json, skip_whitespace
from rollout.text.tool_parser import (
    ParsedCalls,
    ToolCall,
    ToolParser,
    ToolSchemas,
    create_call,
    dump_json,
    match_syntax,
    skip_end_marker,
)


def _convert_call_object(value: Any) -> ToolCall:
    """Any other key may hold arguments, so it is an error."""
    if isinstance(value, dict):
        keys = value.keys() - {"id", "type"}
        for arguments_key in ("arguments", "parameters"):
            if "name" in keys and keys <= {"name", arguments_key}:
                return create_call(value["name"], value.get(arguments_key, {}))
    raise ValueError('expected {"name": NAME, "arguments": JSON_OBJECT}')


class HermesToolParser(ToolParser):
    """<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>"""

    start_markers = ("<tool_call>",)
    template_markers = ("<tool_call>",)
    _HEAD = re.compile(r"<tool_call>\s*\{")
    _TAG = re.compile("</?tool_call>")
    _MAX_NESTED_TAG_COUNT = 64  # It keeps the scan of a response with thousands of unclosed tags linear.

    def parse_calls(self, text: str, start: int, schemas: ToolSchemas) -> ParsedCalls:
        value, end = read_json(text, start + len("<tool_call>"))
        return [_convert_call_object(value)], skip_end_marker(text, end, "</tool_call>")

    def find_malformed_call_end(self, text: str, start: int) -> int:
        """An argument can quote a call. Without a matching end tag, the next start tag is a new call."""
        depth = 0
        if self._HEAD.match(text, start):
            for tag in islice(self._TAG.finditer(text, start), self._MAX_NESTED_TAG_COUNT):
                depth += 1 if tag[0] == "<tool_call>" else -1
                if depth == 0:
                    return tag.end()
        return start

    def format_prefix(self, name: str | None) -> str:
        prefix = '<tool_call>\n{"name":'
        return prefix if name is None else f'{prefix} {dump_json(name)}, "arguments":'

    def format_call(self, call: ToolCall) -> str:
        return f"{self.format_prefix(call.name)} {dump_json(call.arguments)}}}\n</tool_call>"

    def format_example(self) -> str:
        return '<tool_call>\n{"name": NAME, "arguments": JSON_OBJECT}\n</tool_call>'


class Llama3JsonToolParser(ToolParser):
    """{"name": "add", "parameters": {"a": 1}}, with or without <|python_tag|> before it."""

    start_markers = ("<|python_tag|>", "{")
    template_markers = ('{"name": function name, "parameters"',)
    _HEAD = re.compile(
        r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"]*)'
        r'(?P<arguments_key>"\s*,\s*"(?:parameters|arguments)")?'
    )
    _SEPARATOR = re.compile(r"\s*[;,]\s*(?=\{)|")
    _STRING_OR_BRACE = re.compile(r'"(?:[^"\\]|\\.)*+"|[{}]', re.DOTALL)

    def parse_calls(self, text: str, start: int, schemas: ToolSchemas) -> ParsedCalls | None:
        if text.startswith("<|python_tag|>", start):
            start += len("<|python_tag|>")
        else:  # No marker distinguishes a call from an answer in JSON.
            head = self._HEAD.match(text, start)
            if not head or not (head["arguments_key"] or head["name"] in schemas):
                return None
        value, end = read_json(text, start)
        separator = self._SEPARATOR.match(text, end)
        return [_convert_call_object(value)], separator.end() if separator else end

    def find_malformed_call_end(self, text: str, start: int) -> int:
        """An object among the arguments has the same start marker as a call."""
        depth = 0
        for token in self._STRING_OR_BRACE.finditer(text, start):
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if token[0] == "}" and depth <= 0:
                return token.end()
        return len(text)

    def find_content_end(self, text: str, start: int) -> int:
        """An object inside an answer in JSON is not a call."""
        try:
            return read_json(text, start)[1]
        except ValueError:
            return start

    def format_prefix(self, name: str | None) -> str:
        return '{"name":' if name is None else f'{{"name": {dump_json(name)}, "parameters":'

    def format_call(self, call: ToolCall) -> str:
        return f"{self.format_prefix(call.name)} {dump_json(call.arguments)}}}"


class MistralToolParser(ToolParser):
    """[TOOL_CALLS]add[ARGS]{"a": 1}, or [TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]"""

    start_markers = ("[TOOL_CALLS]",)

    def __init__(self, writes_list: bool) -> None:
        self._writes_list = writes_list
        self.template_markers = ("[TOOL_CALLS]",) if writes_list else ("[TOOL_CALLS]", "[ARGS]")

    def parse_calls(self, text: str, start: int, schemas: ToolSchemas) -> ParsedCalls:
        offset = skip_whitespace(text, start + len("[TOOL_CALLS]"))
        if text.startswith("[", offset):
            values, end = read_json(text, offset)
            if not values:
                raise ValueError("the list of calls is empty")
            return [_convert_call_object(value) for value in values], end
        pattern = r"([^\s\[{]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?"
        head = match_syntax(pattern, text, offset, "the name of a tool")
        arguments, end = read_json(text, head.end())
        return [create_call(head[1], arguments)], end

    def format_prefix(self, name: str | None) -> str:
        if name is None:
            return "[TOOL_CALLS]"
        if self._writes_list:
            return f'[TOOL_CALLS][{{"name": {dump_json(name)}, "arguments":'
        return f"[TOOL_CALLS]{name}[ARGS]"

    def format_call(self, call: ToolCall) -> str:
        arguments = dump_json(call.arguments)
        return self.format_prefix(call.name) + (f" {arguments}}}]" if self._writes_list else arguments)


# DeepSeek's markers use U+FF5C for the bars and U+2581 for the spaces.
_CALLS_BEGIN = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
_CALLS_END = "<\uff5ctool\u2581calls\u2581end\uff5c>"
_CALL_BEGIN = "<\uff5ctool\u2581call\u2581begin\uff5c>"
_CALL_END = "<\uff5ctool\u2581call\u2581end\uff5c>"
_SEPARATOR = "<\uff5ctool\u2581sep\uff5c>"


class DeepSeekToolParser(ToolParser):
    """A name and JSON between special tokens. V3 and R1 put the JSON in a code fence, and V3.1 does not."""

    start_markers = (_CALLS_BEGIN, _CALL_BEGIN)

    def __init__(self, writes_code_fence: bool) -> None:
        self._writes_code_fence = writes_code_fence
        self.template_markers = (_CALL_BEGIN, "```json") if writes_code_fence else (_CALL_BEGIN,)

    def parse_calls(self, text: str, start: int, schemas: ToolSchemas) -> ParsedCalls:
        pattern = (
            rf"(?:{_CALLS_BEGIN}\s*)?{_CALL_BEGIN}"
            rf"(?:function{_SEPARATOR}(?P<fenced_name>[^\s`]+)\s*```(?:json)?|(?P<name>[^\s<]+){_SEPARATOR})"
        )
        head = match_syntax(pattern, text, start, "the name of a tool")
        arguments, end = read_json(text, head.end())
        if head["fenced_name"]:
            end = skip_end_marker(text, end, "```")
        end = skip_end_marker(text, end, _CALL_END)
        end = match_syntax(f"(?:{_CALLS_END})?", text, end, "the end of the calls").end()
        return [create_call(head["fenced_name"] or head["name"], arguments)], end

    def format_prefix(self, name: str | None) -> str:
        return _CALLS_BEGIN + (_CALL_BEGIN if name is None else self._format_head(name))

    def format_call(self, call: ToolCall) -> str:
        fence = "\n```" if self._writes_code_fence else ""
        return self._format_head(call.name) + dump_json(call.arguments) + fence + _CALL_END

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        return _CALLS_BEGIN + super().format_calls(calls) + _CALLS_END

    def _format_head(self, name: str) -> str:
        if self._writes_code_fence:
            return f"{_CALL_BEGIN}function{_SEPARATOR}{name}\n```json\n"
        return f"{_CALL_BEGIN}{name}{_SEPARATOR}"


class HarmonyToolParser(ToolParser):
    """<|channel|>commentary to=functions.add<|message|>{"a": 1}<|call|>. The recipient may come first."""

    start_markers = (
        "<|start|>assistant to=",
        " to=functions.",
        "<|channel|>commentary to=",
        "<|channel|>analysis to=",
    )
    template_markers = ("<|channel|>", "<|call|>")
    stop_token = "<|call|>"

    def parse_calls(self, text: str, start: int, schemas: ToolSchemas) -> ParsedCalls:
        pattern = r"(?:<\|start\|>assistant|<\|channel\|>\w+)?\s*to=([^\s<]+)[^{}]{0,100}?<\|message\|>"
        header = match_syntax(pattern, text, start, "a header with the name of a tool")
        arguments, end = read_json(text, header.end())
        call = create_call(header[1].removeprefix("functions."), arguments)
        if text.startswith("<|end|>", end):
            return [call], end + len("<|end|>")
        return [call], skip_end_marker(text, end, "<|call|>")

    def format_prefix(self, name: str | None) -> str:
        prefix = "<|channel|>commentary to=functions."
        return prefix if name is None else f"{prefix}{name} <|constrain|>json<|message|>"

    def format_call(self, call: ToolCall) -> str:
        return f"{self.format_prefix(call.name)}{dump_json(call.arguments)}<|call|>"
