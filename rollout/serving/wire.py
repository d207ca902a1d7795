"""The engine's own records as JSON, between a trainer and its server."""

import base64
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from rollout.media.insets import Inset
from rollout.media.parts import require_kind
from rollout.types import Completion, Request, SamplingParams
from sharding.errors import UserError


class _Item(BaseModel):
    kind: str
    start: int
    data: str  # The file, in base64.
    tokens: int


class Generate(BaseModel):
    prompt_ids: list[int]
    params: SamplingParams
    stream: tuple[int, ...] = ()
    media: list[_Item] = []

    def request(self, reader: Any) -> Request:
        for item in self.media:
            require_kind(item.kind, reader and reader.kind)
        media = reader.verify([{"data": item.data} for item in self.media]) if self.media else []
        insets = [
            Inset(m, item.start, reader.layout(m.size)) for m, item in zip(media, self.media, strict=True)
        ]
        if any(
            len(inset.layout.token_ids) != item.tokens for inset, item in zip(insets, self.media, strict=True)
        ):
            raise UserError(
                "The server cuts media into other tokens. Give it the same --mm-processor-kwargs."
            )
        return Request(self.prompt_ids, self.params, self.stream, insets)


def dump_request(request: Request) -> dict[str, Any]:
    media = [
        {"kind": item.kind, "start": start, "data": _text(item.data), "tokens": len(layout.token_ids)}
        for item, start, layout in request.insets
    ]
    ids, stream = list(request.prompt_ids), list(map(int, request.stream))
    return {"prompt_ids": ids, "params": asdict(request.params), "stream": stream, "media": media}


def dump_completion(completion: Completion) -> dict[str, Any]:
    routes = completion.routes
    packed = None if routes is None else (routes.dtype.name, routes.shape, _text(routes.tobytes()))
    return vars(completion) | {"routes": packed}


def load_completion(fields: dict[str, Any]) -> Completion:
    if not fields.get("routes"):
        return Completion(**fields)
    dtype, shape, text = fields["routes"]
    return replace(Completion(**fields), routes=np.frombuffer(base64.b64decode(text), dtype).reshape(shape))


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
