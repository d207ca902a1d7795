"""OpenAI's routes and error shapes."""

import asyncio
import json
import secrets
import time
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from rollout.chat import ChatFormat
from rollout.media.files import BadMedia, Media
from rollout.media.insets import PromptIds
from rollout.media.parts import Messages, take_media
from rollout.serving.places import Places
from rollout.serving.pool import Overloaded, Updates
from rollout.serving.protocol import Body, ChatBody, TextBody
from rollout.serving.replies import ChatChoice, Choice, Json, TextChoice, spelling
from rollout.serving.request_body import exceeds_text_limit, read_body
from rollout.text.response_parser import ResponseOptions, ResponseStream
from rollout.text.tool_parser import ToolParser
from rollout.types import EngineUnavailable, Request
from sharding.errors import UserError

if TYPE_CHECKING:
    from rollout.media.reader import Reader

_CHARACTERS_PER_TOKEN = 32  # A prompt with more is refused before it is tokenised.
_BODY_BYTES = 4 << 20  # Beside what the longest prompt takes.
_MEDIA_BYTES = 256 << 20
_COUNTING_CHARACTERS = 1 << 16  # A longer prompt is counted in chunks first.
_BOUNDARY_TOKENS = 64  # A chunk boundary adds fewer tokens than this.
_KINDS = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
ROUTES = (  # With the method of `Api` that answers.
    ("GET", "/v1/models", "_models"),
    ("GET", "/v1/models/{name:.+}", "_models"),
    ("POST", "/v1/chat/completions", "_chat"),
    ("POST", "/v1/completions", "_text"),
)


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = _KINDS.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ValidationError):
            first = max(error.errors()[:2], key=lambda found: len(found["loc"]))  # Of a union, the nearer.
            param, message = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
            return cls(400, f"{param}: {message}." if param else f"{message}.", param=param or None)
        if isinstance(error, web.HTTPException):
            return cls(error.status, error.text or error.reason)
        if isinstance(error, BadMedia):
            return cls(400, str(error), "invalid_media")
        for kind, status in (
            (UserError, 400),
            (web.RequestPayloadError, 400),
            (Overloaded, 429),
            (EngineUnavailable, 503),
        ):
            if isinstance(error, kind):
                return cls(status, str(error))
        traceback.print_exception(error)
        return cls(500, "The server failed on this request. Its log has the cause.")


@web.middleware
async def refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as error:
        refusal = Refusal.of(error)
        headers = {"Retry-After": "1"} if refusal.status in (429, 503) else None
        response = web.json_response(refusal.body, status=refusal.status, headers=headers)
        if isinstance(error, web.RequestPayloadError):
            response.force_close()
        # The frames hold the body, in a reference cycle that would last until a full garbage collection.
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        return response


async def make_runner(
    routes: list[web.RouteDef], body_bytes: int, middlewares: Sequence[Any] = (refusals,)
) -> web.AppRunner:
    app = web.Application(middlewares=middlewares, client_max_size=body_bytes)
    app.add_routes(routes)
    # Cancelling the handler of a client that has left is what frees its request.
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, shutdown_timeout=2, auto_decompress=False
    )
    await runner.setup()
    return runner


def _get_text_byte_limit(max_len: int) -> int:
    return _BODY_BYTES + _CHARACTERS_PER_TOKEN * max_len


def _create_size_error(max_len: int) -> Refusal:
    limit = _get_text_byte_limit(max_len)
    return Refusal(413, f"Apart from its media, the body exceeds the maximum size of {limit:,} bytes.")


async def read_json_body(request: web.Request, max_len: int) -> bytes:
    """Return the body, unless something other than media uses the allowance for media."""
    body = await read_body(request)
    if exceeds_text_limit(body, _get_text_byte_limit(max_len)):
        raise _create_size_error(max_len)
    return body


class Backend(Protocol):
    """A `Pool`, or what stands for one."""

    max_len: int

    def run(
        self, requests: Sequence[Request], streams: bool = False
    ) -> AbstractAsyncContextManager[Updates]: ...


class Vocabulary:
    """What the routes need to know of a model. It is slow to make, so many an `Api` may share one."""

    def __init__(self, tokenizer: Any, media: "Reader | None", tool_parser: ToolParser | None = None) -> None:
        self.tokenizer = tokenizer
        self.format = ChatFormat(tokenizer, media, tool_parser=tool_parser)
        self.spell, self.size = cache(partial(spelling, tokenizer)), max(tokenizer.get_vocab().values()) + 1

    def body_bytes(self, max_len: int) -> int:
        return _get_text_byte_limit(max_len) + _MEDIA_BYTES * bool(self.format.media)


class Api:
    def __init__(
        self,
        pool: Backend,
        vocabulary: Vocabulary,
        names: list[str],
        places: Places | None = None,
        check_capacity: Callable[[int], None] | None = None,
    ) -> None:
        """`check_capacity` can reject a number of samples before their prompts are tokenized."""
        self._check_capacity = check_capacity
        self._pool, self._vocabulary, self._names, self._places = pool, vocabulary, names, places or Places()
        self._tokenizer, self._format, self._created = (
            vocabulary.tokenizer,
            vocabulary.format,
            int(time.time()),
        )

    def routes(self) -> list[web.RouteDef]:
        return [web.route(method, path, getattr(self, name)) for method, path, name in ROUTES]

    async def _models(self, request: web.Request) -> web.Response:
        facts = {
            "object": "model",
            "created": self._created,
            "owned_by": "hotbunk",
            "max_model_len": self._pool.max_len,
        }
        if name := request.match_info.get("name"):
            return web.json_response({"id": self._known(name)} | facts)
        return web.json_response({"object": "list", "data": [{"id": name} | facts for name in self._names]})

    def _known(self, name: str) -> str:
        if name and name not in self._names:
            message = f"There is no model named {name[:200]!r}. Use {self._names[0]!r}."
            raise Refusal(404, message, "model_not_found", "model")
        return name or self._names[0]

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        max_len = self._pool.max_len
        content = await read_json_body(request, max_len)
        body = ChatBody.model_validate_json(content)
        if len(content) - body.count_media_bytes() > _get_text_byte_limit(max_len):
            raise _create_size_error(max_len)
        return await self._respond(request, body, self._chat_prompt, ChatChoice, max_len)

    async def _text(self, request: web.Request) -> web.StreamResponse:
        max_len = self._pool.max_len
        content = await read_body(request)
        if len(content) > _get_text_byte_limit(max_len):
            raise _create_size_error(max_len)
        body = TextBody.model_validate_json(content)
        return await self._respond(request, body, self._text_prompts, TextChoice, 16)

    def _chat_prompt(self, body: ChatBody) -> tuple[list[PromptIds], ResponseOptions]:
        if not self._tokenizer.chat_template:
            raise UserError("This model has no chat template. Use /v1/completions.")
        messages, tools, variables = body.chat(self._format)
        messages, media = self._take_media(messages)
        text = self._format.render(messages, tools, **variables)
        options = self._build_chat_options(body, text)
        ids = self._tokenize(text + options.forced_prefix, body.add_special_tokens)
        return [self._checked(self._format.place(ids, media))], options

    def _build_chat_options(self, body: ChatBody, prompt_text: str) -> ResponseOptions:
        options = body.build_response_options()
        if not body.forces_call:
            return options
        forced_prefix = self._format.response_parser.build_forced_prefix(prompt_text, body.forced_name)
        return replace(options, forced_prefix=forced_prefix)

    def _take_media(self, messages: Messages) -> tuple[Messages, list[Media]]:
        reader, (messages, parts) = self._format.media, take_media(messages, self._format.kind)
        if not reader:
            return messages, []
        reader.check_count(len(parts))
        items = [part[part["type"]] for part in parts]
        media = reader.open(
            [self._places.fetch(i["url"]) if "url" in i else {"data": i["data"]} for i in items]
        )
        if (tokens := sum(len(reader.layout(item.size).token_ids) for item in media)) >= self._pool.max_len:
            raise self._too_long(f"{tokens:,} tokens of media")
        return messages, reader.verify(media)

    def _text_prompts(self, body: TextBody) -> tuple[list[PromptIds], ResponseOptions]:
        add_special = body.add_special_tokens
        prompts = (self._tokenize(p, add_special) if isinstance(p, str) else p for p in body.prompt)
        return [self._checked(PromptIds(ids)) for ids in prompts], body.build_response_options()

    def _tokenize(self, text: str, add_special: bool) -> list[int]:
        self._check_text_length(text)
        return self._tokenizer(text, add_special_tokens=add_special, verbose=False)["input_ids"]

    def _check_text_length(self, text: str) -> None:
        """Reject a text that is far too long. Tokenizing it whole takes about 200 bytes per character."""
        max_len = self._pool.max_len
        if len(text) > _CHARACTERS_PER_TOKEN * (max_len - 1):
            raise self._too_long(f"{len(text):,} characters")
        if len(text) <= max(max_len, _COUNTING_CHARACTERS):
            return
        token_count = 0
        for start in range(0, len(text), _COUNTING_CHARACTERS):
            chunk = text[start : start + _COUNTING_CHARACTERS]
            chunk_ids = self._tokenizer(chunk, add_special_tokens=False, verbose=False)["input_ids"]
            token_count += len(chunk_ids) - _BOUNDARY_TOKENS
            if token_count >= max_len:
                raise self._too_long(f"more than {token_count:,} tokens")

    def _checked(self, ids: PromptIds) -> PromptIds:
        if len(ids) >= self._pool.max_len:
            raise self._too_long(f"{len(ids):,} tokens")
        if not ids or min(ids) < 0 or max(ids) >= self._vocabulary.size:
            raise UserError(
                f"A prompt must have at least one token, and only ids from 0 to {self._vocabulary.size - 1}."
            )
        return ids

    def _too_long(self, size: str) -> Refusal:
        message = f"The prompt has {size}, but the maximum context length is {self._pool.max_len:,} tokens."
        return Refusal(400, f"{message} Shorten it.", "context_length_exceeded")

    async def _respond(
        self,
        request: web.Request,
        body: Body,
        encode: Callable[[Any], tuple[list[PromptIds], ResponseOptions]],
        kind: Any,
        max_tokens: int,
    ) -> web.StreamResponse:
        head = {"id": f"{kind.prefix}-{secrets.token_hex(16)}", "object": kind.kinds[body.stream]}
        head |= {"created": int(time.time()), "model": self._known(body.model)}
        if self._check_capacity:
            self._check_capacity(body.samples)
        prompts, options = await asyncio.to_thread(encode, body)
        parser = self._format.response_parser
        stop_token_ids = parser.call_stop_token_ids if options.tools and not body.ignore_eos else []
        requests = [
            Request(
                ids,
                body.params(max_tokens, self._pool.max_len - len(ids), stop_token_ids),
                (index,),
                ids.insets,
            )
            for index, ids in enumerate(prompts)
        ]
        create_stream = (
            parser.create_stream if kind is ChatChoice else partial(ResponseStream, parser.decoder)
        )
        choices = []
        for index in range(len(prompts) * body.n):
            prompt_ids = prompts[index // body.n]
            choices.append(
                kind(body, index, prompt_ids, self._vocabulary.spell, create_stream(prompt_ids, options))
            )
        async with aclosing(self._chunks(body, requests, choices)) as chunks:
            if body.stream:
                return await _stream(request, head, chunks, body.stream_options.include_usage)
            parts = [chunk async for chunk in chunks]
        shown = sorted((choice for part in parts for choice in part["choices"]), key=lambda one: one["index"])
        return web.json_response(head | parts[0] | parts[-1] | {"choices": shown})

    async def _chunks(
        self, body: Body, requests: list[Request], choices: list[Choice]
    ) -> AsyncGenerator[Json, None]:
        """A chunk for each sample that has news, and a last one with the usage."""
        async with self._pool.run(requests, body.stream) as updates:
            async for number, samples in updates:
                for index, sample in enumerate(samples, number * body.n):
                    if chunk := choices[index].advance(sample):
                        yield chunk
                    if body.ranked:  # Such a reply can take seconds to write.
                        await asyncio.sleep(0)
        given = sum(len(request.prompt_ids) for request in requests)
        sampled = sum(choice.sampled for choice in choices)
        usage = {"prompt_tokens": given, "completion_tokens": sampled, "total_tokens": given + sampled}
        yield {"choices": [], "usage": usage}


async def _stream(
    request: web.Request, head: Json, chunks: AsyncIterator[Json], usage: bool
) -> web.StreamResponse:
    """The status waits for the first token, so that a request which cannot start is refused as usual."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(data: str) -> None:
        await response.prepare(request)
        await response.write(f"data: {data}\n\n".encode())

    with suppress(ConnectionError):
        try:
            async for chunk in chunks:
                if chunk["choices"] or usage:
                    await send(json.dumps(head | chunk))
        except Exception as error:
            if isinstance(error, ConnectionError) or not response.prepared:
                raise
            await send(json.dumps(Refusal.of(error).body))
        await send("[DONE]")
    return response
