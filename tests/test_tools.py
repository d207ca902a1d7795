"""Tool calls and reasoning in each model's format, whole and streamed."""

import json
from functools import cache

import pytest
from chat_templates import (
    FAMILIES,
    QUESTION,
    TOOLS,
    build_call_message,
    build_template,
    make_chat_tokenizer,
    make_family_tokenizer,
    parse_text,
    parse_token_ids,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import TEMPLATE, make_tokenizer

from rollout.chat import ChatFormat
from rollout.text.arguments import convert_argument
from rollout.text.registry import TOOL_PARSERS, get_tool_parser
from rollout.text.response_parser import ResponseOptions
from rollout.text.scanner import ParsedResponse, ResponseScanner
from rollout.text.tool_parser import ToolCall, get_tool_schemas
from sharding.errors import UserError

CALL = ToolCall("add", {"a": 1, "b": 2})
HERMES_CALL = FAMILIES["hermes"].call
XML_CALL = FAMILIES["qwen3_xml"].call
SCHEMAS = get_tool_schemas(TOOLS)


@cache
def load_family(name):
    tokenizer = make_family_tokenizer(name)
    return tokenizer, ChatFormat(tokenizer)


def parse_as(name, text, **options):
    tokenizer, chat_format = load_family(name)
    return parse_text(tokenizer, text, chat_format, **options)


def scan_text(name, text):
    return ResponseScanner([TOOL_PARSERS[name]], SCHEMAS, None).finish(text)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_format_is_detected_from_the_template(name):
    _, chat_format = load_family(name)
    assert chat_format.probe.tool_parsers == [TOOL_PARSERS[name]]
    assert parse_as(name, FAMILIES[name].call + "<|end|>") == ParsedResponse(tool_calls=[CALL])


def test_a_template_that_only_describes_its_format_is_detected():
    instruction = "{% if tools %}{{ tools }} Use <tool_call><function=f><parameter=x>1</parameter>{% endif %}"
    assert parse_text(make_chat_tokenizer(instruction + TEMPLATE), XML_CALL).tool_calls == [CALL]


def test_an_unknown_format_inside_hermes_tags_is_replaced_by_hermes():
    tokenizer = make_chat_tokenizer(
        build_template("<tool_call>{{ f.name }} with {{ f.arguments }}</tool_call>")
    )
    text = ChatFormat(tokenizer).render([QUESTION, build_call_message([CALL])], TOOLS)
    assert '<tool_call>\n{"name": NAME' in text and '{"name": "add", "arguments": {"a": 1, "b": 2}}' in text


def test_a_named_format_is_parsed_in_addition_to_the_detected_one():
    tokenizer = make_family_tokenizer("qwen3_xml")
    chat_format = ChatFormat(tokenizer, tool_parser=get_tool_parser("hermes"))
    assert parse_text(tokenizer, XML_CALL + HERMES_CALL, chat_format).tool_calls == [CALL, CALL]
    assert chat_format.render([QUESTION], TOOLS) == ChatFormat(tokenizer).render([QUESTION], TOOLS)


def test_names_from_verl_and_vllm_are_accepted_and_others_list_the_choices():
    aliases = {"gpt-oss": "harmony", "openai": "harmony", "qwen3_coder": "qwen3_xml", "glm47": "glm45"}
    assert all(get_tool_parser(alias) is TOOL_PARSERS[name] for alias, name in aliases.items())
    with pytest.raises(UserError, match="'xml'. Choose from .*hermes, .*qwen3_xml"):
        get_tool_parser("xml")


STRINGS = st.lists(
    st.sampled_from(
        [
            *"a1 \n\"'\\{}[](),:<é日",
            "null",
            "True",
            "</tool_call>",
            "<think>",
            "[TOOL_CALLS]",
            "```",
            "<|user|>",
        ]
    ),
    max_size=5,
).map("".join)
KEYS = st.text("abc_", min_size=1, max_size=3)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "a": st.integers(),
        "ratio": FLOATS,
        "text": STRINGS,
        "flag": st.booleans(),
        "items": st.lists(JSON_VALUES, max_size=2),
        "options": st.dictionaries(KEYS, JSON_VALUES, max_size=2),
    },
)
CALLS = st.lists(ARGUMENTS.map(lambda arguments: ToolCall("add", arguments)), min_size=1, max_size=2)
many = settings(max_examples=max(200, settings().max_examples))


@many
@given(st.sampled_from(sorted(FAMILIES)), CALLS, st.sampled_from(["", "Let me see."]))
def test_a_call_that_a_template_renders_parses_back(name, calls, reasoning):
    tokenizer, chat_format = load_family(name)
    calls = calls[:1] if name == "harmony" else calls
    reasoning = reasoning if chat_format.probe.reasoning_key else ""
    prompt = chat_format.render([QUESTION], TOOLS)
    message = build_call_message(calls, reasoning_content=reasoning)
    text = chat_format.render([QUESTION, message], TOOLS, add_generation_prompt=False).removeprefix(prompt)
    parsed = parse_text(tokenizer, text, chat_format)
    assert parsed == ParsedResponse(reasoning=reasoning, tool_calls=calls)
    assert json.dumps(parsed.tool_calls) == json.dumps(calls)  # 1, 1.0 and True are equal in Python.


@many
@given(st.sampled_from(sorted(TOOL_PARSERS)), CALLS, st.data())
def test_a_truncated_call_never_has_other_arguments(name, calls, data):
    text = TOOL_PARSERS[name].format_calls(calls)
    assert scan_text(name, text).tool_calls == calls
    assert text.startswith(TOOL_PARSERS[name].format_prefix("add"))
    truncated = scan_text(name, text[: data.draw(st.integers(0, len(text)))]).tool_calls
    assert truncated == calls[: len(truncated)]


@many
@given(st.sampled_from(sorted(FAMILIES)), st.data())
def test_any_text_gives_the_same_result_streamed_and_whole(name, data):
    tokenizer, chat_format = load_family(name)
    family = FAMILIES[name]
    fragments = [family.call, family.call[:-9], family.call[:5], *family.special_tokens, *" \nab{日🙂"]
    fragments += [
        "<think>",
        "</think>",
        "<|user|>",
        "<|end|>",
        "<|channel|>analysis<|message|>",
        "<|channel>thought",
    ]
    text = "".join(data.draw(st.lists(st.sampled_from(fragments), max_size=8)))
    options = ResponseOptions(
        tools=data.draw(st.sampled_from([TOOLS, ()])),
        stop_strings=data.draw(st.lists(st.sampled_from(["ab", "日🙂", " \n<", "|>a"]), max_size=2)),
        skip_special_tokens=data.draw(st.booleans()),
    )
    prompt_ids = tokenizer.encode("<|assistant|>" + data.draw(st.sampled_from(["", "<think>\n"])))
    token_ids = tokenizer.encode(text)
    for end in range(len(token_ids)):  # As in the engine, the token that completes a stop string is the last.
        texts = [tokenizer.decode(token_ids[:end], skip_special_tokens=skip) for skip in (False, True)]
        if any(stop_string in decoded for stop_string in options.stop_strings for decoded in texts):
            token_ids = token_ids[:end]
            break
    streamed = parse_token_ids(chat_format, prompt_ids, token_ids, options, data.draw(st.integers(1, 4)))
    assert streamed == parse_token_ids(chat_format, prompt_ids, token_ids, options)


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ("plain \n", "plain \n", []),
        (f"So:\n{HERMES_CALL}\n{HERMES_CALL}", "So:", [CALL, CALL]),
        (HERMES_CALL.removesuffix("</tool_call>"), "", [CALL]),
        (HERMES_CALL.removesuffix("call>"), "", [CALL]),
        ('<tool_call>{"name": "f"}</tool_call> done', " done", [ToolCall("f", {})]),
        ('<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [ToolCall("f", {"a": 1})]),
        ('<tool_call>{"name": "f", "parameters": {"a": 1}}', "", [ToolCall("f", {"a": 1})]),
        (f"<tool_call>{{{HERMES_CALL}", "<tool_call>{", [CALL]),
    ],
)
def test_calls_are_taken_out_of_the_content(text, content, calls):
    parsed = parse_text(make_tokenizer(), text)
    assert (parsed.content, parsed.tool_calls) == (content, calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "add", "argu'),
        ("hermes", "<tool_call>[]</tool_call>"),
        ("hermes", '<tool_call>{"name": 3}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add"} x</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "args": {"a": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": 1}, "b": 2}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": 1, "a": 2}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": 1e999}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"a": "\\ud83d"}}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 99_999),
        (
            "qwen3_xml",
            "<tool_call><function=add><parameter=a>1</parameter><parameter=b>2</function></tool_call>",
        ),
        (
            "qwen3_xml",
            "<tool_call><function=add><parameter=a>1<parameter=b>2</parameter></function></tool_call>",
        ),
        ("qwen3_xml", "<tool_call><function=add><parameter=a>1</parameter>"),
        ("qwen3_xml", "<tool_call><function=add>a=1</function></tool_call>"),
        ("qwen3_xml", '<function=add><parameter=a>1</parameter><parameter name="b">2</parameter></function>'),
        ("qwen3_xml", "<function=add><parameter=a>1</parameter>\n<b>2</parameter></function>"),
        ("glm45", "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value><b>2</arg_value></tool_call>"),
        ("llama3_json", '{"name": "plan", "parameters": {"step": {"name": "add", "parameters": {}}, x}}'),
        ("glm45", "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value>"),
        ("glm45", "<tool_call>add<arg_key>a</arg_key></tool_call>"),
        ("glm45", '<tool_call>add {"a": 1}</tool_call>'),
        ("llama3_json", '{"name": "add", "parameters": {"a": 1'),
        ("llama3_json", "<|python_tag|>print(1)"),
        ("mistral", '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}, {"name"'),
        ("gemma4", '<|tool_call>call:add{a:1,text:<|"|>x}<tool_call|>'),
        ("gemma4", "<|tool_call>call:add{a:" + "[" * 9999),
        ("harmony", "<|channel|>commentary to=functions.add<|message|>a=1"),
        ("lfm2", "<|tool_call_start|>[add(1, b=2)]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[add(a=1 + 1)]<|tool_call_end|>"),
    ],
    ids=lambda value: value[:60],
)
def test_an_incomplete_call_is_one_error_and_stays_in_the_content(name, text):
    parsed = scan_text(name, text)
    assert (parsed.content, parsed.tool_calls, len(parsed.call_errors)) == (text, [], 1)


@pytest.mark.parametrize(
    ("name", "text"), [("llama3_json", 'Here: {"name": "Bob", "age": 3}'), ("pythonic", "[f(x) for x in y]")]
)
def test_an_answer_that_resembles_an_unmarked_call_is_content(name, text):
    assert scan_text(name, text) == ParsedResponse(content=text)


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "integer"}, " 007 ", 7),
        ({"type": "integer"}, "1.5", 1.5),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "integer"}, "12345678901234567890123", 12345678901234567890123),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "[True, None, 'y']", [True, None, "y"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({}, "1", 1),
        ({}, "1, 2", "1, 2"),
    ],
    ids=str,
)
def test_an_unquoted_argument_takes_its_type_from_the_schema(schema, text, expected):
    parameters = {"properties": {"x": schema}, "$defs": {"Code": {"enum": ["1", "2"]}}}
    value = convert_argument(text, "x", parameters)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("value", ["a </parameter> b", '<parameter name="x">1</parameter>\n<other/>'])
def test_an_xml_argument_may_contain_its_end_tag(value):
    call = ToolCall("add", {"text": value})
    assert scan_text("qwen3_xml", TOOL_PARSERS["qwen3_xml"].format_call(call)).tool_calls == [call]


def test_a_call_that_a_malformed_call_quotes_is_not_parsed():
    call = FAMILIES["hermes"].call
    malformed_call = f'<tool_call>{{"name": "write", "arguments": {{"text": "{call} {call}"}}}}</tool_call>'
    parsed = scan_text("hermes", malformed_call + call)
    assert (parsed.tool_calls, len(parsed.call_errors), parsed.content) == ([CALL], 1, malformed_call)


def test_an_object_inside_an_answer_in_json_is_not_a_call():
    answer = json.dumps({"examples": [{"name": "add", "parameters": {"a": 1}}]})
    assert scan_text("llama3_json", answer) == ParsedResponse(content=answer)


def test_a_call_after_a_malformed_llama_call_is_parsed():
    parsed = scan_text(
        "llama3_json", '{"name": "add", "parameters": {"}": x}}; ' + FAMILIES["llama3_json"].call
    )
    assert (parsed.tool_calls, len(parsed.call_errors)) == ([CALL], 1)


@pytest.mark.parametrize(
    ("literal", "expected"),
    [('r"""a\nb"""', "a\nb"), ('"""a " (b"""', 'a " (b'), ("'''a\\\nb'''", "ab"), ('"a\nb"', "a\nb")],
)
def test_a_python_string_has_the_value_that_was_written(literal, expected):
    assert scan_text("pythonic", f"[add(text={literal})]").tool_calls == [ToolCall("add", {"text": expected})]


def test_reasoning_that_continues_a_prefill_keeps_its_leading_space():
    prefill = "<think>The sum"
    parsed = parse_as("hermes", " is 3.</think>3", prompt=f"<|assistant|>{prefill}", prefill=prefill)
    assert parsed == ParsedResponse(reasoning=" is 3.", content="3")


DRAFT = HERMES_CALL.replace("1", "9")


@pytest.mark.parametrize("template", [TEMPLATE, FAMILIES["hermes"].template], ids=["plain", "thinking"])
@pytest.mark.parametrize(
    ("prompt", "text", "content"),
    [
        ("<|assistant|>", f"\n<think>\nTry {DRAFT}\n</think>\n\n{HERMES_CALL}", ""),
        ("<|assistant|><think>\n", f"Try {DRAFT}</think>{HERMES_CALL}", ""),
        ("<|assistant|>", f"Well. <think>Try {DRAFT}</think>{HERMES_CALL}", "Well."),
    ],
    ids=["leading", "opened by the prompt", "after content"],
)
def test_a_call_that_is_drafted_in_reasoning_is_not_a_call(template, prompt, text, content):
    parsed = parse_text(make_chat_tokenizer(template), text, prompt=prompt)
    assert parsed == ParsedResponse(reasoning=f"Try {DRAFT}", content=content, tool_calls=[CALL])


def test_a_call_before_an_end_of_reasoning_without_a_start_is_a_draft():
    assert parse_as("hermes", f"Try {DRAFT}</think>{HERMES_CALL}").tool_calls == [CALL]


def test_a_call_in_reasoning_that_never_ends_is_an_error():
    parsed = parse_as("hermes", f"<think>{HERMES_CALL}<|end|>")
    assert (parsed.tool_calls, parsed.call_errors) == ([], ["it is inside reasoning that does not end"])


def test_think_tags_are_content_where_they_do_not_start_reasoning():
    assert parse_as("qwen3_xml", "Use <think> here.").content == "Use <think> here."
    assert parse_as("qwen3_xml", "Fine.", prompt="<|user|>Use <think><|end|><|assistant|>").content == "Fine."
    assert parse_text(make_tokenizer(), "<think>a</think>b", tools=()).content == "<think>a</think>b"


def test_harmony_channels_become_reasoning_and_content():
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>3<|end|>"
    assert parse_as("harmony", text, tools=()) == ParsedResponse(reasoning="Hm.", content="3")


def test_special_reasoning_tags_are_kept_on_request():
    text = "<think>Hm.</think>3"
    assert parse_as("hermes", f"{text}<|end|>") == ParsedResponse(reasoning="Hm.", content="3")
    assert parse_as("hermes", f"{text}<|end|>", skip_special_tokens=False).content == text


def test_a_stop_string_can_complete_a_call():
    assert parse_as("glm45", FAMILIES["glm45"].call, stop_strings=["</tool_call>"]).tool_calls == [CALL]


def test_reasoning_and_content_stream_before_the_end():
    tokenizer, chat_format = load_family("hermes")
    stream = chat_format.response_parser.create_stream([1], ResponseOptions(tools=TOOLS))
    assert stream.feed(tokenizer.encode("<think>One ")).reasoning == "One"
    assert stream.feed(tokenizer.encode("two</think> Three")) == ParsedResponse(" two", "Three")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_parses_even_if_the_prompt_opens_reasoning(name):
    tokenizer, chat_format = load_family(name)
    prompt = "<|assistant|><think>\n" if name == "qwen3_xml" else "<|assistant|>"
    prefix = chat_format.response_parser.build_forced_prefix(prompt, "add")
    parser = TOOL_PARSERS[name]
    remainder = parser.format_calls([CALL]).removeprefix(parser.format_prefix("add"))
    parsed = parse_text(tokenizer, remainder, chat_format, prompt + prefix, forced_prefix=prefix)
    assert parsed == ParsedResponse(tool_calls=[CALL])


RESPONSE_TEMPLATE = {
    "start_anchor": "<|assistant|>",
    "fields": {
        "thinking": {"open": "<plan>", "close": "</plan>"},
        "tool_calls": {
            "open_pattern": r"<use (?P<name>\w+)>",
            "close": "</use>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<set (?P<key>\w+)>(?P<value>.*?)</set>",
                "value_parser": {"name": "json", "args": {"allow_non_json": True}},
            },
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|end|>"},
    },
}


@pytest.fixture(scope="module")
def templated_tokenizer():
    arguments = "{% for key in f.arguments %}<set {{ key }}>{{ f.arguments[key] }}</set>{% endfor %}"
    tokenizer = make_chat_tokenizer(build_template("<use {{ f.name }}>" + arguments + "</use>"), ["</use>"])
    tokenizer.response_template = RESPONSE_TEMPLATE
    return tokenizer


def test_the_response_template_of_a_tokenizer_defines_the_format(templated_tokenizer):
    text = "<plan> <use x> </plan> So <use add><set a>1</set><set text>2</set></use><|end|>"
    expected_call = ToolCall("add", {"a": 1, "text": "2"})
    assert parse_text(templated_tokenizer, text) == ParsedResponse("<use x>", "So", [expected_call])
    rendered = ChatFormat(templated_tokenizer).render([QUESTION, build_call_message([CALL])], TOOLS)
    assert "<use add><set a>1</set>" in rendered and "tool_call" not in rendered


@pytest.mark.parametrize(
    "text",
    [
        "<use add><set a>1</set><set b>2</use>",
        "<use add><set a>1<set b>2</set></use>",
        "<use add><set a>1</set><set a>2</set></use>",
        "<use add><set a>1</set>",
    ],
)
def test_a_response_template_does_not_accept_part_of_a_call(templated_tokenizer, text):
    parsed = parse_text(templated_tokenizer, f"{text}<|end|>")
    assert (parsed.tool_calls, len(parsed.call_errors)) == ([], 1)


def test_an_invalid_response_template_is_named():
    tokenizer = make_tokenizer()
    tokenizer.response_template = {"fields": {}}
    with pytest.raises(UserError, match="response_template is invalid"):
        parse_text(tokenizer, "a")
