"""Small chat templates, one for each way to write tool calls, and helpers to render and parse with them."""

import re
from typing import NamedTuple

from tiny import SPECIAL, TEMPLATE, make_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollout.chat import ChatFormat
from rollout.text.response_parser import ResponseOptions
from rollout.text.scanner import ParsedResponse

PARAMETER_TYPES = {
    "a": "integer",
    "b": "integer",
    "ratio": "number",
    "text": "string",
    "flag": "boolean",
    "items": "array",
    "options": "object",
}
PROPERTIES = {name: {"type": kind, "description": "Any."} for name, kind in PARAMETER_TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "Add."}


def build_template(call, reasoning="", result="<|user|>={{ m.content }}<|end|>", generation_prompt=""):
    """`call` renders the function `f`, and `reasoning` and `result` the message `m`."""
    return (
        "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}{% if m.role == 'tool' %}" + result + "{% else %}<|{{ m.role }}|>"
        "{% if m.reasoning_content %}" + reasoning + "{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}<|end|>"
        "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + generation_prompt + "{% endif %}"
    )


def build_argument_loop(body):
    return "{% for key, value in f.arguments.items() %}" + body + "{% endfor %}"


def expand_deepseek(text):
    return re.sub(r"@(\w+)@", lambda match: f"<\uff5c{match[1]}\uff5c>".replace("_", "\u2581"), text)


class Family(NamedTuple):
    template: str
    special_tokens: tuple[str, ...]
    call: str  # add(a=1, b=2), in a layout that the template would not write.


THINK = "<think>{{ m.reasoning_content }}</think>"
UNQUOTED = "{{ value if value is string else value | tojson }}"
JSON_ARGUMENTS = "{{ f.arguments | tojson }}"
COMPACT = '{"a":1,"b":2}'
GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}{{ '}' }}{% elif v is iterable %}[{% for x in v %}{{ show(x) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
# As in gpt-oss, a result needs a call, only one call is rendered, and content must not hold channels.
HARMONY = (
    "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "{% if '<|channel|>' in m.content %}{{ raise_exception('channel in content') }}{% endif %}"
    "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}"
    "{% elif m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
FAMILIES = {
    "hermes": Family(
        build_template("<tool_call>{{ f | tojson }}</tool_call>", THINK),
        ("<tool_call>", "</tool_call>", "<think>", "</think>"),
        f'<tool_call>\n{{"name":"add","arguments":{COMPACT}}}</tool_call>',
    ),
    "qwen3_xml": Family(
        build_template(
            "<tool_call><function={{ f.name }}>"
            + build_argument_loop("<parameter={{ key }}>{{ '\\n' ~ value ~ '\\n' }}</parameter>")
            + "</function></tool_call>",
            THINK,
        ),
        ("<tool_call>", "</tool_call>"),
        "<tool_call><function=add><parameter=a>1</parameter><parameter=b>2</parameter></function></tool_call>",
    ),
    "glm45": Family(
        build_template(
            "<tool_call>{{ f.name }}"
            + build_argument_loop("<arg_key>{{ key }}</arg_key><arg_value>" + UNQUOTED + "</arg_value>")
            + "</tool_call>",
            THINK,
        ),
        ("<arg_key>", "</arg_key>"),
        "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n"
        "<arg_key>b</arg_key><arg_value>2</arg_value>\n</tool_call>",
    ),
    "llama3_json": Family(
        build_template("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"),
        ("<|python_tag|>",),
        f'<|python_tag|>{{"type":"function","name":"add","parameters":{COMPACT}}}',
    ),
    "mistral": Family(
        build_template(
            "[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON_ARGUMENTS, "[THINK]{{ m.reasoning_content }}[/THINK]"
        ),
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        f"[TOOL_CALLS]add[ARGS]{COMPACT}",
    ),
    "mistral_json": Family(
        build_template(
            "{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}[TOOL_CALLS][{{ f | tojson }}]",
            result="{% if m.tool_call_id | length != 9 %}{{ raise_exception('id') }}{% endif %}"
            "<|user|>={{ m.content }}<|end|>",
        ),
        ("[TOOL_CALLS]",),
        f'[TOOL_CALLS] [{{"name":"add","arguments":{COMPACT},"id":"abc"}}]',
    ),
    "deepseek_v3": Family(
        build_template(
            expand_deepseek(
                "@tool_call_begin@function@tool_sep@{{ f.name + '\\n```json\\n' + f.arguments + '\\n```' }}"
                "@tool_call_end@"
            )
        ),
        (expand_deepseek("@tool_call_begin@"), expand_deepseek("@tool_sep@")),
        expand_deepseek(
            f"@tool_calls_begin@@tool_call_begin@function@tool_sep@add\n```json\n{COMPACT}\n```"
            "@tool_call_end@@tool_calls_end@"
        ),
    ),
    "deepseek_v31": Family(
        build_template(
            expand_deepseek("@tool_call_begin@{{ f.name }}@tool_sep@" + JSON_ARGUMENTS + "@tool_call_end@")
        ),
        (),
        expand_deepseek(f"@tool_call_begin@add@tool_sep@{COMPACT}@tool_call_end@"),
    ),
    "gemma4": Family(
        GEMMA_VALUE
        + build_template(
            "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
            "<|channel>thought {{ m.reasoning_content }}<channel|>",
        ),
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        "<|tool_call>call:add{a: 1, b: 2}<tool_call|>",
    ),
    "harmony": Family(
        HARMONY,
        ("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"),
        f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{COMPACT}",
    ),
    "lfm2": Family(
        build_template(
            "<|tool_call_start|>[{{ f.name }}("
            + build_argument_loop("{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}")
            + ")]<|tool_call_end|>"
        ),
        ("<|tool_call_start|>", "<|tool_call_end|>"),
        "<|tool_call_start|>[add(a=1,b=2)]<|tool_call_end|>",
    ),
}


def make_chat_tokenizer(template, special_tokens=()):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def make_family_tokenizer(name):
    return make_chat_tokenizer(FAMILIES[name].template, FAMILIES[name].special_tokens)


def make_metaspace_tokenizer():
    """Like Llama 2's: the decoder removes the first space, and falls back to bytes."""
    tokens = [*SPECIAL, "▁", "▁Hi", "▁END", "▁4", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIAL[0], chat_template=TEMPLATE)


def build_call_message(calls, **fields):
    tool_calls = [{"id": f"call_{index}", "function": call._asdict()} for index, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls} | fields


def parse_token_ids(chat_format, prompt_ids, token_ids, options, chunk_size=None, finish_reason="stop"):
    """Parse a response at once, or streamed in chunks of `chunk_size` tokens."""
    stream = chat_format.response_parser.create_stream(prompt_ids, options)
    if chunk_size is None:
        return stream.finish(token_ids, finish_reason)
    parts = [
        stream.feed(token_ids[start : start + chunk_size]) for start in range(0, len(token_ids), chunk_size)
    ]
    parts.append(stream.finish([], finish_reason))
    return ParsedResponse(
        reasoning="".join(part.reasoning for part in parts),
        content="".join(part.content for part in parts),
        tool_calls=[call for part in parts for call in part.tool_calls],
        call_errors=[error for part in parts for error in part.call_errors],
    )


def parse_text(tokenizer, text, chat_format=None, prompt=None, **options):
    """Parse `text` as a response, and check that streaming it token by token gives the same result."""
    chat_format = chat_format or ChatFormat(tokenizer)
    options = ResponseOptions(**{"tools": TOOLS} | options)
    prompt_ids = tokenizer.encode(prompt or chat_format.render([QUESTION]))
    token_ids = tokenizer.encode(text)
    parsed = parse_token_ids(chat_format, prompt_ids, token_ids, options)
    assert parse_token_ids(chat_format, prompt_ids, token_ids, options, chunk_size=1) == parsed
    return parsed
