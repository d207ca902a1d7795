"""Tool call formats with a literal syntax of their own: Gemma's, and Python's."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from rollout.text.arguments import (
    MAX_NESTING_DEPTH,
    build_object,
    evaluate_literal,
    parse_literal,
    parse_python,
    read_json,
    skip_whitespace,
)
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


class GemmaToolParser(ToolParser):
    """<|tool_call>call:add{a:1,unit:<|"|>m<|"|>}<tool_call|>. FunctionGemma has other tokens."""

    def __init__(self, *, start_marker: str, end_marker: str, quote: str, stop_token: str) -> None:
        self.start_markers = (start_marker,)
        self.template_markers = (start_marker,)
        self.stop_token = stop_token
        self._end_marker = end_marker
        self._quote = quote

    def parse_calls(self, text: str, start: int, schemas: ToolSchemas) -> ParsedCalls:
        offset = start + len(self.start_markers[0])
        head = match_syntax(r"call:([^\s{<]+)\s*(?=\{)", text, offset, "call:NAME{...}")
        arguments, end = self._read_value(text, head.end(), depth=0)
        return [create_call(head[1], arguments)], skip_end_marker(text, end, self._end_marker)

    def _read_value(self, text: str, offset: int, depth: int) -> tuple[Any, int]:
        if depth > MAX_NESTING_DEPTH:
            raise ValueError(f"a value is nested more than {MAX_NESTING_DEPTH} levels deep")
        offset = skip_whitespace(text, offset)
        if text.startswith(self._quote, offset):
            start = offset + len(self._quote)
            end = text.find(self._quote, start)
            if end < 0:
                raise ValueError("a string is not terminated")
            return text[start:end], end + len(self._quote)
        if text.startswith('"', offset):
            return read_json(text, offset)
        if text.startswith(("{", "["), offset):
            return self._read_container(text, offset, depth)
        scalar = match_syntax(r"[\w.+-]+", text, offset, "a value")
        return parse_literal(scalar[0]), scalar.end()

    def _read_container(self, text: str, offset: int, depth: int) -> tuple[Any, int]:
        is_object = text[offset] == "{"
        closing_bracket = "}" if is_object else "]"
        items: list[Any] = []
        offset += 1
        while not text.startswith(closing_bracket, offset := skip_whitespace(text, offset)):
            if items:
                offset = match_syntax(",", text, offset, f"a comma or {closing_bracket}").end()
            key = None
            if is_object:
                key, offset = self._read_key(text, skip_whitespace(text, offset))
            value, offset = self._read_value(text, offset, depth + 1)
            items.append((key, value) if is_object else value)
        return build_object(items) if is_object else items, offset + 1

    def _read_key(self, text: str, offset: int) -> tuple[str, int]:
        if text.startswith((self._quote, '"'), offset):
            key, offset = self._read_value(text, offset, depth=0)
            return key, match_syntax(":", text, offset, "a colon").end()
        match = match_syntax(r"([^:,{}\[\]<]+):", text, offset, "a key")
        return match[1].strip(), match.end()

    def format_prefix(self, name: str | None) -> str:
        return f"{self.start_markers[0]}call:" + ("" if name is None else f"{name}{{")

    def format_call(self, call: ToolCall) -> str:
        return self.format_prefix(None) + call.name + self._format_value(call.arguments) + self._end_marker

    def _format_value(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._format_value(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._format_value, value)) + "]"
        return self._quote + value + self._quote if isinstance(value, str) else dump_json(value)


class PythonicToolParser(ToolParser):
    """[add(a=1), add(a=2)] between optional markers, or without brackets one call on each line."""

    _NAME = r"[\w.-]+"
    # A string literal or a parenthesis. Parentheses inside strings do not count.
    _TOKEN = re.compile(
        r"""(?P<triple_quote>'{3}|"{3})(?:[^\\]|\\.)*?(?P=triple_quote)"""
        r"""|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[()]""",
        re.DOTALL,
    )

    def __init__(self, *, start_marker: str = "", end_marker: str = "", has_brackets: bool = True) -> None:
        self.start_markers = (start_marker or "[",)
        self.template_markers = (start_marker,) if start_marker else ()
        self._start_marker = start_marker
        self._end_marker = end_marker
        self._has_brackets = has_brackets

    def parse_calls(self, text: str, start: int, schemas: ToolSchemas) -> ParsedCalls | None:
        if not self._start_marker:  # No marker distinguishes a call from a list.
            head = re.compile(rf"\[\s*({self._NAME})\(").match(text, start)
            if not head or head[1] not in schemas:
                return None
        offset = start + len(self._start_marker)
        if self._has_brackets:
            offset = match_syntax(r"\[", text, offset, "a list of calls").end()
        calls: list[ToolCall] = []
        while not calls or re.compile(rf"\s*,?\s*{self._NAME}\(").match(text, offset):
            head = match_syntax(rf",?\s*({self._NAME})(?=\()", text, offset, "the name of a tool")
            arguments, offset = self._read_arguments(text, head.end())
            calls.append(create_call(head[1], arguments))
        if self._has_brackets:
            offset = match_syntax(r",?\s*\]", text, offset, "the end of the list of calls").end()
        return calls, skip_end_marker(text, offset, self._end_marker) if self._end_marker else offset

    def _read_arguments(self, text: str, start: int) -> tuple[dict[str, Any], int]:
        depth = 0
        for token in self._TOKEN.finditer(text, start):
            depth += {"(": 1, ")": -1}.get(token[0], 0)
            if depth == 0:
                break
        else:
            raise ValueError("a parenthesis is not closed")
        source = self._TOKEN.sub(self._escape_line_breaks, text[start : token.end()])
        node = parse_python(f"function{source}")
        if not isinstance(node, ast.Call) or node.args:
            raise ValueError("every argument must have a name")
        pairs = ((keyword.arg, evaluate_literal(keyword.value)) for keyword in node.keywords)
        return build_object(pairs), token.end()

    @staticmethod
    def _escape_line_breaks(token: re.Match[str]) -> str:
        """Models write line breaks in any string, but Python allows them only between triple quotes."""
        return token[0] if token["triple_quote"] else token[0].replace("\n", "\\n")

    def format_prefix(self, name: str | None) -> str:
        prefix = self._start_marker + ("[" if self._has_brackets else "")
        return prefix if name is None else f"{prefix}{name}("

    def format_call(self, call: ToolCall) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in call.arguments.items())
        return f"{call.name}({arguments})"

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        texts = map(self.format_call, calls)
        body = f"[{', '.join(texts)}]" if self._has_brackets else "\n".join(texts)
        return self._start_marker + body + self._end_marker
