"""The flags that `rollout.serve` and `rollout.bench` share, under vLLM's names."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from rollout.serving.ranks import launch
from sharding.errors import exit_status

_DTYPES = {"half": "float16", "float": "float32"}
_HINTS = ("--disable-custom-all-reduce", "--enable-prefix-caching", "--enable-chunked-prefill")


def whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            span = f"from {least}" + f" to {most}" * (most < math.inf)
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {span}")
        return int(text)

    return read


count = whole(1)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
    return float(text)


def _object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")


def _limit(text: str) -> int:
    given = _object(text) if "{" in text else dict([text.rpartition("=")[::2]])
    return max((whole(0)(str(number)) for number in given.values()), default=0)


def make_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {program}", description=description, allow_abbrev=False)
    parser.set_defaults(program=program, max_queued_seqs=math.inf, hints=[])
    add = parser.add_argument
    add("model_tag", nargs="?", metavar="MODEL", help="a folder or a hub name")
    add("--model", help="the same")
    add(
        "--dtype",
        default="auto",
        type=lambda name: _DTYPES.get(name, name),
        help="bfloat16, float16 or float32",
    )
    add("--device", default="auto", choices=["auto", "cuda", "cpu"])
    add("--trust-remote-code", action="store_true")
    add("--max-model-len", type=count, help="default: the model's context, or what the KV cache holds")
    add("--max-num-seqs", type=count, default=1024, help="sequences that run at once on a replica")
    add("--max-num-batched-tokens", type=count, default=2048, help="tokens in a forward")
    add("--gpu-memory-utilization", type=float, help="the share of a device for weights and KV cache")
    add("--num-gpu-blocks-override", type=count, help="blocks of 16 tokens in the KV cache")
    add("--mm-processor-kwargs", type=_object, metavar="JSON", help="for the image or audio processor")
    add("--limit-mm-per-prompt", type=_limit, metavar="N", help='images or clips, also as {"image": N}')
    add("--enforce-eager", action="store_true", help="no CUDA graphs and no compiled layers")
    for kind in ("tensor", "pipeline", "data"):
        add(f"--{kind}-parallel-size", f"-{kind[0]}p", type=count, default=1, metavar="N")
    add("--distributed-executor-backend", choices=["ray", "mp"], help="either way, Ray starts the ranks")
    add("--max-restarts", type=whole(0), default=3, metavar="N", help="after a rank is lost")
    add("--heartbeat-timeout", type=_seconds, default=30, help="seconds until a silent rank counts as lost")
    add("--stall-timeout", type=_seconds, default=900, help="seconds until a stuck one does")
    for flag in _HINTS:
        add(flag, dest="hints", action="append_const", const=flag, help="has no effect")
    return parser


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> argparse.Namespace:
    """As in vLLM, a flag may have underscores for its dashes."""
    spelled = []
    for argument in sys.argv[1:] if arguments is None else arguments:
        flag, equals, value = argument.partition("=")
        spelled.append(flag.replace("_", "-") + equals + value if flag.startswith("--") else argument)
    options = parser.parse_args(spelled)
    if len({options.model, options.model_tag} - {None}) != 1:
        parser.error("name one model, as MODEL or with --model")
    options.model = options.model or options.model_tag
    if options.hints:
        print(f"No effect here: {', '.join(options.hints)}", file=sys.stderr)
    return options


def start(options: argparse.Namespace) -> int:
    return exit_status(lambda: launch(options.program, options), torch.OutOfMemoryError)
