"""The block pool and the scheduler, against models of them that need no tensors."""

import random
from collections import Counter, deque
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.blocks import SCRATCH_BLOCK, BlockPool, block_key
from rollout.scheduler import Scheduler
from rollout.sequence import Job
from rollout.types import EngineConfig, Request, Sampled, SamplingParams

END = 9
LONGEST = 20


@given(st.integers(1, 6), st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=20, max_size=80))
def test_the_pool_never_lends_a_held_block_or_finds_an_overwritten_one(capacity, actions):
    pool, held, content = BlockPool(capacity), [], {}
    for action, number in actions:
        key = bytes([number])
        if action <= 1 and pool.free:
            block = pool.allocate()
            assert block not in held and 1 <= block <= capacity
            held.append(block)
            content[block] = key if action else None
            if action:
                pool.publish(block, key)
                assert pool.find([key])
        elif action == 2:
            found = pool.find([key])
            assert all(content[block] == key for block in found)
            pool.hold(found)
            held += found
        elif held:
            pool.release([held.pop(number % len(held))])
        assert pool.free == capacity - len(set(held))
        assert all(pool.holders(block) == count for block, count in Counter(held).items())
    pool.release(held)
    assert sorted(pool.allocate() for _ in range(capacity)) == list(range(1, capacity + 1))


def test_eviction_takes_unnamed_blocks_first_then_the_tail_of_the_oldest_prefix():
    pool = BlockPool(5)
    old, new, unnamed = ([pool.allocate() for _ in range(count)] for count in (2, 2, 1))
    for block, key in zip(old + new, [b"a", b"b", b"c", b"d"], strict=True):
        pool.publish(block, key)
    for blocks in (old, new, unnamed):
        pool.release(blocks)
    assert [pool.allocate(), pool.allocate()] == [unnamed[0], old[1]]
    assert pool.find([b"a", b"b", b"c"]) == old[:1]
    assert pool.find([b"c", b"d"]) == new


def test_a_key_covers_all_that_came_before_its_block():
    starts = [block_key(b"", tokens) for tokens in ([1, 2], [2, 1])]
    assert len({block_key(previous, [3, 4]) for previous in [b"", *starts]}) == 3


def next_token(entries, stream, position):
    return hash((*entries, stream, position)) % (END + 1)


def entry(earlier, token):
    """Like a real key and value, it depends on the whole prefix."""
    return hash((*earlier, token))


def expected_reply(prompt, stream, max_tokens, stop_ids=(END,)):
    entries, reply = [], []
    for token in prompt:
        entries.append(entry(entries, token))
    while len(reply) < max_tokens and not set(stop_ids) & set(reply):
        reply.append(next_token(entries, stream, len(reply)))
        entries.append(entry(entries, reply[-1]))
    return reply


class Harness:
    """A scheduler, and a stand-in model that knows only what plans put in its cache."""

    def __init__(self, num_blocks, overlap=False, free_rows=0, **sizes):
        self.config = EngineConfig(**sizes)
        self.scheduler = Scheduler(self.config, num_blocks, overlap=overlap, free_rows=free_rows)
        self.jobs, self.finished, self.plans, self.cache = [], [], deque(), {}
        self.aborted, self.drawn = set(), []

    def submit(self, prompt, n=1, max_tokens=4, ignore_eos=False):
        params = SamplingParams(n=n, max_tokens=max_tokens, seed=len(self.jobs), ignore_eos=ignore_eos)
        self.jobs.append(Job(Request(prompt, params), frozenset([END]), LONGEST, lambda *_: ""))
        self.scheduler.add(self.jobs[-1])
        return self.jobs[-1]

    def abort(self, index):
        if self.jobs:
            self.aborted.add(job := self.jobs[index % len(self.jobs)])
            self.scheduler.abort(job)

    def schedule(self):
        plan = self.scheduler.schedule()
        if plan is not None:
            assert len(plan.token_ids) <= self.config.max_num_batched_tokens
            assert len(plan.block_tables) <= self.config.max_num_seqs
            assert len(set(plan.slots)) == len(plan.slots)
            assert SCRATCH_BLOCK not in plan.slots // self.config.block_size
            self.plans.append(plan)
        return plan

    def commit(self):
        if self.plans:
            self.scheduler.commit(self._run(self.plans.popleft()))
        self.finished += self.scheduler.take_finished()

    def drain(self, depth=1):
        for _ in range(5000):
            while len(self.plans) < depth and self.schedule():
                pass
            idle = not self.plans
            self.commit()
            if idle:
                return
        pytest.fail("The scheduler makes no progress.")

    def assert_blocks_add_up(self):
        pool, seats = self.scheduler.pool, self.scheduler.seats
        running = [s.seat for job in self.jobs for s in job.sequences if s.seat is not None]
        assert sorted(running) == sorted(seats.order)
        held = Counter(block for seat in running for block in seats.blocks(seat))
        assert held == Counter(seats.tables[seats.tables != SCRATCH_BLOCK])
        assert pool.free == pool.capacity - len(held)
        assert all(pool.holders(block) == count for block, count in held.items())

    def _run(self, plan):
        size, cache, seen = self.config.block_size, self.cache, {}
        token_ids = dict(enumerate(plan.token_ids.tolist())) | {r: self.drawn[p] for r, p in plan.feeds}
        cache |= {
            target * size + offset: cache.get(source * size + offset)
            for source, target in plan.block_copies
            for offset in range(size)
        }
        for table, (first, last) in zip(plan.block_tables, pairwise(plan.query_starts), strict=True):
            for row in range(first, last):
                earlier = [cache[table[p // size] * size + p % size] for p in range(plan.positions[row])]
                cache[plan.slots[row]] = entry(earlier, token_ids[row])
                seen[row] = [*earlier, cache[plan.slots[row]]]
        picks = zip(*(column.tolist() for column in plan.picks[:3]), strict=True)
        self.drawn = tokens = [next_token(seen[row], stream, position) for row, stream, position in picks]
        return Sampled(tokens, [0.0] * len(tokens), [0.0] * len(tokens))


# Two token values, so that prompts often share a prefix.
PROMPT = st.lists(st.integers(0, 1), min_size=1, max_size=10)
SUBMIT = st.tuples(st.just("submit"), PROMPT, st.integers(1, 4), st.integers(1, 10))
ABORT = st.tuples(st.just("abort"), st.integers(0, 20))
ACTIONS = st.lists(
    st.one_of(SUBMIT.map(lambda action: [action]), ABORT.map(lambda action: [action]))
    | st.lists(st.sampled_from([("schedule",), ("commit",)]), min_size=2, max_size=12),
    min_size=8,
    max_size=30,
)
MIX_STRATEGIES = {
    "actions": ACTIONS,
    "block_size": st.integers(1, 5),
    "spare": st.integers(0, 6),
    "budget": st.integers(1, 16),
    "seats": st.integers(1, 8),
    "depth": st.integers(1, 3),
    "overlap": st.booleans(),
}


@settings(max_examples=300)
@given(**MIX_STRATEGIES)
def test_any_mix_of_submits_aborts_and_plans_in_flight_ends_right(
    actions, block_size, spare, budget, seats, depth, overlap
):
    """F13: in a pool that barely holds one sample, survivors are exact and all blocks return."""
    capacity = -(-LONGEST // block_size) + spare
    harness = Harness(
        capacity, overlap, block_size=block_size, max_num_batched_tokens=budget, max_num_seqs=seats
    )
    for name, *arguments in (action for burst in actions for action in burst):
        getattr(harness, name)(*arguments)
        harness.assert_blocks_add_up()
    harness.drain(depth)

    assert Counter(harness.finished) == Counter(harness.jobs)
    assert harness.scheduler.pool.free == capacity
    for job in harness.jobs:
        for sequence in job.sequences:
            prompt, reply = sequence.tokens[: job.prompt_len], sequence.tokens[job.prompt_len :]
            expected = expected_reply(prompt, sequence.stream, job.params.max_tokens)
            if sequence.finish_reason == "abort":
                assert job in harness.aborted and reply == expected[: len(reply)]
            else:
                assert reply == expected
                assert sequence.finish_reason == ("stop" if END in reply else "length")


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("block_size", [1, 3, 16])
def test_drafts_change_no_token_and_leave_only_true_blocks_in_the_cache(overlap, block_size, monkeypatch):
    monkeypatch.setitem(globals(), "END", 2)  # With three token values, a third of all guesses stand.
    harness, rng = Harness(400, overlap, free_rows=60, block_size=block_size), random.Random(0)
    prompts = [[0, 1, 0]]
    for _ in range(40):
        for _ in range(rng.randint(1, 2)):
            harness.submit(rng.choice(prompts), rng.randint(1, 3), rng.randint(1, 17), rng.random() < 0.8)
        for _ in range(rng.randint(0, 12)):
            rng.choice([harness.schedule, harness.commit])()
            harness.assert_blocks_add_up()
        if rng.random() < 0.3:
            harness.abort(-1)
        harness.drain(depth=1 + overlap)
        prompts.append(harness.jobs[-1].sequences[0].tokens[:15])  # It will find drafted blocks cached.

    stats = harness.scheduler.stats
    assert 20 < stats.accepted_tokens < stats.drafted_tokens and harness.scheduler.pool.free == 400
    for job in harness.jobs:
        for sequence in job.sequences:
            prompt, reply = sequence.tokens[: job.prompt_len], sequence.tokens[job.prompt_len :]
            limit = job.max_len - job.prompt_len
            expected = expected_reply(prompt, sequence.stream, limit, job.stop_ids)
            assert reply == expected[: len(reply) if job in harness.aborted else None]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_group_too_big_for_the_pool_finishes_by_preemption(depth, overlap):
    """F13."""
    harness = Harness(5, overlap, block_size=4, max_num_batched_tokens=3)
    job = harness.submit([0, 1, 0, 1, 0, 1], n=6, max_tokens=14)
    harness.drain(depth)
    assert harness.scheduler.stats.preemptions > 0
    assert harness.scheduler.pool.free == 5
    for sequence in job.sequences:
        assert sequence.tokens[6:] == expected_reply(sequence.tokens[:6], sequence.stream, 14)


def test_a_group_prefills_once_and_copies_only_its_last_block():
    harness = Harness(10, block_size=4)
    harness.submit([1, 2, 3, 4, 5, 6], n=3, ignore_eos=True)
    prefill = harness.schedule()
    assert prefill.slots.tolist() == [4, 5, 6, 7, 8, 9]
    assert prefill.picks.rows.tolist() == [5, 5, 5]
    assert harness.schedule() is None  # The whole group waits for this plan.
    harness.commit()
    decode = harness.schedule()
    assert decode.block_copies.tolist() == [[2, 3], [2, 4]]
    assert decode.block_tables.tolist() == [[1, 3], [1, 4], [1, 2]]
    assert decode.slots.tolist() == [14, 18, 10]


def test_the_blocks_and_seat_of_an_aborted_sample_serve_another_while_its_plan_is_in_flight():
    harness = Harness(2, block_size=4)
    aborted = harness.submit([1] * 7, max_tokens=1)
    harness.schedule()
    harness.abort(0)
    [sequence] = harness.submit([2] * 7, max_tokens=1).sequences
    assert harness.schedule().token_ids.tolist() == [2] * 7
    harness.drain()
    assert aborted.sequences[0].tokens == [1] * 7
    assert sequence.tokens[7:] == expected_reply([2] * 7, sequence.stream, 1)


def test_with_overlap_a_group_goes_on_before_its_tokens_are_known_but_not_past_its_limit():
    harness = Harness(10, overlap=True, block_size=4)
    harness.submit([1, 2], max_tokens=1)
    harness.submit([3, 4, 5], n=2, max_tokens=2, ignore_eos=True)
    assert harness.schedule().picks.rows.tolist() == [1, 4, 4]
    ahead = harness.schedule()
    assert (ahead.feeds.tolist(), ahead.positions.tolist()) == ([[0, 1], [1, 2]], [3, 3])
    harness.commit()
    assert harness.schedule() is None


def test_a_newcomer_joins_the_running_batch_with_the_budget_that_is_left():
    harness = Harness(20, block_size=4, max_num_batched_tokens=5)
    harness.submit([1, 2], n=2, ignore_eos=True)
    harness.schedule()
    harness.commit()
    harness.submit([3] * 9)
    plan = harness.schedule()
    assert plan.positions.tolist() == [2, 2, 0, 1, 2]
    assert plan.picks.rows.tolist() == [0, 1]


def test_a_sample_in_flight_is_not_preempted():
    harness = Harness(3, block_size=4, max_num_batched_tokens=1)
    job = harness.submit([0, 1, 0, 1], n=2, max_tokens=8, ignore_eos=True)
    older, newer = job.sequences
    while len(older.tokens) < 9:  # The two take turns until the older needs a block that is not there.
        harness.schedule()
        harness.schedule()
        harness.commit()
    assert any(newer.stream in plan.picks.streams for plan in harness.plans)
    assert (harness.schedule(), harness.scheduler.stats.preemptions) == (None, 0)
    harness.drain(depth=2)
    assert (harness.finished, harness.scheduler.stats.preemptions) == ([job], 1)
