"""Rollout on a separate server. It stands for both the engine and its manager, on all ranks."""

import asyncio
import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp
from safetensors.torch import save_file

from rollout import Completion, EngineConfig, Replica, Request
from rollout.episodes import EpisodeThread
from rollout.media.files import BadMedia
from rollout.scheduler import SchedulerStats
from rollout.serving.wire import dump_request, load_completion
from sharding.errors import UserError, brief
from sharding.sync import copy_to_first
from sharding.world import World
from trainer.config.keys import R
from trainer.config.schema import Config
from trainer.learner.network import Learner

_CHECK_SECONDS = 15.0  # A request may take any time, as long as the server answers for its health so often.


class _Stale(Exception):
    """The server has other weights, as after a restart."""


class RemoteEngine:
    """The first rank is the only client. It keeps the weights in a file, to send again when they are lost."""

    def __init__(self, config: Config, actor: Learner, world: World, thread: EpisodeThread) -> None:
        self.replica, self.config = Replica(world), EngineConfig(max_num_seqs=config.rollout.max_num_seqs)
        self.stats, self.seconds, self.open_sequences = SchedulerStats(), 0.0, 0
        self._actor, self._world, self._thread = actor, world, thread
        self._url, self._patience = (
            str(config.rollout.server_url).rstrip("/").removesuffix("/v1"),
            config.rollout.server_timeout,
        )
        self._longest, self._folder = config.sequence_limit, tempfile.TemporaryDirectory(prefix="hotbunk-")
        self._file, self._version = Path(self._folder.name, "weights"), 0
        self._pushes, self._pushing, self._waiting = 0, asyncio.Lock(), False
        self._answered_at, self._name = 0.0, secrets.token_hex(8)
        self._session = thread.run(self._connect())

    @property
    def _label(self) -> str:
        return f"version={self._version}&sender={self._name}"

    async def _connect(self) -> aiohttp.ClientSession:
        headers = {"Authorization": f"Bearer {os.environ.get('VLLM_API_KEY', '')}"}
        timeout = aiohttp.ClientTimeout(sock_connect=_CHECK_SECONDS)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=timeout
        )

    def close(self) -> None:
        self._thread.run(self._session.close())
        self._folder.cleanup()

    @contextmanager
    def rollout(self) -> Iterator[None]:
        """This only writes the weights. The first request sends them, where a signal can end the wait."""
        start, world = time.perf_counter(), self._world
        if self._version != self._actor.version + 1:  # A server's own weights are version 0.
            weights = copy_to_first(world, self._actor.weights(), self._actor.placement.dtype)
            world.on_first(lambda: self._write(weights))
            self._version, self._pushes = self._actor.version + 1, 0
            del weights
        self.seconds += time.perf_counter() - start
        yield

    def _write(self, weights: dict[str, Any]) -> None:
        try:
            save_file(weights, self._file)
        except Exception as error:
            raise UserError(
                f"Cannot write {self._file}: {brief(error)}. Set TMPDIR to a larger disk."
            ) from None

    def submit(self, request: Request) -> Future[list[Completion]]:
        """On the episodes' thread."""
        self.open_sequences += request.params.n
        ticket = asyncio.run_coroutine_threadsafe(self._generate(request), asyncio.get_running_loop())
        ticket.add_done_callback(
            lambda _: setattr(self, "open_sequences", self.open_sequences - request.params.n)
        )
        return ticket

    def abort(self, ticket: Future[list[Completion]]) -> None:
        ticket.cancel()

    def step(self) -> bool:
        return False

    def follow(self, after_forward: Callable[[], None]) -> None:
        self.dismiss()

    def dismiss(self) -> None:
        self._world.gather(None)

    async def _generate(self, request: Request) -> list[Completion]:
        params = replace(
            request.params, max_tokens=min(request.params.max_tokens, self._longest - len(request.prompt_ids))
        )
        body = dump_request(replace(request, params=params))
        stale, failing_since = 0, None
        while True:
            try:
                async with self._pushing:
                    if self._pushes == stale:
                        await self._push()
                    pushes = self._pushes
                replies = await self._call("POST", f"/generate?{self._label}", json=body)
                break
            except _Stale:
                stale, problem = pushes, "it keeps losing the weights, as when another trainer uses it too"
            except (TimeoutError, aiohttp.ClientError, ConnectionError) as error:
                problem = brief(error)
                if not self._waiting:
                    self._waiting = True
                    print(f"Waiting for the server at {self._url}: {problem}.", flush=True)
                await asyncio.sleep(0.5)
            failing_since = max(failing_since or time.monotonic(), self._answered_at)
            if time.monotonic() - failing_since > self._patience:
                raise UserError(
                    f"For {self._patience:g} s the server at {self._url} has not served: {problem}. "
                    f"Start it, and give the command again to resume, or raise {R}.server_timeout."
                )
        self._waiting, self._answered_at = False, time.monotonic()
        completions = [load_completion(reply | {"weight_version": self._version - 1}) for reply in replies]
        self.stats.sampled_tokens += sum(len(completion.token_ids) for completion in completions)
        return completions

    async def _push(self) -> None:
        start = time.perf_counter()
        [model, *_] = (await self._call("GET", "/v1/models"))["data"]
        if model.get("max_model_len", 0) < self._longest:
            raise UserError(
                f"The server at {self._url} takes {model.get('max_model_len', 0):,} tokens, but a "
                f"sequence can reach {self._longest:,}. Raise its --max-model-len or its memory."
            )
        with self._file.open("rb") as file:
            await self._call("PUT", f"/weights?{self._label}", data=file)
        self._pushes, self.seconds = self._pushes + 1, self.seconds + time.perf_counter() - start

    async def _call(self, method: str, path: str, **content: Any) -> Any:
        task = asyncio.ensure_future(self._request(method, path, **content))
        try:
            while not (await asyncio.wait([task], timeout=_CHECK_SECONDS))[0]:
                await asyncio.wait_for(self._request("GET", "/health"), 4 * _CHECK_SECONDS)
            return task.result()
        finally:
            task.cancel()

    async def _request(self, method: str, path: str, **content: Any) -> Any:
        async with self._session.request(method, self._url + path, allow_redirects=False, **content) as reply:
            if reply.status == 200 and reply.content_type == "application/json":
                return await reply.json()
            text = await reply.text(errors="replace")
        if reply.status == 400 and '"invalid_media"' in text:
            raise BadMedia(json.loads(text)["error"]["message"])
        if reply.status == 409:
            raise _Stale
        if reply.status in (429, 502, 503, 504):
            raise ConnectionError(text[:500])
        raise UserError(
            f"The server at {self._url} answers {method} {path} with {reply.status}: {text[:500]}\n"
            "It must be `python -m rollout.serve` with this model and --enable-weight-updates, "
            "and VLLM_API_KEY must hold its key."
        )
