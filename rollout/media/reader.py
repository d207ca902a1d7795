"""A model's way from media to tokens and features. One reader serves a process's engine and its trainer."""

import os
import threading
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Any

import torch
from cachetools import LRUCache, cached
from torch import Tensor
from transformers import AutoProcessor

from rollout.media.files import BadMedia, Media, estimate_decode_bytes, open_media
from rollout.media.insets import Inset, PromptIds
from rollout.media.memory_budget import DECODE_BUDGET
from rollout.media.senses import Inputs, Sense
from sharding.hardware import upload

INPUT_BYTES = 1 << 30  # Of processed media on the host, and as many of a frozen encoder's features.
FEATURE_BYTES = 256 << 20  # Of the engine's encoded media, on the device.
_PROCESSOR_BYTES_PER_PATCH = 16_000  # The float32 copies that a processor makes of a 16 x 16 patch.
_TOKEN_BYTES = 300_000  # The activations of one block of a large encoder, for the four patches of a token.


class Reader:
    def __init__(self, sense: Sense, tokenizer: Any, limit: int) -> None:
        """A prompt may have `limit` items."""
        self.sense, self.kind, self.limit = sense, sense.kind, limit
        self.token: str = tokenizer.convert_ids_to_tokens(sense.placeholder)
        self.framed = sense.frame.format(self.token)
        self.tags = self.framed, self.token, f"<{self.kind}>"  # What the data may write for an item.
        self.frozen = False  # No encoder's weights will change, so features are kept on the host for all.
        self._kept: LRUCache[Any, Tensor] = LRUCache(INPUT_BYTES, _size_of)
        keeping = cached(self._kept, key=lambda _, media, __: media.key)
        self._encode_once = keeping(lambda *given: self._encode(*given).cpu())
        self.layout = lru_cache(1024)(sense.layout)
        self.inputs: LRUCache[Any, Inputs] = LRUCache(INPUT_BYTES, _bytes_of)
        # With a condition, whoever asks for an item that is being prepared waits for it.
        self.prepare = cached(self.inputs, key=_key, condition=threading.Condition())(self._prepare_item)
        self._threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "media")

    @cached_property
    def processor(self) -> Any:
        """The whole processor, for the user's code. None if that needs torchvision and lacks it."""
        try:
            return AutoProcessor.from_pretrained(self.sense.path, **self.sense.options)
        except ImportError:
            warnings.warn(
                "Your classes get processor=None. If they need it, install torchvision.", stacklevel=1
            )
            return None

    def open(self, values: Sequence[Any], *, header_only: bool = False) -> list[Media]:
        self.check_count(len(values))
        media = [
            v if isinstance(v, Media) else open_media(self.kind, v, header_only=header_only) for v in values
        ]
        for item in media:
            self.layout(item.size)
        return media

    def verify(self, values: Sequence[Any]) -> list[Media]:
        """Open and prepare, so that no fault is left to find."""
        media = self.open(values)
        list(self._threads.map(self.require, media))  # Only the cache may keep the results.
        return media

    def prefetch(self, media: Iterable[Media]) -> None:
        """Start preparing on other threads. A fault is raised to whoever asks for the result."""
        for item in dict.fromkeys(media):
            self._threads.submit(self.require, item)

    def require(self, media: Media) -> None:
        if media.key not in self._kept:
            self.prepare(media)

    def expand(
        self, token_ids: Sequence[int], media: Sequence[Media], start: Sequence[int] = ()
    ) -> PromptIds:
        """`start`, and then `token_ids` with each item's tokens for its placeholder, if not there yet."""
        token_ids, placeholder = list(token_ids), self.sense.placeholder
        ids, insets, done = list(start), list(getattr(start, "insets", ())), 0
        self.check_count(len(insets) + len(media))
        for item in media:
            layout = self.layout(item.size)
            try:
                at = token_ids.index(placeholder, done)
            except ValueError:
                break
            first, size = at - int(layout.slots[0]), len(layout.token_ids)
            if first < done or token_ids[first : first + size] != layout.token_ids:
                first, size = at, 1
            ids += token_ids[done:first]
            insets.append(Inset(item, len(ids), layout))
            ids, done = ids + layout.token_ids, first + size
        else:
            if placeholder not in token_ids[done:]:
                return PromptIds(ids + token_ids[done:], insets)
        raise BadMedia(
            f"the prompt's {self.token} tokens do not match its {len(media)} {self.kind} item(s). "
            "Give one for each, and use a chat template that writes them."
        )

    def encode(self, body: Any, media: Media, device: Any) -> Tensor:
        return (
            upload(self._encode_once(body, media, device), device)
            if self.frozen
            else self._encode(body, media, device)
        )

    def _prepare_item(self, media: Media) -> Inputs:
        processor_bytes = _PROCESSOR_BYTES_PER_PATCH * self.layout(media.size).patches
        with DECODE_BUDGET.reserve(estimate_decode_bytes(media) + processor_bytes):
            return self.sense.prepare(media)

    def _encode(self, body: Any, media: Media, device: Any) -> Tensor:
        with torch.inference_mode(False):  # What the engine prepares may serve the trainer too.
            inputs = self.prepare(media)
        features = self.sense.encode(body, inputs, device)
        assert len(features) == len(self.layout(media.size).slots), (features.shape, media)
        return features

    def cached_encoder(self, body: Any, device: Any) -> Any:
        """For an engine, which must call its `cache_clear` when the weights change."""
        # A larger item is kept alone, or each chunk of its prompt would encode it again.
        features: LRUCache[Any, Tensor] = LRUCache(FEATURE_BYTES, lambda x: min(x.nbytes, FEATURE_BYTES))
        return cached(features, key=_key)(lambda media: self.encode(body, media, device))

    def working_bytes(self, tokens: int) -> int:
        """Roughly what an engine needs beside its pool, if a prompt can have so many tokens."""
        return FEATURE_BYTES + _TOKEN_BYTES * min(tokens, 16_384)

    def check_count(self, count: int) -> None:
        if count > self.limit:
            raise BadMedia(
                f"the prompt has {count} {self.kind} items, over the limit of {self.limit}. Remove some, or "
                "raise actor_rollout_ref.rollout.limit_images (--limit-mm-per-prompt on a server)."
            )


def _key(media: Media) -> bytes:
    """Not the item itself, whose file would then stay in memory uncounted."""
    return media.key


def _size_of(features: Tensor) -> int:
    return features.nbytes


def _bytes_of(inputs: Inputs) -> int:
    return sum(tensor.nbytes for tensor in inputs.values())
