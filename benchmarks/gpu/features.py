"""Two steps with each feature that has device code of its own, and a request to the server."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from urllib.request import Request, urlopen

from workloads import Workload

from gpu.bench import TINY, Bench
from gpu.models import checkpoint, random_texts
from gpu.plan import ROOT
from gpu.training import A, R, count_trained_steps, train
from rollout import Engine, SamplingParams

_MODEL_KEY = "actor_rollout_ref.model"
_WORKLOAD = Workload(2, 4, 8, 0, 0)
_TEXT_LENGTHS = [5, 70, 32, 17]
_EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}
_OFFLOAD = {f"{A}.fsdp_config.param_offload": True, f"{A}.fsdp_config.optimizer_offload": True}
_TEXT_FEATURES = {
    "experts": (TINY | _EXPERTS, {f"{A}.router_replay.mode": "R3"}),
    "LoRA": (TINY, _OFFLOAD | {f"{_MODEL_KEY}.lora_rank": 8, f"{A}.use_kl_loss": True}),
    "PPO": (TINY, _OFFLOAD | {"algorithm.adv_estimator": "gae", "algorithm.use_kl_in_reward": True}),
}


def train_text_features(bench: Bench) -> None:
    for name, (shape, changes) in _TEXT_FEATURES.items():
        model = checkpoint(bench.folder / f"{name}-model", shape, bench.device)
        _train_feature(bench, name, model, changes)


def train_on_images(bench: Bench) -> None:
    """Qwen3-VL, from the tests' own tiny model and images."""
    sys.path.append(str(ROOT / "tests"))
    tiny_media = import_module("tiny_media")
    model = tiny_media.make_sensing(bench.folder / "model", "qwen3_vl")
    data_path = bench.folder / "images.jsonl"
    with data_path.open("w") as file:
        for index in range(len(_TEXT_LENGTHS)):
            image_path = bench.folder / f"{index}.png"
            tiny_media.picture(index).save(image_path)
            print(json.dumps({"prompt": "<image>?", "images": [str(image_path)]}), file=file)
    changes = {"data.train_files": data_path, "data.max_prompt_length": 200, f"{R}.dtype": "float32"}
    _train_feature(bench, "images", model, changes)


def _train_feature(bench: Bench, name: str, model: Path, changes: dict) -> None:
    """A step counts only if the engine's log-probs agree with the trainer's."""
    run_bench = replace(bench, folder=bench.folder / name)
    run_bench.folder.mkdir()
    changes = changes | {f"{R}.max_num_seqs": 16}
    lines = train(run_bench, model, _WORKLOAD, random_texts(_TEXT_LENGTHS), changes)
    bench.record(f"{name}, steps trained", count_trained_steps(lines))


def query_server(bench: Bench) -> None:
    """Compare the server's greedy tokens with those of an engine on the CPU, both in fp32."""
    model = checkpoint(bench.folder / "model", TINY | {"initializer_range": 0.2}, bench.device)
    [prompt] = random_texts([40])
    options = ["--port=0", "--dtype=float32", f"--device={bench.device.type}", "--max-num-seqs=16"]
    command = [sys.executable, "-um", "rollout.serve", model, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[0] for line in server.stdout if (match := re.search(r"http://\S+/v1", line)))
            body = {"model": str(model), "prompt": prompt, "temperature": 0, "return_token_ids": True}
            request = Request(f"{url}/completions", json.dumps(body).encode())
            request.add_header("Content-Type", "application/json")
            with urlopen(request) as response:
                token_ids = json.load(response)["choices"][0]["token_ids"]
        finally:
            server.terminate()
    engine = Engine.from_pretrained(model, dtype="float32", device="cpu", max_num_seqs=1)
    [[expected]] = engine.generate([prompt], SamplingParams(max_tokens=len(token_ids), temperature=0))
    bench.record("tokens served", len(token_ids))
    bench.record("responses that differ from the CPU's", token_ids != expected.token_ids)
