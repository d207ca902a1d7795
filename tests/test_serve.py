"""The server through the official client, against the engine alone and plain `transformers`."""

import json
import socket

import openai
import pytest
import torch
from servers import KEY, serving
from test_engine import start
from tiny import load_plain, make_tokenizer, plain_distributions, plain_log_probs

from rollout import SamplingParams
from rollout.serve import main

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "héllo"}]
IDS = {"return_token_ids": True}
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving(tiny_llama, "--api-key", KEY, "--max-model-len=2048", "--max_queued_seqs=200") as server:
        yield server


def chat(server, **options):
    return server.client.chat.completions.create(**{"model": "tiny", "messages": CHAT, "seed": 1} | options)


def test_a_chat_has_the_engines_samples_and_the_log_probs_of_transformers(server, tiny_llama):
    reply = chat(server, n=3, max_tokens=20, temperature=0.7, logprobs=True, top_logprobs=4, extra_body=IDS)
    tokenizer, model = make_tokenizer(), load_plain(tiny_llama)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    [expected] = start(tiny_llama).generate([prompt], SamplingParams(3, 20, 0.7, seed=1))
    assert (reply.prompt_token_ids, reply.weight_version, reply.object) == (prompt, 0, "chat.completion")
    for choice, sample in zip(reply.choices, expected, strict=True):
        assert (choice.token_ids, choice.message.content) == (sample.token_ids, sample.text)
        assert (choice.finish_reason, choice.message.role) == (sample.finish_reason, "assistant")
        entries, exact = choice.logprobs.content, plain_distributions(model, prompt, sample.token_ids, 0.7)
        chosen = exact[range(len(exact)), sample.token_ids]
        assert [entry.logprob for entry in entries] == pytest.approx(chosen.tolist(), abs=1e-4)
        ranked = torch.tensor([[other.logprob for other in entry.top_logprobs] for entry in entries])
        torch.testing.assert_close(ranked, exact.topk(4).values, atol=1e-4, rtol=0)
        spelled = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
        assert spelled == tokenizer.decode(sample.token_ids)
    sampled = sum(len(sample.token_ids) for sample in expected)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), sampled)


@pytest.mark.parametrize("stop", [None, "a", ["bd", "é", "xyz"]])
def test_a_stream_adds_up_to_the_plain_reply(server, stop):
    """A random model writes single bytes, so most of its characters are split over tokens, or broken."""
    options = {"n": 3, "max_tokens": 300, "stop": stop, "logprobs": True, "top_logprobs": 2}
    options["extra_body"] = IDS | {"ignore_eos": True}
    plain = chat(server, **options)
    *chunks, last = chat(server, **options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], plain.usage)
    for whole in plain.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == whole.index]
        assert "".join(part.delta.content for part in parts) == whole.message.content
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert [e.bytes for p in parts for e in p.logprobs.content] == [
            e.bytes for e in whole.logprobs.content
        ]
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [whole.finish_reason]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert stop or len(parts) > 2


@pytest.mark.parametrize("prompt", ["hi", ["hi", "yo"], [5, 6], [[5, 6], [7]]], ids=str)
def test_text_completions_take_every_form_of_prompt(server, tiny_llama, prompt):
    options = {"model": "tiny", "prompt": prompt, "n": 2, "seed": 3, "logprobs": 1, "extra_body": IDS}
    reply, model = server.client.completions.create(**options), load_plain(tiny_llama)
    assert [choice.index for choice in reply.choices] == [*range(2 if prompt in ("hi", [5, 6]) else 4)]
    streamed = [
        choice
        for chunk in server.client.completions.create(**options, stream=True)
        for choice in chunk.choices
    ]
    for choice in reply.choices:
        exact = plain_log_probs(model, choice.prompt_token_ids, choice.token_ids).tolist()
        assert choice.logprobs.token_logprobs == pytest.approx(exact, abs=1e-4)
        assert len(choice.token_ids) == 16 or choice.finish_reason == "stop"
        assert "".join(part.text for part in streamed if part.index == choice.index) == choice.text


def test_requests_without_a_seed_differ_and_the_models_are_listed(server):
    assert len({chat(server, seed=None, max_tokens=30).choices[0].message.content for _ in range(4)}) > 1
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("tiny", 2048)]
    assert server.client.models.retrieve("tiny").id == "tiny"


def test_a_template_without_tools_still_shows_them_with_the_calls_and_results(server):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    choice = {"type": "function", "function": {"name": "add"}}
    reply = chat(server, messages=history, tools=[ADD], tool_choice=choice, max_tokens=1, extra_body=IDS)
    text = make_tokenizer().decode(reply.prompt_token_ids)
    assert text.startswith("<|system|>Be brief.\n\n") and json.dumps(ADD) in text
    assert text.endswith(
        '<|assistant|><tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|end|>'
        "<|user|><tool_response>\n2\n</tool_response><|end|>"
        '<|assistant|><tool_call>\n{"name": "add", "arguments":'
    )


def test_a_client_that_leaves_frees_its_request(server):
    before, endless = server.metric("sampled_tokens_total"), {"n": 50, "extra_body": {"ignore_eos": True}}
    with chat(server, stream=True, **endless) as stream:
        next(stream)
    server.wait_until_idle()
    with pytest.raises(openai.APITimeoutError):
        chat(server, timeout=0.2, **endless)
    server.wait_until_idle()
    assert server.metric("sampled_tokens_total") - before < 50 * 2000


def test_a_full_queue_is_a_rate_limit(server):
    with (
        chat(server, stream=True, n=150, extra_body={"ignore_eos": True}),
        pytest.raises(openai.RateLimitError),
    ):
        chat(server, n=51)
    server.wait_until_idle()
    assert len(chat(server, n=51, max_tokens=1).choices) == 51


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"model": "other"}, 404, "Use 'tiny'"),
        ({"n": 10**9}, 400, "n: "),
        ({"n": 201}, 400, "--max-queued-seqs"),
        ({"temperature": -1}, 400, "temperature: "),
        ({"max_tokens": 0}, 400, "max_tokens: "),
        ({"stop": [""]}, 400, "stop.0: "),
        ({"top_logprobs": 21}, 400, "top_logprobs: "),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty is not supported"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format is not supported"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "may not set chat_template"),
        ({"typical_p": 0.5}, 400, "typical_p is not supported"),
        ({"thinking_token_budget": 5}, 400, "thinking_token_budget is not supported"),
        ({"mm_processor_kwargs": {"max_pixels": 9}}, 400, "mm_processor_kwargs is not supported"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort is not supported by this model's chat template"),
        ({"documents": [{"text": "a"}]}, 400, "documents is not supported by this model's chat template"),
        ({"tool_choice": "required"}, 400, "not in tools"),
        ({"messages": []}, 400, "messages: "),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}
                ]
            },
            400,
            "only text",
        ),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Invalid JSON"),
        ({"messages": [{"role": "user", "content": "x" * 2048}]}, 400, "2,051 tokens"),
        ({"messages": [{"role": "user", "content": "x" * 10**6}]}, 400, "characters"),
        ({"messages": [{"role": "user", "content": "x" * 10**7}]}, 413, "size"),
        ({"prompt": [5, 272]}, 400, "ids from 0 to 267"),
        ({"prompt": [-(10**30)]}, 400, "ids from 0 to 267"),
        ({"prompt": [[5], []]}, 400, "at least one token"),
        ({"prompt": [0.5] * 10**5}, 400, "valid integer"),
        ({"messages": [{"role": "user", "content": [0] * 10**5}]}, 400, "content"),
        ({"n": 100, "logprobs": True, "top_logprobs": 20}, 400, "Lower max_tokens"),
        ({"prompt": ["a"] * 600, "n": 2}, 400, "several requests"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_bad_requests_are_refused_in_openais_shape(server, change, status, words, stream):
    route = "/v1/completions" if "prompt" in change else "/v1/chat/completions"
    reply = server.http.post(route, content=json.dumps({"messages": CHAT, "stream": stream} | change))
    assert reply.status_code == status
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert words in reply.json()["error"]["message"]


def test_neutral_values_nulls_and_metadata_are_accepted(server):
    harmless = {
        "frequency_penalty": 0.0,
        "logit_bias": None,
        "user": "me",
        "tools": None,
        "max_tokens": 10**20,
    }
    reply = server.http.post("/v1/chat/completions", json={"messages": CHAT, "stop": "a"} | harmless)
    assert reply.status_code == 200


def test_half_characters_and_false_encodings_are_no_server_errors(server):
    made = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "add", "arguments": '{"a": "\\ud83d"}'}}],
    }
    assert chat(server, messages=[made], max_tokens=1).choices
    reply = server.http.post("/v1/completions", content=b"{}", headers={"Content-Encoding": "gzip"})
    assert reply.status_code == 400


def test_the_key_guards_all_but_health_and_metrics_and_control_is_off(server):
    def status(method, path, key):
        return server.http.request(method, path, headers={"Authorization": key}).status_code

    for method, path in ("GET", "/v1/models"), ("POST", "/v1/completions"), ("POST", "/sleep"), ("GET", "/x"):
        assert [status(method, path, key) for key in ("", "Bearer other", b"Bearer \xff")] == [401] * 3
    assert [status("GET", path, "") for path in ("/health", "/metrics")] == [200, 200]
    for method, path in ("POST", "/sleep"), ("POST", "/wake_up"), ("PUT", "/weights?version=1"):
        assert status(method, path, f"Bearer {KEY}") == 403
    assert {c.laddr.ip for c in server.process().net_connections()} <= {
        "127.0.0.1",
        "::1",
        "::ffff:127.0.0.1",
    }


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--enable-sleep-mode"], "Add --api-key"),
        (["--api-key="], "is empty"),
        (["--model", "other"], "name one model"),
        (["--tool-call-parser=xml"], "qwen3_xml"),
        (["-tp", "0"], "whole number"),
        (["--port=99999"], "from 0 to 65535"),
        (["--port={busy}"], "Change --host or --port"),
        (["--port=0", "-tp", "3"], "one of 1, 2, 4"),
        (["--port=0", "--max-model-len=9999", "--disable-custom-all-reduce"], "holds 4,096 tokens"),
    ],
    ids=str,
)
def test_bad_flags_are_explained(tiny_llama, capsys, flags, words):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        try:
            status = main([str(tiny_llama), *(flag.format(busy=busy.getsockname()[1]) for flag in flags)])
        except SystemExit as end:
            status = end.code
    assert status and words in capsys.readouterr().err
