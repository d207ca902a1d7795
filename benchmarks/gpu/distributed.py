"""Two NCCL ranks on one GPU, which test correctness but not speed. On a CPU they are gloo ranks."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from step import read_steps
from workloads import Workload

from gpu.bench import TINY, Bench
from gpu.models import checkpoint, random_texts
from gpu.parity import compare_step
from gpu.training import A, R, prepare_run
from sharding.links import LOOPBACK, host_store

_RANK_COUNT = 2
_LAYOUTS = {
    "fsdp": {},
    "tensor": {f"{R}.tensor_model_parallel_size": 2},
    "pipeline": {f"{R}.pipeline_model_parallel_size": 2},
    "ulysses": {f"{A}.ulysses_sequence_parallel_size": 2},
}
_CHECKPOINT_STEP = 3
_KILL_STEP = 6


def compare_layout(bench: Bench, layout: str) -> None:
    """One bf16 step under `layout`, against plain `transformers`. FSDP shards the actor in every layout."""

    def train_in_layout(bench: Bench, model: Path, workload: Workload, texts: list[str], changes: dict):
        _train_on_ranks(bench, prepare_run(bench, model, workload, texts, changes | _LAYOUTS[layout]))
        return read_steps(bench.folder / "run")

    compare_step(bench, bench.sizes.distributed, "bfloat16", train_in_layout)


def kill_and_resume(bench: Bench) -> None:
    """Kill rank 1 while rank 0 is in a collective, then resume and repeat the steps after the checkpoint.

    The second repeated step samples from weights that depend on the restored optimizer state.
    """
    model = checkpoint(bench.folder / "model", TINY, bench.device)
    changes = {
        f"{R}.dtype": "float32",  # In bf16, the order of the backward's atomic adds could change a token.
        f"{R}.max_num_seqs": 16,
        f"{A}.optim.lr": 1e-3,
        "trainer.save_freq": _CHECKPOINT_STEP,
        "trainer.rollout_data_dir": bench.folder / "rollouts",
    }
    texts = random_texts(list(range(5, 5 + 2 * _KILL_STEP)))
    overrides = prepare_run(bench, model, Workload(2, 4, 8, 0, 0), texts, changes)

    exit_codes, output = _run_ranks(bench, overrides, _KILL_STEP)
    assert exit_codes[1] == -signal.SIGKILL, f"Rank 1 ended before the kill:\n{output}"
    is_named = exit_codes[0] == 1 and "from rank 1 on node" in output
    bench.record("killed ranks named by the survivor", is_named)
    expected_log_probs = _read_repeated_log_probs(bench)

    _train_on_ranks(bench, overrides)
    difference = (_read_repeated_log_probs(bench) - expected_log_probs).abs().max()
    bench.record("log-prob difference after resume", difference)


def _read_repeated_log_probs(bench: Bench) -> torch.Tensor:
    """Read and delete the dumps of the steps between the checkpoint and the kill."""
    log_probs = []
    for step in range(_CHECKPOINT_STEP + 1, _KILL_STEP):
        path = bench.folder / "rollouts" / f"{step}.jsonl"
        log_probs += [json.loads(line)["log_probs"] for line in path.read_text().splitlines()]
        path.unlink()
    return torch.tensor(log_probs)


def _train_on_ranks(bench: Bench, overrides: list[str]) -> None:
    exit_codes, output = _run_ranks(bench, overrides)
    assert exit_codes == [0, 0], f"The ranks exited with {exit_codes}:\n{output}"


def _run_ranks(bench: Bench, overrides: list[str], kill_step: int = 0) -> tuple[list[int], str]:
    """Run the ranks as torchrun would. Returns their exit codes and their output, which is logged too."""
    store = host_store(LOOPBACK)
    variables = {
        "WORLD_SIZE": str(_RANK_COUNT),
        "LOCAL_WORLD_SIZE": str(_RANK_COUNT),
        "LOCAL_RANK": "0",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "OMP_NUM_THREADS": "1",
        "NCCL_DEBUG": "WARN",
        "NCCL_IB_DISABLE": "1",
    }
    command = [sys.executable, "-um", "gpu.rank", str(kill_step), *overrides]
    log_path = bench.folder / "log"
    log_offset = log_path.stat().st_size
    processes = []
    for rank in range(_RANK_COUNT):
        # NCCL rejects two ranks on one GPU unless it takes them to be on different hosts.
        rank_variables = {"RANK": str(rank), "NCCL_HOSTID": f"gpu-check-{rank}"}
        processes.append(subprocess.Popen(command, env=os.environ | variables | rank_variables))
    try:
        exit_codes = [process.wait(bench.stack_dump_time - time.monotonic()) for process in processes]
    except subprocess.TimeoutExpired:
        for process in processes:
            process.send_signal(signal.SIGUSR1)  # Logs the stacks of a rank that hangs.
        exit_codes = [process.wait() for process in processes]
    return exit_codes, log_path.read_bytes()[log_offset:].decode(errors="replace")
