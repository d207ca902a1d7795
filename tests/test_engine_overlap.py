"""What keeps a GPU busy: overlapped plans, graphs and compiled layers, against plain `transformers`."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from test_engine import assert_matches, disturb, random_prompts, tokens_of
from tiny import load_plain, make_model
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from rollout import Engine, Request, SamplingParams
from rollout.graphs import Graphs, padded_rows
from sharding.hardware import download, upload

PROMPTS = random_prompts(1, 9, 21, 5)
# A quarter of the vocabulary ends a sample, so that many do while their next step is under way.
STOPPING = SamplingParams(n=3, max_tokens=12, seed=0, stop_token_ids=range(60))
SHORT = SamplingParams(n=2, max_tokens=4, seed=0, stop_token_ids=range(60))


def start(folder, device="cpu", **settings):
    defaults = {"block_size": 4, "num_blocks": 64, "max_model_len": 64, "max_num_seqs": 16}
    return Engine.from_pretrained(folder, dtype="float32", device=device, **defaults | settings)


@pytest.mark.parametrize("sizes", [{}, {"max_num_batched_tokens": 5}, {"num_blocks": 9}, {"max_num_seqs": 2}])
def test_overlap_changes_no_sample(tiny_qwen, sizes):
    engine = start(tiny_qwen, overlap=True, **sizes)
    plans, run = [], engine.runner.run
    engine.runner.run = lambda plan: plans.append(plan) or run(plan)
    groups = engine.generate(PROMPTS, STOPPING)
    assert tokens_of(groups) == tokens_of(start(tiny_qwen).generate(PROMPTS, STOPPING))
    assert_matches(load_plain(tiny_qwen), PROMPTS, groups)
    assert sum(len(plan.feeds) for plan in plans) > 10
    assert engine.stats.sampled_tokens == sum(len(c.token_ids) for group in groups for c in group)
    assert engine.scheduler.pool.free == engine.scheduler.pool.capacity


def test_the_next_plan_is_queued_before_the_host_waits_and_a_late_device_reads_its_own_inputs(tiny_qwen):
    """F4: this device touches nothing of a plan until the host waits for it."""
    engine, events = start(tiny_qwen, overlap=True), []
    run = engine.runner.run

    def queue(plan):
        events.append("queue")
        return lambda: events.append("wait") or run(plan)()

    engine.runner.run = queue
    groups = engine.generate(PROMPTS, SamplingParams(n=2, max_tokens=4, seed=0, ignore_eos=True))
    assert events == ["queue", "queue", "wait", "queue", "wait", "queue", "wait", "wait"]
    assert_matches(load_plain(tiny_qwen), PROMPTS, groups)


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_and_sync_leave_nothing_of_a_plan_in_flight(tiny_llama, level):
    engine, model = start(tiny_llama, overlap=True), disturb(load_plain(tiny_llama))
    ticket = engine.submit(Request(PROMPTS[1], SamplingParams(n=2, ignore_eos=True)))
    engine.step()
    engine.sleep(level)
    assert [(len(c.token_ids), c.finish_reason) for c in ticket.result(0)] == [(1, "abort")] * 2
    engine.wake()
    engine.load_weights(model.state_dict().items())
    assert_matches(model, PROMPTS, engine.generate(PROMPTS, STOPPING))


@pytest.mark.kernel
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_copies_behind_a_busy_gpu_carry_their_own_values():
    """F4."""
    device, values = torch.device("cuda", 0), np.zeros(1000, dtype=np.int64)
    torch.cuda._sleep(500_000_000)
    arrivals = []
    for number in range(50):
        values[:] = number
        arrivals.append(download(upload(values, device)))
    assert [arrival() for arrival in arrivals] == [[[number] * 1000] for number in range(50)]


# Graphs


def test_padding_is_small_and_takes_few_sizes():
    sizes = [padded_rows(tokens) for tokens in range(1, 1025)]
    assert all(tokens <= rows <= 1.25 * tokens for tokens, rows in enumerate(sizes, 1))
    assert len(set(sizes)) == 36


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it keeps the launches with their addresses and numbers, and none of the Python."""

    def __init__(self, host_tensors):
        super().__init__()
        self.launches, self._host = [], host_tensors

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket in (
            torch.ops.aten.item,
            torch.ops.aten._local_scalar_dense,
            torch.ops.aten.is_nonzero,
        ):
            assert any(args[0] is tensor for tensor in self._host), "The forward waits for the device."
        else:
            self.launches.append((lambda: op(*args, **kwargs or {}), result))
        return result

    def replay(self):
        for launch, result in self.launches:
            for old, new in zip(tree_leaves(result), tree_leaves(launch()), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def start_graphed(triton_device, monkeypatch):
    """Starts engines on real graphs, or on recorded ones where there is no GPU."""
    if triton_device.type == "cuda":
        return lambda folder: start(folder, triton_device, max_num_seqs=8)
    from triton.runtime.interpreter import InterpretedFunction

    host_tensors, recording, launch = [], [], InterpretedFunction.run

    @contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        recording.append(graph)
        with graph:
            yield
        recording.clear()

    def record(kernel, *args, **kwargs):
        def again():
            with _disable_current_modes():
                launch(kernel, *args, **kwargs)

        again()
        for graph in recording:
            graph.launches.append((again, None))

    monkeypatch.setattr(InterpretedFunction, "run", record)
    monkeypatch.setattr("rollout.products._can_pack", lambda _: False)
    fakes = {
        "CUDAGraph": lambda: RecordedGraph(host_tensors),
        "graph": capture,
        "graph_pool_handle": object,
        "Stream": lambda device: SimpleNamespace(wait_stream=id),
        "current_stream": object,
        "stream": nullcontext,
    }
    monkeypatch.setattr("rollout.graphs.torch", SimpleNamespace(cuda=SimpleNamespace(**fakes)))

    def start_one(folder):
        engine = start(folder, overlap=True, max_num_seqs=8)
        engine.runner.graphs = Graphs(triton_device, 8)
        host_tensors.extend(
            getattr(module, "layer_number", None) for module in engine.runner._model.modules()
        )
        return engine

    return start_one


@pytest.mark.kernel
def test_graphs_serve_other_plans_and_new_weights_after_sleep(start_graphed, tiny_qwen):
    engine, model = start_graphed(tiny_qwen), load_plain(tiny_qwen)
    assert_matches(model, PROMPTS, engine.generate(PROMPTS, SHORT))
    graphs = engine.runner.graphs
    first, replays = dict(graphs._graphs), graphs.replays
    engine.sleep(level=2)
    engine.wake()
    engine.load_weights(disturb(model).state_dict().items())
    others = random_prompts(7, 14, 2, 3)
    assert_matches(model, others, engine.generate(others, SHORT))
    assert first and all(graphs._graphs[rows] is graph for rows, graph in first.items())
    assert graphs.replays - replays > graphs.captured - len(first)


@pytest.mark.kernel
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rotary_scaling_that_follows_the_length_can_be_captured(start_graphed, tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [9.0] * 4}
        rope |= {"original_max_position_embeddings": 1024}
    folder = make_model(tmp_path, rope_parameters=rope)
    engine = start_graphed(folder)
    assert_matches(load_plain(folder), PROMPTS[:1], engine.generate(PROMPTS[:1], SHORT))
    assert engine.runner.graphs.replays
