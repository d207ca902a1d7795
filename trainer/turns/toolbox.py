"""Loads what the config names: tools, simulated users and agent loops."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rollout.text.tool_parser import Tool
from sharding.errors import UserError, brief
from trainer.config.keys import R
from trainer.config.schema import Config
from trainer.plugins import load_object
from trainer.records import row_options
from trainer.rewards.pool import Pool, Request
from trainer.rewards.process import Setup
from trainer.turns.verl_classes import AGENT_LOOPS, BaseTool, OpenAIFunctionToolSchema, ToolResponse

_MOST_PROCESSES = 8  # One serves all calls. More are needed only around a call that hangs.


class ToolFailure(Exception):
    pass


class FunctionTool(BaseTool):
    """Stands for a function that `function_host` runs."""

    def __init__(self, host: Pool, schema: dict[str, Any]) -> None:
        super().__init__({}, OpenAIFunctionToolSchema.model_validate(schema))
        self._host = host

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], agent_data: Any = None, **_: Any
    ) -> Any:
        """An episode whose tool variables were lost through another's call fails as a lost connection."""
        request = Request(self.name, (parameters, agent_data.tool_process_id), {})
        reply = await self._host.call(request, shared=True)
        if reply.event == "returned":
            (response, *rewards), agent_data.tool_process_id = reply.value
            return ToolResponse(**response), *rewards
        if reply.event not in ("raised", "disconnected"):  # This call ended the process, which is no outage.
            agent_data.tool_process_id = None
        if reply.event == "disconnected" and "gaierror" not in reply.detail:
            raise ConnectionError(reply.detail)
        # Of a traceback, only the error itself.
        lines = reply.detail.rpartition("Traceback (most recent call last):")[2].splitlines()
        raise ToolFailure(next((line for line in lines if line[:1].strip()), reply.detail))


class Toolbox:
    def __init__(self) -> None:
        self.tools: dict[str, Any] = {}
        self.interactions: dict[str, Any] = {}
        self.loops: dict[str, tuple[Any, dict[str, Any]]] = {}
        self._host: Pool | None = None

    async def load(self, config: Config) -> None:
        """On the event loop, which a tool's constructor may look for."""
        turns, tools = config.rollout.multi_turn, []
        with _reading("multi_turn.tool_config_path", turns.tool_config_path) as path:
            for entry in _yaml(path)["tools"] if path else ():
                settings, schema = entry.get("config") or {}, entry.get("tool_schema")
                if settings.get("type", "native") != "native":
                    raise ValueError(f"tools of type {settings['type']} are not supported")
                schema = schema and OpenAIFunctionToolSchema.model_validate(schema)
                tools.append(_named(entry["class_name"])(config=settings, tool_schema=schema))
        with _reading("multi_turn.function_tool_path", turns.function_tool_path) as path:
            if path:
                self._host = Pool(Setup(path, None, turns.timeout), _MOST_PROCESSES, 1 << 30, retries=0)
                tools += [FunctionTool(self._host, schema) for schema in (await self._host.start()).values()]
        with _reading("multi_turn.interaction_config_path", turns.interaction_config_path) as path:
            for entry in _yaml(path)["interaction"] if path else ():
                kind = _named(entry["class_name"])
                name = entry.get("name") or kind.__name__.removesuffix("Interaction").lower()
                self.interactions[name] = kind(config=(entry.get("config") or {}) | {"name": name})
        with _reading("agent.agent_loop_config_path", config.rollout.agent.agent_loop_config_path) as path:
            for entry in _yaml(path) if path else ():
                self.loops[entry.pop("name")] = _named(entry.pop("_target_")), entry
        self.loops = {name: (kind, {}) for name, kind in _registered_loops().items()} | self.loops
        self.tools = {tool.name: tool for tool in tools}
        if len(self.tools) < len(tools):
            raise UserError(
                f"Two tools have the same name, among {', '.join(t.name for t in tools)}. Rename one."
            )

    async def close(self) -> None:
        if self._host:
            await self._host.close()

    def offered(self, row: dict[str, Any]) -> dict[str, Any]:
        """A row with `tools_kwargs` gets only the tools named there."""
        named = row_options(row, "tools_kwargs")
        return {name: tool for name, tool in self.tools.items() if name in named or not named}

    def schemas(self, row: dict[str, Any]) -> list[Tool]:
        return [tool.tool_schema.model_dump(exclude_unset=True) for tool in self.offered(row).values()]


def _registered_loops() -> dict[str, Any]:
    """Where verl is installed, `register` is its own. The loops that verl itself defines are ours here."""
    theirs = getattr(sys.modules.get("verl.experimental.agent_loop.agent_loop"), "_agent_loop_registry", {})
    targets = {name: entry["_target_"] for name, entry in theirs.items()}
    return {
        name: _named(path) for name, path in targets.items() if not path.startswith("verl.")
    } | AGENT_LOOPS


@contextmanager
def _reading(key: str, path: str | None) -> Iterator[Any]:
    try:
        yield path
    except Exception as error:  # It runs the user's code.
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else brief(error)
        raise UserError(f"{R}.{key}={path} cannot be used: {cause}. See docs/agents.md.") from None


def _yaml(path: str) -> Any:
    return OmegaConf.to_container(OmegaConf.load(Path(path).expanduser()), resolve=True)


def _named(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    return load_object(f"pkg://{module}", name)
