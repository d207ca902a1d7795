"""Compiled layers, against plain `transformers` and the naive step."""

import os
import sys

import pytest
import torch
from ranks import on_ranks
from runs import A, M, R, Run
from test_engine import PARAMS, PROMPTS, assert_matches, disturb, start
from test_step import SGD
from test_step import assert_matches as assert_matches_naive
from tiny import load_plain, make_model
from torch._dynamo.utils import counters
from torch._inductor.graph import GraphLowering
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from rollout import SamplingParams, compiler
from trainer.main import main


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch._dynamo.reset()
    counters.clear()
    monkeypatch.setattr(compiler, "_NARROWEST", 0)
    monkeypatch.setattr(compiler.CompiledLayer, "failed", False)


def graphs():
    assert not compiler.CompiledLayer.failed and not counters["graph_break"]
    return counters["stats"]["unique_graphs"]


def test_one_graph_serves_every_layer_and_size_and_new_weights(tmp_path):
    folder = make_model(tmp_path, num_hidden_layers=3)
    engine, model = start(folder), load_plain(folder)
    assert_matches(model, PROMPTS[:1], engine.generate(PROMPTS[:1], SamplingParams(max_tokens=3)))
    engine.sleep(level=2)
    engine.wake()
    engine.load_weights(disturb(model).state_dict().items())
    assert_matches(model, PROMPTS, engine.generate(PROMPTS, PARAMS))
    assert graphs() == 1
    assert all(layer.forward._replay for layer in engine.runner._model.model.layers)


def test_compiled_steps_match_the_naive_ones_with_a_graph_for_each_role(tmp_path, tiny_llama):
    settings = SGD | {
        f"{A}.use_kl_loss": True,
        f"{A}.kl_loss_coef": 0.3,
        f"{A}.ppo_micro_batch_size_per_gpu": 3,
    }
    assert_matches_naive(Run(tmp_path / "kept", tiny_llama, settings).train(), kl_loss=0.3)
    assert graphs() == 3  # The engine, the reference and the actor.
    settings[f"{M}.enable_gradient_checkpointing"] = True
    assert_matches_naive(Run(tmp_path / "recomputed", tiny_llama, settings).train(), kl_loss=0.3)
    assert graphs() == 3


def test_a_backward_takes_any_number_of_tokens_with_one_graph():
    class Layer(LlamaRMSNorm):
        def forward(self, hidden, **_):
            return super().forward(hidden)

    plain, layer = Layer(576), Layer(576)
    compiler.CompiledLayer(layer, usual_tokens=4096)
    for tokens in (5000, 2, 1, 3000, 12000):
        hidden = torch.randn(1, tokens, 576)
        for module in (plain, layer):
            module(
                hidden, position_embeddings=(), position_ids=torch.zeros(1, tokens)
            ).square().mean().backward()
        torch.testing.assert_close(layer.weight.grad, plain.weight.grad)
    assert graphs() == 1


def test_the_keys_switch_compiling_off(tmp_path, tiny_llama):
    """F47."""
    Run(tmp_path, tiny_llama, {f"{R}.enforce_eager": True, f"{A}.use_torch_compile": False}).train()
    assert graphs() == 0


def test_a_machine_without_a_compiler_trains(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))  # noqa: PTH120
    monkeypatch.delenv("CXX", raising=False)
    assert_matches_naive(Run(tmp_path, tiny_llama, SGD).train())
    assert graphs() == 0


def test_a_compiler_that_fails_costs_only_speed(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    broken = torch._inductor.config.patch({"cpp.cxx": ("/bin/false",)})
    with broken, pytest.warns(UserWarning, match="uncompiled"):
        assert_matches(load_plain(tiny_llama), PROMPTS, start(tiny_llama).generate(PROMPTS, PARAMS))


def test_a_backward_that_fails_to_compile_falls_back_to_eager_mode(monkeypatch):
    class Layer(LlamaRMSNorm):
        def forward(self, hidden, **_):
            return super().forward(hidden)

    generate_code = GraphLowering.codegen

    def fail_in_backward(graph):
        if graph.is_backward:
            raise RuntimeError("backward code generation failed")
        return generate_code(graph)

    monkeypatch.setattr(GraphLowering, "codegen", fail_in_backward)
    reference_layer = Layer(64)
    layer = Layer(64)
    compiler.CompiledLayer(layer, usual_tokens=4096)
    hidden = torch.randn(1, 17, 64)
    reference_layer(hidden).sum().backward()
    with (
        torch._inductor.config.patch(fx_graph_cache=False),  # A cache hit would skip code generation.
        pytest.warns(UserWarning, match="uncompiled.*backward code generation failed"),
    ):
        layer(hidden).sum().backward()
    assert compiler.CompiledLayer.failed
    assert torch.equal(layer.weight.grad, reference_layer.weight.grad)


def compiled_main(arguments):
    compiler._NARROWEST = 0
    return main(arguments), graphs() > 0


@pytest.mark.long
@pytest.mark.parametrize("engine", ["tensor", "pipeline"])
def test_compiled_layers_on_two_ranks(tmp_path, tiny_llama, engine):
    layout = {f"{R}.{engine}_model_parallel_size": 2, f"{A}.ulysses_sequence_parallel_size": 2}
    run = Run(tmp_path, tiny_llama, SGD | layout)
    assert on_ranks(2, compiled_main, run.arguments) == [(0, True)] * 2
    assert_matches_naive(run)
