"""The built-in loop: the policy replies, its calls run or a simulated user answers, and it replies again."""

import asyncio
import traceback
import uuid
from collections import Counter
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, NamedTuple

from rollout.chat import Messages
from rollout.media.files import Media
from rollout.media.insets import PromptIds
from rollout.media.parts import MARK, WrongKind, require_kind, with_tags
from rollout.text.tool_parser import ToolCall
from sharding.errors import UserError, brief
from trainer.config.schema import MultiTurn
from trainer.records import Episode, Prompt, row_options
from trainer.rewards.worker import is_connection_error
from trainer.turns.history import TokenizedChat
from trainer.turns.recording import Recording
from trainer.turns.toolbox import FunctionTool, Toolbox
from trainer.turns.waiting import all_or_none, within

_CUT = "...(truncated)..."


class _Observation(NamedTuple):
    text: str
    media: Sequence[Media] = ()  # They come before the text.


class ToolLoop:
    """One episode. Replies and observations share the budget of `response_length` tokens."""

    def __init__(self, config: MultiTurn, toolbox: Toolbox, recording: Recording, prompt: Prompt) -> None:
        self._config, self._recording, self._prompt, self._id = config, recording, prompt, uuid.uuid4().hex
        self._messages: Messages = deepcopy(prompt.chat or prompt.messages)
        self._media, self._format = [inset.media for inset in prompt.insets], recording.stage.format
        self._options = row_options(prompt.row, "tools_kwargs")
        self._user_options = row_options(prompt.row, "interaction_kwargs")
        self._tools, self._schemas = toolbox.offered(prompt.row), toolbox.schemas(prompt.row)
        self._user = select_interaction(toolbox.interactions, self._user_options, prompt.origin)
        self._places = asyncio.Semaphore(config.max_parallel_calls or 1 << 30)
        self._creating = asyncio.Lock()
        self._instances: dict[str, str] = {}  # Of tools in verl's old style, which last for the episode.
        self._counts, self._scores = Counter[str](), dict[str, Any](tool_rewards=[], turn_scores=[])
        self._shared = SimpleNamespace(
            messages=self._messages,
            tools_kwargs=self._options,
            request_id=self._id,
            extra_fields={},
            tool_process_id=None,
        )

    async def run(self) -> Episode:
        async with AsyncExitStack() as self._closing:
            if self._user:
                await self._in_time(self._user.start_interaction(self._id, **self._user_options))
                self._closing.push_async_callback(
                    self._quietly, lambda: self._user.finalize_interaction(self._id)
                )
            end = await self._converse()
        recording = self._recording
        counts = {name: self._counts[name] for name in ("tool_calls", "tool_errors", "tool_cuts")}
        facts = self._shared.extra_fields | self._scores | counts | {"end_reason": end}
        # As in verl, the reward function reads all that follows the prompt.
        text = recording.stage.decode_response(recording.rows[0].response_ids)
        if len(recording.rows) > 1:
            text = "\n".join(str(m["content"]) for m in recording.messages[len(self._prompt.messages) :])
        return recording.episode(text, "length" if end == "budget" else "stop", facts)

    async def _converse(self) -> str:
        """Returns why it ended."""
        config, recording = self._config, self._recording
        context = recording.begin(
            self._messages, self._schemas, PromptIds(self._prompt.token_ids, self._prompt.insets)
        )
        self._first = len(context)
        call_stop_ids = self._format.response_parser.call_stop_token_ids if self._tools else []
        stop_token_ids = [*recording.params.stop_token_ids, *call_stop_ids]
        while True:
            [reply] = await recording.sample(context, self._room(context), stop_token_ids=stop_token_ids)
            recording.keep(context, reply)
            self._messages.append(recording.messages[-1])
            if reply.finish_reason != "stop":
                return "budget"
            calls = recording.last_parsed.tool_calls
            call_errors = recording.last_parsed.call_errors
            if not (calls or call_errors or self._user):
                return "answer"
            if (
                recording.replies == config.max_assistant_turns
                or recording.replies - 1 == config.max_user_turns
            ):
                return "turns"
            if calls or call_errors:
                role, seen = "tool", await all_or_none(list(map(self._call, calls)))
                # One for each cause: a response can consist of start markers.
                causes = dict.fromkeys(call_errors)
                seen += [_Observation(f"Error: a call could not be read: {cause}.") for cause in causes]
                self._counts.update(tool_calls=len(calls) + len(call_errors), tool_errors=len(call_errors))
            else:
                answer = self._user.generate_response(
                    self._id, with_tags(self._messages, self._format.kind), **self._user_options
                )
                stops, text, score, _ = await self._in_time(answer)
                self._scores["turn_scores"].append(score)
                if stops:
                    return "user"
                role, seen = "user", [await self._read(text)]
            if not (context := self._observe(role, seen, self._room(context) - len(reply.token_ids))):
                return "budget"

    def _room(self, context: TokenizedChat) -> int:
        return min(
            self._recording.room(context), self._recording.params.max_tokens - len(context) + self._first
        )

    def _observe(self, role: str, seen: list[_Observation], room: int) -> Any:
        """The next context, or None. Texts that leave no room are cut until half of the `room` stays."""
        texts = [one.text.encode(errors="replace").decode() for one in seen]  # Half characters go.
        media = self._media + [item for one in seen for item in one.media]
        if self._format.media and len(media) > self._format.media.limit:
            return None
        side, wanted = self._config.tool_response_truncate_side, 1
        limit = min(max(map(len, texts)), 32 * room)  # No tokenizer gets more characters into a token.
        limit = min(limit, self._config.max_tool_response_length or limit) if role == "tool" else limit
        while True:
            added = [
                {"role": role, "content": MARK * len(one.media) + _cut(text, limit, side)}
                for one, text in zip(seen, texts, strict=True)
            ]
            context = self._recording.encode(self._messages + added, media, self._schemas)
            if self._room(context) >= (wanted if limit > 0 else 1):
                self._counts["tool_cuts"] += sum(len(text) > limit for text in texts)
                self._messages += added
                self._media = media
                return context
            if limit <= 0:
                return None
            limit, wanted = limit * 3 // 4, max(1, room // 2)

    async def _call(self, call: ToolCall) -> _Observation:
        """Whatever the policy can cause comes back to it as text."""
        try:
            if call.name not in self._tools:
                raise LookupError(
                    f"there is no tool named {call.name!r}. Choose from {', '.join(self._tools)}"
                )
            async with self._places:
                tool = self._tools[call.name]
                work = self._execute(tool, deepcopy(call.arguments))  # A function's process keeps its time.
                response, *others = await (work if isinstance(tool, FunctionTool) else self._in_time(work))
            observation = await self._read(response)
        except WrongKind:
            raise
        except Exception as error:
            if _is_lost(error):
                raise
            self._counts["tool_errors"] += 1
            return _Observation(f"Error: {brief(error)}.")
        self._scores["tool_rewards"] += others[:1]
        return observation

    async def _read(self, response: Any) -> _Observation:
        """From a text, or a `ToolResponse`."""
        text, media = getattr(response, "text", response), list[Media]()
        for kind in ("image", "audio", "video"):
            if values := getattr(response, kind, None):
                require_kind(kind, self._format.kind, "a tool or interaction returned")
                media = await asyncio.to_thread(self._format.media.verify, values)  # type: ignore[union-attr]
        return _Observation("" if text is None else str(text), media)

    async def _execute(self, tool: Any, arguments: dict[str, Any]) -> Any:
        def options(method: str) -> dict[str, Any]:
            return (self._options.get(tool.name) or {}).get(f"{method}_kwargs") or {}

        async def score() -> None:
            scores = self._scores.setdefault("rollout_reward_scores", {})
            scores[tool.name] = await tool.calc_reward(instance, **options("calc_reward"))

        async with self._creating:
            created = self._instances.get(tool.name)
            created = created or await tool.create(**{"create_kwargs": options("create")} | options("create"))
            instance = created[0] if isinstance(created, tuple) else created
            if not isinstance(created, tuple) and tool.name not in self._instances:
                self._instances[tool.name] = instance
                self._closing.push_async_callback(
                    self._quietly, lambda: tool.release(instance, **options("release"))
                )
                self._closing.push_async_callback(self._quietly, score)
        try:
            return await tool.execute(instance, arguments, agent_data=self._shared, **options("execute"))
        finally:
            if isinstance(created, tuple):
                await tool.release(instance, **options("release"))

    async def _in_time(self, work: Awaitable[Any]) -> Any:
        return await within(self._config.timeout, work)

    async def _quietly(self, close: Any) -> None:
        """The episode stands, whatever becomes of its cleaning up."""
        try:
            await self._in_time(close())
        except Exception:
            self._counts["tool_errors"] += 1


def _is_lost(error: BaseException) -> bool:
    """A name that does not resolve is more likely the policy's invention than an outage."""
    return is_connection_error(error) and "gaierror" not in "".join(traceback.format_exception(error))


def select_interaction(users: dict[str, Any], options: dict[str, Any], origin: str) -> Any:
    name = options.get("name")
    if name in users or not users or (name is None and len(users) == 1):
        return users.get(name) if name else next(iter(users.values()), None)
    raise UserError(f"{origin}: interaction_kwargs.name is {name!r}. Choose from {', '.join(users)}.")


def _cut(text: str, limit: int, side: str) -> str:
    if len(text) <= limit:
        return text
    head = max(0, {"left": 0, "middle": limit // 2, "right": limit}[side])
    return text[:head] + _CUT + text[len(text) - max(0, limit - head) :]
