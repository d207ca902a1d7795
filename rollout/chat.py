"""From messages to the token ids of a prompt. Special tokens are added here and nowhere else."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from rollout.media.files import Media
from rollout.media.insets import PromptIds
from rollout.media.parts import MARK, Messages, with_parts
from rollout.text.detokenizer import TokenDecoder
from rollout.text.response_parser import ResponseParser
from rollout.text.template_probe import TemplateProbe
from rollout.text.tool_messages import adapt_messages, prepend_to_user_message
from rollout.text.tool_parser import Tool, ToolParser
from sharding.errors import UserError, brief

if TYPE_CHECKING:
    from rollout.media.reader import Reader

USUAL_ROLES = ("system", "user", "assistant", "tool")
_SENTINEL = "7391{:06d}7391"  # Digits, which a template's filters leave unchanged.
_SENTINEL_PATTERN = re.compile("7391([0-9]{6})7391")
_MAX_CACHED_STRUCTURES = 4096


class ChatTemplateError(UserError):
    """The chat template rejects a chat, or drops one of its messages."""


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        media: "Reader | None" = None,
        *,
        template_plain: bool = True,
        options: Mapping[str, Any] | None = None,
        tool_parser: ToolParser | None = None,
    ) -> None:
        """For a model with `media`, chats come as `take_media` leaves them.

        `tool_parser` is a format that the user named. It is read in addition to the template's own.
        """
        self._tokenizer, self.media, self.kind = tokenizer, media, media.kind if media else None
        self._template_plain = template_plain and bool(tokenizer.chat_template)
        options = options or {}
        opens_reply = not options.get("continue_final_message")
        self._options = {"add_generation_prompt": opens_reply, **options, "tokenize": False}
        added = tokenizer.added_tokens_decoder.values()
        self._special = tuple(token.content for token in added if token.special)
        self._tool_parser = tool_parser
        self._dropped_indices: dict[int, int | None] = {}  # By the hash of a chat's structure.

    @cached_property
    def probe(self) -> TemplateProbe:
        return TemplateProbe(self._tokenizer, self._render_probe, self._tool_parser)

    @cached_property
    def response_parser(self) -> ResponseParser:
        return ResponseParser(TokenDecoder(self._tokenizer), self.probe)

    def has_template_variable(self, name: str) -> bool:
        return bool(re.search(rf"\b{name}\b", str(self._tokenizer.chat_template)))

    def encode(
        self, prompts: Sequence[Messages | str], tools: Sequence[Sequence[Tool] | None] = ()
    ) -> list[list[int]]:
        """A string is one user message, unless it starts with a special token and so is templated already."""
        rendered = [self._render(prompt, own) for prompt, own in zip_longest(prompts, tools)]
        encoded = {}
        for add_special in (False, True):
            texts = [text for text, add in rendered if add == add_special]
            if texts:
                batch = self._tokenizer(
                    texts, add_special_tokens=add_special, return_attention_mask=False, verbose=False
                )
                encoded[add_special] = iter(batch["input_ids"])
        return [next(encoded[add]) for _, add in rendered]

    def render(self, messages: Messages, tools: Sequence[Tool] = (), **options: Any) -> str:
        """A chat with tools, as text that holds all its special tokens. `options` go to the template."""
        return self._render(messages, tools, **options)[0]

    @cached_property
    def reply_gap(self) -> str:
        """Space that the template puts before a past reply, and leaves to the model in a new one."""
        question = [{"role": "user", "content": "?"}]
        try:
            asked, answered = map(self.render, (question, [*question, {"role": "assistant", "content": "!"}]))
        except UserError:
            return ""
        gap = answered.removeprefix(asked).partition("!")[0]
        return gap if gap.isspace() else ""

    @cached_property
    def _reads_parts(self) -> bool:
        """A template that was written for text prints a list of parts as it is, or fails on it."""
        probe = with_parts([{"role": "user", "content": "?"}], "")
        try:
            return "'type':" not in self._tokenizer.apply_chat_template(probe, tokenize=False)
        except Exception:  # Any other fault shows when a prompt is rendered.
            return False

    def place(self, token_ids: list[int], media: Sequence[Media], start: Sequence[int] = ()) -> PromptIds:
        """`start`, and then `token_ids` with their placeholders filled."""
        return self.media.expand(token_ids, media, start) if self.media else PromptIds([*start, *token_ids])

    def defuse(self, text: str) -> str:
        """Text that spells the placeholder stays text."""
        token = self.media and self.media.token
        return text.replace(token, f"{token[0]} {token[1:]}") if token else text

    def _render(
        self, prompt: Messages | str, tools: Sequence[Tool] | None, **options: Any
    ) -> tuple[str, bool]:
        """The text, and whether the tokenizer should add its own special tokens to it."""
        if isinstance(prompt, str):
            if (is_templated := prompt.startswith(self._special)) or not self._template_plain:
                return prompt.replace(MARK, self.media.framed) if self.media else prompt, not is_templated
            prompt = [{"role": "user", "content": prompt}]
        if not self._tokenizer.chat_template:
            raise UserError(
                "The prompt is a chat, but the tokenizer has no chat template. Use an instruction-tuned "
                "model, set actor_rollout_ref.model.custom_chat_template, or give prompts as strings."
            )
        messages = [_simplified(message) for message in prompt]
        if tools is not None:
            messages = adapt_messages(messages, tools, self.probe)
            if tools and self.probe.describes_tools:
                options["tools"] = list(tools)
        text = self._apply_template(messages, options)
        dropped_index = self._find_dropped_message(messages, options)
        if dropped_index == 0 and messages[0]["role"] == "system" and self.probe.renders_system_message:
            # Mistral's templates put it before the last user message, but only if that ends the chat.
            messages = prepend_to_user_message(messages[1:], messages[0]["content"], use_last=True)
            text = self._apply_template(messages, options)
            dropped_index = self._find_dropped_message(messages, options)
        if messages and (dropped_index is not None or not text):
            role = messages[dropped_index or 0]["role"]
            raise ChatTemplateError(
                f"The chat template leaves out the message with role {role!r}, so the model would not see "
                "it. Move its text to a message that the template renders (the usual roles are "
                f"{', '.join(USUAL_ROLES)}), or use another chat template."
            )
        return text, False

    def _apply_template(self, messages: Messages, options: Mapping[str, Any]) -> str:
        if self.media:
            mark = MARK if self._reads_parts else self.media.framed
            messages = [self._escape_placeholders(message) for message in messages]
            messages = [m | {"content": m["content"].replace(MARK, mark)} for m in messages]
            messages = with_parts(messages, self.media.kind) if self._reads_parts else messages
        try:
            return self._tokenizer.apply_chat_template(messages, **self._options | dict(options))
        except Exception as error:  # A template is a program, and raises what it likes.
            roles = ", ".join(dict.fromkeys(str(message["role"]) for message in messages))
            raise ChatTemplateError(
                f"The chat template rejects the prompt: {brief(error)}. Its roles are {roles}. "
                "Correct the prompt or the template."
            ) from None

    def _escape_placeholders(self, value: Any) -> Any:
        """Reasoning and the arguments of calls can contain the placeholder too."""
        if isinstance(value, dict):
            return {self._escape_placeholders(k): self._escape_placeholders(v) for k, v in value.items()}
        if isinstance(value, list):
            return [self._escape_placeholders(item) for item in value]
        return self.defuse(value) if isinstance(value, str) else value

    def _render_probe(self, messages: Messages, tools: Sequence[Tool], add_generation_prompt: bool) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": False}
        return self._apply_template(messages, options | ({"tools": list(tools)} if tools else {}))

    def _find_dropped_message(self, messages: Messages, options: Mapping[str, Any]) -> int | None:
        """Return the index of the first message whose content the template omits.

        Templates trim and quote content, so the chat is rendered with a sentinel for each. Assistant
        messages are exempt: templates remove reasoning from them by design.
        """
        structure = tuple((str(m["role"]), bool(m["content"]), "tool_calls" in m) for m in messages)
        key = hash(
            (structure, *(name if name == "tools" else repr(options[name]) + name for name in options))
        )
        with suppress(KeyError):
            return self._dropped_indices[key]
        indices = [index for index, m in enumerate(messages) if m["role"] != "assistant" and m["content"]]
        marked_messages = list(messages)
        for index in indices:
            marked_messages[index] = messages[index] | {"content": _SENTINEL.format(index)}
        try:
            text = self._apply_template(marked_messages, options)
        except ChatTemplateError:  # The template requires more of the content than a sentinel has.
            return None
        rendered_indices = set(map(int, _SENTINEL_PATTERN.findall(text)))
        dropped_index = next((index for index in indices if index not in rendered_indices), None)
        if len(self._dropped_indices) >= _MAX_CACHED_STRUCTURES:
            self._dropped_indices.clear()
        self._dropped_indices[key] = dropped_index
        return dropped_index


def _simplified(message: dict[str, Any]) -> dict[str, Any]:
    """Text parts become one string, which is all that a text model's template reads.

    Null keys go: Parquet gives each message the keys of all others, and templates test for presence.
    """
    content = message.get("content") or ""
    if isinstance(content, list) and all(part.get("type") == "text" for part in content):
        content = "".join(part["text"] for part in content)
    return {key: value for key, value in message.items() if value is not None} | {"content": content}
