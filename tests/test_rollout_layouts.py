"""Data, tensor and pipeline parallel rollout on gloo ranks, against one rank and plain `transformers`."""

import signal
from contextlib import closing
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from test_engine import PROMPTS, assert_matches, start, tokens_of
from tiny import load_plain, make_model

from rollout import (
    Engine,
    EngineConfig,
    EngineUnavailable,
    Replica,
    Request,
    SamplingParams,
    check_degrees,
    engine_parameters,
    kv_bytes_per_token,
)
from rollout.episodes import EpisodeThread, complete
from rollout.model import ModelSource
from sharding.errors import UserError
from sharding.pipeline import Outbox
from sharding.signals import Interrupted, StopSignal
from sharding.world import Team, join_world
from trainer.draws import Draws, Verdict
from trainer.records import Group
from trainer.sampling import Sampler, Task

PARAMS = SamplingParams(n=2, max_tokens=7, seed=0, ignore_eos=True)
SIZES = {"block_size": 4, "num_blocks": 12, "max_num_batched_tokens": 12}  # Preempts, and chunks prompts.
# Ranks, family, tensor and pipeline degree.
LAYOUTS = [
    (2, "qwen2", 2, 1),
    (2, "llama", 1, 2),
    (3, "llama", 3, 1),
    (3, "qwen2", 1, 3),
    (4, "qwen2", 4, 1),
    (4, "llama", 1, 4),
    (4, "llama", 2, 2),
    (4, "qwen2", 2, 2),
    (4, "llama", 2, 1),
]
every_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """No degree divides the layers, the MLP or the vocabulary. Qwen's KV heads are too few for four ranks."""
    odd = {"num_hidden_layers": 5, "intermediate_size": 37, "vocab_size": 277}
    biased = {"attention_bias": True, "mlp_bias": True}
    heads = {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 6}
    window = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 3}
    return {
        "llama": make_model(tmp_path_factory.mktemp("llama"), **odd | biased | heads),
        "qwen2": make_model(tmp_path_factory.mktemp("qwen"), "qwen2", **odd | window),
    }


def build(folder, replica, **sizes):
    config = EngineConfig(**SIZES | sizes)
    engine = Engine(ModelSource.open(folder), config, dtype="float32", device="cpu", replica=replica)
    engine.load_weights(load_plain(folder).named_parameters())
    return engine


def lead(engine, work):
    if not engine.replica.is_leader:
        return engine.follow()
    result = work(engine)
    engine.dismiss()
    return result


def generate(engine):
    return engine.generate(PROMPTS, PARAMS)


def begin(engine):
    tickets = [engine.submit(Request(prompt, PARAMS, (index,))) for index, prompt in enumerate(PROMPTS)]
    for _ in range(3):
        engine.step()
    return tickets


def abort_some(engine):
    tickets = begin(engine)
    for ticket in tickets[2:]:
        engine.abort(ticket)
    while engine.step():
        pass
    assert engine.scheduler.pool.free == SIZES["num_blocks"]
    return [ticket.result(0) for ticket in tickets]


def sleep_midway(engine):
    tickets = begin(engine)
    engine.sleep()
    engine.wake()
    return [ticket.result(0) for ticket in tickets]


def fail_midway(engine):
    """The error comes between forwards, so the replica stays in step."""
    tickets = begin(engine)
    engine.scheduler.commit = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        engine.step()
    del engine.scheduler.commit
    return [ticket.result(0) for ticket in tickets]


def plans_in_flight(engine):
    """As each plan finishes: how many sequences are in it, and in each of those behind it."""
    sizes, finish = [], engine._relay.finish

    def record():
        sizes.append([len(plan.block_tables) for plan in engine._relay.plans])
        return finish()

    engine._relay.finish = record
    engine.generate([[5]], replace(PARAMS, n=12, max_tokens=4))
    return sizes


def exercise(folder, replica):
    engine = build(folder, replica)
    results = {
        work.__name__: lead(engine, work) for work in (generate, abort_some, sleep_midway, fail_midway)
    }
    engine.sleep()
    engine.wake()
    return results | {
        "again": lead(engine, lambda engine: engine.generate(PROMPTS[:2], PARAMS)),
        "overlapped": lead(build(folder, replica, overlap=True), generate),
        "preemptions": engine.stats.preemptions,
        "in_flight": lead(engine, plans_in_flight),
        "weight_bytes": engine.runner.weights.nbytes,
        "kv_bytes": len(engine.runner.cache_region.data) // ((SIZES["num_blocks"] + 1) * SIZES["block_size"]),
    }


def exercise_all(folders):
    with join_world("cpu") as world:
        results = {
            layout: exercise(folders[layout[1]], Replica.of(world, *layout[2:]))
            for layout in LAYOUTS
            if layout[0] == world.size
        }
        dist.barrier()
    return results


@pytest.fixture(scope="module")
def results(folders):
    """For each layout, the results by rank."""
    launches = {ranks: on_ranks(ranks, exercise_all, folders) for ranks in (2, 3, 4)}
    return {layout: [rank[layout] for rank in launches[layout[0]]] for layout in LAYOUTS}


@pytest.fixture(scope="module")
def alone(folders):
    return {family: tokens_of(generate(start(folder))) for family, folder in folders.items()}


def leaders(results, layout):
    return results[layout][:: layout[2] * layout[3]]


@every_layout
def test_tokens_and_log_probs_match_with_preemption_and_after_sleep(folders, results, alone, layout):
    for result in leaders(results, layout):
        assert result["preemptions"] > 0
        groups = result["generate"] + result["overlapped"] + result["again"]
        assert tokens_of(groups) == 2 * alone[layout[1]] + alone[layout[1]][:2]
        assert_matches(load_plain(folders[layout[1]]), 2 * PROMPTS + PROMPTS[:2], groups)


@every_layout
@pytest.mark.parametrize(("event", "ended"), [("abort_some", 3), ("sleep_midway", 5), ("fail_midway", 5)])
def test_requests_can_end_with_plans_in_flight(results, alone, layout, event, ended):
    """F5, F13."""
    for result in leaders(results, layout):
        assert sum(group[0].finish_reason == "abort" for group in result[event]) == ended
        for group, expected in zip(result[event], alone[layout[1]], strict=True):
            for completion, whole in zip(group, expected, strict=True):
                kept = len(completion.token_ids) if completion.finish_reason == "abort" else None
                assert completion.token_ids == whole[:kept]


@every_layout
def test_sequences_are_spread_over_one_plan_for_each_stage(results, layout):
    stages = layout[3]
    prefill, *decodes = results[layout][0]["in_flight"]
    assert prefill == [1]
    assert decodes[: 2 * stages] == [[12 // stages] * stages] * (2 * stages)


@every_layout
def test_each_rank_holds_only_its_share_and_the_config_tells_how_much(folders, results, layout):
    _, family, *degrees = layout
    source = ModelSource.open(folders[family])
    weights, cache = (max(result[key] for result in results[layout]) for key in ("weight_bytes", "kv_bytes"))
    assert weights == 4 * engine_parameters(source, *degrees)
    assert cache == kv_bytes_per_token(source, torch.float32, *degrees)
    whole = 4 * load_plain(folders[family]).num_parameters()
    held = sum(result["weight_bytes"] for result in results[layout][: degrees[0] * degrees[1]])
    assert whole <= held < 1.25 * whole  # Tied embeddings, norms and too few KV heads are repeated.
    assert weights < 0.7 * whole
    assert cache < kv_bytes_per_token(source, torch.float32, 1, 1)


@pytest.mark.parametrize(
    ("degrees", "message"), [((4, 1), "one of 1, 2, 3, 6, 12"), ((5, 1), "12 attention"), ((1, 6), "1 to 5")]
)
def test_degrees_that_do_not_fit_are_refused_with_the_valid_ones(folders, degrees, message):
    with pytest.raises(UserError, match=message):
        check_degrees(ModelSource.open(folders["llama"]), *degrees)


def test_a_send_reads_its_own_values_however_late_it_completes(monkeypatch):
    """F4: the fake link reads a buffer only when it is waited for, while the sender refills its own."""
    arrived = []
    monkeypatch.setattr(
        dist, "isend", lambda buffer, *_: SimpleNamespace(wait=lambda: arrived.append(int(buffer)))
    )
    outbox, staging = Outbox(Team(0, (0, 1)), [1], depth=3), torch.zeros(1)
    for number in range(5):
        outbox.post(staging.fill_(number))
    assert arrived == [0, 1]
    outbox.flush()
    assert arrived == [0, 1, 2, 3, 4]


def fail_in_a_forward(folder):
    with join_world("cpu") as world:
        replica = Replica.of(world, 1, 2)
        free = (1 << 20) + (world.rank << 19)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("rollout.runner.memory_bytes", lambda _: (free, free))
            engine = build(folder, replica, num_blocks=None)
        blocks = world.gather(engine.runner.num_blocks)
        if not replica.is_leader:
            with pytest.raises(EngineUnavailable, match=r"follow\(\)"):
                generate(engine)
            with pytest.raises(RuntimeError):  # The leader hangs up.
                engine.follow()
            return blocks
        tickets = begin(engine)
        engine.runner.run = lambda _: 1 / 0
        with pytest.raises(ZeroDivisionError):
            engine.step()
        assert all(ticket.done() for ticket in tickets)
        with pytest.raises(EngineUnavailable, match="Restart"):
            generate(engine)
        engine.sleep(level=2)
        return blocks


def test_ranks_agree_on_the_pool_and_a_failed_forward_does_not_hang_the_leader(folders):
    [first, second], _ = on_ranks(2, fail_in_a_forward, folders["qwen2"])
    assert first == second


# The trainer's side


def draw(engine, sampler, before_attempt=lambda: None):
    """Six groups out of rounds of four, of which every third ties."""
    numbers, attempted = count(), []

    async def attempt(number, prompt):
        attempted.append(number)
        before_attempt()
        completions = await complete(engine, Request([5 + prompt], PARAMS, (number,)))
        return Group(number, prompt, completions)

    draws = Draws(6, lambda: [next(numbers) for _ in range(4)])
    try:
        groups = sampler.run(draws, Task(attempt, lambda g: Verdict.KEPT if g.draw % 3 else Verdict.TIED))
    except (UserError, Interrupted) as error:
        return repr(error)
    batch = tokens_of([groups[number].episodes for number in draws.kept])
    return (draws.kept, draws.verdicts, draws.rounds, next(numbers), batch), attempted


def refuse_on_rank_2(rank, store):
    """The other leader waits, so that it cannot take every prompt first."""
    if rank == 2:
        store.set("refused", "")
        raise UserError("bad row")
    store.wait(["refused"])


def draw_on_replicas(folder):
    with join_world("cpu") as world, closing(EpisodeThread()) as thread:
        results, beats, stop = {}, [], StopSignal()
        watched = SimpleNamespace(
            progress=lambda: beats.append(None),
            **{name: getattr(world, name) for name in ("size", "store", "gather", "is_first")},
        )
        for degrees in ((2, 1), (1, 2)):
            watched.store = dist.PrefixStore(str(degrees), world.store)
            engine = build(folder, Replica.of(world, *degrees), max_num_seqs=4)
            sampler = Sampler(engine, thread, watched, stop)
            stop.number = signal.SIGTERM * (world.rank == 3)
            stopped = draw(engine, sampler)
            stop.number = 0
            failed = draw(engine, sampler, lambda: refuse_on_rank_2(world.rank, watched.store))
            beats.clear()
            results[degrees] = stopped, failed, *draw(engine, sampler), len(beats)
        dist.barrier()
    return results


def test_only_leaders_claim_prompts_and_all_ranks_end_alike(folders):
    ranks = on_ranks(4, draw_on_replicas, folders["qwen2"])
    kept = [1, 2, 4, 5, 7, 8]
    batch = tokens_of(start(folders["qwen2"]).generate([[5 + number] for number in range(9)], PARAMS))
    for degrees in ((2, 1), (1, 2)):
        stopped, failed, states, attempted, beats = zip(*(rank[degrees] for rank in ranks), strict=True)
        assert set(stopped) == {repr(Interrupted(int(signal.SIGTERM)))}
        assert set(failed) == {repr(UserError("bad row"))}
        assert all(state == states[0] for state in states)
        assert (states[0][0], *states[0][2:]) == (kept, 3, 12, [batch[number] for number in kept])
        assert attempted[1] == attempted[3] == []
        assert not set(attempted[0]) & set(attempted[2])
        assert [bool(beat) for beat in beats] == [bool(attempted[leader]) for leader in (0, 0, 2, 2)]
