"""Chats of many turns: through `Engine`, through our server, and through `vllm serve`.

python benchmarks/serving.py [GSM8K_TRAIN.jsonl] [--vllm-python PYTHON] [--chats N] [--turns N] [--tokens N]

Each user message is a GSM8K question, and each reply has a fixed length. The client shares the machine's
cores. It all runs in a network namespace of its own, on a model that is cached.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from urllib.request import ProxyHandler, build_opener

import aiohttp
import psutil
from cli import make_parser, names_from, parse
from measure import apart, isolation
from step import install, vllm_environment
from workloads import make_prompts

URL = "http://127.0.0.1:8000"
_VLLM_SERVE = (
    "vllm.entrypoints.openai.api_server"  # The CPU wheel's `vllm` command cannot find its own version.
)


async def converse(ask, scripts: list[list[dict]]) -> float:
    """Seconds until all chats have ended. Each goes at its own pace."""

    async def chat(script: list[dict]) -> None:
        messages = []
        for question in script:
            messages.append(question)
            messages.append({"role": "assistant", "content": await ask(messages)})

    start = time.perf_counter()
    await asyncio.gather(*map(chat, scripts))
    return time.perf_counter() - start


def in_process(model: str, tokens: int, rounds: list) -> float:
    from rollout import Engine, Request, SamplingParams
    from rollout.chat import ChatFormat
    from rollout.episodes import EpisodeThread, complete
    from sharding.hardware import keep_freed_memory

    keep_freed_memory()
    engine, thread = Engine.from_pretrained(model, max_model_len=4096), EpisodeThread()
    chat, params = ChatFormat(engine.tokenizer), SamplingParams(max_tokens=tokens, ignore_eos=True)

    async def ask(messages: list[dict]) -> str:
        return (await complete(engine, Request(chat.encode([messages])[0], params)))[0].text

    for scripts in rounds:
        chats = thread.start(converse(ask, scripts))
        while not chats.done():
            engine.step() or time.sleep(0.001)
    return chats.result()


async def over_http(model: str, tokens: int, stream: bool, scripts: list) -> float:
    async def ask(session: aiohttp.ClientSession, messages: list[dict]) -> str:
        body = {"model": model, "messages": messages, "max_tokens": tokens, "ignore_eos": True}
        body |= {"temperature": 1, "top_p": 1, "stream": stream}
        async with session.post(f"{URL}/v1/chat/completions", json=body, raise_for_status=True) as reply:
            if not stream:
                return (await reply.json())["choices"][0]["message"]["content"]
            chunks = [json.loads(line[6:]) async for line in reply.content if line.startswith(b"data: {")]
        return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await converse(partial(ask, session), scripts)


@contextmanager
def server(command: list[str], env: dict[str, str]):
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            [*command, "--host=127.0.0.1", "--max-model-len=4096"],
            env=os.environ | env,
            stdout=log,
            stderr=log,
        )
        try:
            while not _is_up():
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read()[-3000:])
                time.sleep(0.5)
            yield
        finally:
            with suppress(psutil.Error):
                for each in (*process.children(recursive=True), process):
                    each.kill()
            process.wait()


def _is_up() -> bool:
    with suppress(OSError):
        return build_opener(ProxyHandler({})).open(f"{URL}/health").status == 200
    return False


def main() -> None:
    parser = make_parser(__doc__, "serving")
    parser.add_argument("--peers", **names_from(["vllm"]))
    parser.add_argument("--vllm-python", help="an interpreter that has vllm")
    for name, default in ("chats", 32), ("turns", 6), ("tokens", 48):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, results = parse(parser)
    python = options.peers and (options.vllm_python or install("vllm"))
    if "HOTBUNK_ISOLATED" not in os.environ:
        env = os.environ | {"HOTBUNK_ISOLATED": "1", "HF_HUB_OFFLINE": "1"}
        sys.exit(subprocess.run([*isolation(), sys.executable, *sys.argv], env=env).returncode)

    model, tokens, count = options.model, options.tokens, options.chats * options.turns
    questions = (question for [question] in make_prompts(options.gsm8k, 3 * count, 0))
    warm_up, plain, streamed = (
        [list(islice(questions, turns)) for _ in range(options.chats)]
        for turns in (2, options.turns, options.turns)
    )
    base = apart(in_process, model, tokens, [warm_up, plain])
    results.add("Engine", f"{base:.1f} s, {count * tokens / base:,.0f} tokens/s", seconds=base)
    commands = {"hotbunk": ([sys.executable, "-m", "rollout.serve", model], {})}
    if python:
        commands["vLLM"] = [python, "-m", _VLLM_SERVE, "--model", model], vllm_environment(python)
    for name, command in commands.items():
        with server(*command):
            asyncio.run(over_http(model, tokens, False, warm_up))
            for mode, scripts in ("plain", plain), ("streamed", streamed):
                seconds = asyncio.run(over_http(model, tokens, mode == "streamed", scripts))
                if name == "hotbunk":
                    text = f"{base / seconds:.0%} of Engine's speed (goal 90%)"
                else:
                    text = f"{seconds / results[f'hotbunk, {mode}']['seconds']:.2f}x our time (goal 1.5x)"
                results.add(f"{name}, {mode}", f"{seconds:.1f} s, {text}", seconds=seconds)


if __name__ == "__main__":
    main()
