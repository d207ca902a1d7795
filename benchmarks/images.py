"""One GRPO step on images in hotbunk and in TRL, one after the other on this machine's CPU.

python benchmarks/images.py [GSM8K_TRAIN.jsonl] [--trl-python PYTHON] [--steps N] [key=value ...]

Each prompt is a question and a new picture, which SmolVLM takes as one tile. Both sides train the encoder.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from cli import make_parser, names_from, parse
from PIL import Image
from step import install, phases_of, run_hotbunk, run_trl, show_phases, verdict
from workloads import Workload, make_prompts

WORKLOAD = Workload(prompts=2, samples=8, new_tokens=64, trl_micro_batch=8)


def write_rows(folder: Path, gsm8k: Path, count: int) -> None:
    with (folder / "prompts.jsonl").open("w", encoding="utf-8") as rows:
        for number, prompt in enumerate(make_prompts(gsm8k, count, 0)):
            file, colours = (
                folder / f"{number}.jpg",
                np.random.default_rng(number).integers(0, 256, (6, 8, 3)),
            )
            Image.fromarray(colours.astype(np.uint8)).resize((640, 480)).save(file)
            print(json.dumps({"prompt": prompt, "image": str(file)}), file=rows)


def main() -> None:
    parser = make_parser(__doc__, "images")
    parser.set_defaults(model="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--peers", **names_from(["trl"]))
    parser.add_argument("--trl-python", help="an interpreter that has trl and pillow")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--dtype", default="bfloat16", help="float32 on a CPU without bf16 instructions")
    options, results = parse(parser)
    python = options.peers and (options.trl_python or install("trl"))
    with tempfile.TemporaryDirectory() as temporary:
        folder, model, steps, dtype = Path(temporary), options.model, options.steps, options.dtype
        write_rows(folder, options.gsm8k, WORKLOAD.prompts * steps)
        settings = [
            "data.mm_processor_kwargs.do_image_splitting=false",
            f"actor_rollout_ref.rollout.dtype={dtype}",
        ]
        lines, memory = run_hotbunk(WORKLOAD, model, folder, steps, settings + options.overrides)
        phases = phases_of(lines)
        results.add(
            "hotbunk", f"step {phases['step']:.2f} s, peak {memory:.1f} GB: {show_phases(phases)}", **phases
        )
        if python:
            seconds, memory = run_trl(python, WORKLOAD, model, folder, steps, dtype, dtype)
            ratio = seconds / phases["step"]
            text = f"step {seconds:.2f} s, peak {memory:.1f} GB, {ratio:.2f}x our time "
            text += verdict("3x", ratio >= 3)
            results.add("TRL", text, seconds=seconds, ratio=ratio)


if __name__ == "__main__":
    main()
