"""The peak memory that `trainer.dry_run` calculates, against the peak of the run itself.

python benchmarks/memory.py GSM8K_TRAIN.jsonl [key=value ...]
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

from measure import isolation
from step import command_for, run_hotbunk
from workloads import MODEL, WORKLOADS, write_prompts

# Every prompt is cut to the limit, so the run is the worst case that the plan describes.
FULL = ["data.max_prompt_length=96", "data.truncation=left", "data.max_response_length=64"]
CASES = {
    "GRPO": [],
    "GRPO with KL, recomputed": [
        "actor_rollout_ref.actor.use_kl_loss=true",
        "actor_rollout_ref.model.enable_gradient_checkpointing=true",
    ],
    "PPO": ["algorithm.adv_estimator=gae"],
    "GRPO on 2 ranks": ["trainer.n_gpus_per_node=2"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's train.jsonl, with question and answer")
    parser.add_argument("--model", default=MODEL)
    options, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, workload = Path(temporary), WORKLOADS["short"]
        write_prompts(folder / "prompts.jsonl", options.gsm8k, 16, examples=1)
        for name, keys in CASES.items():
            settings = [*FULL, *keys, *overrides]
            command = command_for(workload, options.model, folder, folder, 3)
            plan = subprocess.check_output([*command, *settings, "trainer.dry_run=true"], text=True)
            planned = float(re.findall(r"peak +([\d.]+) GiB", plan)[0])
            prefix = isolation() if "ranks" in name else ()
            lines, _ = run_hotbunk(workload, options.model, folder, 3, settings, prefix)
            measured = lines[-1]["perf/max_memory_reserved_gb"]
            print(
                f"{name}: {planned:.1f} GiB planned, {measured:.1f} measured ({planned / measured - 1:+.0%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
