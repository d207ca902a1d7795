"""Every layout of ranks takes the step that one rank takes."""

import json

import pytest
import torch
from ranks import on_ranks
from runs import A, M, R, Run
from tiny import load_plain, make_model

from rollout import runner
from sharding import offload
from trainer.learner import attention, heads, network
from trainer.main import main

REF = "actor_rollout_ref.ref"
COMMON = {
    f"{A}.optim.optimizer": "SGD",  # So that the weights show the gradient itself.
    f"{A}.optim.lr": 0.05,
    f"{A}.optim.override_optimizer_config.momentum": 0.5,
    f"{A}.ppo_mini_batch_size": 3,
    "custom_reward_function.reward_kwargs.tied": "[1,2,6]",
}
ALGORITHMS = {
    "grpo": {f"{A}.use_kl_loss": True, f"{A}.kl_loss_coef": 0.2, f"{A}.entropy_coeff": 0.02},
    "dapo": {"algorithm.filter_groups.enable": True, f"{A}.clip_ratio_high": 0.28},
    "ppo": {
        "algorithm.adv_estimator": "gae",
        "algorithm.use_kl_in_reward": True,
        "critic.optim.optimizer": "SGD",
        "critic.optim.lr": 0.02,
    },
}
# Ranks, and the degrees that are not the default.
LAYOUTS = [
    (2, {}),
    (2, {"ulysses": 2, "tensor": 2}),
    (2, {"fsdp": 1, "pipeline": 2, "offload": True}),
    (3, {}),
    (3, {"ulysses": 3, "tensor": 3, "offload": True}),
    (3, {"pipeline": 3}),
    (4, {"fsdp": 2, "tensor": 2}),
    (4, {"ulysses": 4, "tensor": 4}),
    (4, {"fsdp": 2, "ulysses": 2, "tensor": 2, "pipeline": 2, "offload": True}),
    (4, {"pipeline": 4}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its 12 heads divide by 2, 3 and 4. Its one KV head must be copied, and its rows split unevenly."""
    shape = {"num_attention_heads": 12, "num_key_value_heads": 1, "hidden_size": 48, "intermediate_size": 67}
    window = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2}
    folder = tmp_path_factory.mktemp("model")
    return make_model(folder, "qwen2", num_hidden_layers=4, initializer_range=0.1, **shape, **window)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("alone")
    return {name: Run(folder / name, model, COMMON | keys).train() for name, keys in ALGORITHMS.items()}


def keys_for(fsdp=-1, ulysses=1, tensor=1, pipeline=1, offload=False):
    keys = {f"{R}.tensor_model_parallel_size": tensor, f"{R}.pipeline_model_parallel_size": pipeline}
    for node, group in ((A, "fsdp_config"), (REF, "fsdp_config"), ("critic", "fsdp")):
        keys[f"{node}.ulysses_sequence_parallel_size"] = ulysses
        keys[f"{node}.{group}.fsdp_size"] = fsdp
        keys[f"{node}.{group}.param_offload"] = keys[f"{node}.{group}.optimizer_offload"] = offload
    return keys


def assert_same_run(run, expected):
    for step, metrics in expected.metrics.items():
        ours, theirs = (
            [(r["uid"], r["response_ids"]) for r in each.rollouts(step)] for each in (run, expected)
        )
        assert ours == theirs
        for name in metrics:
            if name.startswith(("actor/", "critic/")):
                assert run.metrics[step][name] == pytest.approx(metrics[name], rel=2e-3, abs=1e-4), name
    torch.testing.assert_close(run.weights, expected.weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("algorithm", "ranks", "layout"),
    [
        pytest.param(
            name,
            ranks,
            layout,
            id=f"{name}-{ranks}-{layout}",
            marks=[pytest.mark.long] * (i % 3 != j or i in (3, 6, 7, 9)),
        )
        for i, (ranks, layout) in enumerate(LAYOUTS)
        for j, name in enumerate(ALGORITHMS)
    ],
)
def test_a_layout_takes_the_single_rank_step(tmp_path, model, alone, algorithm, ranks, layout):
    """F37 and F38: the last mini-batch is one group, and packs have lengths that no degree divides."""
    run = Run(tmp_path, model, COMMON | ALGORITHMS[algorithm] | keys_for(**layout)).train_on(ranks)
    assert_same_run(run, alone[algorithm])

    degrees = {"fsdp": ranks, "ulysses": 1, "tensor": 1, "pipeline": 1} | layout
    written, whole = (
        json.loads((run.output / "layout.json").read_text()),
        4 * load_plain(model).num_parameters(),
    )
    assert all(written[name] == degree for name, degree in degrees.items() if name != "offload")
    assert sum(written["actor_bytes"]) == whole * ranks // degrees["fsdp"]
    assert max(written["actor_bytes"]) < 1.05 * whole / degrees["fsdp"]
    assert max(written["engine_bytes"]) < 1.55 * whole / (degrees["tensor"] * degrees["pipeline"])


def count_offloaded_bytes(owner):
    return sum(chunk.nbytes for storage, chunks in owner._parked if not storage.nbytes() for chunk in chunks)


def test_offloaded_models_hold_no_memory_during_rollout(tmp_path, model, alone, monkeypatch):
    offloads, held = [], []
    start, sample = offload.Offload.__init__, runner.sample

    def note(self, tensors, *arguments, **keywords):
        start(self, tensors, *arguments, **keywords)
        offloads.append(self)

    def measure(*arguments):
        held.append(list(map(count_offloaded_bytes, offloads)))
        return sample(*arguments)

    monkeypatch.setattr(offload.Offload, "__init__", note)
    monkeypatch.setattr(runner, "sample", measure)
    run = Run(tmp_path, model, COMMON | ALGORITHMS["ppo"] | keys_for(offload=True)).train()
    assert_same_run(run, alone["ppo"])
    whole = 4 * load_plain(model).num_parameters()
    # The critic has no momentum, and the reference has an `Offload` for each parameter.
    actor, momentum, *reference, critic = filter(None, held[-1])
    assert actor == momentum == sum(reference) == whole > critic > 0


PLACES = {
    "forward": (attention.PackedAttention, "forward"),
    "backward": (attention.PackedAttention, "backward"),
    "head": (heads, "log_probs_and_entropies"),
}


def main_short_of_memory(arguments, place, most, rank=None):
    """One rank, or all, runs out of memory halfway through each pack of over `most` tokens."""
    owner, name = PLACES[place]
    real_pass, real, seen = network.Network._pass, getattr(owner, name), {}

    def note(self, pack, *rest):
        seen.update(calls=0, short=len(pack.token_ids) > most and rank in (None, self._world.rank))
        return real_pass(self, pack, *rest)

    def maybe_fail(*inputs, **options):
        seen["calls"] += 1
        if seen["short"] and seen["calls"] == (1 if place == "head" else 2):
            torch.empty(1 << 50)
        return real(*inputs, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network.Network, "_pass", note)
        patch.setattr(owner, name, maybe_fail)
        return main(arguments)


@pytest.mark.parametrize("place", PLACES)
def test_running_out_of_memory_shrinks_the_micro_batch(tmp_path, model, alone, place, capsys):
    run = Run(tmp_path, model, COMMON | ALGORITHMS["grpo"])
    assert main_short_of_memory(run.arguments, place, 60) == 0
    assert "Out of memory" in capsys.readouterr().out
    assert_same_run(run, alone["grpo"])


@pytest.mark.parametrize(
    ("place", "ranks", "layout"),
    [("forward", 2, {}), ("backward", 4, {"fsdp": 2, "ulysses": 2}), ("head", 2, {"ulysses": 2})],
)
def test_all_ranks_shrink_when_one_runs_out(tmp_path, model, alone, place, ranks, layout):
    recompute = {f"{M}.enable_gradient_checkpointing": place == "backward"}
    run = Run(tmp_path, model, COMMON | ALGORITHMS["grpo"] | keys_for(**layout) | recompute)
    assert on_ranks(ranks, main_short_of_memory, run.arguments, place, 60, 1) == [0] * ranks
    assert_same_run(run, alone["grpo"])


def main_failing_in(arguments, failing, rank=0):
    """The attention of one rank runs out of memory in the passes that `failing` numbers."""
    real_pass, real, passes = network.Network._pass, attention.PackedAttention.forward, []

    def note(self, pack, *rest):
        passes.append(len(pack.index) > 0 and self._world.rank == rank and len(passes) in failing)
        return real_pass(self, pack, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network.Network, "_pass", note)
        patch.setattr(
            attention.PackedAttention, "forward", lambda *a: torch.empty(1 << 50) if passes[-1] else real(*a)
        )
        return main(arguments)


def test_running_out_in_a_later_pack_of_a_read(tmp_path, model, alone):
    run = Run(tmp_path, model, COMMON | ALGORITHMS["grpo"] | {f"{REF}.log_prob_micro_batch_size_per_gpu": 3})
    assert on_ranks(2, main_failing_in, run.arguments, [1], 1) == [0, 0]
    assert_same_run(run, alone["grpo"])


@pytest.mark.parametrize("offload", [False, True])
def test_running_out_on_a_single_response_saves_and_gives_a_remedy(tmp_path, model, capsys, offload):
    run = Run(tmp_path, model, keys_for(offload=offload))
    assert main_failing_in(run.arguments, range(1, 1000)) == 1
    assert "ulysses_sequence_parallel_size" in capsys.readouterr().err
    assert (run.output / "global_step_1").is_dir()
    assert run.weights


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"ulysses": 5}, "Choose from 1, 2, 3, 4, 6, 12"),
        ({"ulysses": 2}, "1 rank"),
        ({"tensor": 2}, "1 rank"),
    ],
)
def test_a_layout_that_cannot_be_had_is_refused(tmp_path, model, capsys, layout, message):
    ranks = {"trainer.n_gpus_per_node": 5, "trainer.dry_run": True} if "Choose" in message else {}
    assert Run(tmp_path, model, keys_for(**layout) | ranks).main() == 1
    assert message in capsys.readouterr().err
