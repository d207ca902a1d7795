"""Runs the user's agent in a process of its own, against an endpoint that records each episode's tokens."""

import asyncio
import math
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from aiohttp import web

from rollout.media.insets import PromptIds
from rollout.serving.api import ROUTES, Api, Refusal, Vocabulary, make_runner
from rollout.serving.protocol import Body, ChatBody
from rollout.text.response_parser import ResponseOptions
from rollout.text.tool_parser import ToolParser
from sharding.errors import UserError
from trainer.config.keys import R
from trainer.config.schema import Config
from trainer.records import UNGRADED, Episode, Grade, Prompt
from trainer.rewards import pool
from trainer.rewards.process import Setup
from trainer.rewards.styles import Signature, failure_of, read_score
from trainer.turns.recording import Recording, Spent

if TYPE_CHECKING:
    from rollout.media.reader import Reader

_ARGUMENTS = ("row", "base_url", "api_key")


class _Attempt:
    """One attempt at an episode. It answers requests in the place of a server's pool."""

    def __init__(self, recording: Recording, most_replies: int | None) -> None:
        self.recording, self.max_len, self.end = recording, recording.stage.sequence_limit, "answer"
        self.handlers: set[asyncio.Task[Any]] = set()
        self._most_replies, self._turns = most_replies, 0

    @asynccontextmanager
    async def run(self, requests: Sequence[Any], streams: bool = False) -> AsyncIterator[Any]:
        """A reply is kept only once it has been handed to a client that is still there."""
        recording, groups = self.recording, []
        if self._turns == self._most_replies:
            self.end = "turns"
            raise Refusal(400, f"This episode has had its {self._turns} replies.")
        self._turns += 1
        try:
            for request in requests:
                params = request.params
                own = {name: getattr(params, name) for name in ("n", "stop_token_ids", "top_log_probs")}
                own["ignore_eos"] = params.ignore_eos or recording.params.ignore_eos
                groups.append(
                    await recording.sample(request.prompt_ids, params.max_tokens, params.stop, **own)
                )
        except Spent:
            self.end = "budget"
            raise Refusal(
                400, "This episode has spent its budget of tokens.", "context_length_exceeded"
            ) from None
        if self._turns != self._most_replies:
            self.end = "answer"  # It has got over any prompt that was too long.

        async def updates() -> AsyncIterator[Any]:
            for number, (request, replies) in enumerate(zip(requests, groups, strict=True)):
                yield number, replies
                for reply in replies:
                    recording.keep(request.prompt_ids, reply)

        yield updates()


class _Endpoint(Api):
    """The server as one attempt sees it. It takes any model's name."""

    def __init__(self, attempt: _Attempt, vocabulary: Vocabulary, notify: Callable[[str], None]) -> None:
        super().__init__(attempt, vocabulary, ["policy"])
        self.attempt, self._notify = attempt, notify

    def _known(self, name: str) -> str:
        return name or self._names[0]

    def _chat_prompt(self, body: ChatBody) -> tuple[list[PromptIds], ResponseOptions]:
        def build_options(prompt_text: str) -> ResponseOptions:
            self._check_text_length(prompt_text)
            return self._build_chat_options(body, prompt_text)

        if body.add_special_tokens:
            raise UserError("add_special_tokens is not supported in the chats of an episode. Leave it out.")
        messages, tools, variables = body.chat(self._format)
        messages, media = self._take_media(messages)
        prompt = self.attempt.recording.encode(messages, media, tools, variables, build_options)
        return [self._checked(prompt)], prompt.options

    def _too_long(self, size: str) -> Refusal:
        self.attempt.end = "budget"
        return super()._too_long(size)

    async def _respond(self, request: web.Request, body: Body, *arguments: Any) -> web.StreamResponse:
        for name in body.model_fields_set & {"temperature", "top_p", "top_k"}:
            if getattr(body, name) != getattr(self.attempt.recording.params, name):
                self._notify(f"The agent asks for its own {name}, but the run's applies.")
        return await super()._respond(request, body, *arguments)


class Agent:
    """All of its coroutines must run on one event loop."""

    def __init__(
        self,
        config: Config,
        tokenizer: Any,
        media: "Reader | None",
        tool_parser: ToolParser | None,
        replicas: int,
        notify: Callable[[str], None],
    ) -> None:
        self._config, self._notify = config, notify
        self._vocabulary = Vocabulary(tokenizer, media, tool_parser)
        agent = config.rollout.agent
        self._endpoints: dict[str, _Endpoint] = {}  # By key, for as long as their attempt lasts.
        self._pool = pool.Pool(
            Setup(agent.path, [agent.name], agent.timeout, config.reward.max_worker_memory_mb),
            max_processes=max(1, agent.num_workers // replicas),
            max_concurrent=max(1, agent.max_concurrent // replicas),
            retries=config.reward.retries,
        )
        self._runner: web.AppRunner | None = None

    async def start(self) -> None:
        name = self._config.rollout.agent.name
        self._signature = Signature(**(await self._pool.start())[name])
        if set(self._signature.required) - set(_ARGUMENTS) or not self._signature.accepts("api_key"):
            raise UserError(
                f"The agent {name} takes ({', '.join(self._signature.keywords)}). Define it as "
                f"`async def {name}(*, row, base_url, api_key)`, or correct {R}.agent.name."
            )
        routes = [web.route(method, path, self._route(name)) for method, path, name in ROUTES]
        self._runner = await make_runner(routes, self._vocabulary.body_bytes(self._config.sequence_limit))
        site = web.SockSite(self._runner, socket.create_server(("127.0.0.1", 0)), backlog=4096)
        await site.start()
        self._url = f"{site.name}/v1"

    async def close(self) -> None:
        await self._pool.close()
        if self._runner:
            await self._runner.cleanup()

    def _route(self, method: str) -> Any:
        async def handle(request: web.Request) -> web.StreamResponse:
            key, task = (
                request.headers.get("Authorization", "").removeprefix("Bearer "),
                asyncio.current_task(),
            )
            if not (task and (endpoint := self._endpoints.get(key))):
                raise Refusal(
                    401, "This key's episode has ended, or it is not the api_key that the agent was given."
                )
            endpoint.attempt.handlers.add(task)
            try:
                return await getattr(endpoint, method)(request)
            finally:
                endpoint.attempt.handlers.discard(task)

        return handle

    async def play(self, prompt: Prompt, record: Callable[[], Recording]) -> Episode:
        """An attempt that is repeated, as after a lost connection, starts with a new key and no turns."""
        key, attempts = "", list[_Attempt]()

        def end_attempt() -> None:
            if endpoint := self._endpoints.pop(key, None):
                for handler in endpoint.attempt.handlers:
                    handler.cancel()

        def new_attempt() -> pool.Request:
            nonlocal key
            end_attempt()
            key = secrets.token_hex(16)
            attempts.append(_Attempt(record(), self._config.rollout.multi_turn.max_assistant_turns))
            self._endpoints[key] = _Endpoint(attempts[-1], self._vocabulary, self._notify)
            given = zip(_ARGUMENTS, (prompt.row, self._url, key), strict=True)
            return pool.Request(
                self._config.rollout.agent.name, (), {n: v for n, v in given if self._signature.accepts(n)}
            )

        try:
            reply = await self._pool.call_anew(
                new_attempt, self._signature.is_async, lambda: attempts[-1].recording.has_waited()
            )
        finally:
            end_attempt()
        recording, end = attempts[-1].recording, attempts[-1].end
        if reply.event == "returned":
            grade = _grade(reply.value)
        elif reply.event == "raised" and end != "answer" and self._config.reward.custom_reward_function.path:
            grade = UNGRADED  # It only met a limit.
        elif reply.event == "timed out":
            detail = f"the agent {reply.detail} without a reply from the model"
            grade, end = Grade.failed("response", detail), "error"
        else:
            grade, end = Grade(math.nan, failure=failure_of(reply)), "error"
        last = recording.last
        cut = end == "budget" or (last and last.finish_reason == "length")
        return recording.episode(recording.last_text, "length" if cut else "stop", {"end_reason": end}, grade)


def _grade(result: Any) -> Grade:
    if result is None:
        return UNGRADED
    if score := read_score(result):
        return Grade(*score)
    return Grade.failed(
        "response",
        f'The agent returned {result!r:.80}, but must return a number, a dict with "score" or None.',
    )
