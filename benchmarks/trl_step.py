"""TRL's side of step.py, at the fastest setting that we know. It needs an interpreter with TRL."""

import json
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset, Image
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import Workload, hash_reward


class Clock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self._start = time.perf_counter()

    def on_step_end(self, *_, **__):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._start)


def main(sizes, model, folder, steps, weights, compute, device):
    workload, folder, clock = Workload(*json.loads(sizes)), Path(folder), Clock()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for every new length in decoding.
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        model_init_kwargs={"dtype": weights},
        bf16=weights != compute,
        use_cpu=device == "cpu",
        gradient_checkpointing=False,
        beta=0.0,
        learning_rate=1e-6,
        num_generations=workload.samples,
        per_device_train_batch_size=workload.trl_micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.samples // workload.trl_micro_batch,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"min_new_tokens": workload.new_tokens},
        max_steps=int(steps),
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    rows = [json.loads(line) for line in (folder / "prompts.jsonl").read_text("utf-8").splitlines()]
    data, processor = Dataset.from_list(rows), None
    if "image" in data.column_names:
        data = data.cast_column("image", Image())
        processor = AutoProcessor.from_pretrained(model, do_image_splitting=False, padding_side="left")
    GRPOTrainer(model, hash_reward, config, data, processing_class=processor, callbacks=[clock]).train()
    (folder / "trl.json").write_text(json.dumps(clock.seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
