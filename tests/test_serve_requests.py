"""Request fields, tool calls and body limits, over HTTP on loopback with scripted samples."""

import asyncio
import gc
import gzip
import json
import weakref
import zlib
from contextlib import asynccontextmanager
from unittest.mock import Mock

import pytest
from aiohttp import test_utils
from chat_templates import FAMILIES, QUESTION, TOOLS, make_chat_tokenizer, make_family_tokenizer
from openai.types.chat import ChatCompletionMessage
from tiny import TEMPLATE, make_tokenizer
from tokenizers import processors

from rollout import Completion
from rollout.serving import request_body
from rollout.serving.api import Api, Refusal, Vocabulary, make_runner, refusals
from rollout.types import Tokens

CHAT_PATH = "/v1/chat/completions"
TEXT_PATH = "/v1/completions"
MEBIBYTE = 1 << 20


class ScriptedPool:
    max_len = 20_000

    def __init__(self, token_ids):
        self.requests = []
        self._token_ids = token_ids

    @asynccontextmanager
    async def run(self, requests, streams):
        async def generate_updates():
            for token_id in self._token_ids if streams else ():
                yield 0, [Tokens([token_id], [0.0], ())]
            yield 0, [Completion(self._token_ids, [0.0] * len(self._token_ids), [], "", "stop", 0)]

        self.requests += requests
        yield generate_updates()


class ScriptedServer:
    """Answers every request with the tokens of `response`."""

    def __init__(self, tokenizer, response="<|end|>", max_body_bytes=None):
        self.tokenizer = tokenizer
        self.pool = ScriptedPool(tokenizer.encode(response, add_special_tokens=False))
        self._vocabulary = Vocabulary(tokenizer, None)
        self._max_body_bytes = max_body_bytes or self._vocabulary.body_bytes(self.pool.max_len)

    def post(self, path, **arguments):
        """Return the status and the text of the response."""

        async def send_request():
            runner = await make_runner(Api(self.pool, self._vocabulary, ["m"]).routes(), self._max_body_bytes)
            server = test_utils.TestServer(runner.app)
            server._make_runner = lambda **_: asyncio.sleep(0, runner)  # With the product's settings.
            async with test_utils.TestClient(server) as client:
                response = await client.post(path, **arguments)
                text = await response.text()
                assert (await client.get("/v1/models")).status == 200
                return response.status, text

        return asyncio.run(send_request())

    def complete_chat(self, **fields):
        status, text = self.post(CHAT_PATH, json={"messages": [QUESTION]} | fields)
        assert status == 200, text
        if fields.get("stream"):
            return [json.loads(line[6:])["choices"][0] for line in text.split("\n\n")[:-2]]
        return json.loads(text)["choices"][0]

    def get_prompt(self):
        return self.tokenizer.decode(self.pool.requests[-1].prompt_ids)


def get_calls(message):
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


CALL = ("add", {"a": 1, "b": 2})
XML_CALL = FAMILIES["qwen3_xml"].call


def test_reasoning_has_its_own_field_and_only_the_call_after_it_is_returned():
    draft = XML_CALL.replace("1", "7")
    server = ScriptedServer(
        make_family_tokenizer("qwen3_xml"), f"<think>Try {draft}.</think>So.{XML_CALL}<|end|>"
    )
    choice = server.complete_chat(tools=TOOLS)
    message = choice["message"]
    ChatCompletionMessage.model_validate(message)
    assert (message["content"], get_calls(message), choice["finish_reason"]) == ("So.", [CALL], "tool_calls")
    assert message["reasoning"] == message["reasoning_content"] and message["reasoning"].startswith("Try ")
    deltas = [part["delta"] for part in server.complete_chat(tools=TOOLS, stream=True)]
    for field in ("content", "reasoning"):
        assert "".join(delta.get(field) or "" for delta in deltas) == message[field]
    assert [call for delta in deltas for call in get_calls(delta)] == [CALL]
    assert "reasoning" not in server.complete_chat(tools=TOOLS, include_reasoning=False)["message"]


@pytest.mark.parametrize(
    ("fields", "response", "call_count"),
    [
        ({}, XML_CALL * 2, 2),
        ({"parallel_tool_calls": False}, XML_CALL * 2, 1),
        ({"tool_choice": "none"}, XML_CALL, 0),
        ({"tool_choice": "required"}, XML_CALL.partition("<function")[2], 1),
        ({"tool_choice": TOOLS[0]}, XML_CALL.partition("add>")[2], 1),
    ],
    ids=["auto", "not parallel", "none", "required", "named"],
)
def test_tool_choice_applies_in_the_format_of_the_template(fields, response, call_count):
    tokenizer = make_chat_tokenizer(FAMILIES["qwen3_xml"].template)
    message = ScriptedServer(tokenizer, f"{response}<|end|>").complete_chat(tools=TOOLS, **fields)["message"]
    assert (message["content"], get_calls(message)) == (None if call_count else response, [CALL] * call_count)


def test_the_token_that_ends_a_harmony_call_stops_generation():
    tokenizer = make_family_tokenizer("harmony")
    server = ScriptedServer(tokenizer, FAMILIES["harmony"].call + "<|call|>")
    assert get_calls(server.complete_chat(tools=TOOLS)["message"]) == [CALL]
    assert server.pool.requests[0].params.stop_token_ids == (tokenizer.convert_tokens_to_ids("<|call|>"),)


@pytest.mark.parametrize(
    ("skips", "text", "content"), [(True, "Hm.3", "3"), (False, "<think>Hm.</think>3", "<think>Hm.</think>3")]
)
def test_skip_special_tokens_applies_on_both_routes(skips, text, content):
    server = ScriptedServer(make_family_tokenizer("hermes"), "<think>Hm.</think>3<|end|>")
    _, response = server.post(TEXT_PATH, json={"prompt": "a", "skip_special_tokens": skips})
    assert json.loads(response)["choices"][0]["text"] == text
    assert server.complete_chat(skip_special_tokens=skips)["message"]["content"] == content


def test_add_special_tokens_applies_on_both_routes():
    tokenizer = make_tokenizer()
    processor = processors.TemplateProcessing(single="<|system|> $A", special_tokens=[("<|system|>", 3)])
    tokenizer.backend_tokenizer.post_processor = processor
    server = ScriptedServer(tokenizer)
    for fields, expected in ({}, "<|system|><|system|>a"), ({"add_special_tokens": False}, "<|system|>a"):
        server.post(TEXT_PATH, json={"prompt": "<|system|>a"} | fields)
        assert server.get_prompt() == expected
    for fields, expected in ({}, "<|user|>"), ({"add_special_tokens": True}, "<|system|><|user|>"):
        server.complete_chat(**fields)
        assert server.get_prompt().startswith(expected)


@pytest.mark.parametrize(
    ("expression", "fields", "expected"),
    [
        ("reasoning_effort", {"reasoning_effort": "low"}, "low"),
        ("enable_thinking", {"reasoning_effort": "none"}, "False"),
        ("documents[0].text", {"documents": [{"text": "Fact"}]}, "Fact"),
        ("mood", {"chat_template_kwargs": {"mood": "calm"}}, "calm"),
        ("add_generation_prompt", {"chat_template_kwargs": {"add_generation_prompt": False}}, "False"),
    ],
    ids=str,
)
def test_fields_reach_a_template_that_reads_them(expression, fields, expected):
    server = ScriptedServer(make_chat_tokenizer(f"{{{{ {expression} }}}}{TEMPLATE}"))
    server.complete_chat(**fields)
    assert server.get_prompt().startswith(f"{expected}<|user|>")


@pytest.mark.parametrize(
    ("template", "fields", "expected_status"),
    [
        (TEMPLATE, {"prompt_cache_options": {"mode": "implicit"}}, 200),
        (TEMPLATE, {"reasoning_effort": "none"}, 200),
        (TEMPLATE + "<think>", {"reasoning_effort": "none"}, 400),
    ],
    ids=["cache options", "no reasoning", "reasoning"],
)
def test_a_field_is_accepted_if_it_changes_no_sample(template, fields, expected_status):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    status, _ = ScriptedServer(tokenizer).post(CHAT_PATH, json={"messages": [QUESTION], **fields})
    assert status == expected_status


def test_a_system_message_that_the_template_drops_is_a_bad_request():
    server = ScriptedServer(make_chat_tokenizer(TEMPLATE.replace("in messages", "in messages[-1:]")))
    status, text = server.post(CHAT_PATH, json={"messages": [{"role": "system", "content": "s"}, QUESTION]})
    assert status == 400 and "role 'system'" in text


BODY = b'{"prompt": "a"}'


@pytest.mark.parametrize(
    ("encoding", "data", "expected_status"),
    [
        ("gzip", gzip.compress(BODY + b" " * 3 * MEBIBYTE, mtime=0), 200),
        ("deflate", zlib.compress(BODY), 200),
        ("gzip", gzip.compress(BODY, mtime=0)[:-4], 400),
        ("gzip", gzip.compress(BODY, mtime=0) + b"x", 400),
        ("br", BODY, 415),
    ],
    ids=["gzip", "deflate", "truncated", "trailing data", "unsupported"],
)
def test_a_compressed_body_is_decoded_or_rejected(encoding, data, expected_status):
    status, _ = ScriptedServer(make_tokenizer()).post(
        TEXT_PATH, data=data, headers={"Content-Encoding": encoding}
    )
    assert status == expected_status


@pytest.mark.parametrize(
    ("path", "expected_status", "max_mebibytes"), [(TEXT_PATH, 413, 6), ("/absent", 404, 0)]
)
def test_decompression_stops_with_the_error_response(monkeypatch, path, expected_status, max_mebibytes):
    create_decompressor = zlib.decompressobj
    sizes = []

    class CountingDecompressor:
        def __init__(self, *arguments, **options):
            self._decompressor = create_decompressor(*arguments, **options)

        def __getattr__(self, name):
            return getattr(self._decompressor, name)

        def decompress(self, *arguments, **options):
            chunk = self._decompressor.decompress(*arguments, **options)
            sizes.append(len(chunk))
            return chunk

    data = gzip.compress(b" " * 64 * MEBIBYTE, compresslevel=1)
    monkeypatch.setattr(request_body.zlib, "decompressobj", CountingDecompressor)  # aiohttp uses it too.
    status, _ = ScriptedServer(make_tokenizer()).post(path, data=data, headers={"Content-Encoding": "gzip"})
    assert status == expected_status and sum(sizes) <= max_mebibytes * MEBIBYTE


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT_PATH, {"messages": [QUESTION], "metadata": [0] * 3_000_000}),
        (CHAT_PATH, {"messages": [{"role": "user", "content": "x" * 6 * MEBIBYTE}]}),
        (CHAT_PATH, {"messages": [QUESTION | {"data": "x" * 6 * MEBIBYTE}]}),
        (TEXT_PATH, {"prompt": "x" * 6 * MEBIBYTE}),
    ],
    ids=["values", "chat", "key of media", "text"],
)
def test_the_allowance_for_media_is_not_available_to_text(path, fields):
    status, text = ScriptedServer(make_tokenizer(), max_body_bytes=64 * MEBIBYTE).post(path, json=fields)
    assert status == 413 and "Apart from its media" in text


@pytest.mark.parametrize("escape", ["\\/", "\\u002B"])
def test_media_does_not_count_towards_the_limit_on_text(escape):
    parts = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A/" * 500}}] * 2
    body = json.dumps({"messages": [{"role": "user", "content": parts}]}).replace("A/", f"A{escape}").encode()
    assert [request_body.exceeds_text_limit(body, max_bytes) for max_bytes in (100, 200)] == [True, False]


def test_a_rejected_body_is_freed_without_the_garbage_collector():
    references = []

    class Request:
        pass

    async def reject_request(request):
        references.append(weakref.ref(request))
        raise Refusal(413, "Too large.")

    gc.disable()
    try:
        assert asyncio.run(refusals(Request(), reject_request)).status == 413
        assert references[0]() is None
    finally:
        gc.enable()


def test_an_overlong_prompt_is_rejected_without_tokenizing_all_of_it(monkeypatch):
    tokenizer = make_tokenizer()
    server = ScriptedServer(tokenizer)
    encode = Mock(wraps=tokenizer._encode_plus)
    monkeypatch.setattr(tokenizer, "_encode_plus", encode)
    status, text = server.post(TEXT_PATH, json={"prompt": "x" * 600_000})
    assert status == 400 and "context_length_exceeded" in text
    assert 0 < sum(len(call.kwargs["text"]) for call in encode.call_args_list) < 100_000
