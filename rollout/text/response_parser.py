"""From the token ids of a response to its reasoning, content and tool calls, streamed or not."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rollout.text.detokenizer import IncrementalDetokenizer, TokenDecoder
from rollout.text.registry import THINK_TAGS, ReasoningFormat
from rollout.text.response_template import ResponseTemplateScanner
from rollout.text.scanner import ParsedResponse, ResponseScanner
from rollout.text.template_probe import TemplateProbe
from rollout.text.tool_parser import Tool, get_tool_schemas

Scanner = ResponseScanner | ResponseTemplateScanner

_PROMPT_TAIL_TOKENS = 64  # Enough for any generation prompt.
_SECTION_TAG = re.compile(r"think|thought|reason|answer|solution", re.IGNORECASE)


@dataclass(frozen=True)
class ResponseOptions:
    tools: Sequence[Tool] = ()  # Without any, calls stay in the content.
    stop_strings: Sequence[str] = ()
    skip_special_tokens: bool = True
    forced_prefix: str = ""  # It ends the prompt, and counts as the start of the response.
    prefill: str | None = None  # The assistant message that the response continues.


class ResponseStream:
    """One response. Its parts add up to the same result however its tokens are grouped."""

    def __init__(
        self,
        decoder: TokenDecoder,
        prompt_ids: Sequence[int],
        options: ResponseOptions,
        scanner: Scanner | None = None,
    ) -> None:
        """Without a `scanner` all text is content, and continues the prompt as in a text completion."""
        self._decoder = decoder
        self._options = options
        self._detokenizer = IncrementalDetokenizer(decoder, prompt_ids, options.stop_strings)
        self._scanner = scanner or ResponseScanner([], {}, None)
        self._starts_message = bool(scanner) and options.prefill is None and not options.forced_prefix
        self._unscanned_prefix = options.forced_prefix
        self._offset = 0
        self._first_token_id: int | None = None
        self._special_span_count = 0
        self._hidden_tokens: set[str] = set()

    def feed(self, token_ids: Sequence[int]) -> ParsedResponse:
        self._append_tokens(token_ids)
        text = self._take_text(self._detokenizer.get_stable_length())
        return self._hide_special_tokens(self._scanner.feed(text))

    def finish(self, token_ids: Sequence[int], finish_reason: str) -> ParsedResponse:
        detokenizer = self._detokenizer
        self._append_tokens(token_ids)
        detokenizer.flush()
        end = len(detokenizer.text) if detokenizer.stop_offset is None else detokenizer.stop_offset
        for start, stop in detokenizer.special_spans:
            is_end_token = finish_reason == "stop" and stop == len(detokenizer.text)
            if start < end and (is_end_token or end < stop):
                end = start
        text = self._take_text(end)
        return self._hide_special_tokens(self._scanner.finish(text, suffix=detokenizer.text[end:]))

    def _append_tokens(self, token_ids: Sequence[int]) -> None:
        if self._first_token_id is None and token_ids:
            self._first_token_id = token_ids[0]
        self._detokenizer.extend(token_ids)

    def _take_text(self, end: int) -> str:
        detokenizer = self._detokenizer
        text = detokenizer.text[self._offset : end]
        if self._starts_message and self._offset == 0 and self._first_token_id is not None:
            # The space that a Metaspace tokenizer puts before the first word is not part of a message.
            has_own_space = self._decoder.decode([self._first_token_id]).startswith(" ")
            text = text if has_own_space else text.removeprefix(" ")
        self._offset = max(self._offset, end)
        for start, stop in detokenizer.special_spans[self._special_span_count :]:
            if stop <= end:
                self._hidden_tokens.add(detokenizer.text[start:stop])
                self._special_span_count += 1
        text = self._unscanned_prefix + text
        self._unscanned_prefix = ""
        return text

    def _hide_special_tokens(self, parsed: ParsedResponse) -> ParsedResponse:
        """This follows parsing, because the markers of calls and reasoning may be special tokens."""
        if self._options.skip_special_tokens:
            for token in self._hidden_tokens:
                parsed.reasoning = parsed.reasoning.replace(token, "")
                parsed.content = parsed.content.replace(token, "")
        return parsed


class ResponseParser:
    """Parses the chat responses of one model, for the server and the trainer alike."""

    def __init__(self, decoder: TokenDecoder, probe: TemplateProbe) -> None:
        self.decoder = decoder
        self._probe = probe

    def create_stream(self, prompt_ids: Sequence[int], options: ResponseOptions) -> ResponseStream:
        return ResponseStream(self.decoder, prompt_ids, options, self.create_scanner(prompt_ids, options))

    def create_scanner(self, prompt_ids: Sequence[int], options: ResponseOptions) -> Scanner:
        """Return a scanner for the text of a response, which starts with `options.forced_prefix`."""
        prompt_tail = self._decode_prompt_tail(prompt_ids, options.forced_prefix)
        template = self._probe.response_template
        reasoning_format = self._select_reasoning_format(bool(options.tools))
        has_special_markers = reasoning_format and reasoning_format.end_marker in self._special_token_ids
        starts_in_reasoning = not template and _is_in_reasoning(prompt_tail, options, reasoning_format)
        scanner = ResponseScanner(
            self._probe.tool_parsers if options.tools else [],
            get_tool_schemas(options.tools),
            reasoning_format,
            starts_in_reasoning=starts_in_reasoning,
            continues_reasoning=starts_in_reasoning and not _opens_reasoning(prompt_tail, reasoning_format),
            keeps_reasoning_in_content=bool(has_special_markers) and not options.skip_special_tokens,
        )
        return ResponseTemplateScanner(template, prompt_tail, options.tools, scanner) if template else scanner

    def build_forced_prefix(self, prompt_text: str, tool_name: str | None) -> str:
        """Return the text that makes the response to `prompt_text` a call of `tool_name`, or of any tool."""
        prefix = self._probe.tool_parsers[0].format_prefix(tool_name)
        reasoning_format = self._probe.reasoning_format or THINK_TAGS
        if prompt_text.rstrip().endswith(reasoning_format.start_marker):
            return f"{reasoning_format.end_marker}\n\n{prefix}"
        return prefix

    @cached_property
    def call_stop_token_ids(self) -> list[int]:
        """The tokens that end a turn after a call. Not every generation config lists them."""
        tokens = (parser.stop_token for parser in self._probe.tool_parsers)
        return [self._special_token_ids[token] for token in tokens if token in self._special_token_ids]

    def find_special_section_tags(self) -> list[str]:
        """Return the special tokens that delimit reasoning or an answer, and that decoding removes."""
        reasoning_format = self._probe.reasoning_format
        markers = reasoning_format.start_marker + reasoning_format.end_marker if reasoning_format else ""
        return [token for token in self._special_token_ids if _SECTION_TAG.search(token) or token in markers]

    @cached_property
    def _special_token_ids(self) -> dict[str, int]:
        return {token: token_id for token_id, token in self.decoder.special_tokens.items()}

    def _select_reasoning_format(self, has_tools: bool) -> ReasoningFormat | None:
        """A prompt can ask any model for <think> tags, and a call that is drafted there must not run."""
        return self._probe.reasoning_format or (THINK_TAGS if has_tools else None)

    def _decode_prompt_tail(self, prompt_ids: Sequence[int], forced_prefix: str) -> str:
        tail = self.decoder.decode(prompt_ids[-_PROMPT_TAIL_TOKENS - len(forced_prefix.encode()) :])
        return tail.removesuffix(forced_prefix)


def _is_in_reasoning(
    prompt_tail: str, options: ResponseOptions, reasoning_format: ReasoningFormat | None
) -> bool:
    """Many templates write the start marker themselves."""
    if reasoning_format is None:
        return False
    prefill = options.prefill or ""
    is_prefill_open = prefill.rfind(reasoning_format.start_marker) > prefill.rfind(
        reasoning_format.end_marker
    )
    return is_prefill_open or _opens_reasoning(prompt_tail, reasoning_format)


def _opens_reasoning(prompt_tail: str, reasoning_format: ReasoningFormat | None) -> bool:
    return reasoning_format is not None and prompt_tail.rstrip().endswith(reasoning_format.start_marker)
