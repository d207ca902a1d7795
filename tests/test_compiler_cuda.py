"""Compiled layers on fake CUDA tensors: what Inductor generates for an H100, down to the cubins."""

import warnings
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from inductor_aot import DEVICE, H100_PROPERTIES, GraphCall, call_in_subprocess, emulate_h100
from torch import nn
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import unset_fake_temporarily
from transformers import AutoConfig

from rollout import compiler, weights
from rollout.attention import Backend
from rollout.families import FAMILIES
from rollout.model import ModelSource
from sharding.pipeline import Replica
from sharding.world import Team
from trainer.config.schema import Checkpoint
from trainer.learner.lora import Lora
from trainer.learner.network import Network

LAYER_COUNT = 2
# The first count is far from either size hint, so that kernels that are tuned for it are detected.
TOKEN_COUNTS = (17, 2, 4096, 16384, 40000)
TRAINER_SIZE_HINT = 4096
ENGINE_SIZE_HINT = 64
MAX_GRID = (2**31 - 1, 65535, 65535)

# The widths of Qwen2.5-7B, Qwen3-8B, Gemma 2 9B and Llama 3.1 8B: hidden, MLP, heads, KV heads, head size.
WIDTHS = {
    "qwen2": (3584, 18944, 28, 4, 128),
    "qwen3": (4096, 12288, 32, 8, 128),
    "gemma2": (3584, 14336, 16, 8, 256),
    "llama": (4096, 14336, 32, 8, 128),
}
ATTENTION_OPERATORS = {"hotbunk.attend", "hotbunk.attend_backward"}
# None of these synchronizes with the host, so a CUDA graph can capture them.
CAPTURABLE_OPERATORS = {
    "aten.empty_strided",
    "aten.as_strided",
    "aten.mm",
    "aten.addmm",
    "_c10d_functional.all_reduce_",
    "_c10d_functional.wait_tensor",
}


@dataclass
class Lowering:
    """The result of running a model in one mode, once for each token count."""

    graph_count: int  # Graphs that Dynamo compiled. Those that an earlier mode compiled are not counted.
    graph_breaks: list[str]
    graph_calls: dict[int, list[GraphCall]]  # By token count.

    @property
    def all_graph_calls(self):
        return [graph_call for graph_calls in self.graph_calls.values() for graph_call in graph_calls]


class UnusedAttention(Backend):
    def forward(self, q, k, v, layer, scoring):
        raise RuntimeError("the attention backend was called outside a compiled graph")


def make_source(architecture):
    hidden_size, intermediate_size, head_count, kv_head_count, head_dim = WIDTHS[architecture]
    config = AutoConfig.for_model(
        architecture,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_attention_heads=head_count,
        num_key_value_heads=kv_head_count,
        head_dim=head_dim,
        num_hidden_layers=LAYER_COUNT,
        vocab_size=256,
        bos_token_id=None,
        eos_token_id=None,
    )
    return ModelSource(path="", config=config, tokenizer=None, family=FAMILIES[architecture], files={})


def allocate_on_device(model):
    """Replace parameters and buffers with fake CUDA tensors. All parameters are bf16, as under FSDP."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            data = torch.empty(parameter.shape, dtype=torch.bfloat16, device=DEVICE)
            setattr(module, name, nn.Parameter(data, requires_grad=parameter.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype, device=DEVICE))


def fuse_projections(source, model, replica):
    """Apply the engine's sharding and fusion. The fused weights are views of one fake CUDA region."""

    def allocate_region(size, device, lazy):
        with fake_mode:
            return SimpleNamespace(data=torch.empty(size, dtype=torch.uint8, device=DEVICE))

    # `fill` cannot swap a fake tensor into a parameter, so `allocate_on_device` replaces those that remain.
    with (
        unset_fake_temporarily() as fake_mode,
        patch.object(weights, "allocate_region", allocate_region),
        patch.object(weights, "fill"),
    ):
        weights.EngineWeights(model, source.family, torch.device("meta"), replica, lazy=False).pack()


def run_model(source, model, attention, graph_calls, token_counts=TOKEN_COUNTS):
    """Run a forward for each token count, and a backward if gradients are enabled."""
    counters.clear()
    calls_by_token_count = {}
    for token_count in token_counts:
        token_ids = torch.zeros(token_count, dtype=torch.int64, device=DEVICE)
        positions = torch.arange(token_count, device=DEVICE)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message="Layers run uncompiled")
            hidden = source.family.hidden_states(model, token_ids, positions, attention)
            if torch.is_grad_enabled():
                hidden.sum().backward()
        calls_by_token_count[token_count] = graph_calls.copy()
        graph_calls.clear()
    return Lowering(
        graph_count=counters["stats"]["unique_graphs"],
        graph_breaks=list(counters["graph_break"]),
        graph_calls=calls_by_token_count,
    )


def lower_trainer(architecture, lora_rank=0):
    source = make_source(architecture)
    model = source.skeleton(torch.bfloat16)
    if lora_rank:
        Lora(Checkpoint(lora_rank=lora_rank), "model").inject(model, (source.family.head_name,))
    attention = UnusedAttention()
    network = SimpleNamespace(readout=SimpleNamespace(recomputes=False))
    lowerings = {}
    with emulate_h100() as graph_calls:
        allocate_on_device(model)
        for layer in source.family.layers(model):
            compiler.CompiledLayer(layer, usual_tokens=TRAINER_SIZE_HINT)
            layer.forward = partial(Network._run_layer, network, layer.forward)
        with torch.no_grad():
            lowerings["no_grad"] = run_model(source, model, attention, graph_calls)
        lowerings["training"] = run_model(source, model, attention, graph_calls)
        network.readout.recomputes = True
        lowerings["checkpointing"] = run_model(source, model, attention, graph_calls)
    return lowerings


def lower_engine(architecture, tensor_parallel_size=1, token_counts=TOKEN_COUNTS):
    source = make_source(architecture)
    model = source.skeleton(torch.bfloat16)
    attention = UnusedAttention()
    replica = Replica()
    if tensor_parallel_size > 1:
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=tensor_parallel_size)
        group = Team(0, tuple(range(tensor_parallel_size)), dist.group.WORLD)
        replica = Replica(team=group, tensor=group)
    with emulate_h100() as graph_calls:
        fuse_projections(source, model, replica)
        allocate_on_device(model)
        for layer in source.family.layers(model):
            compiler.CompiledLayer(layer, usual_tokens=ENGINE_SIZE_HINT)
        with torch.inference_mode():
            return run_model(source, model, attention, graph_calls, token_counts)


def lower_all_modes(architecture):
    """The engine and the trainer share a process, and so Dynamo's cache for the layer's code."""
    return {"engine": lower_engine(architecture)} | lower_trainer(architecture)


def lower_qwen2():
    lowerings = lower_all_modes("qwen2")
    # The fused gate and up projections have 37,888 columns, so 56,680 tokens exceed 2**31 elements.
    lowerings["int64"] = lower_engine("qwen2", token_counts=(60000, 70000, 17))
    return lowerings


def assert_capturable(lowering):
    """Only the attention operator takes CPU tensors, and nothing copies to or from the host."""
    for graph_call in lowering.all_graph_calls:
        assert ".synchronize(" not in graph_call.source
        attention_calls = [call for call in graph_call.operators if call.name in ATTENTION_OPERATORS]
        [attention_call] = attention_calls
        if graph_call.is_backward:  # The gradient, five saved tensors and the handle.
            assert attention_call.input_devices == ["cuda"] * 6 + ["cpu"]
        else:  # Queries, keys, values, the handle and the layer index.
            assert attention_call.input_devices == ["cuda"] * 3 + ["cpu"] * 2
        for call in graph_call.operators:
            if call is not attention_call:
                assert call.name in CAPTURABLE_OPERATORS, call
                assert {*call.input_devices, *call.output_devices} == {"cuda"}, call


def assert_kernels_fit_h100(lowering):
    for graph_call in lowering.all_graph_calls:
        assert graph_call.launches
        for launch in graph_call.launches:
            assert launch.argument_devices == {"cuda"}, launch
            assert launch.binaries, launch
            for binary in launch.binaries:
                assert binary.architecture == "sm90", launch
                assert binary.cubin_bytes > 0, launch
                assert binary.shared_bytes <= H100_PROPERTIES.shared_memory_per_block_optin, launch
                assert all(1 <= size <= limit for size, limit in zip(binary.grid, MAX_GRID, strict=True)), (
                    launch
                )


def assert_graph_calls(lowering, *, forward_count, backward_count):
    """Every layer ran as one compiled graph at every token count, and none fell back to eager mode."""
    assert not lowering.graph_breaks
    for graph_calls in lowering.graph_calls.values():
        directions = sorted(graph_call.is_backward for graph_call in graph_calls)
        assert directions == [False] * forward_count + [True] * backward_count


# The forward and backward graph calls of each layer.
CALLS_PER_LAYER = {"engine": (1, 0), "no_grad": (1, 0), "training": (1, 1), "checkpointing": (2, 1)}


def assert_lowering_is_valid(lowering, mode, graph_count):
    forward_count, backward_count = (LAYER_COUNT * count for count in CALLS_PER_LAYER[mode])
    assert_graph_calls(lowering, forward_count=forward_count, backward_count=backward_count)
    # Activation checkpointing reuses the graphs of training.
    assert lowering.graph_count == (0 if mode == "checkpointing" else graph_count)
    assert_capturable(lowering)
    assert_kernels_fit_h100(lowering)


@pytest.fixture(scope="module")
def qwen2_lowerings():
    return call_in_subprocess(lower_qwen2)


@pytest.mark.parametrize("mode", CALLS_PER_LAYER)
def test_one_capturable_sm90_graph_serves_all_layers_and_token_counts(qwen2_lowerings, mode):
    assert_lowering_is_valid(qwen2_lowerings[mode], mode, graph_count=1)


@pytest.mark.parametrize("mode", CALLS_PER_LAYER)
def test_kernels_are_generated_for_the_size_hint_and_not_the_first_batch(qwen2_lowerings, mode):
    expected_rows = ENGINE_SIZE_HINT if mode == "engine" else TRAINER_SIZE_HINT
    for graph_call in qwen2_lowerings[mode].all_graph_calls:
        # RMSNorm reduces over the hidden size, which Inductor rounds up to 4,096, once for each token.
        norms = [launch for launch in graph_call.launches if launch.size_hints.get("r0_") == 4096]
        assert {launch.size_hints["x"] for launch in norms} == {expected_rows}


def test_the_engine_runs_four_matmuls_for_seven_projections(qwen2_lowerings):
    for graph_call in qwen2_lowerings["engine"].all_graph_calls:
        matmuls = [call for call in graph_call.operators if call.name in ("aten.mm", "aten.addmm")]
        assert len(matmuls) == 4


def test_a_batch_that_overflows_int32_indices_compiles_a_second_graph(qwen2_lowerings):
    lowering = qwen2_lowerings["int64"]
    assert_lowering_is_valid(lowering, "engine", graph_count=1)
    assert "tl.int64" in lowering.graph_calls[60000][0].source


@pytest.mark.long
@pytest.mark.parametrize(
    ("architecture", "graph_count"),
    [("qwen3", 1), ("llama", 1), ("gemma2", 2)],  # Gemma 2 alternates sliding-window and full attention.
)
def test_other_architectures_lower_for_sm90(architecture, graph_count):
    for mode, lowering in call_in_subprocess(lower_all_modes, architecture).items():
        assert_lowering_is_valid(lowering, mode, graph_count)


@pytest.mark.long
def test_lora_layers_lower_for_sm90():
    for mode, lowering in call_in_subprocess(lower_trainer, "qwen2", 16).items():
        # The embedding is frozen, so the first layer has a training graph without an input gradient.
        assert_lowering_is_valid(lowering, mode, graph_count=1 if mode == "no_grad" else 2)


@pytest.mark.long
def test_tensor_parallel_layers_lower_for_sm90_with_their_all_reduces():
    lowering = call_in_subprocess(lower_engine, "qwen2", 2)
    assert_lowering_is_valid(lowering, "engine", graph_count=1)
    for graph_call in lowering.all_graph_calls:
        assert [call.name for call in graph_call.operators].count("_c10d_functional.all_reduce_") == 2
