"""The engine as a state machine, in random orders, against a plain model of it and greedy `transformers`."""

from functools import cache

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tiny import load_plain, make_model, plain_distributions

from rollout import Engine, EngineUnavailable, Request, SamplingParams

BLOCKS, KNOWN_IDS = 12, 268
prompts = st.builds(
    lambda start, size: tuple(range(start, start + size)), st.sampled_from([10, 30]), st.integers(1, 22)
)


def make_machine(folder):
    folders = [make_model(folder / str(seed), seed=seed) for seed in range(2)]
    models = list(map(load_plain, folders))

    @cache
    def greedy(weights, prompt):
        tokens = []
        for _ in range(12):
            tokens.append(
                int(plain_distributions(models[weights], prompt, [*tokens, 0])[-1, :KNOWN_IDS].argmax())
            )
        return tokens

    class Machine(RuleBasedStateMachine):
        @initialize(overlap=st.booleans(), budget=st.sampled_from([8, 64]))
        def start(self, overlap, budget):
            sizes = {
                "num_blocks": BLOCKS,
                "block_size": 4,
                "max_num_batched_tokens": budget,
                "overlap": overlap,
            }
            self.engine = Engine.from_pretrained(folders[0], dtype="float32", device="cpu", **sizes)
            self.awake, self.weights, self.version = True, 0, 0
            self.open, self.aborted = {}, set()

        @rule(prompt=prompts, n=st.integers(1, 4), tokens=st.integers(1, 12))
        def submit(self, prompt, n, tokens):
            request = Request(prompt, SamplingParams(n, tokens, temperature=0, ignore_eos=True))
            if self.awake and self.weights is not None:
                self.open[self.engine.submit(request)] = greedy(self.weights, prompt)[:tokens], self.version
            else:
                with pytest.raises(EngineUnavailable):
                    self.engine.submit(request)

        @rule(count=st.integers(1, 8))
        def step(self, count):
            for _ in range(count):
                self.engine.step()

        @precondition(lambda self: self.open)
        @rule(which=st.integers(0, 9))
        def abort(self, which):
            self.aborted.add(ticket := list(self.open)[which % len(self.open)])
            self.engine.abort(ticket)

        @precondition(lambda self: self.awake)
        @rule(level=st.sampled_from([1, 1, 2]))
        def sleep(self, level):
            self.aborted.update(self.open)
            self.engine.sleep(level)
            self.awake, self.weights = False, self.weights if level == 1 else None
            assert all(ticket.done() for ticket in self.open)

        @rule()
        def wake(self):
            self.engine.wake()
            self.awake = True

        @rule(weights=st.integers(0, 1))
        def sync(self, weights):
            pairs = models[weights].state_dict().items()
            if self.awake and self.open.keys() <= self.aborted:
                self.engine.load_weights(pairs)
                self.weights, self.version = weights, self.version + 1
            else:
                with pytest.raises(EngineUnavailable):
                    self.engine.load_weights(pairs)

        @invariant()
        def what_has_ended_is_right(self):
            for ticket in [ticket for ticket in self.open if ticket.done()]:
                tokens, version = self.open.pop(ticket)
                for reply in ticket.result():
                    is_cut = reply.finish_reason == "abort"
                    assert ticket in self.aborted or not is_cut
                    assert reply.token_ids == (tokens[: len(reply.token_ids)] if is_cut else tokens)
                    assert reply.weight_version == version
            assert self.open or self.engine.scheduler.pool.free == BLOCKS

        def teardown(self):
            if hasattr(self, "engine"):
                self.step(1000)
                self.what_has_ended_is_right()
                assert not self.open

    return Machine


@pytest.mark.parametrize("examples", [25, pytest.param(1000, marks=pytest.mark.soak)])
def test_any_order_of_calls(tmp_path, examples):
    run_state_machine_as_test(
        make_machine(tmp_path), settings=settings(max_examples=examples, stateful_step_count=50)
    )
