"""Episodes in each tool call format, and the text that the reward function receives."""

import asyncio
import json
from functools import cache
from types import SimpleNamespace

import pytest
from callers import Script, make_fixed_reply_model, one_step, turn_run
from chat_templates import (
    FAMILIES,
    QUESTION,
    make_chat_tokenizer,
    make_family_tokenizer,
    make_metaspace_tokenizer,
)
from runs import R, Run
from tiny import END, TEMPLATE

from rollout import Request, SamplingParams
from rollout.chat import ChatFormat
from sharding.errors import UserError
from trainer.config import load_settings
from trainer.records import Prompt
from trainer.turns.player import Player
from trainer.turns.verl_classes import BaseTool, OpenAIFunctionToolSchema

MULTI_TURN = f"{R}.multi_turn"
WITH_TOOLS = f"{MULTI_TURN}.enable=true"


@cache
def load_config(*overrides):
    return load_settings(["data.max_prompt_length=20000", *overrides]).config


class AddTool(BaseTool):
    def get_openai_tool_schema(self):
        properties = {name: {"type": "integer", "description": "A term."} for name in "ab"}
        parameters = {"type": "object", "properties": properties}
        function = {"name": "add", "description": "Adds.", "parameters": parameters}
        return OpenAIFunctionToolSchema(type="function", function=function)

    async def execute(self, instance_id, parameters, **_):
        return str(parameters.pop("a") + parameters.pop("b")), 0.0, {}


def run_episode(
    tokenizer, responses, overrides=(WITH_TOOLS,), eos_ids=(END,), messages=(QUESTION,), log=print
):
    """Return one episode in which the model samples `responses`."""
    config = load_config(*overrides)
    player = Player(config, SimpleNamespace(tokenizer=tokenizer, eos_ids=frozenset(eos_ids), media=None))
    engine = Script(*map(tokenizer.encode, responses), tokenizer=tokenizer, end_ids=eos_ids)

    async def load_tools(_):
        player._toolbox.tools = {"add": AddTool({})} if config.rollout.multi_turn.enable else {}

    async def run():
        player._toolbox.load = load_tools
        await player.start(1, log)
        [prompt_ids] = ChatFormat(tokenizer).encode([list(messages)], [player.tools_for({}, "")])
        prompt = Prompt(prompt_ids, list(messages), "toy", 3, {}, "row 1")
        return await player.play(engine, prompt, [Request(prompt_ids, SamplingParams(max_tokens=2000))])

    return asyncio.run(run())[0]


def get_results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def get_sampled_text(tokenizer, episode):
    return tokenizer.decode(episode.answer().token_ids)


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_run_in_each_format_and_the_sampled_tokens_continue_one_trajectory(name):
    tokenizer = make_family_tokenizer(name)
    end_token = "<|call|>" if name == "harmony" else "<|end|>"
    call = FAMILIES[name].call
    truncated_call = call[: call.rindex("2")]
    responses = [call + end_token, truncated_call + end_token, call + end_token, "3<|end|>"]
    episode = run_episode(tokenizer, responses)
    first, error, last = get_results(episode)
    assert (first, last) == ("3", "3") and error.startswith("Error: a call could not be read: ")
    assert (episode.facts["tool_calls"], episode.facts["tool_errors"]) == (3, 1)
    assert len(episode.rows) == 1 and get_sampled_text(tokenizer, episode) == "".join(responses)


@pytest.mark.parametrize("template", [TEMPLATE, FAMILIES["hermes"].template], ids=["plain", "thinking"])
def test_a_drafted_call_does_not_run_and_its_reasoning_stays_in_the_trajectory(template):
    tokenizer = make_chat_tokenizer(template, FAMILIES["hermes"].special_tokens)
    call = FAMILIES["hermes"].call
    episode = run_episode(tokenizer, [f"<think>{call.replace('1', '7')}</think> {call}<|end|>", "3<|end|>"])
    assert (get_results(episode), len(episode.rows)) == (["3"], 1)


def test_a_template_that_drops_reasoning_starts_a_new_trajectory():
    tokenizer = make_chat_tokenizer(TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))
    episode = run_episode(tokenizer, [f"<think>Hm.</think>{FAMILIES['hermes'].call}<|end|>", "3<|end|>"])
    assert len(episode.rows) == 2 and "Hm." not in tokenizer.decode(episode.rows[1].prompt_ids)


def test_the_format_of_verls_stock_config_does_not_break_another_template():
    overrides = [WITH_TOOLS, f"{MULTI_TURN}.format=hermes"]
    notices = []
    responses = [FAMILIES["qwen3_xml"].call + "<|end|>", "3<|end|>"]
    episode = run_episode(make_family_tokenizer("qwen3_xml"), responses, overrides, log=notices.append)
    assert get_results(episode) == ["3"]
    assert "format hermes, but the prompt asks for qwen3_xml" in notices[0]


def test_an_unknown_format_is_rejected_at_start(tmp_path, tiny_llama, capsys):
    assert Run(tmp_path, tiny_llama, {f"{MULTI_TURN}.format": "xml", "trainer.dry_run": True}).main() == 1
    assert f"{MULTI_TURN}.format is 'xml'. Choose from deepseek_v3, " in capsys.readouterr().err


def test_a_template_that_rejects_a_second_turn_is_found_at_start():
    tokenizer = make_chat_tokenizer(
        "{% if messages[2] %}{{ raise_exception('One turn') }}{% endif %}" + TEMPLATE
    )
    with pytest.raises(UserError, match="One turn"):
        run_episode(tokenizer, [])


def test_a_response_that_the_template_rejects_fails_only_its_episode():
    check = "{% if '%' in messages | string %}{{ raise_exception('No percent sign') }}{% endif %}"
    episode = run_episode(make_chat_tokenizer(check + TEMPLATE), [f"%{FAMILIES['hermes'].call}<|end|>"])
    assert episode.grade.failure.blame == "response" and "No percent sign" in episode.grade.failure.detail


@pytest.mark.parametrize("has_turns", [False, True])
@pytest.mark.parametrize(("skips", "expected"), [(True, "Hm.3"), (False, "<think>Hm.</think>3")])
def test_special_think_tags_reach_the_reward_function_or_a_notice_says_how(has_turns, skips, expected):
    overrides = [f"reward.skip_special_tokens={skips}", f"{MULTI_TURN}.enable={has_turns}"]
    notices = []
    episode = run_episode(
        make_family_tokenizer("hermes"), ["<think>Hm.</think>3<|end|>"], overrides, log=notices.append
    )
    assert episode.text == expected
    notice = "<think>, </think> are removed from the text that the reward function receives"
    assert [notice in line and "reward.skip_special_tokens=false" in line for line in notices] == [
        True
    ] * skips


def test_the_reward_function_receives_no_leading_metaspace():
    tokenizer = make_metaspace_tokenizer()
    assert run_episode(tokenizer, ["4<|end|>"], overrides=()).text == "4"


REWARD = "def compute_score(solution_str): return {'score': 1.0, 'text': solution_str}"
AGENT = """
import httpx

async def run(*, row, base_url, api_key):
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {api_key}"}, verify=False) as client:
        reply = await client.post(f"{base_url}/chat/completions", json={"messages": row["prompt"]})
    assert reply.json()["choices"][0]["message"]["content"].startswith("<answer>4")
"""


@pytest.mark.parametrize("files", [{}, {"agent.path": AGENT}], ids=["single turn", "agent"])
def test_the_reward_function_receives_the_sampled_stop_string(tmp_path, files):
    tokenizer = make_chat_tokenizer(TEMPLATE)
    tokenizer.add_tokens(["<answer>", "</answer>"])
    model = make_fixed_reply_model(tmp_path / "model", tokenizer, ["<answer>", "4", "</answer>", "!"])
    settings = {f"{R}.stop": "['</answer>']", "data.train_batch_size": 1, f"{R}.n": 2}
    run = turn_run(tmp_path, model, files, settings, reward=REWARD).train()
    assert {(row["text"], row["output"]) for row in run.rollouts(1)} == {("<answer>4</answer>",) * 2}


TOOL_AGENT = """
import httpx

async def run(*, row, base_url, api_key):
    messages = row["prompt"]
    body = {"messages": messages, "tools": [{"function": {"name": "add"}}]}
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {api_key}"}, verify=False) as client:
        for _ in range(3):
            response = await client.post(f"{base_url}/chat/completions", json=body)
            message = response.json()["choices"][0]["message"]
            [call] = message["tool_calls"]
            messages.append({"role": "assistant", "content": message["content"], "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": "3"})
    return {"score": 1.0, "reasoning": message["reasoning"], "arguments": call["function"]["arguments"]}
"""


def test_an_agent_that_omits_the_reasoning_from_its_history_continues_one_trajectory(tmp_path):
    tokenizer = make_family_tokenizer("qwen3_xml")
    parts = ["<think>Hm.</think>", FAMILIES["qwen3_xml"].call]
    tokenizer.add_tokens(parts)
    model = make_fixed_reply_model(tmp_path / "model", tokenizer, parts)
    settings = {"data.train_batch_size": 1, f"{R}.n": 2}
    rows = turn_run(tmp_path, model, {"agent.path": TOOL_AGENT}, settings).train().rollouts(1)
    assert [(row["reasoning"], row["arguments"]) for row in rows] == [("Hm.", '{"a": 1, "b": 2}')] * 2
    assert [sum(row["response_mask"]) for row in rows] == [9, 9]


def test_a_dropped_system_message_is_rejected_at_start(tmp_path, capsys):
    tokenizer = make_chat_tokenizer(TEMPLATE.replace("in messages", "in messages if m.role != 'system'"))
    run = one_step(tmp_path, make_fixed_reply_model(tmp_path / "model", tokenizer, ["4"]))
    row = {"prompt": [{"role": "system", "content": "s"}, QUESTION], "ground_truth": 1}
    run.settings["data.train_files"].write_text(f"{json.dumps(row)}\n" * 4)
    assert run.main() == 1
    assert "role 'system'" in capsys.readouterr().err and not (run.output / "metrics.jsonl").exists()
