"""A training run under the emulation, compared with the CPU run and checked for its code path and syncs.

To cover a new feature, add a `Case` to the table of a `test_cuda_*.py` file.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean, stdev

import pytest
import torch
from ranks import on_ranks
from runs import A, R, Run
from test_families import AWKWARD
from test_media_models import media_run
from tiny import load_plain, make_model, plain_log_probs
from tiny_media import SENSING, make_sensing

from cuda_emulation.install import HOPPER
from cuda_emulation.tracing import assert_engine_path, assert_syncs, list_triton_kernels, trace_cuda
from trainer.main import main

KERNELS = ("auto", "torch")  # Values of HOTBUNK_KERNELS. On Hopper, auto selects Triton and graphs.

# Triton's interpreter is slow, so the runs are as short as they can be.
_SETTINGS = {
    "data.train_batch_size": 2,
    "data.max_response_length": 4,
    "trainer.total_training_steps": 2,
    f"{R}.n": 2,
    f"{R}.stop": None,
    f"{A}.ppo_micro_batch_size_per_gpu": 1,
    f"{A}.optim.optimizer": "AdamW",
    f"{A}.optim.lr": 1e-2,
    # With the default of 1e-8, AdamW turns the rounding error of a zero gradient into a full step.
    f"{A}.optim.override_optimizer_config.eps": 1e-2,
}
_SGD_LEARNING_RATE = 0.1
_HALF_PRECISION_SETTINGS = {
    "trainer.total_training_steps": 1,
    f"{A}.ppo_micro_batch_size_per_gpu": 2,
    f"{A}.optim.optimizer": "SGD",
    f"{A}.optim.lr": _SGD_LEARNING_RATE,
    f"{A}.optim.override_optimizer_config.eps": None,
    f"{A}.optim.clip_grad": 1e9,
    f"{A}.optim.weight_decay": 0,
}


@dataclass(frozen=True)
class Case:
    settings: Mapping = field(default_factory=dict)
    model: str = "llama"  # A `model_type` of transformers.
    dtype: str = "float32"
    ranks: int = 1
    capability: tuple = HOPPER
    resumes: bool = False  # Stop after step 1, and resume from its checkpoint.
    uses_graphs: bool = True  # With Triton.
    uses_overlap: bool = True
    required_ops: tuple = ()  # Names of ops that rank 0 must launch on the device.
    forward_syncs: Mapping = field(default_factory=dict)  # By kind, in each forward of the engine.
    micro_batch_syncs: Mapping = field(default_factory=dict)  # By kind, in each micro-batch.
    long_kernels: tuple = ()  # Those of KERNELS with which the case runs only in `make test-long`.


def parametrize_cases(cases):
    """Give a test the arguments `case` and `kernels`, for each entry of `cases` and of KERNELS."""
    parameters = []
    for name, case in cases.items():
        for kernels in KERNELS:
            marks = [pytest.mark.long] if kernels in case.long_kernels else []
            parameters.append(pytest.param(case, kernels, id=f"{name}-{kernels}", marks=marks))
    return pytest.mark.parametrize(("case", "kernels"), parameters)


def check_case(directory, case, kernels):
    model = make_case_model(directory / "model", case)
    run, traces = train_under_emulation(directory / "cuda", model, case, kernels)
    if case.dtype == "float32":
        assert_equal_to_cpu_run(run, _make_run(directory / "cpu", model, case, "cpu").train())
    else:
        _assert_close_to_fp32_gradient(run)
    uses_triton = kernels == "auto" and case.capability >= (8, 0)
    for trace in traces:
        _assert_trainer_path(trace, uses_triton, case.dtype)
        assert_engine_path(trace, uses_triton=uses_triton, uses_graphs=uses_triton and case.uses_graphs)
        _assert_case_syncs(trace, case)
    assert traces[0].engine_steps
    assert bool(traces[0].overlapped_wait_count) == case.uses_overlap
    assert set(case.required_ops) <= traces[0].launch_counts.keys()


def make_case_model(directory, case):
    if case.model in SENSING:
        return make_sensing(directory, case.model)
    return make_model(directory, case.model, **AWKWARD.get(case.model, {}))


def train_under_emulation(directory, model, case, kernels):
    """The finished run, and the trace of each rank. After a resume, the traces are of the second job."""
    run = _make_run(directory, model, case, "cuda")
    if not case.resumes:
        return run, _run_job(run.arguments, case, kernels)
    _run_job([*run.arguments, "trainer.total_training_steps=1"], case, kernels)
    first_dump = directory / "rollouts" / "1.jsonl"
    modification_time = first_dump.stat().st_mtime_ns
    traces = _run_job(run.arguments, case, kernels)
    assert first_dump.stat().st_mtime_ns == modification_time, "The second job repeated step 1"
    return run, traces


def assert_equal_to_cpu_run(run, cpu_run):
    assert list(run.metrics) == [1, 2]
    for step, cpu_metrics in cpu_run.metrics.items():
        for row, cpu_row in zip(run.rollouts(step), cpu_run.rollouts(step), strict=True):
            assert row["response_ids"] == cpu_row["response_ids"]
            assert row["log_probs"] == pytest.approx(cpu_row["log_probs"], abs=2e-4)
        assert cpu_metrics["actor/grad_norm"] > 0
        for name, value in cpu_metrics.items():
            if name.startswith(("actor/", "critic/")):
                assert run.metrics[step][name] == pytest.approx(value, rel=2e-3, abs=1e-4), name
    torch.testing.assert_close(run.weights, cpu_run.weights, atol=1e-5, rtol=0)


def _make_run(directory, model, case, device):
    settings = _SETTINGS | {f"{R}.dtype": case.dtype, "trainer.device": device}
    if case.dtype != "float32":
        settings |= _HALF_PRECISION_SETTINGS
    settings |= case.settings
    if device == "cpu":  # The reference is one rank.
        settings = {key: value for key, value in settings.items() if not key.endswith("_parallel_size")}
    if case.model in SENSING:
        return media_run(directory, model, settings, counts=[1])
    return Run(directory, model, settings)


def _run_job(arguments, case, kernels):
    if case.ranks == 1:
        return [_run_rank(arguments, kernels, case.capability)]
    return on_ranks(case.ranks, _run_rank, arguments, kernels, case.capability)


def _run_rank(arguments, kernels, capability):
    with trace_cuda(kernels, capability) as trace:
        assert main(arguments) == 0
    return trace


def _assert_close_to_fp32_gradient(run):
    """In half precision two devices may sample different tokens, so the reference is given the run's own."""
    model = load_plain(run.model)
    losses = []
    for _, members in groupby(run.rollouts(1), key=lambda row: row["uid"]):
        rows = list(members)
        scores = [row["score"] for row in rows]
        for row in rows:
            log_probs = plain_log_probs(model, row["prompt_ids"], row["response_ids"])
            assert row["log_probs"] == pytest.approx(log_probs.tolist(), abs=0.15)
            advantage = (row["score"] - fmean(scores)) / (stdev(scores) + 1e-6)
            losses.append(-advantage * log_probs)
    torch.cat(losses).mean().backward()

    trained = dict(load_plain(run.output / "huggingface").named_parameters())
    update = torch.cat([(trained[name] - weight).flatten() for name, weight in model.named_parameters()])
    expected = torch.cat([-_SGD_LEARNING_RATE * weight.grad.flatten() for weight in model.parameters()])
    assert (update - expected).norm() < 0.1 * expected.norm()


def _assert_trainer_path(trace, uses_triton, dtype):
    assert ({"_forward", "_backward"} <= list_triton_kernels(trace)) == uses_triton  # The log-prob kernels.
    uses_varlen = uses_triton and dtype != "float32"
    assert ("aten::_flash_attention_forward" in trace.launch_counts) == uses_varlen
    assert ("aten::_flash_attention_backward" in trace.launch_counts) == uses_varlen


def _assert_case_syncs(trace, case):
    assert_syncs(trace.engine_forwards, case.forward_syncs)
    if trace.engine_steps:  # A step waits once, for its sampled tokens.
        assert_syncs(trace.engine_steps, {"event": 1}, ignored_kinds=case.forward_syncs)
    assert_syncs(trace.micro_batches, case.micro_batch_syncs)
    # However many micro-batches there are, their results are downloaded once.
    assert_syncs(trace.mini_batches, {"blocking download": 1}, ignored_kinds=case.micro_batch_syncs)
