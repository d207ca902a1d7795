"""What is checked, in which order, within what time and against which targets."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
DEFAULT_MINUTES = 20  # For the whole check on an H100.


class Card(NamedTuple):
    name: str
    gigabytes: float = 0
    ampere: bool = True  # Or later. Before it there is no bf16, and no Triton kernel or graph is used.

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @property
    def is_h100(self) -> bool:
        """The speed targets are for the SXM H100. An H200 is the same chip with faster memory."""
        return bool(re.search("H100 80GB HBM3|H200", self.name))

    @property
    def timeout_factor(self) -> int:
        """Multiplies the timeouts, which are given for an H100."""
        return 1 if self.is_h100 else 5


class Target(NamedTuple):
    relation: str  # "<=" or ">="
    bound: float
    on: str = "any"  # Or "gpu" or "h100". Elsewhere the figure is shown, and not judged.

    def binds(self, card: Card) -> bool:
        return {"any": True, "gpu": card.is_gpu, "h100": card.is_h100}[self.on]


@dataclass(frozen=True)
class Part:
    name: str
    call: tuple[str, ...]  # A module of this package, a function in it, and its arguments.
    deadline: float  # Seconds on an H100.
    targets: dict[str, Target]  # A part must record each of these figures, and may record more.
    alone: bool = False  # It reads a clock or the card's free memory.
    interpreted: bool = False  # On a CPU it can afford Triton's interpreter.
    sanitized: bool = False
    gigabytes: float = 0  # The smallest card that its workload is meant for.
    ampere: bool = False
    env: dict[str, str] = field(default_factory=dict)


def parts() -> list[Part]:
    """The most valuable come first, since the last ones lose whatever time the others overrun."""
    timeout = 300  # For the parts that run first, side by side. They are sized for two minutes.
    none, none_on_gpu, close = Target("<=", 0), Target("<=", 0, "gpu"), Target("<=", 2)
    sources = {path: path.read_text("utf-8") for path in sorted(ROOT.glob("tests/test_*.py"))}
    kernels = [
        Part(
            f"kernels-{path.stem.removeprefix('test_').removeprefix('kernels_')}",
            ("kernels", "rerun", str(path)),
            timeout,
            {"tests passed": Target(">=", 1, "gpu"), "tests failed": none},
            alone="mem_get_info" in source,
            ampere=True,
        )
        for path, source in sources.items()
        if "mark.kernel" in source
    ]
    parity = {
        "engine's log-prob error / transformers' own": close,
        "trainer's gap to the engine / transformers' error": close,
        "worst gradient's error / transformers' own": Target("<=", 3),
    }
    replay = {
        "samples changed by a remap": none,
        "log-prob error on new weights / transformers' own": close,
        "graphs captured again": none_on_gpu,
        "decode steps not replayed": none_on_gpu,
        "host syncs in steady decode": none_on_gpu,
    }
    sleep = {
        "least memory returned, %": Target(">=", 99),
        "memory lost over all cycles, MB": Target("<=", 16),
        "cycles with other samples": none,
    }
    step = {
        "update, TFLOP/s": Target(">=", 480, "h100"),
        "sleep, wake and sync, s": Target("<=", 0.15, "h100"),
    }
    decode = {
        "one sequence, ms a token": Target("<=", 5.9, "h100"),
        "small model, % of bandwidth": Target(">=", 70, "h100"),
        "long sequences, % of bandwidth": Target(">=", 85, "h100"),
        "groups, speed / unshared": Target(">=", 3, "h100"),
    }
    loop = {"trained tokens a second": Target(">=", 5000, "h100")}
    learns = {"first reward": Target("<=", 0.65), "last reward": Target(">=", 0.85)}
    trained, ahead = {"steps trained": Target(">=", 2)}, {"step, speed / TRL": Target(">=", 4, "h100")}
    parity_in_graphs = parity | {"graph replays": Target(">=", 1, "gpu"), "compile failures": none}
    two_steps = Target(">=", 2)
    text_features = {f"{name}, steps trained": two_steps for name in ("experts", "LoRA", "PPO")}
    served = {"tokens served": Target(">=", 1), "responses that differ from the CPU's": none}
    resume = {
        "killed ranks named by the survivor": Target(">=", 1),
        "log-prob difference after resume": Target("<=", 1e-3),
    }
    # torch's cache would hide an access that lands in a neighbouring tensor.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    expandable = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    layouts = [
        Part(f"nccl-{name}", ("distributed", "compare_layout", name), timeout, parity_in_graphs, ampere=True)
        for name in ("fsdp", "tensor", "pipeline", "ulysses")
    ]
    large_and_timed = {"alone": True, "gigabytes": 70}
    listed = [
        Part("overview-step", ("overview", "profile_step"), timeout, trained),
        Part("overview-decode", ("overview", "profile_decode"), timeout, {}, gigabytes=16),
        *layouts,
        Part("nccl-resume", ("distributed", "kill_and_resume"), timeout, resume),
        Part("features-text", ("features", "train_text_features"), timeout, text_features),
        Part(
            "features-images", ("features", "train_on_images"), timeout, {"images, steps trained": two_steps}
        ),
        Part("features-server", ("features", "query_server"), timeout, served),
        *kernels,
        Part("replay", ("sleeping", "replay"), timeout, replay, interpreted=True, ampere=True),
        Part("parity-bfloat16", ("parity", "compare", "bfloat16"), timeout, parity, ampere=True),
        Part("parity-float16", ("parity", "compare", "float16"), timeout, parity, interpreted=True),
        Part("learning", ("training", "learn"), timeout, learns),
        Part("step", ("training", "step"), 170, step, alone=True, gigabytes=38),
        Part("decode", ("decode", "measure"), 120, decode, interpreted=True, **large_and_timed),
        Part("decode-profile", ("decode", "profile"), 90, {}, **large_and_timed),
        Part("tuning-micro-batch", ("tuning", "sweep_micro_batch"), 90, {}, alone=True, gigabytes=38),
        Part("tuning-rows", ("tuning", "sweep_rows"), 60, {}, alone=True, gigabytes=38, ampere=True),
        Part("tuning-attention", ("tuning", "sweep_attention"), 170, {}, alone=True, ampere=True),
        Part("sleep-plain", ("sleeping", "cycle"), 90, sleep, alone=True),
        Part("sleep-expandable", ("sleeping", "cycle"), 90, sleep, alone=True, env=expandable),
        Part("trl", ("training", "trl"), 170, ahead, **large_and_timed),
        Part("capped", ("training", "capped"), 110, trained, alone=True, gigabytes=33),
        Part("loop", ("training", "measure_loop"), 200, loop, **large_and_timed),
        Part(
            "sanitizer",
            ("training", "briefly"),
            timeout,
            trained,
            interpreted=True,
            sanitized=True,
            env=uncached,
        ),
    ]
    return sorted(listed, key=lambda part: part.alone)


def select(names: list[str]) -> list[Part]:
    """A name also stands for every part that starts with it and a dash. No name stands for all."""
    known = {part.name: part for part in parts()}
    chosen = set() if names else set(known)
    for name in [*names, *["step"] * ("trl" in names)]:
        if not (found := {other for other in known if name in (other, other.partition("-")[0])}):
            raise SystemExit(f"There is no part named {name}. Choose from {', '.join(known)}.")
        chosen |= found
    return [part for name, part in known.items() if name in chosen]
