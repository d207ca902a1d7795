"""Sleep and new weights under load, on one rank and on several, and the throughput benchmark."""

import asyncio
import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import httpx
import openai
import pytest
import torch
from namespaces import Machine, isolated, wait_until
from ranks import on_ranks
from runs import ROOT
from servers import CONTROLLED, serialised, serving
from test_engine import disturb
from tiny import load_plain, plain_log_probs

from rollout import bench

ASK = {"model": "tiny", "logprobs": 0, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
LAYOUTS = {"one": (1, []), "data x tensor": (4, ["-dp", 2, "-tp", 2]), "pipeline": (2, ["-pp", 2])}


@pytest.fixture(scope="module", params=LAYOUTS)
def running(request, tiny_llama):
    ranks, flags = LAYOUTS[request.param]
    with serving(tiny_llama, *CONTROLLED, "--num-gpu-blocks-override=120", *flags, ranks=ranks) as server:
        yield server


@pytest.fixture
def server(running, tiny_llama):
    assert running.push(load_plain(tiny_llama).state_dict(), 0).is_success
    assert running.http.post("/wake_up").json() == {"is_sleeping": False, "weight_version": 0}
    return running


def assert_serves(server, model, version):
    """Enough prompts to reach every replica."""
    reply = server.client.completions.create(prompt=["a", "hello", "x" * 40, "yo"], **ASK)
    assert reply.weight_version == version
    for choice in reply.choices:
        exact = plain_log_probs(model, choice.prompt_token_ids, choice.token_ids).tolist()
        assert choice.logprobs.token_logprobs == pytest.approx(exact, abs=1e-4)


def test_sleep_ends_open_requests_with_an_error_and_refuses_new_ones(server, tiny_llama):
    """F5."""
    with server.client.completions.create(prompt="a", max_tokens=1900, stream=True, **ASK) as stream:
        next(stream)
        assert server.http.post("/sleep").json()["is_sleeping"]
        with pytest.raises(openai.APIError, match="went to sleep"):
            list(stream)
    assert server.http.get("/is_sleeping").json()["is_sleeping"] and server.metric("sleeping") == 1
    with pytest.raises(openai.InternalServerError, match="/wake_up"):
        server.client.completions.create(prompt="a", **ASK)
    server.http.post("/wake_up").raise_for_status()
    assert_serves(server, load_plain(tiny_llama), 0)


@pytest.mark.parametrize("wakes_first", [False, True])
def test_dropped_weights_are_replaced_before_or_after_the_wake(server, tiny_llama, wakes_first):
    model = disturb(load_plain(tiny_llama))
    assert server.http.post("/sleep?level=2").json() == {"is_sleeping": True, "weight_version": None}
    if wakes_first:
        server.http.post("/wake_up").raise_for_status()
        with pytest.raises(openai.InternalServerError, match="/weights"):
            server.client.completions.create(prompt="a", **ASK)
    server.push(dict(model.named_parameters()), 7).raise_for_status()
    server.http.post("/wake_up").raise_for_status()
    assert_serves(server, model, 7)


def test_sleep_does_not_queue_behind_a_load_that_waits(server, tiny_llama):
    endless = {"prompt": "a", "n": 100, "max_tokens": 1900, "stream": True}
    with server.client.completions.create(**endless, **ASK) as stream, ThreadPoolExecutor() as pool:
        load = pool.submit(server.push, load_plain(tiny_llama).state_dict(), 3)
        time.sleep(0.5)
        server.http.post("/sleep").raise_for_status()
        assert load.result().is_success
        with pytest.raises(openai.APIError, match="went to sleep"):
            list(stream)


def test_an_error_in_the_engine_ends_the_program_with_its_cause(tiny_llama, monkeypatch):
    monkeypatch.setattr("rollout.runner.sample", Mock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        bench.main([str(tiny_llama), "--device=cpu"])


def test_bad_weights_change_nothing(server, tiny_llama):
    new, norm = disturb(load_plain(tiny_llama)).state_dict(), "model.norm.weight"
    bodies = {
        "not a safetensors file": serialised(new)[:-4],
        "were not sent": serialised({name: weight for name, weight in new.items() if name != norm}),
        "no weight named other": serialised(new | {"other": new[norm]}),
        "has shape (3,)": serialised(new | {norm: torch.ones(3)}),
        "is in torch.int64": serialised(new | {norm: new[norm].long()}),
        "not finite": serialised(new | {norm: new[norm].index_fill(0, torch.tensor(3), torch.nan)}),
        "are tied": serialised(new | {"lm_head.weight": new["lm_head.weight"] + 1}),
    }
    for words, body in bodies.items():
        reply = server.http.put("/weights?version=1", content=body)
        assert reply.status_code == 400 and words in reply.json()["error"]["message"]
    assert server.push(new, "x").status_code == 400
    assert server.http.put("/weights?version=1", content=bytes(20 << 20)).status_code == 413

    def cut_short():
        yield serialised(new)[:999]
        raise httpx.WriteError("The sender died.")

    with pytest.raises(httpx.WriteError):
        server.http.put("/weights?version=1", content=cut_short())
    assert_serves(server, load_plain(tiny_llama), 0)


def test_clients_that_drop_at_random_while_the_server_sleeps_and_takes_weights(server, tiny_llama):
    """Every reply that ends is from one version alone, and every block comes back."""
    models, ends, replies = [load_plain(tiny_llama), disturb(load_plain(tiny_llama))], Counter(), []

    async def listen(client, prompt, tokens):
        async with await client.completions.create(
            prompt=prompt, max_tokens=tokens, stream=True, **ASK
        ) as stream:
            replies.append([chunk async for chunk in stream])

    async def visit(client, draw):
        await asyncio.sleep(6 * draw.random())
        prompt, patience = "ab" * draw.randint(1, 30), draw.choice([0.3 * draw.random(), 600])
        try:
            await asyncio.wait_for(listen(client, prompt, draw.randint(1, 30)), patience)
            ends["answered"] += 1
        except TimeoutError:
            ends["dropped"] += 1
        except openai.APIError as error:
            ends["refused" if "sleep" in str(error) else repr(error)] += 1

    def govern():
        draw, version = random.Random(0), 0
        while ends.total() < 500:
            version += 1
            server.push(models[version % 2].state_dict(), version).raise_for_status()
            time.sleep(0.5 * draw.random())
            if version % 2:
                server.http.post("/sleep").raise_for_status()
                time.sleep(0.1 * draw.random())
                server.http.post("/wake_up").raise_for_status()

    async def crowd():
        async with server.connect() as client:
            await asyncio.gather(
                asyncio.to_thread(govern), *(visit(client, random.Random(n)) for n in range(500))
            )

    asyncio.run(crowd())
    server.wait_until_idle()
    assert ends.keys() == {"answered", "dropped", "refused"}
    for chunks in replies:
        parts = [chunk.choices[0] for chunk in chunks]
        ids, model = [t for part in parts for t in part.token_ids], models[chunks[-1].weight_version % 2]
        exact = plain_log_probs(model, parts[0].prompt_token_ids, ids).tolist()
        assert [p for part in parts for p in part.logprobs.token_logprobs] == pytest.approx(exact, abs=1e-4)


@pytest.fixture
def share_gpt(tmp_path):
    draw = random.Random(0)
    turns = [[{"value": "é" * draw.randint(1, 30)} for _ in range(draw.randint(1, 4))] for _ in range(60)]
    path = tmp_path / "share gpt.json"
    path.write_text(json.dumps([{"conversations": chat} for chat in turns], ensure_ascii=False), "utf-8-sig")
    return path


def bench_flags(model, dataset, output):
    flags = ["--model", model, "--dataset", dataset, "--num-prompts=30", "--output-json", output]
    return [*map(str, flags), "--device=cpu", "--dtype=float32"]


@pytest.mark.parametrize("layout", ["-pp", "-dp", pytest.param("-tp", marks=pytest.mark.long)])
def test_the_benchmark_gives_the_same_samples_in_every_layout(
    tiny_llama, share_gpt, tmp_path, capsys, layout
):
    assert bench.main(bench_flags(tiny_llama, share_gpt, tmp_path / "one.json")) == 0
    flags = [*bench_flags(tiny_llama, share_gpt, tmp_path / "two.json"), layout, "2"]
    if layout == "-tp":  # Through Ray.
        subprocess.run(isolated(sys.executable, "-m", "rollout.bench", *flags), cwd=ROOT, check=True)
    else:
        assert on_ranks(2, bench.main, flags) == [0, 0]
    one, two = (json.loads((tmp_path / name).read_text()) for name in ("one.json", "two.json"))
    assert one["token_ids"] == two["token_ids"]
    assert one["output_tokens"] == sum(len(sample) for [sample] in one["token_ids"])
    assert f"30 requests, {one['prompt_tokens']:,} prompt" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "words"), [("[]", "Only 0 prompts"), ('{"a": 1}\n{}', "not a ShareGPT file")]
)
def test_the_benchmark_explains_a_file_that_it_cannot_use(
    tiny_llama, share_gpt, tmp_path, capsys, text, words
):
    share_gpt.write_text(text)
    assert bench.main(bench_flags(tiny_llama, share_gpt, tmp_path / "out.json")) == 1
    assert words in capsys.readouterr().err


@pytest.mark.long
def test_under_ray_a_lost_rank_is_named_and_service_returns(tiny_llama, tmp_path):
    """F3."""
    ask = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:8000/v1/completions', %r).read())"
    ask, log = ask % b'{"prompt": "hi"}', tmp_path / "log"
    with Machine() as machine:
        command = [
            sys.executable,
            "-m",
            "rollout.serve",
            tiny_llama,
            "-tp",
            2,
            "--device=cpu",
            "--heartbeat-timeout=10",
        ]
        launcher = machine.start([*command, "--distributed-executor-backend", "ray"], log, cwd=ROOT)
        wait_until(lambda: "Serving" in log.read_text(), explain=log.read_text)
        assert "choices" in machine.run(sys.executable, "-c", ask)
        next(p for p in machine.processes() if p.environ().get("RANK") == "1").kill()
        wait_until(lambda: log.read_text().count("Serving") == 2, explain=log.read_text)
        assert "Lost rank 1" in log.read_text() and "choices" in machine.run(sys.executable, "-c", ask)
        launcher.terminate()
        assert launcher.wait(60) == 0
        machine.assert_empty()
