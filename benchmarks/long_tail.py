"""Rollout with drafting against rollout without, through `Engine`.

python benchmarks/long_tail.py [GSM8K_TRAIN.jsonl] [--workloads long-tail,...] [--batches N]

The two engines take turns at the same batches. In `long-tail` each sample is a request with a length of
its own, so that a group's samples end one by one, as in a real run. Responses run past the end token.
"""

import random
import time
from collections import Counter
from dataclasses import replace

from cli import make_parser, parse
from workloads import WORKLOADS, Workload, token_batches

from rollout import Engine, Request, SamplingParams

SHAPES = {"long-tail": Workload(4, 8, 1024), **WORKLOADS, "n=1": Workload(8, 1, 256)}
SHORTEST = 32


def tail_requests(workload: Workload, prompts: list[list[int]], seed: int) -> list[Request]:
    """Every batch has the same lengths, with a median of 76. A hard prompt tends to get the long ones."""
    noise = random.Random(seed)
    hardness = [noise.gauss(0, 1) for _ in prompts]
    samples = [(group, sample) for group in range(len(prompts)) for sample in range(workload.samples)]
    ranked = sorted(samples, key=lambda pair: noise.gauss(hardness[pair[0]], 1))
    requests = []
    for pair in samples:
        quantile = ranked.index(pair) / (len(samples) - 1)
        length = round(SHORTEST * (workload.new_tokens / SHORTEST) ** quantile**2)
        params = SamplingParams(max_tokens=length, seed=seed, ignore_eos=True)
        requests.append(Request(prompts[pair[0]], params, stream=pair))
    return requests


def even_requests(workload: Workload, prompts: list[list[int]], seed: int) -> list[Request]:
    params = SamplingParams(n=workload.samples, max_tokens=workload.new_tokens, seed=seed, ignore_eos=True)
    return [Request(ids, params, stream=(group,)) for group, ids in enumerate(prompts)]


def roll_out(engine: Engine, requests: list[Request]) -> tuple[Counter, list[list[int]]]:
    """Its figures and its responses. The engine sleeps between batches, as it does in training."""
    engine.wake()
    before, forwards, start = Counter(vars(engine.stats)), 0, time.perf_counter()
    tickets = [engine.submit(request) for request in requests]
    while engine.step():
        forwards += 1
    figures = Counter(vars(engine.stats), seconds=time.perf_counter() - start, forwards=forwards) - before
    engine.sleep()
    return figures, [completion.token_ids for ticket in tickets for completion in ticket.result()]


def main() -> None:
    parser = make_parser(__doc__, "long-tail", workloads=SHAPES)
    parser.add_argument("--batches", type=int, default=6, help="for each engine and workload")
    parser.add_argument("--temperature", type=float, default=1.0)
    options, results = parse(parser)
    if options.overrides:
        parser.error("No trainer runs here, so key=value has no effect.")
    engines = {on: Engine.from_pretrained(options.model, device="cpu", drafting=on) for on in (True, False)}
    for name in options.workloads:
        workload, make = SHAPES[name], tail_requests if name == "long-tail" else even_requests
        warm_up, *batches = token_batches(options.model, options.gsm8k, workload, 1 + options.batches)
        for engine in engines.values():
            roll_out(engine, make(workload._replace(new_tokens=2 * SHORTEST), warm_up, 0))
        totals, ratios, same = {on: Counter() for on in engines}, [], []
        for seed, prompts in enumerate(batches, 1):
            figures, responses = {}, {}
            for on in (True, False) if seed % 2 else (False, True):
                requests = [
                    replace(request, params=replace(request.params, temperature=options.temperature))
                    for request in make(workload, prompts, seed)
                ]
                figures[on], responses[on] = roll_out(engines[on], requests)
                totals[on] += figures[on]
            ratios.append(figures[False]["seconds"] / figures[True]["seconds"])
            same += [one == other for one, other in zip(*responses.values(), strict=True)]
        on, off = totals[True], totals[False]
        ratio, goal = off["seconds"] / on["seconds"], 1.3 if name == "long-tail" else 1 / 1.03
        text = (
            f"{ratio:.2f}x as fast with drafting (goal {goal:.2f}x: {'met' if ratio >= goal else 'MISSED'}), "
            f"and {min(ratios):.2f}x to {max(ratios):.2f}x by batch\n"
            f"  {on['seconds']:.1f} s and {on['forwards']:,} forwards, "
            f"against {off['seconds']:.1f} s and {off['forwards']:,}\n"
            f"  {on['sampled_tokens']:,} tokens sampled, {on['drafted_tokens']:,} drafted, "
            f"{on['accepted_tokens']:,} accepted; {sum(same)} of {len(same)} responses are the same"
        )
        results.add(name, text, ratio=ratio, by_batch=ratios, drafting=on, plain=off)


if __name__ == "__main__":
    main()
