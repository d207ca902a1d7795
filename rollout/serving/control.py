"""The routes beside OpenAI's: health, metrics, sleep and new weights."""

import asyncio
import hmac
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

import torch
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from safetensors import SafetensorError, safe_open

from rollout.checklist import Checklist, require_tied
from rollout.model import ModelSource
from rollout.scheduler import SchedulerStats
from rollout.serving.api import Refusal, read_json_body
from rollout.serving.pool import Pool
from rollout.serving.request_body import iterate_body
from rollout.serving.wire import Generate, dump_completion
from rollout.serving.worker import Order
from sharding.errors import UserError, brief
from sharding.hardware import DTYPES

_OPEN_PATHS = ("/health", "/metrics")
_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_HEADER_BYTES = 16 << 20


def key_check(key: str) -> Any:
    expected = f"Bearer {key}".encode(errors="surrogateescape")

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        if request.path not in _OPEN_PATHS and not hmac.compare_digest(given, expected):
            raise Refusal(
                401, "The API key is wrong. Send it as `Authorization: Bearer KEY`.", "invalid_api_key"
            )
        return await handler(request)

    return check


class Metrics:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._registry = pool, CollectorRegistry()
        labels = ("route", "status")
        self._seconds = Histogram(
            "hotbunk_request_seconds", "Until a reply ends", labels, buckets=_SECONDS, registry=self._registry
        )
        self._registry.register(self)

    @web.middleware
    async def observe(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        start, status = time.perf_counter(), 499  # As nginx calls it when the client leaves first.
        try:
            response = await handler(request)
            status = response.status
            return response
        finally:
            route = getattr(request.match_info.route.resource, "canonical", "other")
            self._seconds.labels(route, status).observe(time.perf_counter() - start)

    async def show(self, _: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    def collect(self) -> Iterator[Any]:
        reports, version = self._pool.reports.values(), self._pool.reports[0].version
        for field in fields(SchedulerStats):
            total = sum(getattr(report.stats, field.name) for report in reports)
            yield CounterMetricFamily(f"hotbunk_{field.name}", "Over all replicas", total)
        for name, meaning, value in (
            ("open_sequences", "Running or queued", self._pool.open_sequences),
            ("used_blocks", "Of the KV cache, held by sequences", sum(r.used_blocks for r in reports)),
            ("sleeping", "1 while asleep", any(report.sleeping for report in reports)),
            ("weight_version", "Of the weights held, or -1", -1 if version is None else version),
        ):
            yield GaugeMetricFamily(f"hotbunk_{name}", meaning, value)


@dataclass
class _Load:
    sender: str | None = None  # Known once it is done. Two trainers may use the same version numbers.


class Control:
    def __init__(self, pool: Pool, source: ModelSource, sleeps: bool, loads: bool) -> None:
        self._pool, self._sleeps, self._loads, self._media = pool, sleeps, loads, source.media
        self._parameters = dict(source.skeleton(torch.float32).named_parameters(remove_duplicate=False))
        self._last_load, self._loading = _Load(), asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._state),
            web.get("/is_sleeping", self._state),
            web.post("/sleep", self._sleep),
            web.post("/wake_up", self._wake),
            web.put("/weights", self._load),
            web.post("/generate", self._generate),
        ]

    async def _state(self, _: web.Request) -> web.Response:
        report = self._pool.reports[0]
        return web.json_response({"is_sleeping": report.sleeping, "weight_version": report.version})

    async def _sleep(self, request: web.Request) -> web.Response:
        _require(self._sleeps, "--enable-sleep-mode")
        level = request.query.get("level", "1")
        if level != "1" and (level != "2" or not self._loads):
            raise UserError("level must be 1, or with --enable-weight-updates 2, which drops the weights.")
        await self._pool.order(Order("sleep", int(level)))
        return await self._state(request)

    async def _wake(self, request: web.Request) -> web.Response:
        _require(self._sleeps, "--enable-sleep-mode")
        await self._pool.order(Order("wake"))
        return await self._state(request)

    async def _load(self, request: web.Request) -> web.Response:
        """No weight is touched until all of them have arrived and been checked."""
        _require(self._loads, "--enable-weight-updates")
        version = request.query.get("version", "")
        if not (version.isdecimal() and len(version) < 19):
            raise UserError("Give the weights a number, as in /weights?version=7.")
        most = sum(parameter.nbytes for parameter in self._parameters.values()) + _HEADER_BYTES
        with tempfile.NamedTemporaryFile(prefix="hotbunk-weights-") as file:
            async for chunk in iterate_body(request):
                if max(file.tell() + len(chunk), request.content_length or 0) > most:
                    raise Refusal(413, f"This model's weights take at most {most:,} bytes.")
                try:
                    file.write(chunk)
                    file.flush()
                except OSError as error:
                    raise Refusal(507, f"The weights cannot be stored: {brief(error)}. Set TMPDIR.") from None
            try:
                entries = await asyncio.to_thread(self._check, file.name)
            except SafetensorError as error:
                raise UserError(
                    f"The body is not a safetensors file that can be read: {brief(error)}."
                ) from None
            async with self._loading:
                self._last_load = _Load()
                await self._pool.order(Order("load", int(version), file.name, entries))
                self._last_load.sender = request.query.get("sender")
        return await self._state(request)

    async def _generate(self, request: web.Request) -> web.Response:
        """For the trainer: the engine's own records both ways, and only from the weights that it names."""
        _require(self._loads, "--enable-weight-updates")
        body, version = (
            Generate.model_validate_json(await read_json_body(request, self._pool.max_len)),
            request.query.get("version"),
        )
        asked = await asyncio.to_thread(body.request, self._media) if body.media else body.request(None)
        stale = Refusal(
            409, f"The server does not have version {version} of the weights. PUT /weights first."
        )
        load, sender = self._last_load, request.query.get("sender")
        if str(self._pool.reports[0].version) != version or sender not in (None, load.sender):
            raise stale
        async with self._pool.run([asked]) as updates:
            if sender and load is not self._last_load:  # Once it is in, a load waits for it.
                raise stale
            samples: Any = [sample async for _, samples in updates for sample in samples]
        if str(samples[0].weight_version) != version:
            raise stale
        return web.json_response(list(map(dump_completion, samples)))

    def _check(self, path: str) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """One name for each parameter, with its shape."""
        file: Any = safe_open(path, "pt")
        checklist, entries = Checklist(self._parameters), []
        for name in file.keys():  # noqa: SIM118
            weight = file.get_tensor(name)
            _, first = checklist.tick(name, weight)
            if weight.dtype not in DTYPES.values():
                raise UserError(f"{name} is in {weight.dtype}. Send one of {', '.join(DTYPES)}.")
            if not all(map(math.isfinite, weight.aminmax())):
                raise UserError(f"{name} holds numbers that are not finite.")
            if first == name:
                entries.append((name, tuple(weight.shape)))
            else:
                require_tied(name, first, weight, file.get_tensor(first))
        checklist.require_all()
        return tuple(entries)


def _require(enabled: bool, flag: str) -> None:
    if not enabled:
        raise Refusal(403, f"This route is off. Start the server with {flag} and --api-key.")
