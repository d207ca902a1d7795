"""Episodes that wait 0.1 to 2 s between replies: each at its own pace, against all in lock-step.

python benchmarks/turns.py [GSM8K_TRAIN.jsonl] [--prompts N] [--turns N] [--tokens N]

A simulated user stands for the tools, since a small model seldom calls one. In lock-step its waits still run
at once and the prefix cache still serves, so only the barrier after each turn differs.
"""

import asyncio
import random
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from cli import make_parser, parse
from workloads import make_prompts

from rollout import Engine, Request, SamplingParams
from rollout.chat import ChatFormat
from rollout.episodes import EpisodeThread
from rollout.model import ModelSource
from trainer.config import load_settings
from trainer.records import Prompt
from trainer.turns.player import Player
from trainer.turns.verl_classes import BaseInteraction

SAMPLES = 8


class SlowUser(BaseInteraction):
    """Episodes are numbered as they start. Each has a list of waits, and stops when that is used up."""

    waits: list[list[float]]
    lock_step: bool

    def __init__(self, config):
        super().__init__(config)
        self.numbers, self.arrived = {}, Counter()

    async def start_interaction(self, instance_id=None, **_):
        self.numbers[instance_id] = len(self.numbers)

    async def generate_response(self, instance_id, messages, **_):
        waits, turn = self.waits[self.numbers[instance_id]], len(messages) // 2 - 1
        if turn == len(waits):
            return True, "", 0.0, {}
        await self._meet("replied", turn)
        await asyncio.sleep(waits[turn])
        await self._meet("answered", turn)
        return False, "Check that again.", 0.0, {}

    async def _meet(self, *place):
        self.arrived[place] += 1
        while self.lock_step and self.arrived[place] < sum(len(waits) > place[1] for waits in self.waits):
            await asyncio.sleep(0.005)


def roll_out(
    engine: Engine, source: ModelSource, prompts: list, tokens: int, users: Path
) -> tuple[float, int]:
    """Seconds, and tokens sampled."""
    keys = "actor_rollout_ref.rollout.multi_turn"
    settings = load_settings(
        [f"{keys}.enable=true", f"{keys}.interaction_config_path={users}", "data.max_response_length=2048"]
    )
    player, thread = Player(settings.config, source), EpisodeThread()
    thread.run(player.start(1, print))

    def submit(request: Request):
        """Every reply has the same length, and passes for one that ended."""
        ticket = engine.submit(replace(request, params=replace(request.params, max_tokens=tokens)))
        ticket.add_done_callback(
            lambda done: done.result().append(replace(done.result().pop(), finish_reason="stop"))
        )
        return ticket

    fixed, params = (
        SimpleNamespace(submit=submit, abort=engine.abort),
        SamplingParams(SAMPLES, 2048, seed=0, ignore_eos=True),
    )
    engine.sleep()
    engine.wake()
    start = time.perf_counter()
    groups = [
        thread.start(
            player.play(fixed, Prompt(ids, chat, "", None, {}, ""), [Request([], params, (number,))])
        )
        for number, (chat, ids) in enumerate(
            zip(prompts, ChatFormat(source.tokenizer).encode(prompts), strict=True)
        )
    ]
    while not all(group.done() for group in groups):
        if not engine.step():
            time.sleep(0.002)
    seconds = time.perf_counter() - start
    thread.close()
    return seconds, sum(episode.sampled for group in groups for episode in group.result())


def main() -> None:
    parser = make_parser(__doc__, "turns")
    parser.add_argument("--prompts", type=int, default=8, help=f"each has {SAMPLES} episodes")
    parser.add_argument("--turns", type=int, default=8, help="an episode has from one to so many waits")
    parser.add_argument("--tokens", type=int, default=16, help="in a reply")
    options, results = parse(parser)
    engine, draw = Engine.from_pretrained(options.model), random.Random(0)
    engine.generate(["Build the kernels."], SamplingParams(2, 3))
    counts = [draw.randint(1, options.turns) for _ in range(options.prompts * SAMPLES)]
    SlowUser.waits = [[draw.uniform(0.1, 2) for _ in range(count)] for count in counts]
    given, seconds = (
        (ModelSource.open(options.model), make_prompts(options.gsm8k, options.prompts, 0), options.tokens),
        {},
    )
    with tempfile.TemporaryDirectory() as folder:
        users = Path(folder, "users.yaml")
        users.write_text("interaction: [{class_name: __main__.SlowUser}]")
        for name, SlowUser.lock_step in ("own pace", False), ("lock-step", True):
            seconds[name], sampled = roll_out(engine, *given, users)
            results.add(name, f"{seconds[name]:.1f} s for {sampled:,} tokens", seconds=seconds[name])
    ratio, longest = seconds["lock-step"] / seconds["own pace"], max(map(sum, SlowUser.waits))
    results.add("speed", f"{ratio:.2f}x (goal 2x). One episode waits {longest:.1f} s in all.", ratio=ratio)


if __name__ == "__main__":
    main()
