"""Keeps a request with very many samples from blocking the small requests behind it."""

from collections import deque
from collections.abc import Iterable

from rollout.sequence import Job, Sequence

_LARGE_BATCH_FRACTION = 8  # A large request has at least 1/8 of `max_num_seqs` samples.
_SIZE_RATIO = 16  # A small request has at most 1/16 of the unfinished samples of a large one.


class FairnessPolicy:
    """While a large request runs or waits, small ones bypass the queue and run first.

    Requests of equal size, as in training, stay first come, first served.
    """

    def __init__(self, max_num_seqs: int) -> None:
        self.waiting: deque[Sequence] = deque()  # Of prioritized requests.
        self._min_large_sample_count = max(_SIZE_RATIO, max_num_seqs // _LARGE_BATCH_FRACTION)
        self._max_num_seqs = max_num_seqs
        self._large_jobs: set[Job] = set()
        self._max_sample_count = 0  # So far. It spares requests of equal size a scan of `_large_jobs`.
        self._prioritized_jobs: set[Job] = set()
        self._started_jobs: set[Job] = set()  # Of the prioritized ones.

    def is_prioritized(self, sequence: Sequence) -> bool:
        return sequence.job in self._prioritized_jobs

    def count_prioritized(self, sequences: Iterable[Sequence]) -> int:
        """The number of prioritized samples among `sequences` and their followers."""
        if not self._started_jobs:
            return 0
        return sum(1 + len(sequence.followers) for sequence in filter(self.is_prioritized, sequences))

    def try_prioritize(self, job: Job) -> bool:
        """Record a new `job`, and queue it here if it is small beside an unfinished large one."""
        threshold = _SIZE_RATIO * job.unfinished
        if threshold <= self._max_sample_count and any(
            large.unfinished >= threshold for large in self._large_jobs
        ):
            self._prioritized_jobs.add(job)
            self.waiting.append(job.sequences[0])
            return True
        if job.unfinished >= self._min_large_sample_count:
            self._large_jobs.add(job)
            self._max_sample_count = max(self._max_sample_count, job.unfinished)
        return False

    def peek_admissible(self) -> Sequence | None:
        """The first waiting sequence, unless prioritized requests fill half the batch beside a large one."""
        while self.waiting and self.waiting[0].finish_reason is not None:
            self.waiting.popleft()
        if not self.waiting:
            return None
        job = self.waiting[0].job
        running_samples = sum(other.unfinished for other in self._started_jobs if other is not job)
        limit = self._max_num_seqs // 2 if self._large_jobs else self._max_num_seqs
        if job not in self._started_jobs and running_samples and running_samples + job.unfinished > limit:
            return None
        self._started_jobs.add(job)
        return self.waiting[0]

    def record_finish(self, job: Job) -> None:
        for jobs in (self._large_jobs, self._prioritized_jobs, self._started_jobs):
            jobs.discard(job)
