"""The inside of a part's process: its device, its sizes, and where its figures go."""

import faulthandler
import json
import os
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from runpy import run_path
from typing import NamedTuple

import torch
from workloads import Workload

from gpu.fallback import run_with_fallback
from gpu.plan import ROOT


class DecodeWorkload(NamedTuple):
    prompt_count: int
    sample_count: int  # For each prompt.
    prompt_length: int


def _shape(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int, **more) -> dict:
    return {
        "model_type": "qwen2",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
    } | more


@dataclass(frozen=True)
class Sizes:
    """The defaults are a GPU's."""

    served: dict  # The model that decodes,
    trained: dict  # the one whose steps are timed,
    compared: dict  # and the one compared with transformers, whose weights are large enough to show faults.
    distributed: dict  # The same on two ranks. It is small, because they share a GPU and use TCP.
    dtype: str = "auto"
    cycles: int = 1000
    pool_bytes: int = 2**28  # Of the KV pool that sleeps so often.
    lengths: tuple[int, ...] = (37, 150, 333, 700)  # Of the prompts in comparisons.
    comparison: Workload = Workload(4, 8, 64, 0, 0)  # noqa: RUF009, as it is a tuple.
    step: Workload = Workload(64, 8, 512, 0, 16)  # noqa: RUF009
    step_prompt: int = 128
    cap: float = 32 * 2**30
    single: DecodeWorkload = DecodeWorkload(1, 1, 128)  # noqa: RUF009
    long: DecodeWorkload = DecodeWorkload(128, 1, 2000)  # noqa: RUF009
    groups: DecodeWorkload = DecodeWorkload(16, 16, 4000)  # noqa: RUF009
    rollout: DecodeWorkload = DecodeWorkload(64, 8, 128)  # noqa: RUF009
    swept_rows: tuple[int, ...] = (1, 16, 32, 64, 128, 192, 256, 384, 512)
    swept_tokens: tuple[int, ...] = (4096, 8192, 16384, 32768)
    window: int = 16  # Decode steps timed at once.
    copied_bytes: int = 2**31


TINY = _shape(2, 128, 256, 2, 1, 512, tie_word_embeddings=False)
_TOY = _shape(2, 64, 128, 2, 1, 512, initializer_range=0.15)
SIZES = {
    "cuda": Sizes(
        served=_shape(
            36, 4096, 12288, 32, 8, 151936, model_type="llama", tie_word_embeddings=False
        ),  # Qwen3-8B
        trained=_shape(28, 1536, 8960, 12, 2, 151936),  # Qwen2.5-1.5B
        compared=_shape(2, 1536, 8960, 12, 2, 151936, initializer_range=0.04),
        distributed=_shape(2, 512, 1024, 4, 2, 4096, initializer_range=0.06),
    ),
    "cpu": Sizes(
        served=_TOY | {"model_type": "llama", "tie_word_embeddings": False},
        trained=_TOY,
        compared=_TOY,
        distributed=_TOY,
        dtype="float32",  # Triton's interpreter has no bf16.
        cycles=20,
        pool_bytes=2**26,
        lengths=(5, 37),
        comparison=Workload(2, 3, 8, 0, 0),
        step=Workload(4, 4, 8, 0, 4),
        step_prompt=16,
        cap=float("inf"),
        single=DecodeWorkload(1, 1, 8),
        long=DecodeWorkload(2, 1, 40),
        groups=DecodeWorkload(1, 3, 70),
        rollout=DecodeWorkload(2, 2, 8),
        swept_rows=(1, 4, 16),
        swept_tokens=(24, 48),
        window=1,
        copied_bytes=2**24,
    ),
}


@dataclass(frozen=True)
class Bench:
    device: torch.device
    sizes: Sizes
    folder: Path  # This part's own. Its parent is shared by all parts.
    stack_dump_time: float  # By `time.monotonic`. A part that still runs then is about to be killed.

    def record(self, name: str, value: float) -> None:
        append_result(self.folder, "figures", name, float(value))

    def record_best(self, name: str, value: object) -> None:
        """Record the best `value` for the field `name` of `sharding/tuning.py`."""
        append_result(self.folder, "best", name, repr(value))


def append_result(part_directory: Path, kind: str, name: str, value: object) -> None:
    """Write at once, so that a later crash does not lose it. `kind` is a field of `PartResults`."""
    with (part_directory / f"{kind}.jsonl").open("a") as file:
        print(json.dumps([name, value]), file=file)


def main(device: str, folder: str, module: str, function: str, *arguments: str) -> None:
    faulthandler.enable()
    if os.environ.get("TRITON_INTERPRET"):
        run_path(str(ROOT / "tests/triton_aot.py"))["mend_interpreter"](import_module("pytest").MonkeyPatch())
    run = getattr(import_module(f"gpu.{module}"), function)
    seconds = float(sys.stdin.read() or 600)  # Sent at this part's turn. A wrapper may not pass it on.
    # In the environment, so that it holds for a rerun without a failed feature.
    default_time = str(time.monotonic() + 0.9 * seconds)
    stack_dump_time = float(os.environ.setdefault("GPU_CHECK_STACK_DUMP_TIME", default_time))
    faulthandler.dump_traceback_later(max(1, stack_dump_time - time.monotonic()))
    bench = Bench(
        device=torch.device("cuda:0" if device == "cuda" else device),
        sizes=SIZES[device],
        folder=Path(folder),
        stack_dump_time=stack_dump_time,
    )
    run_with_fallback(lambda: run(bench, *arguments), bench.folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
