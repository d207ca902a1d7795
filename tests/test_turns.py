"""Tools, simulated users and verl's loops, in whole runs and against a scripted engine."""

import asyncio
import json
from itertools import groupby
from types import ModuleType

import pytest
import torch
from callers import ADD, STRIPPING, Script, assert_trained_as_sampled, call, episodes_of, turn_run
from runs import A, M, R, read_lines
from tiny import END, make_tokenizer
from transformers import AutoTokenizer

from rollout import Request, SamplingParams
from rollout.chat import ChatFormat
from rollout.model import ModelSource
from trainer.config import load_settings
from trainer.records import Prompt
from trainer.rewards.pool import Request as WorkerRequest
from trainer.turns.module_state import ModuleState
from trainer.turns.player import Player
from trainer.turns.toolbox import FunctionTool
from trainer.turns.verl_classes import provide_verl_classes

T, ON = f"{R}.multi_turn", {f"{R}.multi_turn.enable": True}
TOOLS = '''
import time

def add(a: int, b: int):
    """Adds."""
    return {"sum": a + b}

async def fail():
    raise SystemExit("no")

def hang():
    time.sleep(30)
'''
REWARD = """
import zlib

def compute_score(solution_str, messages, extra_info):
    results = [m["content"] for m in messages if m["role"] == "tool"]
    assert extra_info["num_turns"] == 2 * sum(m["role"] == "assistant" for m in messages)
    return {"score": zlib.crc32(solution_str.encode()) % 100 / 100, "results": results}
"""


def stretches(row, tokenizer, trained):
    pairs = groupby(zip(row["response_mask"], row["response_ids"], strict=True), key=lambda pair: pair[0])
    return [tokenizer.decode([token for _, token in run]) for mask, run in pairs if mask == trained]


def test_calls_that_work_and_calls_that_fail_all_become_masked_observations(tmp_path, tiny_caller):
    """F21."""
    settings = ON | {f"{T}.timeout": 0.3, f"{T}.max_assistant_turns": 4, f"{R}.n": 8}
    run = turn_run(
        tmp_path, tiny_caller, {"multi_turn.function_tool_path": TOOLS}, settings, reward=REWARD
    ).train()
    assert_trained_as_sampled(run)
    rows, metrics, tokenizer = run.rollouts(1), run.metrics[1], AutoTokenizer.from_pretrained(tiny_caller)
    assert len(rows) == 32 and metrics["reward/failures"] == 0 and metrics["training/num_turns/max"] == 8
    results = [result for row in rows for result in row["results"]]
    for words in (
        '{"sum": 3}',
        "SystemExit",
        "timed out",
        "no tool named 'absent'",
        "'c'",
        "could not be read",
    ):
        assert any(words in result for result in results), words
    assert 0 < metrics["turns/tool_errors"] < metrics["turns/tool_calls"]
    for row in rows:
        assert all(text.startswith("<|user|><tool_response>") for text in stretches(row, tokenizer, 0))
        assert not any("tool_response" in text for text in stretches(row, tokenizer, 1))
        assert len(row["response_ids"]) <= 500
    assert '"description": "Adds."' in rows[0]["input"]


@pytest.mark.parametrize(
    "split", [{}, {f"{A}.ppo_micro_batch_size_per_gpu": 3}, {f"{A}.ppo_max_token_len_per_gpu": 100}], ids=str
)
def test_a_template_that_rewrites_history_starts_new_rows(tmp_path, tiny_caller, split):
    """F20, F27."""
    settings = (
        ON
        | split
        | {
            f"{T}.timeout": 0.2,
            f"{T}.max_assistant_turns": 3,
            f"{M}.custom_chat_template": json.dumps(STRIPPING),
        }
    )
    run = turn_run(tmp_path, tiny_caller, {"multi_turn.function_tool_path": TOOLS}, settings).train()
    assert {len(own) for own in episodes_of(run.rollouts(1))} >= {1, 3}
    assert_trained_as_sampled(run)


def test_an_episode_in_several_packs_has_the_gradient_of_one(tmp_path, tiny_caller):
    """GSPO's second update depends on the mean over all of an episode's rows."""
    settings = ON | {f"{T}.max_assistant_turns": 3, f"{M}.custom_chat_template": json.dumps(STRIPPING)}
    settings |= {f"{A}.policy_loss.loss_mode": "gspo", f"{A}.ppo_epochs": 2, f"{A}.entropy_coeff": 0.1}
    settings |= {f"{A}.loss_agg_mode": "seq-mean-token-mean", "data.train_batch_size": 2}
    files = {"multi_turn.function_tool_path": "def add(a, b): return a + b"}
    whole, apart = (
        turn_run(
            tmp_path / str(n), tiny_caller, files, settings | {f"{A}.ppo_max_token_len_per_gpu": n}
        ).train()
        for n in (100_000, 100)
    )
    assert max(map(len, episodes_of(whole.rollouts(1)))) == 3
    torch.testing.assert_close(apart.weights, whole.weights, atol=2e-5, rtol=1e-4)


def test_the_tools_count_towards_a_prompts_length(tmp_path, tiny_caller, capsys):
    files = {"multi_turn.function_tool_path": "def add(a, b): return a + b"}
    settings = ON | {"data.max_prompt_length": 100, f"{T}.max_assistant_turns": 2}
    assert turn_run(tmp_path, tiny_caller, files, settings | {"trainer.dry_run": True}).main() == 1
    assert "over the limit of 100" in capsys.readouterr().err
    run = turn_run(tmp_path, tiny_caller, files, settings | {"data.truncation": "left"}).train()
    assert {len(row["prompt_ids"]) for row in run.rollouts(1)} == {100}
    assert_trained_as_sampled(run)


VERL_CODE = """
import json
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.interactions.base import BaseInteraction
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

events = []

class New(BaseTool):
    async def create(self, instance_id=None, **kwargs):
        events.append(("create", kwargs["create_kwargs"]))
        return "id", ToolResponse()
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=str(sum(parameters.values()))), 0.5, {}
    async def release(self, instance_id, **kwargs):
        events.append(("release", instance_id))

class Old(New):
    async def create(self, instance_id=None, ground_truth=None, **kwargs):
        events.append(("create", {"ground_truth": ground_truth}))
        return "id"
    async def execute(self, instance_id, parameters, **kwargs):
        return str(sum(parameters.values())), 0.5, {}

class AgainInteraction(BaseInteraction):
    async def generate_response(self, instance_id, messages, **kwargs):
        return len(messages) > 4, self.config["say"], 0.25, {}

class Cutter(AgentLoopBase):
    async def run(self, sampling_params, **row):
        from verl.utils.profiler import simple_timer
        from verl.utils.reward_score import gsm8k

        ids, mask = [5], []
        for trained in (0, row["reward_model"]["ground_truth"] % 3 > 0):
            with simple_timer("generate", {}):
                out = await self.server_manager.generate("r", prompt_ids=ids, sampling_params=sampling_params)
            kept = out.token_ids[:2]
            ids, mask = ids + kept + [7], mask + [trained] * len(kept) + [0]
        tokens = {"prompt_ids": [5], "response_ids": ids[1:], "response_mask": mask}
        return AgentLoopOutput(**tokens, reward_score=sum(ids) % 10, extra_fields={"tool_calls": ["none"]})

class Twice(AgentLoopBase):
    async def run(self, sampling_params, **row):
        chat, generate = row["raw_prompt"], self.server_manager.generate
        prompt = await self.apply_chat_template(chat)
        ids, mask = list(prompt), []
        for trained in (0, 1, 1):
            out = await generate(request_id="r", prompt_ids=ids, sampling_params=sampling_params)
            ids, mask = ids + out.token_ids + [7, 8], mask + [trained] * len(out.token_ids) + [1, 0]
        assert self.config.actor_rollout_ref.rollout.n == 4
        tokens = {"prompt_ids": prompt, "response_ids": ids[len(prompt):], "response_mask": mask}
        return AgentLoopOutput(**tokens, reward_score=sum(ids) % 10)
"""


@pytest.fixture
def verl_code(tmp_path, monkeypatch):
    """The name of an importable module of verl plugins."""
    name = f"plugins_{abs(hash(tmp_path))}"
    (tmp_path / f"{name}.py").write_text(VERL_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    return name


def test_a_simulated_user_answers_until_it_stops(tmp_path, tiny_caller, verl_code):
    users = f"interaction: [{{class_name: {verl_code}.AgainInteraction, config: {{say: More}}}}]"
    run = turn_run(tmp_path, tiny_caller, {"multi_turn.interaction_config_path": users}, ON).train()
    assert_trained_as_sampled(run)
    for row in run.rollouts(1):
        assert stretches(row, make_tokenizer(), 0) == ["<|user|>More<|end|><|assistant|>"] * 2
    assert run.metrics[1]["turns/ended_by_user"] == 1


def test_a_loop_of_verls_trains_only_what_was_sampled_and_it_did_not_mask(tmp_path, tiny_caller, verl_code):
    files = {"agent.agent_loop_config_path": f"[{{name: twice, _target_: {verl_code}.Twice}}]"}
    settings = {f"{R}.agent.default_agent_loop": "twice", "custom_reward_function.path": None}
    run = turn_run(tmp_path, tiny_caller, files, settings).train()
    assert_trained_as_sampled(run)
    for row in run.rollouts(1):
        assert [mask for mask, _ in groupby(row["response_mask"])] == [0, 1, 0, 1]
        assert row["score"] == (sum(row["prompt_ids"] + row["response_ids"]) + 15) % 10


@pytest.mark.parametrize("estimator", ["grpo", "gae"])
def test_a_loop_may_cut_its_replies_or_mask_them_all(tmp_path, tiny_caller, verl_code, estimator):
    files = {"agent.agent_loop_config_path": f"[{{name: cut, _target_: {verl_code}.Cutter}}]"}
    settings = {f"{R}.agent.default_agent_loop": "cut", "algorithm.adv_estimator": estimator}
    run = turn_run(tmp_path, tiny_caller, files, settings).train()
    assert run.metrics[1]["reward/failures"] == 0 and run.metrics[1]["actor/grad_norm"] > 0
    for own in episodes_of(run.rollouts(1)):
        assert sum(sum(row["response_mask"]) for row in own) in ((1, 2) if own[0]["gts"] % 3 else (0,))
    if estimator == "grpo":
        assert_trained_as_sampled(run)


def test_a_loop_that_an_installed_verl_registered_is_found(tmp_path, tiny_caller, verl_code, monkeypatch):
    provide_verl_classes()
    registry = {"twice": {"_target_": f"{verl_code}.Twice"}, "tool_agent": {"_target_": "verl.absent.Loop"}}
    monkeypatch.setattr("trainer.turns.verl_classes._agent_loop_registry", registry, raising=False)
    run = turn_run(tmp_path, tiny_caller, {}, {f"{R}.agent.default_agent_loop": "twice"}).train()
    assert run.metrics[1]["training/num_turns/max"] == 6


def test_validation_runs_the_same_loop_under_a_batch_reward(tmp_path, tiny_caller):
    reward = "def compute_score(extra_infos, **_):\n    return [i['tool_calls'] for i in extra_infos]"
    settings = ON | {
        f"{T}.timeout": 0.2,
        "reward.reward_manager.name": "batch",
        f"{R}.val_kwargs.temperature": 1,
    }
    settings |= {"data.val_files": tmp_path / "train.jsonl", "trainer.validation_data_dir": tmp_path / "seen"}
    run = turn_run(
        tmp_path, tiny_caller, {"multi_turn.function_tool_path": TOOLS}, settings, reward=reward, rows=8
    ).train()
    assert run.metrics[1]["critic/score/mean"] * 16 == run.metrics[1]["turns/tool_calls"] > 0
    assert max(row["score"] for row in read_lines(tmp_path / "seen/0.jsonl")) > 0


@pytest.mark.parametrize(
    ("key", "text", "words"),
    [
        ("multi_turn.tool_config_path", "tool: []", "no entry 'tools'"),
        ("multi_turn.tool_config_path", "tools: [{class_name: absent.Tool}]", "absent"),
        ("multi_turn.function_tool_path", "x = 1", "defines no function"),
        ("multi_turn.interaction_config_path", "{", "interaction_config_path"),
        ("agent.path", "async def run(question): pass", "row, base_url, api_key"),
        ("agent.path", "def other(): pass", "has no 'run'"),
    ],
)
def test_a_file_that_cannot_be_used_is_explained(tmp_path, tiny_caller, capsys, key, text, words):
    assert turn_run(tmp_path, tiny_caller, {key: text}, ON | {"trainer.dry_run": True}).main() == 1
    assert words in capsys.readouterr().err


# One episode, with given replies

TOKENIZER = make_tokenizer()
FIRST, DONE = [*TOKENIZER.encode(ADD), END], [*TOKENIZER.encode("3"), END]


@pytest.fixture
def play(tmp_path, tiny_llama):
    def play(engine, text, key="function_tool_path", budget=400, row=None, content="Add.", **keys):
        file = tmp_path / f"{abs(hash(text))}.py"
        file.write_text(text)
        overrides = [f"{T}.enable=true", f"{T}.{key}={file}", *(f"{T}.{k}={v}" for k, v in keys.items())]
        player = Player(load_settings(overrides).config, ModelSource.open(tiny_llama))

        async def run():
            provide_verl_classes()
            await player.start(1, print)
            [ids] = ChatFormat(TOKENIZER).encode([content], [player.tools_for(row or {}, "")])
            prompt = Prompt(ids, content, "toy", 3, row or {}, "row 1")
            try:
                return await player.play(engine, prompt, [Request([], SamplingParams(max_tokens=budget))])
            finally:
                await player.close()

        return asyncio.run(run())[0]

    return play


def test_an_unusual_split_of_the_text_survives_into_the_next_turn_and_the_row(play):
    """F19."""
    split = TOKENIZER.convert_tokens_to_ids(["a", "b"])
    assert TOKENIZER.encode("ab") != split
    engine = Script(split + FIRST, DONE)
    [row] = play(engine, TOOLS).rows
    first, second = (list(request.prompt_ids) for request in engine.requests)
    assert second[: len(first) + 2 + len(FIRST)] == first + split + FIRST
    assert row.tokens == second + DONE
    assert [t for t, m in zip(row.response_ids, row.response_mask, strict=True) if m] == split + FIRST + DONE


def test_a_prompt_that_is_templated_already_is_left_as_it_is(play):
    text, engine = "<|user|>Add.<|end|><|assistant|>", Script(FIRST, DONE)
    [row] = play(engine, TOOLS, content=text).rows
    assert TOKENIZER.decode(row.tokens).startswith(f"{text}{ADD}<|end|><|user|><tool_response>")


def test_the_type_of_a_tools_result_need_not_be_imported(play):
    tool = "from typing import Literal\ndef add(a: int, b: 'Literal[2]') -> Unknown:\n    return a + b"
    episode = play(engine := Script(FIRST, DONE), tool)
    assert [m["content"] for m in episode.messages if m["role"] == "tool"] == ["3"]
    assert '"a": {"type": "integer"}, "b": {' in TOKENIZER.decode(engine.requests[0].prompt_ids)


PASSING_ON = "lambda f: functools.wraps(f)(lambda **given: f(**given))"


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
@pytest.mark.parametrize(("decorator", "kind"), [("functools.cache", "def"), (PASSING_ON, "async def")])
def test_a_tool_may_be_decorated(play, future, decorator, kind):
    tool = f"{future}\nimport functools\nfrom verl.tools.function_tool import function_tool\nWhole = int\n"
    tool += f"def helper(): pass\n@function_tool\n@({decorator})\n{kind} add(a: Whole, b): return a + b"
    episode = play(engine := Script(FIRST, DONE), f"{tool}\nalias = functools.cache(add)")
    assert [m["content"] for m in episode.messages if m["role"] == "tool"] == ["3"]
    prompt = TOKENIZER.decode(engine.requests[0].prompt_ids)
    assert '"a": {"type": "integer"}' in prompt and "helper" not in prompt


def test_replies_that_differ_only_in_space_each_keep_their_own_tokens(play):
    assert len(play(Script(FIRST, TOKENIZER.encode("\n") + FIRST, DONE), TOOLS).rows) == 1


@pytest.mark.parametrize(
    "body",
    [
        "raise socket.gaierror",
        "raise asyncio.CancelledError",
        "return 9**9999",
        "return 9**9**9",
        "import time; time.sleep(99)",
        "import os; os._exit(1)",
        "try: await asyncio.sleep(9)\n    finally: await asyncio.sleep(9)",
    ],
)
def test_odd_failures_of_a_tool_are_observations_too(play, body):
    episode = play(
        Script(FIRST, DONE), f"import asyncio, socket\nasync def add(a, b):\n    {body}", timeout=0.2
    )
    assert (episode.facts["tool_errors"], episode.facts["end_reason"]) == (1, "answer")


def test_an_observation_of_any_size_keeps_to_the_budget(play):
    """F22: the budgets leave from less than no room to more than enough."""
    tool, ends = "def add(a, b): return 'x' * 60", []
    whole = len(play(Script(FIRST, DONE), tool).rows[0].response_ids) - len(DONE)
    for budget in (len(FIRST) - 1, len(FIRST), len(FIRST) + 20, whole - 1, whole, whole + 1, whole + 2):
        episode = play(Script(FIRST, DONE), tool, budget=budget)
        [row] = episode.rows
        assert len(row.response_ids) <= budget and row.response_mask[-1]
        ends.append((episode.facts["end_reason"], episode.finish_reason, episode.facts["tool_cuts"]))
    spent, answered = ("budget", "length", 0), ("answer", "stop", 0)
    assert ends == [spent, spent, spent, ("answer", "stop", 1), ("answer", "stop", 1), spent, answered]


def test_parallel_calls_all_run_and_at_once(play):
    tool = (
        "import asyncio\nopened = []\n"
        "async def meet():\n    opened.append(1)\n    await asyncio.sleep(0.01)\n    return len(opened)"
    )
    replies = [*TOKENIZER.encode(call("meet") * 3), END], DONE
    for text, keys, results in (tool, {}, "333"), (tool + " ", {"max_parallel_calls": 1}, "123"):
        episode = play(Script(*replies), text, **keys)
        assert "".join(m["content"] for m in episode.messages if m["role"] == "tool") == results


def test_a_lost_connection_is_played_again_and_then_left_out(play):
    tool = "tries = []\ndef add(a, b):\n    tries.append(1)\n    if len(tries) < %d: raise ConnectionError"
    episode = play(Script(FIRST, FIRST, DONE), tool % 2)
    assert (episode.grade.is_pending, episode.facts["num_turns"]) == (True, 4)
    assert play(Script(FIRST, FIRST, FIRST), tool % 9).grade.failure.blame == "system"


SESSION_TOOLS = """
import time

sessions = {}

def start():
    sessions["total"] = 5

def read():
    return sessions.get("total", 0)

def hang():
    time.sleep(30)
"""


def test_an_episode_is_repeated_if_the_call_of_another_cost_it_the_variables_of_its_tools(play, monkeypatch):
    execute = FunctionTool.execute
    interruptions = []

    async def execute_after_a_timeout(tool, *arguments, **options):
        if tool.name == "read" and not interruptions:
            interruptions.append(await tool._host.call(WorkerRequest("hang", ({}, None), {}), shared=True))
        return await execute(tool, *arguments, **options)

    monkeypatch.setattr(FunctionTool, "execute", execute_after_a_timeout)
    replies = [[*TOKENIZER.encode(call(name)), END] for name in ("start", "read")]
    episode = play(Script(*replies, *replies, DONE), SESSION_TOOLS, timeout=0.3)
    assert [m["content"] for m in episode.messages if m["role"] == "tool"] == ["", "5"]


def test_an_episode_whose_own_call_times_out_continues(play):
    replies = [[*TOKENIZER.encode(call(name)), END] for name in ("start", "hang", "read")]
    episode = play(Script(*replies, DONE), SESSION_TOOLS, timeout=0.3, budget=600)
    assert (episode.facts["tool_errors"], episode.facts["end_reason"]) == (1, "answer")


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("table['a'].append(1)", True),
        ("count = 1", True),
        ("store.value = 1", True),
        ("table['a'][:]", False),
    ],
)
def test_changes_to_the_variables_of_a_tool_file_are_detected(statement, expected):
    module = ModuleType("tools")
    exec("class Store: pass\nstore = Store()\ncount = 0\ntable = {'a': []}", vars(module))
    state = ModuleState(module)
    exec(statement, vars(module))
    assert state.has_changed() == expected


@pytest.mark.parametrize(("kind", "instances"), [("New", 2), ("Old", 1)])
def test_verls_tools_in_both_styles(play, verl_code, kind, instances):
    schema = "{type: function, function: {name: add, description: Adds.}}"
    tools = f"tools: [{{class_name: {verl_code}.{kind}, config: {{type: native}}, tool_schema: {schema}}}]"
    row = {"extra_info": {"tools_kwargs": {"add": {"create_kwargs": {"ground_truth": 3, "other": None}}}}}
    episode = play(Script(FIRST, FIRST, DONE), tools, "tool_config_path", row=row)
    assert [m["content"] for m in episode.messages if m["role"] == "tool"] == ["3", "3"]
    assert __import__(verl_code).events == [("create", {"ground_truth": 3}), ("release", "id")] * instances
    assert episode.facts["tool_rewards"] == [0.5, 0.5]
