"""The tool call parsers and reasoning formats, by name."""

from collections.abc import Collection
from typing import NamedTuple

from rollout.text.json_parsers import (
    DeepSeekToolParser,
    HarmonyToolParser,
    HermesToolParser,
    Llama3JsonToolParser,
    MistralToolParser,
)
from rollout.text.literal_parsers import GemmaToolParser, PythonicToolParser
from rollout.text.tool_parser import ToolParser
from rollout.text.xml_parsers import DsmlToolParser, GlmToolParser, QwenXmlToolParser
from sharding.errors import UserError

# Detection takes the first match, so a format precedes those whose template markers it also contains.
TOOL_PARSERS: dict[str, ToolParser] = {
    "qwen3_xml": QwenXmlToolParser(),
    "glm45": GlmToolParser(),
    "gemma4": GemmaToolParser(
        start_marker="<|tool_call>", end_marker="<tool_call|>", quote='<|"|>', stop_token="<|tool_response>"
    ),
    "functiongemma": GemmaToolParser(
        start_marker="<start_function_call>",
        end_marker="<end_function_call>",
        quote="<escape>",
        stop_token="<start_function_response>",
    ),
    "hermes": HermesToolParser(),
    "mistral": MistralToolParser(writes_list=False),
    "mistral_json": MistralToolParser(writes_list=True),
    "deepseek_v3": DeepSeekToolParser(writes_code_fence=True),
    "deepseek_v31": DeepSeekToolParser(writes_code_fence=False),
    "deepseek_v32": DsmlToolParser("function_calls"),
    "deepseek_v4": DsmlToolParser("tool_calls"),
    "deepseek_v41": DsmlToolParser("calls", separator=" "),
    "harmony": HarmonyToolParser(),
    "lfm2": PythonicToolParser(start_marker="<|tool_call_start|>", end_marker="<|tool_call_end|>"),
    "olmo3": PythonicToolParser(
        start_marker="<function_calls>", end_marker="</function_calls>", has_brackets=False
    ),
    "llama3_json": Llama3JsonToolParser(),
    "pythonic": PythonicToolParser(),
}
# The other names that verl and vLLM use.
_TOOL_PARSER_ALIASES = {
    "qwen3_coder": "qwen3_xml",
    "mimo": "qwen3_xml",
    "glm": "glm45",
    "glm47": "glm45",
    "poolside_v1": "glm45",
    "gpt-oss": "harmony",
    "openai": "harmony",
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
}
TOOL_PARSER_NAMES = sorted([*TOOL_PARSERS, *_TOOL_PARSER_ALIASES])
DEFAULT_TOOL_PARSER = TOOL_PARSERS["hermes"]


def get_tool_parser(name: str, setting: str = "The tool call parser") -> ToolParser:
    """Return the parser `name`. `setting` is the key or flag that an error names."""
    if name not in TOOL_PARSER_NAMES:
        raise UserError(
            f"{setting} is {name!r}. Choose from {', '.join(TOOL_PARSER_NAMES)}, "
            "or unset it to detect the format from the chat template."
        )
    return TOOL_PARSERS[_TOOL_PARSER_ALIASES.get(name, name)]


def get_tool_parser_name(parser: ToolParser) -> str:
    return next(name for name, candidate in TOOL_PARSERS.items() if candidate is parser)


class ReasoningFormat(NamedTuple):
    start_marker: str
    end_marker: str
    ignored_markers: tuple[str, ...] = ()  # They delimit messages, and are not content.
    header_markers: tuple[str, str] | None = None  # Nor is the text from the first to the second.


THINK_TAGS = ReasoningFormat("<think>", "</think>")
_REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        ignored_markers=("<|start|>assistant", "<|end|>", "<|return|>"),
        header_markers=("<|channel|>", "<|message|>"),
    ),
    ReasoningFormat("<|channel>thought", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    THINK_TAGS,
)


def detect_reasoning_format(chat_template: str, added_tokens: Collection[str]) -> ReasoningFormat | None:
    """Return the format whose markers the chat template or the vocabulary contains."""
    for candidate in _REASONING_FORMATS:
        if candidate.start_marker in chat_template:
            return candidate
    for candidate in _REASONING_FORMATS:
        if candidate.header_markers:
            if set(candidate.header_markers) <= set(added_tokens):
                return candidate
        elif candidate.end_marker in chat_template or candidate.end_marker in added_tokens:
            return candidate
    return None
