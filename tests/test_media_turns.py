"""Media in later turns, over HTTP, and under the DAPO command line that audio users start from."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from pathlib import Path

import openai
import pytest
import torch
from callers import assert_trained_as_sampled, call, turn_run
from PIL import Image
from ranks import on_ranks
from runs import REWARD, A, R, read_lines
from servers import CONTROLLED, KEY, serving
from tiny_media import Plain, as_file, make_sensing, picture, sound

from trainer.main import main

T, VOWELS = f"{R}.multi_turn", "[a,e,i,o,u,A,E,I,O,U,x,y,z]"
AGENT = """
import base64
from tiny_media import as_file, picture

async def run(*, row, base_url, api_key):
    '''It keeps the text of its turns, and puts a new image in the place of the first.'''
    from openai import AsyncOpenAI

    chat = [None]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for turn in range(3):
            url = "data:image/png;base64," + base64.b64encode(as_file(picture(0).rotate(turn * 40))).decode()
            chat[0] = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
            reply = await client.chat.completions.create(model="any", messages=chat, max_tokens=4)
            chat += [{"role": "assistant", "content": reply.choices[0].message.content}]
            chat += [{"role": "user", "content": "More"}]
"""
VERL_PLUGINS = """
import asyncio
from tiny_media import picture
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.interactions.base import BaseInteraction
from verl.tools.schemas import ToolResponse

class Checker(BaseInteraction):
    async def generate_response(self, instance_id, messages, **_):
        await asyncio.sleep(0.3)
        return len(messages) == 6, ToolResponse(text="Again", image=[picture(len(messages) // 2)]), 0.0, {}

class Cropper(BaseInteraction):
    sizes = [(1, 300)]

    async def generate_response(self, instance_id, messages, **_):
        image = picture(0).resize(self.sizes.pop() if self.sizes else (9, 9))
        return len(messages) == 4, ToolResponse(image=[image]), 0.0, {}

class Loop(AgentLoopBase):
    async def run(self, sampling_params, **row):
        images = (await self.process_vision_info(row["raw_prompt"]))["images"]
        prompt = await self.apply_chat_template(row["raw_prompt"], images=images)
        ids, mask = list(prompt), []
        for turn in (1, 2, 3):
            out = await self.server_manager.generate(
                "r", prompt_ids=ids, sampling_params=sampling_params | {"max_tokens": 4}, image_data=images
            )
            images = [*images, picture(turn)]
            shown = [{"role": "user", "content": [{"type": "image"}]}]
            added = await self.apply_chat_template(shown, images=images[-1:], remove_system_prompt=True)
            ids, mask = ids + out.token_ids + added, mask + [1] * len(out.token_ids) + [0] * len(added)
        return AgentLoopOutput(prompt_ids=prompt, response_ids=ids[len(prompt):], response_mask=mask)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_sensing(tmp_path_factory.mktemp("seeing"), "qwen3_vl", callers=[call("look")])


@pytest.fixture
def train(tmp_path, model, monkeypatch):
    """A step on prompts that show picture 0. `shown` gives a row's images, from how many it has."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "seeing_plugins.py").write_text(VERL_PLUGINS)
    picture(0).save(tmp_path / "0.png")
    rows = [{"prompt": f"q{n}", "images": [str(tmp_path / "0.png")], "ground_truth": n} for n in range(4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def train(files, settings, shown=lambda row, count: list(map(picture, range(count)))):
        settings = {"data.train_files": tmp_path / "rows.jsonl", "data.train_batch_size": 2} | settings
        run, plain = turn_run(tmp_path, model, files, settings).train(), Plain(model)

        assert run.metrics[1]["reward/failures"] == 0

        def log_probs(row):
            ids, pad = row["prompt_ids"] + row["response_ids"], plain.config.image_token_id
            images = sum(a != pad == b for a, b in pairwise(ids))
            counts.append(images)
            return plain.log_probs(row["prompt_ids"], row["response_ids"], shown(row, images))

        counts = []
        assert_trained_as_sampled(run, plain.model, log_probs)
        return counts

    return train


@pytest.mark.long
def test_three_turns_with_new_images_and_a_slow_check_on_a_server(train, model, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    files = {"multi_turn.interaction_config_path": "interaction: [{class_name: seeing_plugins.Checker}]"}
    settings = {f"{T}.enable": True, f"{R}.stop": VOWELS}
    with serving(model, *CONTROLLED, "-tp", 2, "-dp", 2, "--max-num-batched-tokens=32", ranks=4) as server:
        assert train(files, settings | {f"{R}.server_url": server.url}) == [3] * 8
        server.wait_until_idle()


def test_a_tool_returns_images(train):
    tool = "from PIL import Image\ndef look(): return Image.new('RGB', (20, 30), 'red')"
    settings = {f"{T}.enable": True, f"{T}.max_assistant_turns": 3}
    red = Image.new("RGB", (20, 30), "red")
    assert (
        max(
            train(
                {"multi_turn.function_tool_path": tool}, settings, lambda _, n: [picture(0), *[red] * (n - 1)]
            )
        )
        > 2
    )


def test_a_bad_image_in_one_episode_costs_that_one_alone(train, tmp_path, model):
    """The reward function gets the prompt as the data has it."""
    users = {"multi_turn.interaction_config_path": "interaction: [{class_name: seeing_plugins.Cropper}]"}
    settings = {f"{T}.enable": True, f"{R}.stop": VOWELS, "data.train_files": tmp_path / "rows.jsonl"}
    reward = "def compute_score(messages, prompt): return len(messages) * (messages[0]['content'] == prompt)"
    run = turn_run(tmp_path, model, users, settings, reward=reward).train()
    assert (run.metrics[1]["reward/failures"], run.metrics[1]["reward/left_out"]) == (1, 0)
    assert {row["score"] for row in run.rollouts(1)} == {4}


def test_a_loop_of_verls_adds_images(train):
    files = {"agent.agent_loop_config_path": "[{name: own, _target_: seeing_plugins.Loop}]"}
    assert train(files, {f"{R}.agent.default_agent_loop": "own"}) == [3] * 8


def test_an_agent_replaces_its_image_with_one_of_the_same_size(train):
    """F11: the ids are the same, but each turn is a row of its own."""

    def shown(row, _):
        return [picture(0).rotate(40 * row["input"].count("More"))]

    assert train({"agent.path": AGENT}, {}, shown) == [1] * 24


def inline(value):
    return base64.b64encode(as_file(value)).decode()


def assert_served(server, plain, part, value):
    chat = [{"role": "user", "content": [part, {"type": "text", "text": "q"}]}]
    reply = server.client.chat.completions.create(
        model="tiny", messages=chat, max_tokens=4, logprobs=True, extra_body={"return_token_ids": True}
    ).choices[0]
    exact = plain.log_probs(plain.inputs(plain.text("q", 1), [value])[0], reply.token_ids, [value])
    assert [token.logprob for token in reply.logprobs.content] == pytest.approx(exact.tolist(), abs=2e-4)


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/0.png")
        self.end_headers()
        self.wfile.write(as_file(picture(0)))


def test_the_server_takes_images_only_from_where_it_may(tmp_path, model, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    (allowed := tmp_path / "allowed").mkdir()
    for folder in (tmp_path, allowed):
        picture(0).save(folder / "0.png")
    (allowed / "link.png").symlink_to(tmp_path / "0.png")
    flags = "--allowed-local-media-path", allowed, "--allowed-media-domains", "127.0.0.1"
    with HTTPServer(("127.0.0.1", 0), Files) as files, serving(model, *flags) as server:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        plain, host = Plain(model), f"http://127.0.0.1:{files.server_port}"

        def ask(url):
            assert_served(server, plain, {"type": "image_url", "image_url": {"url": url}}, picture(0))

        for url in (
            f"data:image/png;base64,{inline(picture(0))}",
            f"file://{allowed}/0.png",
            f"{host}/0.png",
        ):
            ask(url)
        refused = [
            f"{allowed}/0.png",
            f"file://{allowed}/../0.png",
            f"file://{allowed}/link.png",
            f"{host}/moved",
        ]
        refused += [f"{host}/0.png".replace("127.0.0.1", "localhost"), "data:image/png;base64,AAAA"]
        for url in (*refused, f"data:image/png;base64,{inline(picture(0))[:400]}"):
            with pytest.raises(openai.BadRequestError):
                ask(url)
        files.shutdown()


def test_the_server_takes_audio(tmp_path):
    model = make_sensing(tmp_path, "qwen2_audio")
    with serving(model) as server:
        part = {"type": "input_audio", "input_audio": {"data": inline(sound(0)), "format": "wav"}}
        assert_served(server, Plain(model), part, sound(0))
        with pytest.raises(openai.BadRequestError, match="takes text and audio"):
            assert_served(server, None, {"type": "image_url", "image_url": {"url": "data:"}}, None)


DATA_SET = """
import soundfile
from verl.utils.dataset.rl_dataset import RLHFDataset

class Clips(RLHFDataset):
    '''As in verl's earlier releases, it runs the processor itself.'''

    def __getitem__(self, index):
        row = dict(self.dataframe[index])
        parts = [{"type": "audio", "audio_url": row["clip"]}, {"type": "text", "text": row["prompt"]}]
        chat = [{"role": "user", "content": parts}]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return row | {"raw_prompt_ids": ids, "multi_modal_data": {"audio": [soundfile.read(row["clip"])]}}
"""


def audio_dapo_command(tmp_path, clips):
    make_sensing(tmp_path / "model", "qwen2_audio")
    rows = []
    for number in range(clips):
        kind, rate = [("WAV", 44_100), ("FLAC", 16_000), ("FLAC", 8000)][number % 3]
        clip = tmp_path / f"{number}.{kind.lower()}"
        samples = sound(number)[:, None].repeat(1 + number % 2, axis=1)
        clip.write_bytes(as_file(samples, samplerate=rate, format=kind, subtype="PCM_16"))
        rows.append({"prompt": f"q{number}", "clip": str(clip), "reward_model": {"ground_truth": number}})
    for name, text in {
        "rows.jsonl": "\n".join(map(json.dumps, rows)),
        "set.py": DATA_SET,
        "reward.py": REWARD,
    }.items():
        (tmp_path / name).write_text(text)
    command = (Path(__file__).parent / "dapo_overrides.txt").read_text()
    for name, value in {
        "TRAIN.jsonl": "rows.jsonl",
        "VAL.jsonl": "rows.jsonl",
        "MODEL": "model",
        "RUN_DIR": "run",
    }.items():
        command = command.replace(name, str(tmp_path / value))
    own = [f"data.custom_cls.path={tmp_path}/set.py", "data.custom_cls.name=Clips", f"{R}.dtype=float32"]
    own += [f"custom_reward_function.path={tmp_path}/reward.py", "trainer.device=cpu", f"{A}.optim.lr=1e-3"]
    return [*command.split(), *own]


@pytest.mark.long
def test_the_dapo_overrides_train_an_audio_model_on_four_ranks(tmp_path):
    assert on_ranks(4, main, audio_dapo_command(tmp_path, 12)) == [0] * 4
    steps = [line for line in read_lines(tmp_path / "run/metrics.jsonl") if "actor/grad_norm" in line]
    assert len(steps) == 3 and all(step["training/rollout_log_prob_gap"] < 1e-4 for step in steps)
    assert all(step["prompt_length/max"] > 12 for step in steps)
    before, after = (
        Plain(tmp_path / f).model.model.audio_tower.conv1.weight for f in ("model", "run/huggingface")
    )
    assert not torch.equal(before, after)
