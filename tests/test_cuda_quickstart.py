"""The quickstart's real model and data on `cuda`, under the emulation. The model is downloaded."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from cuda_emulation.cases import KERNELS
from cuda_emulation.tracing import assert_engine_path, assert_syncs, trace_cuda
from runs import R, read_lines
from tiny import load_plain

from trainer.main import main

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = (1, 2)
SHORTENED = [
    "--config-name=quickstart",
    "data.train_batch_size=2",
    "data.max_response_length=12",
    "trainer.total_training_steps=2",
    "trainer.val_before_train=false",
    "trainer.test_freq=-1",
    f"{R}.dtype=float32",
]


def train_quickstart(directory, device):
    outputs = [f"trainer.default_local_dir={directory}", f"trainer.rollout_data_dir={directory / 'rollouts'}"]
    assert main([*SHORTENED, *outputs, f"trainer.device={device}"]) == 0
    return directory


def read_responses(directory, step):
    return [row["response_ids"] for row in read_lines(directory / "rollouts" / f"{step}.jsonl")]


def read_update(directory, initial_weights):
    """Trained minus initial weights, as one vector. The export is rounded to bf16, but not the checkpoint."""
    weights = {f"model.{name}": torch.empty_like(weight) for name, weight in initial_weights.items()}
    dcp.load(weights, checkpoint_id=directory / "global_step_2" / "actor", no_dist=True)
    return torch.cat(
        [(weights[f"model.{name}"] - weight).ravel() for name, weight in initial_weights.items()]
    )


@pytest.fixture(scope="module")
def cpu_directory(tmp_path_factory):
    return train_quickstart(tmp_path_factory.mktemp("cpu") / "run", "cpu")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kernels", KERNELS)
def test_two_steps_give_the_weights_of_the_cpu_run(tmp_path, cpu_directory, kernels, record_property):
    with trace_cuda(kernels) as trace:
        cuda_directory = train_quickstart(tmp_path / "run", "cuda")
    assert_engine_path(trace, uses_triton=kernels == "auto", uses_graphs=False)  # It sets enforce_eager.
    assert_syncs(trace.engine_steps, {"event": 1})
    assert_syncs(trace.micro_batches, {})
    for step in STEPS:
        assert read_responses(cuda_directory, step) == read_responses(cpu_directory, step)
    gradient_norms = [line["actor/grad_norm"] for line in read_lines(cuda_directory / "metrics.jsonl")]
    assert len(gradient_norms) == len(STEPS)
    assert min(gradient_norms) > 0

    initial_weights = {name: weight.detach() for name, weight in load_plain(MODEL).named_parameters()}
    expected = read_update(cpu_directory, initial_weights)
    difference = read_update(cuda_directory, initial_weights) - expected
    relative_error = float(difference.norm(dtype=torch.float64) / expected.norm(dtype=torch.float64))
    record_property(
        "figure",
        f"Gradient norms {gradient_norms}. The weights differ by {relative_error:.1e} of the update's norm. "
        f"Largest difference {difference.abs().max():.1e}, largest update {expected.abs().max():.1e}.",
    )
    # Not elementwise: AdamW turns the rounding error of a gradient near zero into a full step.
    assert relative_error < 1e-2
