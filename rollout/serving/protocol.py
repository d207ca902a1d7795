"""The bodies of OpenAI's two requests, with their limits."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from rollout.chat import ChatFormat, Messages
from rollout.media.parts import text_of
from rollout.text.response_parser import ResponseOptions
from rollout.text.tool_parser import Tool
from rollout.types import SamplingParams
from sharding.errors import UserError

MOST_SAMPLES = 1024  # In one request, over all its prompts.
_MOST_RANKED = 1 << 20
# Fields that are not implemented, each with the value at which it changes nothing.
_NEUTRAL_VALUES: dict[str, Any] = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens"), 0),
    **dict.fromkeys(("repetition_penalty", "length_penalty", "best_of"), 1),
    **dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output"), False),
    **dict.fromkeys(("return_tokens_as_token_ids", "watermarking"), False),
    **dict.fromkeys(("functions", "allowed_token_ids", "bad_words", "logits_processors"), []),  # noqa: RUF024
    **dict.fromkeys(("logit_bias", "mm_processor_kwargs", "media_io_kwargs", "vllm_xargs"), {}),  # noqa: RUF024
    "suffix": "",
    "function_call": "none",
    "spaces_between_special_tokens": True,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "verbosity": "medium",
}
# No value of these changes a sample. Any field that is in neither table might, so it is rejected.
_IGNORED_FIELDS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "priority"}
    | {"prompt_cache_key", "prompt_cache_retention", "cache_salt", "request_id", "session_id", "messages"}
    | {"prompt_cache_options"}
)
# A template gets these from us. Through the first, a client could run a template of its own.
_RESERVED = ("chat_template", "conversation", "messages", "self", "prompt", "tools", "start", "tokenize")

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Ranked = Annotated[int, Field(ge=0, le=20)]
Id = Annotated[int, Field(strict=True)]
Ids = Annotated[list[Id], Field(fail_fast=True)]  # Or every bad item of a long list gets an error of its own.


class _Part(BaseModel):
    """A null counts as a field that is not there."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields


class StreamOptions(_Part):
    include_usage: bool = False


class Body(_Part):
    model: str = ""
    n: int = Field(1, ge=1, le=MOST_SAMPLES)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(-1, ge=-1)
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=32, fail_fast=True)
    stop_token_ids: list[Id] = Field([], max_length=256, fail_fast=True)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    skip_special_tokens: bool = True

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in _IGNORED_FIELDS and value != _NEUTRAL_VALUES.get(name):
                raise ValueError(f"{name[:200]} is not supported. Leave it out")
        return self

    @property
    def ranked(self) -> int | None:
        """How many of the likeliest tokens to list, or None for no log-probs at all."""
        raise NotImplementedError

    def params(self, default_tokens: int, room: int, stop_token_ids: Sequence[int] = ()) -> SamplingParams:
        """`stop_token_ids` are added to those of the request."""
        shared = {"n", "temperature", "top_p", "top_k", "seed", "stop", "ignore_eos"}
        most, ranked = min(self.max_tokens or default_tokens, room), self.ranked or 0
        if self.samples * most * ranked > _MOST_RANKED:
            raise UserError(
                f"The reply could list over {_MOST_RANKED:,} top log-probs. Lower max_tokens or n."
            )
        return SamplingParams(
            **self.model_dump(include=shared),
            max_tokens=most,
            stop_token_ids=[*self.stop_token_ids, *stop_token_ids],
            top_log_probs=ranked,
        )

    def build_response_options(self) -> ResponseOptions:
        return ResponseOptions(stop_strings=self.stop, skip_special_tokens=self.skip_special_tokens)

    @property
    def samples(self) -> int:
        return self.n


class TextBody(Body):
    prompt: list[str | Ids] = Field(min_length=1, max_length=MOST_SAMPLES, fail_fast=True)
    logprobs: Ranked | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> Any:
        return (
            prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
        )

    @model_validator(mode="after")
    def _limit_samples(self) -> Self:
        if self.samples > MOST_SAMPLES:
            raise ValueError(f"prompts times n is above {MOST_SAMPLES}. Send several requests")
        return self

    @property
    def ranked(self) -> int | None:
        return self.logprobs

    @property
    def samples(self) -> int:
        return len(self.prompt) * self.n


class Text(_Part):
    type: Literal["text"]
    text: str


class Address(BaseModel):
    url: str


class Inline(BaseModel):
    data: str


class Image(_Part):
    type: Literal["image_url"]
    image_url: Address


class AudioAddress(_Part):
    type: Literal["audio_url"]
    audio_url: Address


class Audio(_Part):
    type: Literal["input_audio"]
    input_audio: Inline


Content = Annotated[Text | Image | AudioAddress | Audio, Field(discriminator="type")]


def _get_media_source(part: Text | Image | AudioAddress | Audio) -> str:
    match part:
        case Image(image_url=address) | AudioAddress(audio_url=address):
            return address.url
        case Audio():
            return part.input_audio.data
    return ""


class Function(_Part):
    name: str


class Made(Function):
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _parse(cls, arguments: Any) -> Any:
        """OpenAI sends text, and templates want the object."""
        with suppress(ValueError, TypeError):
            return from_json(arguments)
        return arguments


class Offer(_Part):
    type: Literal["function"] = "function"
    function: Function


class ToolCall(Offer):
    function: Made


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Content] = Field([], max_length=1024, fail_fast=True)
    tool_calls: list[ToolCall] = Field([], max_length=1024, fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def _list_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=10_000, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Ranked = 0
    tools: list[Offer] = Field([], max_length=256, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | Offer = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    documents: list[dict[str, Any]] = Field([], max_length=1024, fail_fast=True)

    @model_validator(mode="after")
    def _settle(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if reserved := [
            name for name in self.chat_template_kwargs if name in _RESERVED or name.startswith("return_")
        ]:
            raise ValueError(f"chat_template_kwargs may not set {reserved[0]}")
        for name in ("add_generation_prompt", "continue_final_message"):
            if name in self.chat_template_kwargs and name not in self.model_fields_set:
                setattr(self, name, bool(self.chat_template_kwargs[name]))
        names = [tool.function.name for tool in self.tools]
        if self.forces_call and not (names if self.forced_name is None else self.forced_name in names):
            raise ValueError("tool_choice asks for a tool that is not in tools")
        return self

    @property
    def ranked(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def forced_name(self) -> str | None:
        return self.tool_choice.function.name if isinstance(self.tool_choice, Offer) else None

    def build_response_options(self) -> ResponseOptions:
        """`forced_prefix` depends on the rendered prompt, so the caller sets it."""
        tools = [] if self.tool_choice == "none" else [tool.model_dump() for tool in self.tools]
        prefill = text_of(self.messages[-1].model_dump()) if self.continue_final_message else None
        return replace(super().build_response_options(), tools=tools, prefill=prefill)

    def count_media_bytes(self) -> int:
        parts = (part for message in self.messages for part in message.content)
        return sum(len(_get_media_source(part)) for part in parts)

    def chat(self, chat_format: ChatFormat) -> tuple[Messages, list[Tool], dict[str, Any]]:
        """The arguments of `ChatFormat.render`."""
        messages = [
            message.model_dump(exclude=set() if message.tool_calls else {"tool_calls"})
            for message in self.messages
        ]
        for message in messages:
            message["role"] = message["role"].replace("developer", "system")
        opens = self.add_generation_prompt and not self.continue_final_message
        ending = {"add_generation_prompt": opens, "continue_final_message": self.continue_final_message}
        variables = self.chat_template_kwargs | self._build_template_variables(chat_format) | ending
        return messages, [tool.model_dump() for tool in self.tools], variables

    def _build_template_variables(self, chat_format: ChatFormat) -> dict[str, Any]:
        """Return the fields that take effect through the chat template, which must read them."""
        variables: dict[str, Any] = {"documents": self.documents} if self.documents else {}
        if self.reasoning_effort == "none" and chat_format.has_template_variable("enable_thinking"):
            variables["enable_thinking"] = False
        elif self.reasoning_effort is not None and not self._has_neutral_reasoning_effort(chat_format):
            variables["reasoning_effort"] = self.reasoning_effort
        for name in variables:
            if not chat_format.has_template_variable(name):
                raise UserError(f"{name} is not supported by this model's chat template. Leave it out.")
        return variables

    def _has_neutral_reasoning_effort(self, chat_format: ChatFormat) -> bool:
        """A model without reasoning already does what `none` asks for."""
        if self.reasoning_effort != "none" or chat_format.has_template_variable("reasoning_effort"):
            return False
        return chat_format.probe.reasoning_format is None
