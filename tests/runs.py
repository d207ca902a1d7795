"""Whole runs on a tiny model, through the command line's entry point."""

import json
import os
import subprocess
import sys
from pathlib import Path

from namespaces import isolated
from ranks import on_ranks
from safetensors.torch import load_file
from tiny import DEVICE

from trainer.main import main

A, M, R = (f"actor_rollout_ref.{node}" for node in ("actor", "model", "rollout"))
ROOT = Path(__file__).resolve().parents[1]

# Scores follow a hash of the response. Prompts whose number is in `tied` score alike.
REWARD = """
import zlib

def compute_score(solution_str, ground_truth, tied=()):
    noise = zlib.crc32(solution_str.encode()) % 100 / 100
    score = 0.3 if ground_truth in tied else noise
    return {"score": score, "other": len(solution_str) % 3}
"""


def write_rows(path, count, first=0):
    rows = [
        {
            "prompt": [{"role": "user", "content": f"q{number}" + "x" * (number * 7 % 23)}],
            "data_source": "toy",
            "reward_model": {"ground_truth": number},
        }
        for number in range(first, first + count)
    ]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Run:
    """Two steps of GRPO in fp32, four prompts by four samples, unless `overrides` say otherwise."""

    def __init__(self, folder, model, overrides=None, reward=REWARD, rows=40):
        folder.mkdir(exist_ok=True)
        self.folder, self.model, self.output = folder, model, folder / "run"
        (folder / "reward.py").write_text(reward)
        self.settings = {
            "data.train_files": write_rows(folder / "train.jsonl", rows),
            "data.train_batch_size": 4,
            "data.max_prompt_length": 40,
            "data.max_response_length": 20,
            "data.shuffle": False,
            "custom_reward_function.path": folder / "reward.py",
            "algorithm.adv_estimator": "grpo",
            f"{M}.path": model,
            f"{A}.optim.lr": 1e-3,
            f"{R}.n": 4,
            f"{R}.dtype": "float32",
            f"{R}.stop": "[a,e,i,o,u,A,E,I,O,U,x,y,z,X,Y,Z]",  # For lengths that differ.
            "trainer.device": DEVICE,
            "trainer.total_training_steps": 2,
            "trainer.default_local_dir": self.output,
            "trainer.rollout_data_dir": folder / "rollouts",
        } | (overrides or {})

    @property
    def arguments(self):
        return [f"{key}={value}" for key, value in self.settings.items() if value is not None]

    def main(self):
        return main(self.arguments)

    def train(self):
        assert self.main() == 0
        return self

    def spawn(self, ranks=1):
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-port=29500"]
        command = [sys.executable, *torchrun * (ranks > 1), "-m", "trainer.main", *self.arguments]
        several = ranks > 1 or self.settings.get("trainer.n_gpus_per_node") not in (None, 1)
        return subprocess.Popen(
            isolated(*command) if several else command,
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def train_on(self, ranks):
        assert on_ranks(ranks, main, self.arguments) == [0] * ranks
        return self

    def train_under_torchrun(self, ranks):
        process = self.spawn(ranks)
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0, output
        return self

    @property
    def metrics(self):
        return {line["step"]: line for line in read_lines(self.output / "metrics.jsonl")}

    @property
    def weights(self):
        return load_file(self.output / "huggingface" / "model.safetensors")

    def rollouts(self, step):
        return read_lines(self.folder / "rollouts" / f"{step}.jsonl")
