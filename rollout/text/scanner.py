"""Splits the text of a response into reasoning, content and tool calls, whole or in any number of parts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollout.text.detokenizer import find_partial_match
from rollout.text.registry import THINK_TAGS, ReasoningFormat
from rollout.text.tool_parser import ToolCall, ToolParser, ToolSchemas


@dataclass
class ParsedResponse:
    """A response, or the part of one that a stream has added."""

    reasoning: str = ""
    content: str = ""  # It includes the text of calls that could not be parsed.
    tool_calls: list[ToolCall] = field(default_factory=list)
    call_errors: list[str] = field(default_factory=list)  # The cause for each of those calls.


class ResponseScanner:
    """The state of one response. Text from the first tool call marker on is held until `finish`."""

    def __init__(
        self,
        tool_parsers: Sequence[ToolParser],
        schemas: ToolSchemas,
        reasoning_format: ReasoningFormat | None,
        *,
        starts_in_reasoning: bool = False,
        continues_reasoning: bool = False,
        keeps_reasoning_in_content: bool = False,
    ) -> None:
        self._tool_parsers = tool_parsers
        self._schemas = schemas
        self._format = reasoning_format
        self._is_in_reasoning = starts_in_reasoning
        self._keeps_reasoning_in_content = keeps_reasoning_in_content
        self._call_markers = {marker for parser in tool_parsers for marker in parser.start_markers}
        self._markers = set(self._call_markers)
        if reasoning_format:
            self._markers.update([reasoning_format.start_marker, *reasoning_format.ignored_markers])
            self._markers.update((reasoning_format.header_markers or ())[:1])
            self._markers.add(reasoning_format.end_marker)
        longest_first = sorted(self._markers, key=len, reverse=True)
        self._marker_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._text = ""
        self._offset = 0  # The text before it has been returned.
        self._reasoning_offset = 0
        self._malformed_head_end = -1
        self._first_call_offset: int | None = None
        self._has_content = False
        self._strips_content = False
        self._has_reasoning = continues_reasoning  # Then leading whitespace is part of the text.
        self._reasoning_whitespace = ""  # Held until it turns out not to be trailing.
        self._content_whitespace = ""
        self._result = ParsedResponse()

    def feed(self, text: str) -> ParsedResponse:
        """Return the reasoning and content that no later text can change."""
        self._text += text
        return self._scan(suffix=None)

    def finish(self, text: str, suffix: str = "") -> ParsedResponse:
        """Return the remainder. `suffix`, such as a stop string, can complete a call but is not content."""
        self._text += text
        result = self._scan(suffix)
        if not result.tool_calls:
            result.content += self._content_whitespace
        if self._is_in_reasoning and self._has_call(self._reasoning_offset):
            result.call_errors.append("it is inside reasoning that does not end")
        return result

    def _scan(self, suffix: str | None) -> ParsedResponse:
        """`suffix` is None while more text can follow."""
        self._result = ParsedResponse()
        while self._scan_reasoning(suffix) if self._is_in_reasoning else self._scan_content(suffix):
            pass
        return self._result

    def _scan_reasoning(self, suffix: str | None) -> bool:
        """Consume up to the end of the reasoning. Return whether scanning can continue."""
        assert self._format is not None
        marker = self._format.end_marker
        end = self._text.find(marker, self._offset)
        if end < 0:
            stable_end = find_partial_match(self._text, [marker]) if suffix is None else len(self._text)
            self._emit_reasoning(stable_end)
            return False
        self._emit_reasoning(end)
        self._skip_markup(end + len(marker))
        self._is_in_reasoning = False
        self._strips_content = not self._has_content
        return True

    def _scan_content(self, suffix: str | None) -> bool:
        """Consume up to and including the next marker. Return whether scanning can continue."""
        stable_end = find_partial_match(self._text, self._markers) if suffix is None else len(self._text)
        match = self._marker_pattern.search(self._text, self._offset)
        if match is None or match.start() >= stable_end:
            self._emit_content(stable_end)
            return False
        self._emit_content(match.start())
        if match[0] in self._call_markers:
            if suffix is None:
                return False
            self._consume_calls(match, suffix)
            return True
        return self._consume_format_marker(match, is_final=suffix is not None)

    def _consume_format_marker(self, match: re.Match[str], is_final: bool) -> bool:
        assert self._format is not None
        if match[0] in self._format.ignored_markers:
            self._skip_markup(match.end())
        elif match[0] == self._format.end_marker:
            self._consume_unopened_end_marker(match)
        elif match[0] != self._format.start_marker:
            assert self._format.header_markers is not None
            _, end_marker = self._format.header_markers
            end = self._text.find(end_marker, match.end())
            if end < 0 and not is_final:
                return False
            self._skip_markup(match.end() if end < 0 else end + len(end_marker))
        elif self._has_content and self._format == THINK_TAGS:
            # After content the tag may only be mentioned. A closed block can still hold a draft of a call.
            is_closed = self._text.find(self._format.end_marker, match.end()) >= 0
            if self._tool_parsers and is_closed:
                self._start_reasoning(match.end())
            elif self._tool_parsers and not is_final:
                return False
            else:
                self._emit_content(match.end())
        else:
            self._start_reasoning(match.end())
        return True

    def _consume_unopened_end_marker(self, match: re.Match[str]) -> None:
        """Some models omit the start marker. Their calls up to the end marker were drafts."""
        if self._first_call_offset is not None and not self._has_reasoning:
            self._result.reasoning += self._text[self._first_call_offset : match.start()].strip()
            self._result.tool_calls.clear()
            self._result.call_errors.clear()
            self._has_reasoning = True
        self._emit_content(match.end())

    def _consume_calls(self, match: re.Match[str], suffix: str) -> None:
        if match.start() == self._malformed_head_end:  # The inner marker of a call that has failed already.
            self._emit_content(match.end())
            return
        errors = []
        content_end = match.end()
        for parser in self._tool_parsers:
            if not self._text.startswith(parser.start_markers, match.start()):
                continue
            try:
                parsed = parser.parse_calls(self._text + suffix, match.start(), self._schemas)
            except ValueError as error:
                errors.append(str(error))
                content_end = max(content_end, parser.find_malformed_call_end(self._text, match.start()))
                continue
            if parsed:
                if self._first_call_offset is None:
                    self._first_call_offset = match.start()
                calls, end = parsed
                self._result.tool_calls += calls
                self._offset = min(end, len(self._text))
                return
            content_end = max(content_end, parser.find_content_end(self._text, match.start()))
        self._result.call_errors += errors[:1]
        self._emit_content(content_end)
        inner = self._marker_pattern.search(self._text, match.end())
        if errors and inner and inner[0] != match[0] and not self._text[match.end() : inner.start()].strip():
            self._malformed_head_end = inner.start()

    def _has_call(self, offset: int) -> bool:
        scanner = ResponseScanner(self._tool_parsers, self._schemas, None)
        return bool(self._tool_parsers and scanner.finish(self._text[offset:]).tool_calls)

    def _start_reasoning(self, offset: int) -> None:
        self._skip_markup(offset)
        self._is_in_reasoning = True
        self._reasoning_offset = offset
        if self._has_reasoning:
            self._reasoning_whitespace += "\n"

    def _skip_markup(self, end: int) -> None:
        if self._keeps_reasoning_in_content:
            self._emit_content(end)
        self._offset = end

    def _emit_reasoning(self, end: int) -> None:
        end = max(end, self._offset)
        text = self._reasoning_whitespace + self._text[self._offset : end]
        if not self._has_reasoning:
            text = text.lstrip()
        stripped = text.rstrip()
        self._result.reasoning += stripped
        self._reasoning_whitespace = text[len(stripped) :]
        self._has_reasoning = self._has_reasoning or bool(stripped)
        self._skip_markup(end)

    def _emit_content(self, end: int) -> None:
        end = max(end, self._offset)
        text = self._content_whitespace + self._text[self._offset : end]
        self._offset = end
        if self._strips_content and not self._has_content:
            text = text.lstrip()
        self._has_content = self._has_content or bool(text.strip())
        # Whitespace before a call, or before leading reasoning, is not content.
        holds_whitespace = self._tool_parsers or (self._format and not self._has_content)
        stable_text = text.rstrip() if holds_whitespace else text
        self._result.content += stable_text
        self._content_whitespace = text[len(stable_text) :]
