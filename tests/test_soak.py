"""The five crashes that this project exists to end, at the scale of a CPU. `make soak` prints the figures."""

import ctypes
import gc
import json
import random
import sys
from functools import partial
from unittest.mock import Mock

import psutil
import pytest
from callers import turn_run
from namespaces import wait_until
from ranks import on_ranks
from runs import ROOT, A, R, read_lines
from servers import CONTROLLED, KEY, serving
from test_agents import PRELUDE
from test_engine_lifecycle import PoisonedRegion
from test_faults_cluster import HEAD, await_line, cluster  # noqa: F401
from test_media_turns import VOWELS, audio_dapo_command
from tiny import load_plain, make_model
from tiny_media import Plain, make_sensing, picture

from rollout import Engine, SamplingParams, bench
from rollout.media import reader
from trainer.main import main
from trainer.step import Stepper

pytestmark = pytest.mark.soak

# The most allowed.
GROWTH = {"MB in use": 5, "MB resident": 20, "threads": 0, "files": 0, "objects": 3000, "references": 0}


def allocated_bytes():
    """By glibc's count, in its heaps and in mappings of their own."""

    class Counts(ctypes.Structure):
        _fields_ = (("all", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Counts
    _, _, _, _, mapped, _, _, in_heaps, _, _ = mallinfo().all
    return mapped + in_heaps


@pytest.fixture
def show(record_property):
    return partial(record_property, "figure")


def vital_signs(engine):
    """The references are to the engine and to what sleeps."""
    runner = engine.runner
    watched = engine, runner.cache_region.data, runner.weights.region.data, *runner.weights.slots.values()
    gc.collect()
    process = psutil.Process()
    figures = (
        allocated_bytes() // 10**6,
        process.memory_info().rss // 10**6,
        process.num_threads(),
        process.num_fds(),
        len(gc.get_objects()),
        sum(map(sys.getrefcount, watched)),
    )
    return dict(zip(GROWTH, figures, strict=True))


def assert_flat(show, what, early, late, growth=GROWTH):
    changes = {name: late[name] - early[name] for name in GROWTH}
    show(f"{what}: " + ", ".join(f"{change:+,} {name}" for name, change in changes.items()))
    assert all(changes[name] <= most for name, most in growth.items())
    assert changes["references"] == 0


def main_with_signs(arguments, steps):
    signs, run = [], Stepper.run

    def measured(stepper, step):
        if step in steps:
            signs.append(vital_signs(stepper._models.engine))
        return run(stepper, step)

    # The cache of clips is made small, so that it is full before the first measure.
    Stepper.run, reader.INPUT_BYTES = measured, 1 << 20
    assert main(arguments) == 0
    return signs


def test_audio_dapo_on_four_ranks_for_300_steps(show, tmp_path):
    command = [*audio_dapo_command(tmp_path, 1300), "trainer.total_training_steps=300", "trainer.logger=[]"]
    command += [
        "data.max_response_length=32",
        "trainer.max_actor_ckpt_to_keep=1",
        f"{A}.ppo_mini_batch_size=4",
        f"{R}.n=4",
    ]
    command += [f"{A}.optim.lr=1e-6", "reward.num_workers=4", "data.val_files=[]", "trainer.test_freq=-1"]
    steps = 59, 119, 179, 239, 299
    for rank, signs in enumerate(on_ranks(4, main_with_signs, command, steps, seconds=3000)):
        show(f"Rank {rank}, MB resident at steps {steps}: {[sign['MB resident'] for sign in signs]}")
        # A CPU rank keeps what it frees, so its resident size also rises with each larger batch.
        assert_flat(show, "From the first to the last", signs[0], signs[-1], GROWTH | {"MB resident": 50})
    assert sum("actor/grad_norm" in line for line in read_lines(tmp_path / "run/metrics.jsonl")) == 300


def test_100_000_sleep_cycles(show, tmp_path):
    model = make_model(tmp_path, num_hidden_layers=1)
    engine = Engine.from_pretrained(model, dtype="float32", device="cpu", num_blocks=64)
    weights, signs = list(load_plain(model).named_parameters()), []
    expected = engine.generate([[5, 6]], SamplingParams(seed=0))[0][0].token_ids
    for cycle in range(1, 100_001):
        engine.sleep(level=1 + cycle % 2)
        engine.wake()
        if cycle % 2:
            engine.load_weights(weights)
        if cycle in (1000, 100_000):
            signs.append(vital_signs(engine))
    assert_flat(show, f"100,000 cycles on Python {sys.version.split()[0]}", *signs)
    assert engine.generate([[5, 6]], SamplingParams(seed=0))[0][0].token_ids == expected


SHOWER = """
from itertools import count
from tiny_media import picture
from verl.interactions.base import BaseInteraction
from verl.tools.schemas import ToolResponse

class Shower(BaseInteraction):
    '''It writes each picture's seed beside it.'''

    seeds = count(1000)

    async def generate_response(self, instance_id, messages, **_):
        seed = next(self.seeds)
        return len(messages) == 6, ToolResponse(text=f"[seed {seed}]", image=[picture(seed)]), 0.0, {}
"""


def test_1000_episodes_with_new_images_each_turn_on_a_tight_server(show, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "shower.py").write_text(SHOWER)
    model = make_sensing(tmp_path / "model", "qwen3_vl")
    for number in range(250):
        picture(number).save(tmp_path / f"{number}.png")
    rows = [{"prompt": "q", "images": [str(tmp_path / f"{n}.png")], "ground_truth": n} for n in range(250)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"multi_turn.interaction_config_path": "interaction: [{class_name: shower.Shower}]"}
    settings = {
        f"{R}.multi_turn.enable": True,
        f"{R}.stop": VOWELS,
        "data.train_files": tmp_path / "rows.jsonl",
    }
    settings |= {"data.train_batch_size": 50, "trainer.total_training_steps": 5, f"{A}.optim.lr": 0}
    settings |= {"data.max_prompt_length": 60, "data.max_response_length": 700, "trainer.logger": "[]"}
    with serving(model, *CONTROLLED, "-tp", 2, "-dp", 2, "--num-gpu-blocks-override=48", ranks=4) as server:
        run = turn_run(tmp_path, model, files, settings | {f"{R}.server_url": server.url}).train()
        server.wait_until_idle()
    plain, rows, worst = Plain(model), [row for step in range(1, 6) for row in run.rollouts(step)], 0
    for row in rows:
        seeds = [row["gts"], *(int(part.partition("]")[0]) for part in row["output"].split("[seed ")[1:])]
        exact = plain.log_probs(row["prompt_ids"], row["response_ids"], list(map(picture, seeds))).tolist()
        pairs = zip(row["response_mask"], row["log_probs"], exact, strict=True)
        worst = max(worst, *(abs(ours - theirs) for sampled, ours, theirs in pairs if sampled))
    three = sum(row["output"].count("[seed ") == 2 for row in rows)
    show(f"{len(rows):,} episodes, {three:,} of three turns. Largest gap {worst:.1e}")
    assert len(rows) == 1000 and three > 990 and worst < 1e-3


# It runs in the head's namespace, and writes a line for each request. One that hangs ends in "timeout".
WAVES = """
import asyncio, aiohttp

async def ask(session):
    body = {"prompt": "hi", "max_tokens": 48, "ignore_eos": True}
    try:
        async with session.post("http://127.0.0.1:8000/v1/completions", json=body) as reply:
            return reply.status
    except TimeoutError:
        return "timeout"
    except aiohttp.ClientError:
        return "refused"

async def main():
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(120)) as session:
        while True:
            print(*await asyncio.gather(*(ask(session) for _ in range(32))), sep="\\n", flush=True)
            await asyncio.sleep(0.2)

asyncio.run(main())
"""


def test_a_server_on_two_ray_nodes_outlives_a_cut_link(show, cluster, tmp_path, tiny_llama):  # noqa: F811
    cluster.start_ray(cluster.head, "--include-dashboard=false", cpus=2)
    cluster.start_ray(cluster.worker, cpus=2)
    log, answers = tmp_path / "log", tmp_path / "answers"
    flags = [tiny_llama, "-tp", 4, "--device=cpu", "--dtype=float16", "--heartbeat-timeout=15"]
    command = [sys.executable, "-m", "rollout.serve", *flags]
    server = cluster.head.start(command, log, cluster.env | {"RAY_ADDRESS": HEAD}, cwd=ROOT)
    await_line(log, "Serving")
    cluster.head.start([sys.executable, "-c", WAVES], answers)
    await_line(answers, "200", count=160)
    cluster.worker.set_link("down")
    await_line(log, "No heartbeat", "(192.0.2.2)")
    cluster.worker.set_link("up")
    await_line(log, "Serving", count=2)
    before = answers.read_text().count("200")
    wait_until(lambda: answers.read_text().count("200") >= before + 160, explain=log.read_text)
    outcomes = answers.read_text().split()
    show(f"Requests: { {kind: outcomes.count(kind) for kind in set(outcomes)} }")
    show(next(line for line in log.read_text().splitlines() if "No heartbeat" in line))
    assert "refused" in outcomes and "timeout" not in outcomes
    server.terminate()
    assert server.wait(120) == 0


def test_four_pipeline_stages_on_1000_requests_of_mixed_length(show, tmp_path):
    model, draw = make_model(tmp_path / "model", num_hidden_layers=4), random.Random(0)
    texts = ["".join(draw.choices("efghijklmn ", k=int(8 * 60 ** draw.random()))) for _ in range(2000)]
    chats = [
        {"conversations": [{"value": a}, {"value": b}]} for a, b in zip(texts[::2], texts[1::2], strict=True)
    ]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    results = {}
    for stages in (1, 4):
        flags = [
            model,
            "--dataset",
            tmp_path / "chats.json",
            "--num-prompts=1000",
            "-pp",
            stages,
            "--device=cpu",
        ]
        flags += ["--dtype=float32", "--num-gpu-blocks-override=1500", "--output-json", tmp_path / "out.json"]
        assert on_ranks(stages, bench.main, list(map(str, flags))) == [0] * stages
        results[stages] = json.loads((tmp_path / "out.json").read_text())
    differing = sum(a != b for a, b in zip(results[1]["token_ids"], results[4]["token_ids"], strict=True))
    show(f"{results[4]['output_tokens']:,} tokens. {differing} of 1,000 outputs differ from one stage's")
    assert differing == 0


UNRULY = """
import contextlib, random

late = set()

async def call_late(chat, client):
    await asyncio.sleep(0.5)
    async with connect(client.base_url, client.api_key) as own:
        for _ in range(5):
            await asyncio.sleep(0.3)
            try:
                await own.chat.completions.create(model="any", messages=chat)
            except openai.AuthenticationError:
                pass

async def act(chat, number, ask, client):
    size = 14_900 if number % 20 == 0 else random.randrange(2000)
    await ask([{"role": "user", "content": "x" * size}], max_tokens=8)
    text, fate = (await ask(chat, max_tokens=8)).content, random.random()
    if fate < 0.1:
        raise KeyError("crash")
    if fate < 0.11:
        await asyncio.sleep(999)
    if fate < 0.115:
        os._exit(1)
    if fate < 0.3:
        late.add(task := asyncio.ensure_future(call_late(chat, client)))
        task.add_done_callback(late.discard)
    if fate > 0.8:  # It leaves in the middle of a reply.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ask(chat, extra_body={"ignore_eos": True}), 0.02)
    return score(text)
"""


def test_100_steps_of_agents_that_crash_hang_and_call_late(show, tmp_path, monkeypatch):
    """Sleeping memory holds NaN, which any read would carry into the log-probs."""
    for module in ("weights", "runner"):
        monkeypatch.setattr(
            f"rollout.{module}.allocate_region", lambda size, *_: PoisonedRegion(Mock(), "", size, 0)
        )
    model = make_model(tmp_path / "model", max_position_embeddings=16_384)
    settings = {"data.max_prompt_length": 15_000, "data.max_response_length": 300, f"{R}.max_num_seqs": 16}
    settings |= {
        "trainer.total_training_steps": 100,
        f"{R}.n": 2,
        f"{R}.agent.timeout": 5,
        f"{A}.optim.lr": 1e-3,
    }
    settings |= {"trainer.logger": "[]", "trainer.rollout_data_dir": None}
    steps = turn_run(tmp_path, model, {"agent.path": PRELUDE + UNRULY}, settings).train().metrics.values()
    gap, longest = (
        max(step[name] for step in steps) for name in ("training/rollout_log_prob_gap", "prompt_length/max")
    )
    failures = sum(step["reward/failures"] for step in steps)
    show(
        f"{len(steps)} steps, {failures} failed episodes, prompts to {longest:,.0f} tokens. "
        f"Largest gap {gap:.1e}"
    )
    assert len(steps) == 100 and failures and longest > 14_900 and gap < 1e-3
