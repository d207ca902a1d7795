"""Weight sync, sleep, aborts and the hand-over to training."""

import random
import threading

import pytest
import torch
from test_engine import PARAMS, PROMPTS, assert_matches, disturb, random_prompts, start, tokens_of
from tiny import load_plain

from rollout import EngineUnavailable, Request, SamplingParams
from rollout.model import ModelSource
from sharding.errors import UserError
from sharding.manager import ShardingManager

SHORT = SamplingParams(n=2, max_tokens=3, seed=0, ignore_eos=True)
NAN_BYTE = 0xFF


class Device:
    """A capped allocator. Like torch's, it keeps what the trainer frees until told to let go."""

    def __init__(self):
        self.capacity = float("inf")
        self.held = {}
        self.peak = 0
        self.events = []

    def take(self, name, size):
        if name not in self.held:
            if sum(self.held.values()) + size > self.capacity:
                raise torch.OutOfMemoryError(f"no room for {name} beside {list(self.held)}")
            self.held[name] = size
            self.peak = max(self.peak, sum(self.held.values()))
            self.events.append(f"+{name}")

    def give(self, name):
        if self.held.pop(name, None) is not None:
            self.events.append(f"-{name}")

    def empty_cache(self, _):
        self.give("activations")
        self.give("gathered")


class PoisonedRegion:
    """Holds NaN wherever nothing was written since the last release."""

    def __init__(self, device, name, size, cost):
        self._device, self._name, self._cost = device, name, cost
        self.data = torch.full((size,), NAN_BYTE, dtype=torch.uint8)
        self.map()

    def map(self, size=None):
        self._device.take(self._name, self._cost * len(self.data[:size]) / len(self.data))

    def release(self):
        self.data.fill_(NAN_BYTE)
        self._device.give(self._name)


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """Every engine here lives in poisoned regions. Its weights cost 10 and its KV pool 80."""
    fake = Device()
    for module, name, cost in (("weights", "weights", 10), ("runner", "pool", 80)):
        monkeypatch.setattr(
            f"rollout.{module}.allocate_region",
            lambda size, *_, name=name, cost=cost: PoisonedRegion(fake, name, size, cost),
        )
    monkeypatch.setattr("sharding.manager.release_cached_memory", fake.empty_cache)
    return fake


class Learner:
    def __init__(self, folder, device, version=0):
        self.model, self.version, self._device = load_plain(folder), version, device

    def weights(self, in_pieces):
        self._device.take("gathered", 30)
        yield from self.model.state_dict().items()

    def train(self):
        self._device.take("activations", 95)
        self.version += 1
        disturb(self.model, self.version)


def drain(engine):
    while engine.step():
        pass


# Sync


@pytest.mark.parametrize("name", ["tiny_llama", "tiny_qwen"])
def test_a_sync_writes_every_tensor_of_an_engine_full_of_nan(name, request):
    """F6, F8: what sleep discarded is rebuilt, and nothing is generated until then."""
    folder = request.getfixturevalue(name)
    engine, model = start(folder), disturb(load_plain(folder))
    slots = engine.runner.weights.slots
    engine.sleep(level=2)
    engine.wake()
    assert all(slot.isnan().all() for slot in slots.values())
    with pytest.raises(EngineUnavailable, match="load_weights"):
        engine.generate(PROMPTS)

    engine.load_weights(reversed(model.state_dict().items()))
    torch.testing.assert_close(slots, dict(model.state_dict()), rtol=0, atol=0)
    assert_matches(model, PROMPTS, engine.generate(PROMPTS, PARAMS))


KEY = "model.layers.1.self_attn.k_proj.weight"
BAD_SYNCS = {
    f"no weight named module.{KEY}": lambda w: [("module." * (n == KEY) + n, t) for n, t in w.items()],
    "no weight named extra": lambda w: [*w.items(), ("extra", w[KEY])],
    f"not sent, starting with {KEY}": lambda w: [(n, t) for n, t in w.items() if n != KEY],
    f"{KEY} was sent twice": lambda w: [*w.items(), (KEY, w[KEY])],
    r"has shape \(1, 32\), not the engine's \(16, 32\)": lambda w: (w | {KEY: w[KEY][:1]}).items(),
    "tied in this model": lambda w: (w | {"lm_head.weight": w["lm_head.weight"] + 1}).items(),
    r"\.items\(\)": lambda w: w,
}


@pytest.mark.parametrize("message", BAD_SYNCS)
def test_a_partial_sync_raises_keeps_the_version_and_blocks_generation(tiny_llama, message):
    """F6, F7."""
    engine, model = start(tiny_llama), disturb(load_plain(tiny_llama))
    with pytest.raises(UserError, match=message):
        engine.load_weights(BAD_SYNCS[message](dict(model.state_dict())), version=7)
    assert engine.weight_version == 0
    engine.sleep(level=1)  # Parking must not make half a load pass for a whole one.
    engine.wake()
    with pytest.raises(EngineUnavailable, match="load_weights"):
        engine.generate(PROMPTS)
    engine.load_weights(model.state_dict().items())
    assert_matches(model, PROMPTS, engine.generate(PROMPTS, SHORT))


def test_wake_restores_the_synced_weights_and_not_the_checkpoint(tiny_qwen):
    """F7."""
    engine, model = start(tiny_qwen), disturb(load_plain(tiny_qwen))
    engine.load_weights(model.state_dict().items(), version=41)
    for call in (engine.sleep, engine.sleep, engine.wake_weights, engine.sleep, engine.wake, engine.wake):
        call()
    groups = engine.generate(PROMPTS, SHORT)
    assert {completion.weight_version for group in groups for completion in group} == {41}
    assert_matches(model, PROMPTS, groups)


def test_deepening_a_sleep_drops_the_parked_weights(tiny_llama):
    engine = start(tiny_llama)
    engine.sleep(level=1)
    engine.sleep(level=2)
    with pytest.raises(EngineUnavailable, match=r"wake\(\)"):
        engine.load_weights([])
    engine.wake()
    with pytest.raises(EngineUnavailable, match="load_weights"):
        engine.generate(PROMPTS)


def test_weights_do_not_change_under_a_running_request(tiny_llama):
    """F7: a sample has one version. Aborting, as the message advises, makes way for the sync."""
    engine, weights = start(tiny_llama), load_plain(tiny_llama).state_dict().items()
    ticket = engine.submit(Request([5], PARAMS))
    engine.step()
    with pytest.raises(EngineUnavailable, match="abort them"):
        engine.load_weights(weights)
    engine.step()
    engine.abort(ticket)
    engine.load_weights(weights)
    assert {(len(c.token_ids), c.finish_reason, c.weight_version) for c in ticket.result(0)} == {
        (2, "abort", 0)
    }


def test_tied_weights_survive_sleep_sync_and_export(tiny_llama, tmp_path):
    """F9."""
    engine, model = start(tiny_llama), disturb(load_plain(tiny_llama))
    engine.sleep(level=2)
    engine.wake()
    engine.load_weights(model.named_parameters())  # Names the tied weight once.
    slots = engine.runner.weights.slots
    assert slots["lm_head.weight"].data_ptr() == slots["model.embed_tokens.weight"].data_ptr()
    assert engine.runner.weights.nbytes == sum(parameter.nbytes for parameter in model.parameters())

    ModelSource.open(tiny_llama).export(model.state_dict().items(), tmp_path)
    reloaded = load_plain(tmp_path)
    assert reloaded.lm_head.weight is reloaded.model.embed_tokens.weight
    assert_matches(reloaded, PROMPTS, engine.generate(PROMPTS, SHORT))


# Sleep and abort


def test_sleep_aborts_what_runs_and_nothing_reads_released_memory(tiny_qwen, device, monkeypatch):
    """F5: one client left mid-stream, one is half prefilled and one is still queued."""
    engine, model = start(tiny_qwen, max_num_batched_tokens=12), load_plain(tiny_qwen)
    tickets = [engine.submit(Request(PROMPTS[index], PARAMS)) for index in (2, 4, 3)]
    engine.step()
    engine.step()
    monkeypatch.setattr("rollout.engine.synchronize", lambda _: device.events.append("wait"))
    tickets[0].add_done_callback(lambda _: device.events.append(engine.state.value))
    device.events.clear()
    engine.sleep(level=1)

    assert device.events == ["draining", "wait", "-pool", "-weights"]
    groups = [ticket.result(0) for ticket in tickets]
    assert [[len(c.token_ids) for c in group] for group in groups] == [[2] * 3, [0] * 3, [0] * 3]
    assert {completion.finish_reason for group in groups for completion in group} == {"abort"}
    assert_matches(model, PROMPTS[2:3], groups[:1])
    assert (engine.open_requests, engine.open_sequences, engine.step()) == (0, 0, False)
    for advance in (engine.wake_weights, engine.wake):
        with pytest.raises(EngineUnavailable, match=r"Call wake\(\)"):
            engine.submit(Request([5], PARAMS))
        advance()
    assert_matches(model, PROMPTS, engine.generate(PROMPTS, SHORT))


def test_a_client_that_races_with_sleep_gets_an_answer_or_a_clear_error(tiny_llama):
    """F5."""
    engine, tickets, refusals = start(tiny_llama), [], []
    sending = threading.Event()

    def client():
        try:
            while True:
                tickets.append(engine.submit(Request([5, 6], SHORT)))
                sending.set()
        except EngineUnavailable as error:
            refusals.append(str(error))

    thread = threading.Thread(target=client, daemon=True)
    thread.start()
    sending.wait()
    engine.sleep()
    thread.join()
    assert "Call wake()" in refusals[0]
    assert all(ticket.done() for ticket in tickets)
    assert engine.open_requests == 0


def test_random_aborts_in_a_tiny_pool_spare_the_survivors_and_return_all_blocks(tiny_qwen):
    """F13."""
    rng = random.Random(0)
    prompts = random_prompts(*(rng.randint(1, 20) for _ in range(12)))
    expected = tokens_of(start(tiny_qwen).generate(prompts, PARAMS))
    engine = start(tiny_qwen, num_blocks=12, max_num_batched_tokens=9)
    tickets = [engine.submit(Request(prompt, PARAMS, (index,))) for index, prompt in enumerate(prompts)]
    while engine.step():
        if rng.random() < 0.05:
            engine.abort(rng.choice([ticket for ticket in tickets if not ticket.done()][:2] or tickets))

    outcomes = set()
    for ticket, group in zip(tickets, expected, strict=True):
        for completion, whole in zip(ticket.result(0), group, strict=True):
            outcomes.add(completion.finish_reason)
            kept = len(completion.token_ids) if completion.finish_reason == "abort" else None
            assert completion.token_ids == whole[:kept]
    assert outcomes == {"abort", "length"}
    assert engine.stats.preemptions > 0
    assert (engine.scheduler.pool.free, engine.open_requests) == (12, 0)


def interrupt_once(monkeypatch, owner, name):
    original = getattr(owner, name)

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize(("part", "method"), [("runner", "run"), ("_decoder", "decode")])
def test_an_interrupted_step_ends_every_request_and_caches_nothing(tiny_llama, monkeypatch, part, method):
    """F13, F11: the interrupt comes before the blocks are written, or while results are handed out."""
    engine, model = start(tiny_llama), load_plain(tiny_llama)
    bystander = engine.submit(Request([5], PARAMS))
    interrupt_once(monkeypatch, getattr(engine, part), method)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS, SHORT)
    assert bystander.result(0)[0].finish_reason == "abort"
    assert (engine.scheduler.pool.free, engine.open_requests) == (256, 0)
    assert_matches(model, PROMPTS, engine.generate(PROMPTS, SHORT))


@pytest.mark.parametrize("moment", [1, 2, 3])
def test_a_request_that_arrives_while_a_step_fails_is_not_lost(tiny_llama, monkeypatch, moment):
    """F13: another thread may submit whenever the engine lets go of its lock."""
    engine = start(tiny_llama)
    tickets, releases, lock = [engine.submit(Request([5], SHORT))], [], threading.Lock()

    class Contended:
        def __enter__(self):
            lock.acquire()

        def __exit__(self, *_):
            lock.release()
            releases.append(None)
            if len(releases) == moment:
                tickets.append(engine.submit(Request([6], SHORT)))

    monkeypatch.setattr(engine, "_lock", Contended())
    interrupt_once(monkeypatch, engine.runner, "run")
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    drain(engine)
    assert [ticket.done() for ticket in tickets] == [True, True]


# The hand-over


def test_the_manager_frees_the_trainer_then_syncs_and_maps_the_pool_last(tiny_llama, device):
    """F12: fifty steps, the first included, fit where no two phases could overlap."""
    engine, learner = start(tiny_llama), Learner(tiny_llama, device)
    manager = ShardingManager(engine, learner)
    device.capacity, peaks = 100, []
    for _ in range(50):
        device.events.clear()
        device.peak = 0
        with manager.rollout():
            assert device.held == {"weights": 10, "pool": 80}
        learner.train()
        peaks.append(device.peak)
    assert peaks == [95] * 50
    rollout = ["-activations", "+weights", "+gathered", "-gathered", "+pool", "-pool", "-weights"]
    assert device.events == [*rollout, "+activations"]


def test_every_rollout_serves_the_learners_current_weights(tiny_qwen, device):
    """F7: the first rollout of a resumed run too."""
    engine, learner = start(tiny_qwen), Learner(tiny_qwen, device, version=20)
    disturb(learner.model)
    manager = ShardingManager(engine, learner)
    for version in (20, 21):
        with manager.rollout():
            groups = engine.generate(PROMPTS, SHORT)
        assert groups[0][0].weight_version == version
        assert_matches(learner.model, PROMPTS, groups)
        learner.train()


@pytest.mark.parametrize(("capacity", "unmet"), [(5, "weights"), (50, "pool")])
def test_a_failed_wake_raises_and_can_be_retried(tiny_llama, device, capacity, unmet):
    """F12."""
    engine = start(tiny_llama)
    engine.sleep(level=1)
    device.capacity = capacity
    with pytest.raises(torch.OutOfMemoryError, match=f"for {unmet}"):
        engine.wake()
    with pytest.raises(EngineUnavailable, match=r"Call wake\(\)"):
        engine.generate(PROMPTS)
    device.capacity = 100
    engine.wake()
    assert_matches(load_plain(tiny_llama), PROMPTS, engine.generate(PROMPTS, SHORT))


def test_a_planned_pool_shrinks_to_the_room_that_is_left_but_not_below_one_sequence(tiny_llama, device):
    """F12."""
    engine = start(tiny_llama, num_blocks=None, max_num_seqs=16, max_model_len=64)
    planned = engine.cache_tokens
    engine.sleep(level=1)
    device.capacity = 12
    with pytest.raises(torch.OutOfMemoryError, match="for pool"):
        engine.wake()
    device.capacity = 40
    engine.wake()
    assert 64 < engine.cache_tokens < planned * 30 / 80
    assert_matches(load_plain(tiny_llama), PROMPTS, engine.generate(PROMPTS, PARAMS))


@pytest.mark.parametrize("capacity", [5, 20, 50, 100], ids=["weights", "sync", "pool", "body"])
def test_a_rollout_that_fails_anywhere_leaves_the_engine_asleep_and_usable(tiny_llama, device, capacity):
    """F12."""
    engine, learner = start(tiny_llama), Learner(tiny_llama, device)
    manager = ShardingManager(engine, learner)
    engine.sleep(level=2)
    device.capacity = capacity
    with pytest.raises(torch.OutOfMemoryError), manager.rollout():
        engine.submit(Request([5], PARAMS))
        learner.train()
    assert (device.held, engine.open_requests) == ({}, 0)
    device.capacity = 100
    with manager.rollout():
        assert_matches(learner.model, PROMPTS, engine.generate(PROMPTS, SHORT))
