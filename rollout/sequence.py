"""The state of one sample while it is generated, and the rules that end it."""

import hashlib
import secrets
from dataclasses import dataclass, field
from typing import Any

from rollout.blocks import block_key
from rollout.media.insets import marked
from rollout.text.detokenizer import MAX_CONTEXT_TOKENS, IncrementalDetokenizer, TokenDecoder
from rollout.types import Completion, FinishReason, Ranking, Request, Tokens


class Job:
    """A request and its n sequences. The first carries the others through the prefill."""

    def __init__(
        self, request: Request, eos_ids: frozenset[int], max_len: int, decoder: TokenDecoder
    ) -> None:
        self.params = params = request.params
        self.decoder = decoder
        self.insets = request.insets
        self.is_read = False  # Other threads have started on its media.
        self.error: Exception | None = None  # Its media could not be read.
        self.prompt_len = len(request.prompt_ids)
        self.max_len = min(max_len, self.prompt_len + params.max_tokens)
        self.stop_ids = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else eos_ids)

        seed = secrets.randbits(64) if params.seed is None else params.seed
        self.sequences = [
            Sequence(self, _stream_id(seed, *request.stream, sample), list(request.prompt_ids))
            for sample in range(params.n)
        ]
        self.sequences[0].followers = self.sequences[1:]
        self.unfinished = params.n
        self.group: Any = None  # The drafter's record of all the samples of this prompt.


def _stream_id(*parts: int) -> int:
    digest = hashlib.blake2b(repr([int(part) for part in parts]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@dataclass(eq=False)
class Sequence:
    job: Job
    stream: int
    tokens: list[int]  # The prompt, then what was sampled.
    seat: int | None = None  # While it runs.
    followers: list["Sequence"] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    rankings: list[Ranking] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # Of its leading blocks.
    routes: Any = None
    detokenizer: IncrementalDetokenizer | None = None  # Only stop strings need text before the end.

    def block_keys(self, count: int, block_size: int) -> list[bytes]:
        """Cache keys, for at least the first `count` full blocks."""
        keys = self.keys
        for index in range(len(keys), count):
            tokens = self.tokens[index * block_size : (index + 1) * block_size]
            tokens = marked(tokens, self.job.insets, index * block_size)
            keys.append(block_key(keys[-1] if keys else b"", tokens))
        return keys

    def append(self, token: int, log_prob: float, entropy: float) -> FinishReason | None:
        """Record a sampled token, and say why it is the last one if it is."""
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        self.entropies.append(entropy)
        if (self.job.params.stop and self._matches_stop_string(token)) or token in self.job.stop_ids:
            return "stop"
        return "length" if len(self.tokens) >= self.job.max_len else None

    def rank(self, token_ids: list[int], log_probs: list[float]) -> None:
        """Record the likeliest tokens at the next position, as many as its request asks for."""
        if wanted := self.job.params.top_log_probs:
            self.rankings.append(list(zip(token_ids, log_probs, strict=True))[:wanted])

    def since(self, known: int) -> Tokens:
        return Tokens(
            self.tokens[self.job.prompt_len + known :], self.log_probs[known:], self.rankings[known:]
        )

    def _matches_stop_string(self, token: int) -> bool:
        job = self.job
        if self.detokenizer is None:
            self.detokenizer = IncrementalDetokenizer(job.decoder, self._get_prompt_tail(), job.params.stop)
        self.detokenizer.append(token)
        return self.detokenizer.stop_offset is not None

    def _get_prompt_tail(self) -> list[int]:
        prompt_length = self.job.prompt_len
        return self.tokens[max(0, prompt_length - MAX_CONTEXT_TOKENS) : prompt_length]

    def completion(self, weight_version: int) -> Completion:
        assert self.finish_reason is not None
        token_ids = self.tokens[self.job.prompt_len :]
        if self.detokenizer:
            self.detokenizer.flush()
            text = self.detokenizer.get_plain_text()
        else:
            prompt_tail = self._get_prompt_tail()
            text = self.job.decoder.decode_continuation(prompt_tail, token_ids, skip_special_tokens=True)
        return Completion(
            token_ids,
            self.log_probs,
            self.entropies,
            text,
            self.finish_reason,
            weight_version,
            self.rankings or (),
            self.routes,
        )
