"""Tool call formats that put each argument between tags, without quotes or escapes."""

import re
from collections.abc import Sequence
from typing import Any

from rollout.text.arguments import build_object, convert_argument, parse_literal, skip_whitespace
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


def _read_tagged_arguments(
    text: str, offset: int, *, start_pattern: str, end_tag: str, call_end_tag: str, call_start_pattern: str
) -> tuple[list[tuple[re.Match[str], str]], int]:
    """Return the start tag and the text of each argument, and the offset after `call_end_tag`.

    A value may contain `end_tag`: only one that is followed by another argument or `call_end_tag` ends it.
    A value that contains the start of an argument or of a call has probably lost its end tag.
    """
    value_end = re.compile(rf"{re.escape(end_tag)}(?=\s*(?:{start_pattern}|{re.escape(call_end_tag)}))")
    nested_start = re.compile(f"{start_pattern}|{call_start_pattern}")
    arguments = []
    while not text.startswith(call_end_tag, offset := skip_whitespace(text, offset)):
        start = match_syntax(start_pattern, text, offset, "an argument or the end of the call")
        end = value_end.search(text, start.end())
        if end is None or nested_start.search(text, start.end(), end.start()):
            raise ValueError(f"the argument {start[1][:80]!r} or its call has no end tag")
        value = text[start.end() : end.start()]
        if _has_malformed_argument(value, end_tag):
            raise ValueError(f"the argument after {start[1][:80]!r} has no valid start tag")
        arguments.append((start, value))
        offset = end.end()
    return arguments, offset + len(call_end_tag)


def _has_malformed_argument(value: str, end_tag: str) -> bool:
    """Return whether `value` has an `end_tag` that it did not open, followed by another start tag."""
    before, _, after = value.partition(end_tag)
    start_tag_prefix = "<" + end_tag.removeprefix("</").removesuffix(">")
    return start_tag_prefix not in before and bool(re.match(r"\s*<[^/]", after))


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else dump_json(value)


class QwenXmlToolParser(ToolParser):
    """<tool_call><function=add><parameter=a>1</parameter></function></tool_call>"""

    start_markers = ("<tool_call>", "<function=")  # Qwen3-Coder often omits the outer tag.
    template_markers = ("<function=", "<parameter=")

    def parse_calls(self, text: str, start: int, schemas: ToolSchemas) -> ParsedCalls:
        head = match_syntax(r"(<tool_call>\s*)?<function=([^<>\n]+)>", text, start, "a function tag")
        name = head[2].strip()
        tagged_arguments, end = _read_tagged_arguments(
            text,
            head.end(),
            start_pattern=r"<parameter=([^<>\n]+)>",
            end_tag="</parameter>",
            call_end_tag="</function>",
            call_start_pattern=r"<tool_call>\s*<function=",
        )
        pairs = []
        for tag, value in tagged_arguments:
            key = tag[1].strip()
            # The template adds one line break on each side. Other whitespace, as in code, is the value's.
            value = value.removeprefix("\n").removesuffix("\n")
            pairs.append((key, convert_argument(value, key, schemas.get(name))))
        if head[1] or text.startswith("</tool_call>", skip_whitespace(text, end)):
            end = skip_end_marker(text, end, "</tool_call>")
        return [create_call(name, build_object(pairs))], end

    def format_prefix(self, name: str | None) -> str:
        return "<tool_call>\n<function" + ("" if name is None else f"={name}>\n")

    def format_call(self, call: ToolCall) -> str:
        arguments = "".join(
            f"<parameter={key}>\n{_format_value(value)}\n</parameter>\n"
            for key, value in call.arguments.items()
        )
        return f"{self.format_prefix(call.name)}{arguments}</function>\n</tool_call>"


class GlmToolParser(ToolParser):
    """<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"""

    start_markers = ("<tool_call>",)
    template_markers = ("<arg_key>", "<arg_value>")
    stop_token = "<|observation|>"

    def parse_calls(self, text: str, start: int, schemas: ToolSchemas) -> ParsedCalls:
        head = match_syntax(r"<tool_call>\s*([\w.:/-]+)", text, start, "the name of a tool")
        tagged_arguments, end = _read_tagged_arguments(
            text,
            head.end(),
            start_pattern=r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>",
            end_tag="</arg_value>",
            call_end_tag="</tool_call>",
            call_start_pattern=r"</tool_call>\s*<tool_call>|<arg_key>",
        )
        pairs = []
        for tag, value in tagged_arguments:
            key = tag[1].strip()
            pairs.append((key, convert_argument(value, key, schemas.get(head[1]))))
        return [create_call(head[1], build_object(pairs))], end

    def format_prefix(self, name: str | None) -> str:
        return f"<tool_call>{name or ''}"

    def format_call(self, call: ToolCall) -> str:
        arguments = "".join(
            f"<arg_key>{key}</arg_key><arg_value>{_format_value(value)}</arg_value>"
            for key, value in call.arguments.items()
        )
        return f"{self.format_prefix(call.name)}{arguments}</tool_call>"


_DSML = "\uff5cDSML\uff5c"


class DsmlToolParser(ToolParser):
    """The `invoke` and `parameter` tags of DeepSeek V3.2 and V4, in which an attribute marks strings."""

    def __init__(self, block_name: str, separator: str = "") -> None:
        self._namespace = _DSML + separator
        self._block_start = f"<{self._namespace}{block_name}>"
        self._block_end = f"</{self._namespace}{block_name}>"
        self.start_markers = (self._block_start,)
        self.template_markers = (_DSML, f"{separator}{block_name}>")

    def parse_calls(self, text: str, start: int, schemas: ToolSchemas) -> ParsedCalls:
        call_start = f"<{self._namespace}invoke"
        offset = start + len(self._block_start)
        calls: list[ToolCall] = []
        while not calls or text.startswith(call_start, skip_whitespace(text, offset)):
            head = match_syntax(f'{call_start} name="([^"]+)">', text, offset, "an invoke tag")
            tagged_arguments, offset = _read_tagged_arguments(
                text,
                head.end(),
                start_pattern=f'<{self._namespace}parameter name="([^"]+)" string="(true|false)">',
                end_tag=f"</{self._namespace}parameter>",
                call_end_tag=f"</{self._namespace}invoke>",
                call_start_pattern=call_start,
            )
            pairs = (
                (tag[1], value if tag[2] == "true" else parse_literal(value))
                for tag, value in tagged_arguments
            )
            calls.append(create_call(head[1], build_object(pairs)))
        return calls, skip_end_marker(text, offset, self._block_end)

    def format_prefix(self, name: str | None) -> str:
        prefix = f'{self._block_start}\n<{self._namespace}invoke name="'
        return prefix if name is None else f'{prefix}{name}">\n'

    def format_call(self, call: ToolCall) -> str:
        lines = [f'<{self._namespace}invoke name="{call.name}">']
        for key, value in call.arguments.items():
            start_tag = (
                f'<{self._namespace}parameter name="{key}" string="{dump_json(isinstance(value, str))}">'
            )
            lines.append(f"{start_tag}{_format_value(value)}</{self._namespace}parameter>")
        return "\n".join([*lines, f"</{self._namespace}invoke>"])

    def format_calls(self, calls: Sequence[ToolCall]) -> str:
        return f"{self._block_start}\n{super().format_calls(calls)}\n{self._block_end}"
