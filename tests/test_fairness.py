"""A request with very many samples does not block the small requests behind it."""

from unittest.mock import patch

import pytest
import test_scheduler
from hypothesis import given, settings
from test_scheduler import LONGEST, MIX_STRATEGIES, Harness, expected_reply

from rollout import fairness


def run_step(harness, depth):
    while len(harness.plans) < depth and harness.schedule():
        pass
    harness.commit()
    harness.assert_blocks_add_up()


def count_steps_until_finished(harness, job, depth):
    step_count = 0
    while job not in harness.finished:
        run_step(harness, depth)
        step_count += 1
    return step_count


def assert_replies_are_exact(harness):
    for job in harness.jobs:
        for sequence in job.sequences:
            prompt = sequence.tokens[: job.prompt_len]
            max_tokens = job.max_len - job.prompt_len
            expected = expected_reply(prompt, sequence.stream, max_tokens, job.stop_ids)
            assert sequence.tokens[job.prompt_len :] == expected


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("block_count", [1000, 70], ids=["batch is full", "KV cache is full"])
@pytest.mark.parametrize("arrival_step", [0, 5])
def test_a_short_request_overtakes_a_request_that_fills_the_engine(overlap, block_count, arrival_step):
    harness = Harness(block_count, overlap, block_size=2, max_num_seqs=64)
    depth = 1 + overlap
    large_job = harness.submit([1], n=64, max_tokens=LONGEST - 1, ignore_eos=True)
    harness.submit([2], n=64, max_tokens=LONGEST - 1, ignore_eos=True)
    for _ in range(arrival_step):
        run_step(harness, depth)
    small_job = harness.submit([3, 4, 5], max_tokens=4, ignore_eos=True)

    assert count_steps_until_finished(harness, small_job, depth) <= 7
    assert large_job.unfinished == 64
    harness.drain(depth)
    assert_replies_are_exact(harness)
    assert harness.scheduler.pool.free == block_count


@pytest.mark.parametrize("sample_counts", [(1, 64), (32, 32), (16, 16, 16, 16, 16)])
def test_a_short_request_overtakes_large_requests_that_wait_or_share_the_batch(sample_counts):
    harness = Harness(1000, block_size=2, max_num_seqs=64)
    for token, sample_count in enumerate(sample_counts):
        harness.submit([token], n=sample_count, max_tokens=LONGEST - 1, ignore_eos=True)
    run_step(harness, depth=1)
    small_job = harness.submit([3, 4, 5], max_tokens=4, ignore_eos=True)

    assert count_steps_until_finished(harness, small_job, depth=1) == 4
    harness.drain()
    assert_replies_are_exact(harness)


def test_a_stream_of_small_requests_does_not_starve_large_ones():
    harness = Harness(1000, block_size=2, max_num_seqs=64)
    large_jobs = [harness.submit([token], n=64, max_tokens=10, ignore_eos=True) for token in (1, 2)]
    for _ in range(80):
        for _ in range(20):
            harness.submit([3], max_tokens=4, ignore_eos=True)
        run_step(harness, depth=1)
    assert [job.unfinished for job in large_jobs] == [0, 0]


def test_requests_of_equal_size_finish_in_order():
    harness = Harness(1000, block_size=2, max_num_seqs=64)
    jobs = [harness.submit([token], n=64, ignore_eos=True) for token in range(3)]
    harness.drain()
    assert harness.finished == jobs
    assert harness.scheduler.stats.preemptions == 0


@settings(max_examples=200)
@given(**MIX_STRATEGIES)
def test_any_mix_of_submits_and_aborts_ends_right_with_priorities(**arguments):
    check_mix = test_scheduler.test_any_mix_of_submits_aborts_and_plans_in_flight_ends_right
    with patch.multiple(fairness, _SIZE_RATIO=2):
        check_mix.hypothesis.inner_test(**arguments)
