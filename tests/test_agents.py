"""The user's own agent, written with libraries that we did not write."""

import json
import socket
import time
from unittest.mock import Mock

import pytest
from callers import assert_trained_as_sampled, episodes_of, turn_run
from runs import R, read_lines

from rollout import Engine
from sharding.errors import UserError

PRELUDE = """
import asyncio, json, os, time, zlib
import openai

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}

def score(text):
    return zlib.crc32(text.encode()) % 100 / 100

def connect(base_url, api_key):
    quick = openai.DefaultAsyncHttpxClient(verify=False)  # Loading certificates would eat into deadlines.
    return openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0, http_client=quick)

connect("http://127.0.0.1", "unused").chat.completions  # As would the imports that this makes.

async def run(*, row, base_url, api_key):
    async with connect(base_url, api_key) as client:
        async def ask(messages, **options):
            reply = await client.chat.completions.create(model="any", messages=messages, **options)
            return reply.choices[0].message
        return await act(row["prompt"], row["reward_model"]["ground_truth"], ask, client)
"""
TOOL_USER = """
async def act(chat, number, ask, client):
    for _ in range(3):
        if STREAMS:
            async with client.chat.completions.stream(model="any", messages=chat, tools=[ADD]) as stream:
                message = (await stream.get_final_completion()).choices[0].message
        else:
            message = await ask(chat, tools=[ADD], temperature=0)
        chat.append(message.model_dump(exclude_none=True))
        results = [{"role": "tool", "tool_call_id": c.id, "content": "3"} for c in message.tool_calls or ()]
        chat += results or [{"role": "user", "content": "Go on."}]
    return {"score": score(message.content or ""), "calls": sum(m["role"] == "tool" for m in chat)}
"""


@pytest.fixture
def dead_proxy(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        yield


def agent_run(folder, model, code, settings=None, **options):
    return turn_run(folder, model, {"agent.path": PRELUDE + code}, settings or {}, **options)


def test_replies_sent_back_unchanged_extend_one_row_whether_streamed_or_not(
    tmp_path, tiny_caller, capsys, dead_proxy
):
    """F23."""
    own = {"custom_reward_function.path": None}
    plain, streamed = (
        agent_run(tmp_path / str(on), tiny_caller, f"STREAMS = {on}\n{TOOL_USER}", own).train()
        for on in (False, True)
    )
    assert_trained_as_sampled(plain)
    rows = plain.rollouts(1)
    assert len(rows) == 16 and max(row["calls"] for row in rows) > 1
    assert [row["response_ids"] for row in streamed.rollouts(1)] == [row["response_ids"] for row in rows]
    assert capsys.readouterr().out.count("its own temperature") == 1


def test_rebuilt_prompts_and_calls_at_once_are_rows_of_one_episode(tmp_path, tiny_caller):
    """F27. The agent returns None, so the reward function scores its last answer."""
    code = """
async def act(chat, number, ask, client):
    first = await ask(chat, n=2)
    await asyncio.gather(*(ask([*chat, {"role": "user", "content": f"Part {n}"}]) for n in range(number)))
    await client.completions.create(model="", prompt="Sum up", max_tokens=3)
"""
    run = agent_run(tmp_path, tiny_caller, code).train()
    assert [len(own) for own in episodes_of(run.rollouts(1))] == [3 + n for n in range(4) for _ in range(4)]
    assert run.metrics[1]["reward/failures"] == 0
    assert_trained_as_sampled(run)


def test_agents_that_crash_hang_die_or_call_late_cost_only_their_own_episodes(tmp_path, tiny_caller):
    """F23, F5."""
    code = f"""
late = []

async def call_late(chat, client):
    await asyncio.sleep(2)
    async with connect(client.base_url, client.api_key) as own:
        for _ in range(20):
            await asyncio.sleep(0.2)
            try:
                await own.chat.completions.create(model="any", messages=chat)
            except openai.APIError as error:
                with open({str(tmp_path / "late")!r}, "a") as file:
                    print(json.dumps(type(error).__name__), file=file)

async def act(chat, number, ask, client):
    if number == 0:
        return 1.0
    text = (await ask(chat)).content
    if number == 1:
        raise KeyError("crash")
    if number == 2:
        await asyncio.sleep(999)
    if number == 3:
        late.append(asyncio.ensure_future(call_late(chat, client)))
    if number == 4:
        raise ConnectionError
    return "high" if number == 5 else score(text)
"""
    settings = {f"{R}.agent.timeout": 6, "data.train_batch_size": 8, "reward.retries": 1}
    run = agent_run(tmp_path, tiny_caller, code, settings).train()
    blames = {(row["gts"], row.get("failure", {}).get("blame")) for row in run.rollouts(1)}
    expected = {1: "response", 2: "response", 3: None, 4: "system", 5: "response", 6: None, 7: None}
    assert blames == set(expected.items()) and len(run.rollouts(1)) == 28
    assert run.metrics[1]["reward/left_out"] == 8
    assert set(read_lines(tmp_path / "late")) == {"AuthenticationError"}
    assert_trained_as_sampled(run)


@pytest.mark.long
def test_an_agent_that_blocks_its_process_takes_no_other_with_it(tmp_path, tiny_caller):
    code = """
async def act(chat, number, ask, client):
    text = (await ask(chat)).content
    if number == 0:
        time.sleep(999)
    return score(text)
"""
    run = agent_run(
        tmp_path, tiny_caller, code, {f"{R}.agent.timeout": 6, f"{R}.n": 2, f"{R}.agent.num_workers": 3}
    ).train()
    assert [(row["gts"], "failure" in row) for row in run.rollouts(1)] == [(n // 2, n < 2) for n in range(8)]


def test_waiting_for_the_model_does_not_count_against_the_deadline(tmp_path, tiny_caller, monkeypatch):
    step, began = Engine.step, []

    def late_step(engine):
        began[:] = began or [time.monotonic()] * bool(engine.open_requests)
        return bool(began) and time.monotonic() > began[0] + 8 and step(engine)

    monkeypatch.setattr(Engine, "step", late_step)
    code = "async def act(chat, number, ask, client):\n    return score((await ask(chat)).content)"
    settings = {f"{R}.agent.timeout": 5, "data.train_batch_size": 1, f"{R}.n": 2}
    assert agent_run(tmp_path, tiny_caller, code, settings).train().metrics[1]["reward/failures"] == 0


@pytest.mark.parametrize(
    ("key", "value", "end"),
    [("data.max_response_length", 20, "budget"), (f"{R}.multi_turn.max_assistant_turns", 2, "turns")],
)
def test_an_agent_that_never_stops_meets_the_episodes_limits(tmp_path, tiny_caller, key, value, end):
    """F22."""
    code = "async def act(chat, number, ask, client):\n    while True:\n        await ask(chat)"
    run = agent_run(tmp_path, tiny_caller, code, {key: value}).train()
    assert run.metrics[1][f"turns/ended_by_{end}"] == 1
    for own in episodes_of(run.rollouts(1)):
        assert (sum(len(row["response_ids"]) for row in own) if end == "budget" else len(own)) == value


def test_calls_at_once_and_stubborn_retries_meet_the_limits_too(tmp_path, tiny_caller):
    code = """
async def act(chat, number, ask, client):
    while number == 0:
        await asyncio.gather(ask(chat), asyncio.sleep(0.05), return_exceptions=True)
    if number == 1:
        await asyncio.gather(*(ask(chat) for _ in range(20)), return_exceptions=True)
        return 0.0
    await asyncio.gather(ask([{"role": "user", "content": "x" * 5000}]), return_exceptions=True)
    return score((await ask(chat)).content)
"""
    settings = {
        "data.max_response_length": 30,
        "data.train_batch_size": 3,
        f"{R}.n": 2,
        f"{R}.agent.timeout": 6,
    }
    episodes = episodes_of(agent_run(tmp_path, tiny_caller, code, settings).train().rollouts(1))
    assert all(sum(len(row["response_ids"]) for row in own) <= 30 for own in episodes)
    assert [own[0]["end_reason"] for own in episodes] == ["error"] * 2 + ["budget"] * 2 + ["answer"] * 2


def test_an_error_of_the_engine_is_not_blamed_on_the_policy(tmp_path, tiny_caller, monkeypatch, capsys):
    monkeypatch.setattr(Engine, "submit", Mock(side_effect=UserError("The server is down.")))
    code = "async def act(chat, number, ask, client):\n    await ask(chat)"
    assert agent_run(tmp_path, tiny_caller, code).main() == 1
    assert capsys.readouterr().err.endswith("Error: The server is down.\n")


def test_pydantic_ai_works_unchanged(tmp_path, tiny_caller):
    pytest.importorskip("pydantic_ai")
    code = """
from pydantic_ai import Agent, AgentRunError
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

async def act(chat, number, ask, client):
    agent, calls = Agent(OpenAIChatModel("any", provider=OpenAIProvider(openai_client=client))), []

    @agent.tool_plain
    def add(a: int, b: int) -> int:
        calls.append(a + b)
        return a + b

    try:
        text = (await agent.run(chat[0]["content"])).output
    except AgentRunError as error:  # A random model often tries its patience.
        text = str(error)
    return {"score": score(text), "sums": calls}
"""
    run = agent_run(tmp_path, tiny_caller, code, {"data.max_prompt_length": 3000}).train()
    rows = run.rollouts(1)
    assert run.metrics[1]["reward/failures"] == 0
    assert any(3 in row["sums"] and 0 in row["response_mask"] for row in rows), json.dumps(rows[0])
    assert_trained_as_sampled(run)
