"""The interface of a tool call format. A call is parsed completely or not at all."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from rollout.text.arguments import parse_json, skip_whitespace, validate_value

Tool = dict[str, Any]  # OpenAI's schema of a function.
ToolSchemas = dict[str, Any]  # The JSON schema of each tool's parameters, by tool name.


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


ParsedCalls = tuple[list[ToolCall], int]  # With the offset at which they end.


class ToolParser(ABC):
    """Reads and writes the tool calls of one family of models."""

    start_markers: tuple[str, ...]  # A call starts with one of these.
    # A chat template that contains all of these asks for this format, even if it renders no past calls.
    template_markers: tuple[str, ...] = ()
    stop_token: str | None = None  # The model ends its turn with it after a call.

    @abstractmethod
    def parse_calls(self, text: str, start: int, schemas: ToolSchemas) -> ParsedCalls | None:
        """Parse from the start marker at `start`. Return None if the marker is ordinary text there.

        Raises:
            ValueError: The call is incomplete or ambiguous. The model sees the message.
        """

    def find_malformed_call_end(self, text: str, start: int) -> int:
        """Return the offset before which no other call starts, after `parse_calls` raised at `start`."""
        return start

    def find_content_end(self, text: str, start: int) -> int:
        """Return the offset before which no call starts, after `parse_calls` returned None at `start`."""
        return start

    @abstractmethod
    def format_prefix(self, name: str | None) -> str:
        """Return the start of a call of the tool `name`, or of any tool."""

    @abstractmethod
    def format_call(self, call: ToolCall) -> str: ...

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(map(self.format_call, calls))

    def format_example(self) -> str:
        """Return the call that a description of the tools shows to the model."""
        return self.format_calls([ToolCall("FUNCTION_NAME", {"PARAMETER_NAME": "VALUE"})])


def get_tool_schemas(tools: Sequence[Tool]) -> ToolSchemas:
    functions = (tool.get("function", tool) for tool in tools)
    return {function["name"]: function.get("parameters") for function in functions}


def create_call(name: Any, arguments: Any) -> ToolCall:
    """Validate the parts of a call. `arguments` may be a JSON string, as in OpenAI's protocol."""
    if isinstance(arguments, str):
        arguments = parse_json(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("the name must be a string, and the arguments an object")
    validate_value([name, arguments])
    return ToolCall(name, arguments)


def match_syntax(pattern: str, text: str, offset: int, expected: str) -> re.Match[str]:
    """Match `pattern` at `offset`, after any whitespace. `expected` names it in the error."""
    match = re.compile(pattern).match(text, skip_whitespace(text, offset))
    if match is None:
        raise ValueError(f"expected {expected}")
    return match


def skip_end_marker(text: str, offset: int, marker: str) -> int:
    """Return the end of `marker`, after complete arguments. The end of the response may truncate it."""
    offset = skip_whitespace(text, offset)
    remainder = text[offset : offset + len(marker)]
    if not marker.startswith(remainder):
        raise ValueError("expected the end of the call after its arguments")
    return offset + len(remainder)


def dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
