"""The base classes that tools, interactions and agent loops written for verl import."""

import asyncio
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict

from trainer.rewards.scorers.verl_names import provide, provide_reward_modules

AGENT_LOOPS: dict[str, Any] = {}
_MODULES = (
    "tools.base_tool tools.schemas tools.function_tool interactions.base experimental.agent_loop "
    "experimental.agent_loop.agent_loop utils.rollout_trace utils.profiler workers.rollout.replica"
)


def provide_verl_classes() -> None:
    provide_reward_modules()
    provide({f"verl.{name}": sys.modules[__name__] for name in _MODULES.split()})


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_Open):
    pass


class OpenAIFunctionParametersSchema(_Open):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}


class OpenAIFunctionSchema(_Open):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()


class OpenAIFunctionToolSchema(_Open):
    type: str = "function"
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    audio: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    def __init__(self, config: dict[str, Any], tool_schema: Any = None) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError("it has no tool_schema")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> Any:
        return instance_id or uuid.uuid4().hex, ToolResponse()

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no execute")

    async def calc_reward(self, instance_id: str, **_: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **_: Any) -> None:
        pass


def function_tool(target: Any = None, *, name: str | None = None, schema: Any = None) -> Any:
    """Marks a function as a tool. `target` is the function, or the tool's name."""

    def mark(function: Any) -> Any:
        function.tool_options = {
            "name": name or (target if isinstance(target, str) else None),
            "schema": schema,
        }
        return function

    return mark(target) if callable(target) else mark


def rollout_trace_op[T](function: T) -> T:
    return function


@contextmanager
def simple_timer(name: str, seconds: dict[str, float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start


class BaseInteraction:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self.name = config, config.get("name", "interaction_agent")

    async def start_interaction(self, instance_id: str | None = None, **_: Any) -> str:
        return instance_id or uuid.uuid4().hex

    async def generate_response(self, instance_id: str, messages: list[dict[str, Any]], **_: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no generate_response")

    async def calculate_score(self, *_: Any, **__: Any) -> float:
        return 0.0

    async def finalize_interaction(self, *_: Any, **__: Any) -> None:
        pass


class AgentLoopMetrics(_Open):
    pass


class AgentLoopOutput(_Open):
    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int]
    response_logprobs: list[float] | None = None
    reward_score: float | None = None
    num_turns: int = 0
    metrics: Any = None
    extra_fields: dict[str, Any] = {}
    multi_modal_data: Any = None


class TokenOutput(_Open):
    token_ids: list[int]
    log_probs: list[float] | None = None
    stop_reason: str | None = None


class AgentLoopBase:
    _class_initialized = False

    @classmethod
    def init_class(cls, *_: Any, **__: Any) -> None:
        cls._class_initialized = True

    def __init__(
        self, trainer_config: Any, server_manager: Any, tokenizer: Any, processor: Any = None, **_: Any
    ) -> None:
        self.config, self.server_manager = trainer_config.config, server_manager
        self.tokenizer, self.processor, self.loop = tokenizer, processor, asyncio.get_running_loop()
        self.rollout_config = self.config.actor_rollout_ref.rollout
        self.apply_chat_template_kwargs = dict(self.config.data.apply_chat_template_kwargs)

    async def process_vision_info(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        parts = [part for m in messages if isinstance(m.get("content"), list) for part in m["content"]]
        found = {f"{k}s": [p[k] for p in parts if p.get(k) is not None] for k in ("image", "audio")}
        return {name: items for name, items in found.items() if items}

    async def apply_chat_template(
        self,
        messages: list[dict[str, Any]],
        tools: Any = None,
        images: Any = None,
        audios: Any = None,
        remove_system_prompt: bool = False,
        **_: Any,
    ) -> list[int]:
        """`remove_system_prompt` leaves out what the template puts before the first message."""
        encode = self.server_manager.encode
        ids = await encode(messages, tools, images or audios or ())
        if remove_system_prompt:
            empty = [{"role": "user", "content": ""}]
            one, two = [len(await encode(empty * n, add_generation_prompt=False)) for n in (1, 2)]
            return ids[2 * one - two :]
        return ids


def register[T](name: str) -> Callable[[T], T]:
    def add(kind: T) -> T:
        AGENT_LOOPS[name] = kind
        return kind

    return add
