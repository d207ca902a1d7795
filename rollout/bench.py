"""Measures offline throughput, on random prompts or on the first turns of a ShareGPT file."""

import argparse
import asyncio
import json
import random
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from rollout.serving.options import count, make_parser, parse, start
from rollout.serving.ranks import Service
from rollout.types import Request, SamplingParams
from sharding.errors import UserError, brief

_SHORTEST = 4  # Tokens of a ShareGPT prompt or reply.


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser("rollout.bench", __doc__)
    add = parser.add_argument
    add("--dataset", "--dataset-path", type=Path, help="a ShareGPT file. Default: random prompts")
    add("--num-prompts", type=count, default=256)
    add("--input-len", type=count, default=128, help="of a random prompt")
    add("--output-len", type=count, help="default: that of the file's reply, or 128")
    add("--n", type=count, default=1, help="samples of each prompt")
    add("--seed", type=int, default=0)
    add("--output-json", type=Path, help="gets the figures, and every sample's token ids")
    options = parse(parser, arguments)
    if options.dataset and not options.dataset.is_file():
        parser.error(f"there is no file at {options.dataset}")
    if options.output_json and (options.output_json.is_dir() or not options.output_json.parent.is_dir()):
        parser.error(f"{options.output_json} must name a file in a folder that exists")
    return start(options)


async def run(service: Service) -> None:
    options, source, pool, stop = service
    shapes = (
        _from_file(options, source.tokenizer)
        if options.dataset
        else _random(options, source.tokenizer, pool.max_len)
    )
    chosen = list(
        islice((shape for shape in shapes if len(shape[0]) + shape[1] <= pool.max_len), options.num_prompts)
    )
    if len(chosen) < options.num_prompts:
        raise UserError(
            f"Only {len(chosen):,} prompts fit in {pool.max_len:,} tokens with their replies. "
            "Lower --num-prompts or the lengths."
        )
    requests = [
        Request(ids, SamplingParams(options.n, length, seed=options.seed, ignore_eos=True), (number,))
        for number, (ids, length) in enumerate(chosen)
    ]

    async def generate(requests: list[Request]) -> dict[int, Any]:
        async with pool.run(requests) as updates:
            return {number: samples async for number, samples in updates}

    # So that kernels are built before the clock starts. These prompts are too short to be cached.
    await generate(
        [Request([n], SamplingParams(2, min(3, pool.max_len - 1))) for n in range(options.data_parallel_size)]
    )
    began, task = time.perf_counter(), asyncio.ensure_future(generate(requests))
    while not (await asyncio.wait([task], timeout=0.1))[0]:
        if stop.number:
            task.cancel()
            stop.raise_if_asked()
    seconds, groups = time.perf_counter() - began, [samples for _, samples in sorted(task.result().items())]
    given = sum(len(ids) for ids, _ in chosen)
    sampled = sum(len(sample.token_ids) for samples in groups for sample in samples)
    print(
        f"{len(groups):,} requests, {given:,} prompt and {sampled:,} output tokens in {seconds:.2f} s\n"
        f"Throughput: {len(groups) / seconds:,.2f} requests/s, "
        f"{(given + sampled) / seconds:,.1f} total tokens/s, {sampled / seconds:,.1f} output tokens/s"
    )
    if options.output_json:
        figures = {"seconds": seconds, "prompt_tokens": given, "output_tokens": sampled}
        token_ids = [[sample.token_ids for sample in samples] for samples in groups]
        options.output_json.write_text(json.dumps(figures | {"token_ids": token_ids}))


def _random(options: argparse.Namespace, tokenizer: Any, max_len: int) -> Iterator[tuple[list[int], int]]:
    """Prompts, each with the length of its reply."""
    draw = random.Random(options.seed)
    for _ in range(options.num_prompts if options.input_len < max_len else 0):
        yield draw.choices(range(tokenizer.vocab_size), k=options.input_len), options.output_len or 128


def _text(value: str) -> str:
    """Real files hold emoji that were cut in half, which no tokenizer takes."""
    return str.encode(value, errors="replace").decode()


def _from_file(options: argparse.Namespace, tokenizer: Any) -> Iterator[tuple[list[int], int]]:
    try:
        chats = [row["conversations"] for row in json.loads(options.dataset.read_bytes())]
        pairs = [[_text(turn["value"]) for turn in chat[:2]] for chat in chats if len(chat) > 1]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{options.dataset} is not a ShareGPT file ({type(error).__name__}: {brief(error)}). "
            'It must be a list, like [{"conversations": [{"value": "Hi"}, {"value": "Hello"}]}].'
        ) from None
    random.Random(options.seed).shuffle(pairs)
    for pair in pairs:
        prompt, reply = tokenizer(pair, verbose=False)["input_ids"]
        if min(len(prompt), len(reply)) >= _SHORTEST:
            yield prompt, options.output_len or len(reply)


if __name__ == "__main__":
    sys.exit(main())
