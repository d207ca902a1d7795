"""The engine: requests in, completions out, and a sleep that gives its memory back."""

import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import fields, replace
from enum import Enum
from typing import Any, Self

import torch
from torch import Tensor

from rollout.layout import check_degrees
from rollout.media.insets import Inset
from rollout.media.parts import require_kind
from rollout.model import ModelSource
from rollout.relay import Relay
from rollout.routes import RouteLog
from rollout.runner import Runner
from rollout.scheduler import Scheduler, SchedulerStats
from rollout.sequence import Job
from rollout.text.detokenizer import TokenDecoder
from rollout.types import Completion, EngineConfig, EngineUnavailable, Request, SamplingParams, Tokens
from sharding.errors import UserError, nearest
from sharding.hardware import pick_device, pick_dtype, synchronize, uses_triton
from sharding.pipeline import Replica
from sharding.sync import Weights
from sharding.tuning import get_tuning

Ticket = Future[list[Completion]]


class State(Enum):
    AWAKE = "awake"
    DRAINING = "draining"  # Admission is closed, and memory is still mapped.
    ASLEEP = "asleep"
    WAKING = "waking"  # The weights are mapped and the KV pool is not.


class Engine:
    """`submit` and `abort` may be called from any thread. All else belongs to one thread.

    Each rank of a replica builds an engine, and loads, sleeps and wakes it itself. Only the leader
    takes requests. The others `follow` it meanwhile, until it calls `dismiss`.
    """

    def __init__(
        self,
        source: ModelSource,
        config: EngineConfig | None = None,
        *,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        replica: Replica | None = None,
    ) -> None:
        """An engine that is awake but has no weights until `load_weights`."""
        self.config = config = config or EngineConfig()
        self.replica = replica = replica or Replica()
        check_degrees(source, replica.tensor.size, replica.pipeline.size)
        self.device = pick_device(device)
        self.dtype = pick_dtype(dtype, self.device)
        self.tokenizer = source.tokenizer
        self.max_model_len = config.max_model_len or source.context_length
        if self.max_model_len > source.context_length:
            raise UserError(
                f"max_model_len is {self.max_model_len:,}, but the model's context holds "
                f"{source.context_length:,} tokens. Lower it."
            )
        self.state = State.AWAKE
        self.weight_version = -1  # Of the last load that completed.
        self.runner = Runner(source, config, self.dtype, self.device, replica)
        # A pipeline has several plans in flight as it is, and a CPU cannot do two things at once.
        overlap = self.device.type == "cuda" if config.overlap is None else config.overlap
        overlap = overlap and replica.pipeline.size == 1
        has_fast_attention = self.device.type == "cpu" or uses_triton(self.device)
        drafting = config.drafting and replica.pipeline.size == 1 and has_fast_attention
        free_rows = get_tuning(self.device, self.dtype).rows_at_no_cost if drafting else 0
        self.scheduler = Scheduler(config, self.runner.num_blocks, replica.pipeline.size, overlap, free_rows)

        self.media = self.scheduler.media = source.media
        if self.runner.routes is not None:
            self.scheduler.routes = RouteLog(self.runner.num_blocks, config.block_size, self.runner.routes)

        self._relay = Relay(self.runner, replica, overlap)
        self._eos_ids = source.eos_ids
        self._decoder = TokenDecoder(source.tokenizer)
        self._kind = source.media.kind if source.media else None
        self._vocab_size = source.shape.vocab
        self.has_weights = False
        self._parked: Tensor | None = None
        self._lock = threading.Lock()  # Guards admission and the four collections below.
        self._arrived: list[Job] = []
        self._aborted: list[Job] = []
        self._tickets: dict[Job, Ticket] = {}
        self._jobs: dict[Ticket, Job] = {}

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        *,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device = "auto",
        trust_remote_code: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **sizes: Any,
    ) -> Self:
        """Load a folder or hub model. `sizes` are the fields of `EngineConfig`."""
        known = [field.name for field in fields(EngineConfig)]
        for name in sizes:
            if name not in known:
                advice = nearest(name, known) or f"one of {', '.join(known)}"
                raise UserError(f"{name} is not a setting of the engine. Use {advice}.")
        config = EngineConfig(**sizes)
        source = ModelSource.open(
            path, trust_remote_code=trust_remote_code, processor_options=mm_processor_kwargs
        )
        engine = cls(source, config, dtype=dtype, device=device)
        engine.load_weights(source.mapped_weights().items())
        return engine

    @property
    def stats(self) -> SchedulerStats:
        return self.scheduler.stats

    @property
    def is_ready(self) -> bool:
        """Whether it takes requests."""
        return self.state is State.AWAKE and self.has_weights

    @property
    def cache_tokens(self) -> int:
        return self.runner.num_blocks * self.config.block_size

    @property
    def open_requests(self) -> int:
        return len(self._tickets)

    @property
    def open_sequences(self) -> int:
        """Samples that are queued or running."""
        with self._lock:
            return sum(job.unfinished for job in self._tickets)

    # Generating

    def generate(
        self, prompts: Sequence[str | Sequence[int] | Mapping[str, Any]], params: SamplingParams | None = None
    ) -> list[list[Completion]]:
        """`params.n` completions for each prompt. Text is encoded as it is, with no chat template.

        A prompt with media is {"prompt": text or ids, "multi_modal_data": {"image": [...]}}, or "audio".
        """
        if isinstance(prompts, str):
            raise UserError("generate takes a list of prompts. Pass [text] for a single one.")
        tickets = []
        try:
            for index, prompt in enumerate(prompts):
                ids, insets = self._encode(prompt)
                tickets.append(self.submit(Request(ids, params or SamplingParams(), (index,), insets)))
            for ticket in tickets:
                while not ticket.done():
                    self.step()
        except BaseException:
            for ticket in tickets:
                self.abort(ticket)
            self._exchange()
            raise
        return [ticket.result() for ticket in tickets]

    def _encode(self, prompt: Any) -> tuple[Any, Sequence[Inset]]:
        if not isinstance(prompt, Mapping):
            return self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt, ()
        ids, items = self._encode(prompt.get("prompt_token_ids") or prompt.get("prompt") or [])[0], []
        for kind, values in (prompt.get("multi_modal_data") or {}).items():
            require_kind(kind, self._kind)
            items = values if isinstance(values, list) else [values]
        if not self.media:
            return ids, ()
        ids = self.media.expand(ids, self.media.open(items))
        return ids, ids.insets

    def submit(self, request: Request) -> Ticket:
        """Queue a request. Its ticket is resolved by a later `step`, `abort` or `sleep`."""
        if not self.replica.is_leader:
            raise EngineUnavailable("Only a replica's first rank takes requests. Call follow() on this one.")
        job = Job(self._checked(request), self._eos_ids, self.max_model_len, self._decoder)
        ticket: Ticket = Future()
        ticket.set_running_or_notify_cancel()  # Only `abort` cancels, so that blocks are returned.
        with self._lock:
            if self.state is not State.AWAKE:
                raise EngineUnavailable(f"The engine is {self.state.value}. Call wake() first.")
            if not self.has_weights:
                raise EngineUnavailable("The engine holds no complete weights. Call load_weights() first.")
            self._arrived.append(job)
            self._tickets[job], self._jobs[ticket] = ticket, job
        return ticket

    def abort(self, ticket: Ticket) -> None:
        """End a request at the next step. It keeps the tokens that it has by then."""
        with self._lock:
            if ticket in self._jobs:
                self._aborted.append(self._jobs[ticket])

    def peek(self, ticket: Ticket, known: Sequence[int]) -> list[Tokens]:
        """For each sample of an open request, what it has after the tokens that the caller knows."""
        return [
            sequence.since(count) for sequence, count in zip(self._jobs[ticket].sequences, known, strict=True)
        ]

    def step(self) -> bool:
        """Run one forward. False if there was nothing to run."""
        return self._step(in_flight=self._relay.depth)

    def follow(self, after_forward: Callable[[], None] = lambda: None) -> None:
        """Run the leader's plans until it dismisses this rank."""
        if not self.is_ready:
            raise EngineUnavailable("The engine cannot run plans. Call wake() and load_weights() first.")
        self._relay.follow(after_forward)

    def dismiss(self) -> None:
        """Finish the plans in flight, then let the other ranks return from `follow`. Requests stay open."""
        while self._step(in_flight=0):
            pass
        self._relay.dismiss()

    def _step(self, in_flight: int) -> bool:
        """Start plans until so many are in flight, and finish the oldest."""
        relay = self._relay
        try:
            self._exchange()
            while len(relay.plans) < in_flight and (plan := self.scheduler.schedule()):
                relay.start(plan)
            if not relay.plans:
                return False
            plan, sampled = relay.plans[0], relay.finish()
            if self.scheduler.routes and sampled.routes is not None:
                self.scheduler.routes.write(plan, sampled.routes, next(iter(relay.plans), None))
            self.scheduler.commit(sampled)
            self._exchange()
        except BaseException:
            # The plan's blocks are already published, and may be half written.
            self._abort_all()
            raise
        return True

    def _checked(self, request: Request) -> Request:
        try:
            ids = [operator.index(token) for token in request.prompt_ids]
        except TypeError:
            raise UserError("A prompt must be text or a flat list of token ids.") from None
        if not 0 < len(ids) < self.max_model_len:
            raise UserError(
                f"A prompt has {len(ids):,} tokens, but must have 1 to {self.max_model_len - 1:,} "
                f"to leave room for a reply within max_model_len ({self.max_model_len:,})."
            )
        if min(ids) < 0 or max(ids) >= self._vocab_size:
            raise UserError(
                f"A prompt has token ids outside the model's 0 to {self._vocab_size - 1}. "
                "Encode it with the model's own tokenizer."
            )
        longest = min(len(ids) + request.params.max_tokens, self.max_model_len)
        if longest > self.cache_tokens:
            raise UserError(
                f"The KV cache holds {self.cache_tokens:,} tokens, but this request can reach {longest:,}. "
                "Lower max_tokens, or raise gpu_memory_utilization or num_blocks."
            )
        end = 0
        for inset in request.insets:  # No kernel checks where features go.
            require_kind(inset.media.kind, self._kind)
            own = self.media and self.media.layout(inset.media.size).token_ids
            if inset.start < end or not ids[inset.start : inset.stop] == inset.layout.token_ids == own:
                raise UserError("A prompt's tokens do not match its media. Process them as this model does.")
            end = inset.stop
        return replace(request, prompt_ids=ids)

    def _exchange(self) -> None:
        """Pass what other threads asked for to the scheduler, and resolve what has finished."""
        with self._lock:
            arrived, self._arrived = self._arrived, []
            aborted, self._aborted = self._aborted, []
        for job in arrived:
            self.scheduler.add(job)
        for job in aborted:
            self.scheduler.abort(job)
        for job in self.scheduler.take_finished():
            self._resolve(job)

    def _resolve(self, job: Job) -> None:
        completions = [sequence.completion(self.weight_version) for sequence in job.sequences]
        with self._lock:
            ticket = self._tickets.pop(job)
            del self._jobs[ticket]
        job.sequences.clear()  # They point back at the job, which would wait for the collector.
        if job.error:
            ticket.set_exception(job.error)
        else:
            ticket.set_result(completions)

    def _abort_all(self) -> None:
        """Goes by the tickets alone, since an interrupt may have left the scheduler in any state."""
        with self._lock:
            jobs = list(self._tickets)
            self._arrived, self._aborted = [], []
        self.scheduler.reset(self.runner.num_blocks)
        for job in jobs:
            for sequence in job.sequences:
                sequence.finish_reason = sequence.finish_reason or "abort"
            self._resolve(job)
        self._relay.discard()

    # Weights and memory

    def load_weights(self, weights: Weights, version: int | None = None) -> None:
        """Replace every weight. If this raises, nothing is generated until a load completes."""
        self._exchange()  # Requests that were aborted since the last step are not in the way.
        with self._lock:
            if self.state is State.ASLEEP:
                raise EngineUnavailable("The engine is asleep. Call wake() before load_weights().")
            if self._tickets:
                raise EngineUnavailable("Requests are running. Let them finish or abort them first.")
            self.has_weights = False
        self._relay.discard()
        self.scheduler.reset(self.runner.num_blocks)
        self.runner.weights.load(weights)
        self.weight_version = self.weight_version + 1 if version is None else version
        self.has_weights = True

    def sleep(self, level: int = 1) -> None:
        """Abort what is running and release all memory. Level 1 first copies the weights to the host."""
        if level not in (1, 2):
            raise UserError(
                f"Sleep level {level!r} does not exist. Use 1 to keep the weights, 2 to drop them."
            )
        weights = self.runner.weights
        if self.state is not State.ASLEEP:
            with self._lock:
                self.state = State.DRAINING
            self._abort_all()
            synchronize(self.device)
            self.runner.cache_region.release()
            weights.unpack()
            if level == 1 and self.has_weights:
                self._parked = weights.region.data.to("cpu", copy=True)
            weights.region.release()
            self.state = State.ASLEEP
        if level == 2:
            self._parked, self.has_weights = None, False

    def wake_weights(self) -> None:
        """The first half of `wake`. Weights can then be loaded while the KV pool takes no room."""
        if self.state is State.ASLEEP:
            weights = self.runner.weights
            weights.region.map()
            if self._parked is not None:
                weights.region.data.copy_(self._parked)
                weights.pack()
                self._parked = None
            self.state = State.WAKING

    def wake(self) -> None:
        """Map the memory again. If there is no room this raises, and can be tried again."""
        self.wake_weights()
        if self.state is State.WAKING:
            self.runner.map_cache()
            self.scheduler.reset(self.runner.num_blocks)
        self.state = State.AWAKE
