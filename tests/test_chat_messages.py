"""Every message, tool description and call reaches the prompt, or the chat is rejected."""

import pytest
from chat_templates import (
    FAMILIES,
    QUESTION,
    TOOLS,
    build_call_message,
    make_chat_tokenizer,
    make_family_tokenizer,
)
from tiny import TEMPLATE

from rollout.chat import ChatFormat
from rollout.text.tool_parser import ToolCall
from sharding.errors import UserError

SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "3"}
RESULT = {"role": "tool", "content": "3"}
CALLS = [ToolCall("add", {"a": 1}), ToolCall("add", {"a": 2})]


def make_format(condition):
    """Return a format whose template renders only the messages that meet `condition`."""
    return ChatFormat(make_chat_tokenizer(TEMPLATE.replace("in messages", f"in messages if {condition}")))


@pytest.mark.parametrize(
    ("condition", "messages", "role"),
    [
        ("m.role != 'system'", [SYSTEM, QUESTION], "system"),
        ("m.role != 'system'", [SYSTEM | {"content": "Add."}, QUESTION], "system"),
        ("m.role != 'tool'", [QUESTION, ANSWER, RESULT], "tool"),
        (
            "m.role != 'system' or m is sameas messages[0]",
            [SYSTEM, QUESTION, ANSWER, SYSTEM, QUESTION],
            "system",
        ),
        ("m.role != 'user' or m is sameas messages[-1]", [QUESTION, ANSWER, QUESTION], "user"),
    ],
    ids=["system", "system with the user's text", "tool", "later system", "earlier user"],
)
def test_a_message_that_the_template_drops_is_rejected(condition, messages, role):
    chat_format = make_format(condition)
    assert chat_format.encode([[QUESTION]])
    with pytest.raises(UserError, match=f"leaves out the message with role '{role}'"):
        chat_format.encode([messages])


def test_a_template_may_transform_content():
    template = TEMPLATE.replace("m.content", "m.content | replace('/fast', '') | upper | tojson")
    text = ChatFormat(make_chat_tokenizer(template)).render([SYSTEM | {"content": "a/fast\n"}, QUESTION])
    assert text.startswith('<|system|>"A\\n"')


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TEMPLATE,
        TEMPLATE.replace("in messages", "in messages if m.role in ('user', 'assistant')"),
    ],
    ids=["raises", "drops"],
)
def test_without_a_system_role_the_tools_are_described_in_the_first_user_message(template):
    messages = [QUESTION, build_call_message(CALLS[:1]), RESULT]
    text = ChatFormat(make_chat_tokenizer(template)).render(messages, TOOLS)
    assert text.startswith("<|user|>You can call these functions:\n")
    assert "</tool_call>\n\nAdd.<|end|>" in text and "<|user|><tool_response>\n3\n" in text


def test_a_system_message_survives_a_template_that_shows_it_only_before_a_final_user_message():
    chat_format = make_format("m.role != 'system' or messages[-1].role == 'user'")
    text = chat_format.render([SYSTEM, QUESTION, ANSWER], add_generation_prompt=False)
    assert text == "<|user|>Be brief.\n\nAdd.<|end|><|assistant|>3<|end|>"


def test_a_template_that_renders_calls_but_no_tools_gets_a_description_in_its_format():
    template = FAMILIES["mistral"].template.replace("{% if tools %}", "{% if false %}")
    text = ChatFormat(make_chat_tokenizer(template)).render([QUESTION], TOOLS)
    assert '"name": "add"' in text and "[TOOL_CALLS]FUNCTION_NAME[ARGS]" in text


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_template_that_renders_one_call_per_message_shows_all_calls(order):
    results = [{"role": "tool", "tool_call_id": f"call_{index}", "content": f"r{index}"} for index in order]
    text = ChatFormat(make_family_tokenizer("harmony")).render(
        [QUESTION, build_call_message(CALLS), *results], TOOLS
    )
    offsets = [text.index(part) for part in ('{"a": 1}', "r0", '{"a": 2}', "r1")]
    assert offsets == sorted(offsets)


def test_arguments_in_a_json_string_are_not_encoded_twice():
    message = build_call_message([ToolCall("add", '{"a": 1}')])
    assert '"arguments": {"a": 1}' in ChatFormat(make_family_tokenizer("hermes")).render(
        [QUESTION, message], TOOLS
    )


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_reaches_the_template_under_the_key_that_it_reads(key):
    text = ChatFormat(make_family_tokenizer("harmony")).render([QUESTION, ANSWER | {key: "Hm."}])
    assert "<|channel|>analysis<|message|>Hm.<|end|>" in text
