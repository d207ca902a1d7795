"""Parses responses with the `response_template` of a tokenizer, through transformers."""

from collections.abc import Sequence
from typing import Any

from transformers.utils.chat_parsing import ResponseParser, parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from rollout.text.arguments import build_object, convert_argument
from rollout.text.scanner import ParsedResponse, ResponseScanner
from rollout.text.tool_parser import Tool, ToolCall, create_call, get_tool_schemas
from sharding.errors import UserError, brief

_CALLS_FIELD = "tool_calls"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class ResponseTemplate:
    """A `response_template`, with checks for the incomplete calls that transformers accepts."""

    def __init__(self, specification: dict[str, Any]) -> None:
        try:
            self._template = load_response_template(specification)
        except (ValueError, TypeError) as error:
            raise UserError(
                f"The tokenizer's response_template is invalid: {brief(error)}. "
                "Correct it in tokenizer_config.json, or remove it."
            ) from None
        self._specification = specification
        self.has_tool_calls = _CALLS_FIELD in specification["fields"]
        # The same regions as unparsed text. Parsing with it cannot fail.
        text_fields = {name: _make_text_field(field) for name, field in specification["fields"].items()}
        self._text_template = load_response_template(specification | {"fields": text_fields, "defaults": {}})

    def select_prefix(self, prompt_text: str) -> str:
        """Without its anchor, transformers would take the whole prompt for the start of the response."""
        return prompt_text if self._template.start_anchor_re.search(prompt_text) else ""

    def create_text_parser(self, prefix: str) -> ResponseParser:
        return ResponseParser(self._text_template, prefix=prefix)

    def parse_calls(self, text: str, prefix: str, tools: Sequence[Tool]) -> list[ToolCall]:
        """Return all calls in `text`. Raise ValueError if one of them is incomplete."""
        try:
            entries = parse_response(text, self._template, prefix=prefix, tools=list(tools)).get(_CALLS_FIELD)
            entries = entries if isinstance(entries, list) else [entries] if entries else []
            functions = [entry.get("function", entry) for entry in entries]
            calls = [create_call(function["name"], function.get("arguments")) for function in functions]
        except (KeyError, TypeError, AttributeError, RecursionError, ValueError):
            raise ValueError("it does not have the expected format") from None
        if calls and self._template.fields[_CALLS_FIELD].content == "xml-inline":
            regions = parse_response(text, self._text_template, prefix=prefix)[_CALLS_FIELD]
            for call, region in zip(calls, regions, strict=True):
                self._check_tagged_arguments(call, region["text"], text, tools)
        return calls

    def _check_tagged_arguments(self, call: ToolCall, body: str, text: str, tools: Sequence[Tool]) -> None:
        """transformers skips an argument that has no end tag, and can give a value another type."""
        field = self._template.fields[_CALLS_FIELD]
        if field.close_re and not field.close_re.search(text, text.rfind(body) + len(body) if body else 0):
            raise ValueError("the call has no end tag")
        # The template's patterns are written for the regex package, which transformers compiles them with.
        tag_template = {
            "start_anchor": "\n",
            "fields": {"tag": {"open_pattern": field.content_args["tag_pattern"], "transform": "{content}"}},
        }
        pattern = load_response_template(tag_template).fields["tag"].open_re
        matches = list(pattern.finditer(body))
        arguments = build_object((match["key"], match["value"]) for match in matches)
        if not field.content_args["tag_pattern"].startswith("<"):  # Such as key=value, which has no end tag.
            return
        unclosed = pattern.search(body, matches[-1].end() if matches else 0, partial=True)
        nested_count = len(list(pattern.finditer(body, overlapped=True))) - len(matches)
        if nested_count or (unclosed and unclosed[0]):
            raise ValueError("an argument has no end tag")
        if "value_parser_by" not in field.content_args:
            parameters = get_tool_schemas(tools).get(call.name)
            for key in arguments.keys() & call.arguments.keys():
                value = call.arguments[key]
                value_text = value if isinstance(value, str) else arguments[key]
                call.arguments[key] = convert_argument(value_text, key, parameters)


def _make_text_field(field: dict[str, Any]) -> dict[str, Any]:
    delimiters = {key: value for key, value in field.items() if key.startswith(("open", "close"))}
    return delimiters | {
        "content_args": {"strip": False},
        "repeats": True,
        "transform": {"text": "{content}"},
    }


class ResponseTemplateScanner:
    """A `ResponseScanner` for a response template. Content passes through `scanner`, for other formats."""

    def __init__(
        self, template: ResponseTemplate, prompt_text: str, tools: Sequence[Tool], scanner: ResponseScanner
    ) -> None:
        self._template = template
        self._prefix = template.select_prefix(prompt_text)
        self._parser = template.create_text_parser(self._prefix)
        self._tools = tools
        self._scanner = scanner
        self._text = ""
        self._call_text = ""
        self._has_call = False
        self._reasoning = ""
        self._returned_reasoning_length = 0
        self._has_content = False

    def feed(self, text: str) -> ParsedResponse:
        self._text += text
        content = self._consume_events(self._parser.feed(text))
        return self._add_reasoning(self._scanner.feed(content))

    def finish(self, text: str, suffix: str = "") -> ParsedResponse:
        self._text += text
        events = self._parser.feed(text)
        _, final_events = self._parser.finalize()
        content = self._consume_events(events + final_events)
        calls: list[ToolCall] = []
        errors = []
        if self._has_call and self._tools:
            try:
                calls = self._template.parse_calls(self._text + suffix, self._prefix, self._tools)
            except ValueError as error:
                errors.append(str(error))
        result = self._add_reasoning(self._scanner.finish(content, suffix))
        result.content = result.content.rstrip() if calls else result.content + self._call_text
        result.tool_calls += calls
        result.call_errors += errors
        return result

    def _consume_events(self, events: list[dict[str, Any]]) -> str:
        """Return the content in `events`."""
        content = ""
        for event in events:
            text = event.get("text", "")
            if event["field"] == _CALLS_FIELD:
                self._has_call = True
                self._call_text += text
            elif event["field"] in _REASONING_FIELDS:
                self._reasoning += text
            else:
                text = text.lstrip() if self._reasoning and not self._has_content else text
                self._has_content = self._has_content or bool(text)
                content += text
        return content

    def _add_reasoning(self, result: ParsedResponse) -> ParsedResponse:
        reasoning = self._reasoning.strip()
        result.reasoning = reasoning[self._returned_reasoning_length :] + result.reasoning
        self._returned_reasoning_length = len(reasoning)
        return result
