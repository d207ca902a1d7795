"""The records that enter, cross and leave the engine."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout.media.insets import Inset, Piece
from sharding.errors import UserError

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
FinishReason = Literal["stop", "length", "abort"]
Ranking = list[tuple[int, float]]  # The likeliest tokens with their log-probs, best first.


class EngineUnavailable(RuntimeError):
    """The engine is in no state to do what was asked. The message says which call comes first."""


def _require(owner: object, name: str, holds: bool, expected: str) -> None:
    if not holds:
        raise UserError(f"{name} is {getattr(owner, name)!r}, but must be {expected}.")


def _require_counts(owner: object, *names: str) -> None:
    for name in names:
        _require(owner, name, _is_whole(getattr(owner, name), 1), "a whole number from 1")


def _is_whole(value: Any, least: float = -math.inf) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def _is_finite(value: Any, least: float) -> bool:
    return isinstance(value, Real) and least <= float(value) < math.inf


def _is_share(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) <= 1


@dataclass(frozen=True)
class EngineConfig:
    """What is left at None is chosen to suit the model and the hardware."""

    max_model_len: int | None = None
    max_num_seqs: int = 1024
    max_num_batched_tokens: int = 2048
    gpu_memory_utilization: float | None = None  # Weights and KV pool, as a share of the device.
    num_blocks: int | None = None
    block_size: int = 16
    reserved_bytes: int = 0  # Free now, but promised to others before the next wake.
    lazy_release: bool = False  # On a CPU, sleep leaves pages in place until the system wants them.
    drafting: bool = True  # Guess tokens ahead once few sequences are left. The samples stay the same.
    graphs: bool = True  # On a GPU, replay small forwards as CUDA graphs.
    overlap: bool | None = None  # Schedule the next forward while this one runs.
    compile: bool | None = None  # Run layers through torch.compile.
    share_prefixes: bool = True  # Read the keys that a group shares once, in each decode step.

    def __post_init__(self) -> None:
        given = [name for name in ("max_model_len", "num_blocks") if getattr(self, name) is not None]
        _require_counts(self, "max_num_seqs", "max_num_batched_tokens", "block_size", *given)
        share = self.gpu_memory_utilization
        _require(self, "gpu_memory_utilization", share is None or _is_share(share), "in (0, 1]")
        _require(self, "reserved_bytes", _is_finite(self.reserved_bytes, 0), "0 or more")
        for name in ("lazy_release", "drafting", "graphs", "overlap", "compile", "share_prefixes"):
            _require(self, name, getattr(self, name) in (True, False, None), "True or False")


@dataclass(frozen=True)
class SamplingParams:
    """How to sample. No field is ever filled from the checkpoint's generation config."""

    n: int = 1
    max_tokens: int = 128
    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = -1  # -1 and 0 are off.
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    top_log_probs: int = 0  # Also report so many of the likeliest tokens at each position.
    routes: bool = False  # Also report the experts that each token went to, if the model has any.

    def __post_init__(self) -> None:
        for name in ("stop", "stop_token_ids"):
            value = getattr(self, name)
            _require(self, name, value is None or isinstance(value, Iterable), "a list")
            items = () if value is None else (value,) if isinstance(value, str) else tuple(value)
            object.__setattr__(self, name, items)
        _require_counts(self, "n", "max_tokens")
        _require(self, "temperature", _is_finite(self.temperature, 0), "0 (greedy) or more")
        _require(self, "top_p", _is_share(self.top_p), "in (0, 1]")
        _require(self, "top_k", _is_whole(self.top_k, -1), "a whole number from 1, or -1 for no limit")
        _require(self, "seed", self.seed is None or _is_whole(self.seed), "a whole number or None")
        _require(self, "stop", all(isinstance(s, str) and s for s in self.stop), "non-empty strings")
        _require(self, "stop_token_ids", all(_is_whole(i, 0) for i in self.stop_token_ids), "token ids")
        _require(self, "ignore_eos", self.ignore_eos in (True, False), "True or False")
        _require(self, "top_log_probs", _is_whole(self.top_log_probs, 0), "a whole number from 0")


@dataclass(frozen=True)
class Request:
    """A prompt to complete `params.n` times. Under one seed, each `stream` has its own noise."""

    prompt_ids: Sequence[int]
    params: SamplingParams
    stream: tuple[int, ...] = ()
    insets: Sequence[Inset] = ()  # Its images or clips.


@dataclass(frozen=True)
class Completion:
    """One sample. Each per-token list describes the token at the same index."""

    token_ids: list[int]  # All that were sampled, the one that stopped it included.
    log_probs: list[float]  # log_softmax(logits / temperature), before top-k and top-p.
    entropies: list[float]  # Of that same distribution.
    text: str  # What it adds to the prompt, without special tokens, and cut before a stop string.
    finish_reason: FinishReason
    weight_version: int
    top_log_probs: Sequence[Ranking] = ()  # Empty unless asked for.
    # [tokens, layers, experts a token uses], for the prompt and all sampled tokens but the last.
    routes: np.ndarray | None = field(default=None, compare=False)


class Tokens(NamedTuple):
    """A stretch of a sample that is still running."""

    token_ids: list[int]
    log_probs: list[float]
    top_log_probs: Sequence[Ranking]


class Picks(NamedTuple):
    """The R tokens that a step samples. A group's first tokens all come from one row."""

    rows: Ints  # Which of the step's tokens gives the logits.
    streams: Ints
    positions: Ints  # How many tokens the sample has already.
    temperature: Floats
    top_k: Ints
    top_p: Floats
    ranked: int = 0  # The most `top_log_probs` that any of them asks for.


@dataclass(frozen=True)
class StepPlan:
    """One forward over T tokens of S sequences, in plain arrays that any rank can run."""

    token_ids: Ints  # [T]
    positions: Ints  # [T]
    slots: Ints  # [T] Where each token's key and value are written.
    query_starts: Ints  # [S + 1] Sequence s owns tokens query_starts[s]:query_starts[s + 1].
    block_tables: Ints  # [S, blocks], padded with the scratch block.
    block_copies: Ints  # [C, 2] (source, target), to be made before the forward.
    feeds: Ints  # [F, 2] (row, pick). That row's token is not known yet: the plan before samples it.
    picks: Picks
    rotary: Ints | None = None  # [3, T] Positions for the rotary tables, if a sequence has media.
    pieces: Sequence[Piece] = ()


class Drawn(NamedTuple):
    """The outcome of each pick, [R] on the device. It may not have been computed yet."""

    token_ids: Tensor  # int64
    log_probs: Tensor  # fp32, as is the next.
    entropies: Tensor


class Sampled(NamedTuple):
    """The same on the host, and the likeliest tokens if any pick asks for them."""

    token_ids: list[int]
    log_probs: list[float]
    entropies: list[float]
    top_ids: Sequence[list[int]] = ()
    top_log_probs: Sequence[list[float]] = ()
    routes: np.ndarray | None = None  # For each of the plan's tokens.
