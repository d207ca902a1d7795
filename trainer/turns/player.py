"""Answers a prompt: in one turn, in the tool loop, in a loop of the user's, or through the user's agent."""

import asyncio
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from omegaconf import OmegaConf

from rollout import Request
from rollout.chat import ChatFormat, ChatTemplateError
from rollout.episodes import Submitter, complete
from rollout.media.files import BadMedia
from rollout.media.parts import with_tags
from rollout.model import ModelSource
from rollout.text.registry import get_tool_parser
from rollout.text.tool_parser import Tool
from sharding.errors import UserError
from trainer.config.keys import R
from trainer.config.schema import Config
from trainer.records import Episode, Grade, Prompt, row_options
from trainer.rewards.worker import is_connection_error
from trainer.turns.custom_loop import CustomLoop
from trainer.turns.recording import Recording, Stage
from trainer.turns.tool_loop import ToolLoop, select_interaction
from trainer.turns.toolbox import Toolbox
from trainer.turns.waiting import all_or_none

_SINGLE, _TOOLS = "single_turn_agent", "tool_agent"
_FORMAT_KEY = f"{R}.multi_turn.format"


class Player:
    """All of its coroutines must run on one event loop."""

    def __init__(self, config: Config, source: ModelSource) -> None:
        self._config, self._tokenizer, self._eos_ids = config, source.tokenizer, source.eos_ids
        format_name = config.rollout.multi_turn.format
        self._tool_parser = None if format_name is None else get_tool_parser(format_name, _FORMAT_KEY)
        self._format = ChatFormat(
            source.tokenizer,
            source.media,
            options=config.data.apply_chat_template_kwargs,
            tool_parser=self._tool_parser,
        )
        self._agent: Any = None
        self._toolbox = Toolbox()
        rollout = config.rollout
        turns_on = rollout.multi_turn.enable and rollout.agent.default_agent_loop == _SINGLE
        self._default = _TOOLS if turns_on else rollout.agent.default_agent_loop

    async def start(self, replicas: int, say: Callable[[str], None]) -> None:
        await self._toolbox.load(self._config)
        self._check(self._default, f"{R}.agent.default_agent_loop")
        if self._default == _SINGLE and (self._toolbox.tools or self._toolbox.interactions):
            say(
                f"Only rows whose agent_name is {_TOOLS} take turns. For all, set {R}.multi_turn.enable=true."
            )
        self._check_text_handling(say)
        if self._config.rollout.agent.path:
            from trainer.turns.agent import Agent

            self._agent = Agent(
                self._config, self._tokenizer, self._format.media, self._tool_parser, replicas, cache(say)
            )
            await self._agent.start()

    def _check_text_handling(self, log: Callable[[str], None]) -> None:
        tags = self._format.response_parser.find_special_section_tags()
        if tags and self._config.reward.skip_special_tokens:
            log(
                f"The special tokens {', '.join(tags)} are removed from the text that the reward function "
                "receives. To keep them, set reward.skip_special_tokens=false."
            )
        has_tools = self._toolbox.tools or self._config.rollout.agent.path
        if has_tools and (notice := self._format.probe.describe_parser_mismatch(_FORMAT_KEY)):
            log(notice)
        if self._default == _TOOLS and _TOOLS not in self._toolbox.loops and self._tokenizer.chat_template:
            self._check_second_turn()

    def _check_second_turn(self) -> None:
        """Raise now if the chat template would reject or drop a tool's result or a user's reply."""
        schemas = self._toolbox.schemas({})
        question = {"role": "user", "content": "Question"}
        answer = {"role": "assistant", "content": "Answer"}
        if schemas:
            call = {"function": {"name": schemas[0]["function"]["name"], "arguments": {}}}
            result = {"role": "tool", "content": "Result"}
            self._format.render([question, answer | {"tool_calls": [call]}, result], schemas)
        if self._toolbox.interactions:
            self._format.render([question, answer, {"role": "user", "content": "Reply"}], schemas)

    async def close(self) -> None:
        await self._toolbox.close()
        if self._agent:
            await self._agent.close()

    @property
    def may_score(self) -> bool:
        """Whether episodes can bring their own rewards."""
        return bool(self._agent or self._toolbox.loops)

    def tools_for(self, row: dict[str, Any], origin: str) -> list[Tool] | None:
        """The schemas that are part of a row's prompt, or None unless it takes the tool loop."""
        name = self._loop_for(row, origin)
        takes_ours = name == _TOOLS and name not in self._toolbox.loops and not self._agent
        if not takes_ours:
            return None
        # Every row passes here at start, so an unknown interaction is rejected before training.
        select_interaction(self._toolbox.interactions, row_options(row, "interaction_kwargs"), origin)
        return self._toolbox.schemas(row)

    async def play(self, engine: Submitter, prompt: Prompt, requests: Sequence[Request]) -> list[Episode]:
        """An episode for each sample of each request. They advance independently."""
        try:
            return await self._play(engine, prompt, requests)
        except BadMedia as error:  # Its header was sound. One file must not end a run.
            grade = Grade.failed("system", f"{prompt.origin}: {error}")
            return [Episode([], "", "abort", grade)] * sum(request.params.n for request in requests)

    async def _play(self, engine: Submitter, prompt: Prompt, requests: Sequence[Request]) -> list[Episode]:
        name = self._loop_for(prompt.row, prompt.origin)
        stage = Stage(
            engine=engine,
            tokenizer=self._tokenizer,
            format=self._format,
            eos_ids=self._eos_ids,
            sequence_limit=self._config.sequence_limit,
            skip_special_tokens=self._config.reward.skip_special_tokens,
        )
        if name == _SINGLE and not self._agent:
            return [
                Episode.single_turn(prompt, replace(reply, text=stage.decode_response(reply.token_ids)))
                for reply in await complete(engine, *requests)
            ]
        own = [replace(r, stream=(*r.stream, sample)) for r in requests for sample in range(r.params.n)]
        return await all_or_none([self._episode(name, prompt, partial(Recording, stage, r)) for r in own])

    async def _episode(self, name: str, prompt: Prompt, record: Callable[[], Recording]) -> Episode:
        episode = await (
            self._agent.play(prompt, record) if self._agent else self._loop(name, prompt, record)
        )
        if prompt.chat and episode.messages[: len(prompt.chat)] == with_tags(prompt.chat, self._format.kind):
            # A reward function gets the prompt as the data has it.
            episode = replace(episode, messages=prompt.messages + episode.messages[len(prompt.chat) :])
        if episode.rows:
            return episode
        failure = episode.grade.failure  # The policy had no part in it, and there is nothing to train.
        return replace(
            episode,
            grade=Grade.failed("system", failure.detail if failure else "The model was never called."),
        )

    async def _loop(self, name: str, prompt: Prompt, record: Callable[[], Recording]) -> Episode:
        """A lost connection is not the policy's doing, so the episode is played again."""
        rollout, retries = self._config.rollout, self._config.reward.retries
        while True:
            recording = record()
            try:
                if name not in self._toolbox.loops:
                    return await ToolLoop(rollout.multi_turn, self._toolbox, recording, prompt).run()
                loop = CustomLoop(recording, self._as_verl_has_it, rollout.agent.timeout)
                return await loop.run(*self._toolbox.loops[name], prompt)
            except (BadMedia, ChatTemplateError) as error:
                if not recording.rows:
                    raise
                grade = Grade.failed(
                    "response", str(error)
                )  # Such as a crop or markup that the policy chose.
                return recording.episode("", "stop", {"end_reason": "error"}, grade)
            except UserError:
                raise
            except Exception as error:
                lost, retries = is_connection_error(error), retries - 1
                if not lost or retries < 0:
                    grade = Grade.failed("system" if lost else "response", traceback.format_exc())
                    return recording.episode("", "stop", {"end_reason": "error"}, grade)
            await asyncio.sleep(0.5)

    @cached_property
    def _as_verl_has_it(self) -> Any:
        return OmegaConf.create(self._config.model_dump(mode="json"))

    def _loop_for(self, row: dict[str, Any], origin: str) -> str:
        """With no loop, tool or user to choose from, a column of that name is only data."""
        box, named = self._toolbox, row.get("agent_name")
        if not named or self._agent or not (box.loops or box.tools or box.interactions):
            return self._default
        return self._check(named, f"{origin}: agent_name")

    def _check(self, name: str, where: str) -> str:
        if name not in (known := [_SINGLE, _TOOLS, *self._toolbox.loops]):
            raise UserError(
                f"{where} is {name!r}. Choose from {', '.join(known)}, "
                f"or list it in {R}.agent.agent_loop_config_path."
            )
        return name
