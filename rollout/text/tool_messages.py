"""Rewrites a chat so that its template renders every tool description, call, result and reasoning text."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count, groupby
from typing import Any

from rollout.text.arguments import parse_json, validate_value
from rollout.text.registry import THINK_TAGS
from rollout.text.template_probe import REASONING_KEYS, Message, TemplateProbe
from rollout.text.tool_parser import Tool, ToolCall, dump_json
from sharding.errors import UserError


def adapt_messages(messages: list[Message], tools: Sequence[Tool], probe: TemplateProbe) -> list[Message]:
    """Return the chat with plain text in place of whatever the template would drop or reject."""
    if any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
        messages = _link_calls_and_results(messages, probe)
        messages = [_adapt_reasoning(message, probe) for message in messages]
        if not probe.renders_calls:
            messages = [_inline_calls(message, probe) for message in messages]
        elif any(len(message.get("tool_calls", ())) > 1 for message in messages):
            messages = messages if probe.renders_parallel_calls else _serialize_parallel_calls(messages)
        if any(message["role"] == "tool" for message in messages) and not probe.renders_results:
            messages = _inline_results(messages)
    else:
        messages = [_adapt_reasoning(message, probe) for message in messages]
    if tools and not probe.describes_tools:
        messages = _add_tool_description(messages, tools, probe)
    return messages


def get_reasoning(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)), "")


def prepend_to_user_message(messages: list[Message], text: str, *, use_last: bool = False) -> list[Message]:
    indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not indices:
        return [{"role": "user", "content": text}, *messages]
    index = indices[-1] if use_last else indices[0]
    merged = messages[index] | {"content": f"{text}\n\n{messages[index]['content']}"}
    return [*messages[:index], merged, *messages[index + 1 :]]


def _link_calls_and_results(messages: list[Message], probe: TemplateProbe) -> list[Message]:
    """Give each call an id and arguments that the template accepts, and each result its call's id."""
    counter = count()
    unanswered: list[tuple[Any, Message]] = []  # The calls of the last reply, each with its original id.
    linked = []
    for message in messages:
        if message.get("tool_calls"):
            originals = message["tool_calls"]
            calls = [_normalize_call(call, f"{next(counter):09d}", probe) for call in originals]
            unanswered = [(original.get("id"), call) for original, call in zip(originals, calls, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            original_ids = [original_id for original_id, _ in unanswered]
            result_id = message.get("tool_call_id")
            _, call = unanswered.pop(original_ids.index(result_id) if result_id in original_ids else 0)
            message = {"name": call["function"]["name"]} | message | {"tool_call_id": call["id"]}
        else:
            message = {key: value for key, value in message.items() if key != "tool_calls"}
        linked.append(message)
    return linked


def _normalize_call(call: Any, default_id: str, probe: TemplateProbe) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(
            f"An entry of tool_calls is {call!r:.200}. "
            'Write it as {"function": {"name": NAME, "arguments": JSON_OBJECT}}.'
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            parsed = parse_json(arguments)
            validate_value(parsed)
            arguments = parsed
    if probe.renders_calls and probe.requires_string_arguments and not isinstance(arguments, str):
        arguments = dump_json(arguments)
    call_id = call["id"] if call.get("id") and probe.accepts_any_call_id else default_id
    return {"id": call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _adapt_reasoning(message: Message, probe: TemplateProbe) -> Message:
    reasoning = get_reasoning(message)
    if message["role"] != "assistant" or not reasoning:
        return message
    message = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    content = message["content"]
    markers = probe.reasoning_format or THINK_TAGS
    if markers.end_marker in content and reasoning in content:  # As after skip_special_tokens=false.
        return message
    if probe.reasoning_key is None:
        return message | {
            "content": f"{markers.start_marker}\n{reasoning}\n{markers.end_marker}\n\n{content}"
        }
    if content and message.get("tool_calls") and not probe.accepts_calls_with_reasoning_and_content:
        return message | {"content": "", probe.reasoning_key: f"{reasoning}\n{content}"}
    return message | {probe.reasoning_key: reasoning}


def _inline_calls(message: Message, probe: TemplateProbe) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        arguments = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        calls.append(ToolCall(call["function"]["name"], arguments))
    parts = [message["content"], probe.tool_parsers[0].format_calls(calls)]
    fields = {key: value for key, value in message.items() if key != "tool_calls"}
    return fields | {"content": "\n".join(filter(None, parts))}


def _serialize_parallel_calls(messages: list[Message]) -> list[Message]:
    """Return the chat with one call in each assistant message, followed by its result."""
    serialized = []
    unplaced: dict[str, Message] = {}  # Calls by id.
    for message in _sort_results_by_call(messages):
        if message["role"] == "tool":
            if call := unplaced.pop(message.get("tool_call_id", ""), None):
                serialized.append({"role": "assistant", "content": "", "tool_calls": [call]})
        elif len(calls := message.get("tool_calls", ())) > 1:
            unplaced = {call["id"]: call for call in calls[1:]}
            message = message | {"tool_calls": calls[:1]}
        serialized.append(message)
    return serialized


def _sort_results_by_call(messages: list[Message]) -> list[Message]:
    """Return the chat with each run of tool results in the order of the calls before it."""
    ordered: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
        indices = {call["id"]: index for index, call in enumerate(calls)}
        ordered += sorted(group, key=lambda message: indices.get(message.get("tool_call_id"), len(calls)))
    return ordered


def _inline_results(messages: list[Message]) -> list[Message]:
    inlined: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            inlined.append({"role": "user", "content": "\n".join(results)})
        else:
            inlined += group
    return inlined


def _add_tool_description(
    messages: list[Message], tools: Sequence[Tool], probe: TemplateProbe
) -> list[Message]:
    lines = ["You can call these functions:", *map(dump_json, tools), "To call one, write:"]
    description = "\n".join([*lines, probe.tool_parsers[0].format_example()])
    if messages and messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{description}"}, *messages[1:]]
    if probe.renders_system_message:
        return [{"role": "system", "content": description}, *messages]
    return prepend_to_user_message(messages, description)
