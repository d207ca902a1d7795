"""The chat templates of published models, as TRL's package ships them. Skipped without TRL."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from chat_templates import QUESTION, TOOLS, build_call_message, make_chat_tokenizer, parse_text
from test_text_episodes import get_results, run_episode

from rollout.chat import ChatFormat
from rollout.text.registry import TOOL_PARSERS
from rollout.text.tool_parser import ToolCall
from sharding.errors import UserError

TRL = find_spec("trl")
pytestmark = pytest.mark.skipif(TRL is None, reason="TRL is not installed")

END_OF_SENTENCE = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# Template: its format, and the token with which the model ends a call.
TEMPLATES = {
    "qwen2_5": ("hermes", "<|im_end|>"),
    "qwen3": ("hermes", "<|im_end|>"),
    "qwen3_thinking_2507": ("hermes", "<|im_end|>"),
    "qwen3_coder": ("qwen3_xml", "<|im_end|>"),
    "qwen3_5_think": ("qwen3_xml", "<|im_end|>"),
    "nemotron_3_nano": ("qwen3_xml", "<|im_end|>"),
    "smollm3": ("hermes", "<|im_end|>"),
    "llama3": ("hermes", "<|eot_id|>"),
    "llama3_1": ("llama3_json", "<|eot_id|>"),
    "llama3_2": ("llama3_json", "<|eot_id|>"),
    "gemma": ("hermes", "<end_of_turn>"),
    "gemma3": ("hermes", "<end_of_turn>"),
    "gemma4": ("gemma4", "<|tool_response>"),
    "mistral_7b_v0_3": ("mistral_json", "<|end|>"),
    "mistral_nemo": ("mistral_json", "<|end|>"),
    "mistral_medium_3_5": ("mistral", "<|end|>"),
    "glm4moe": ("glm45", "<|observation|>"),
    "glm4_7": ("glm45", "<|observation|>"),
    "deepseek_r1_distill": ("deepseek_v3", END_OF_SENTENCE),
    "deepseekv3": ("deepseek_v3", END_OF_SENTENCE),
    "deepseekv3_v5": ("deepseek_v31", END_OF_SENTENCE),
    "deepseekv4_1_flash": ("deepseek_v41", END_OF_SENTENCE),
    "gptoss": ("harmony", "<|call|>"),
    "lfm2_2_5_v3": ("lfm2", "<|im_end|>"),
    "olmo3_instruct": ("olmo3", "<|im_end|>"),
}
ARGUMENTS = {
    "a": -1,
    "b": 2,
    "ratio": 0.5,
    "text": "  if x < 1:\n    print(\"é\", '007')\n",
    "flag": False,
    "items": [1, "two", None, True],
    "options": {"key": {"inner": "value"}},
}


def load_tokenizer(name):
    """Return a byte tokenizer with the template, in which everything that looks like a marker is special."""
    template = (Path(TRL.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    markers = re.findall(r"<[|\uff5c][^\s<>]+>|<\w+\|>|\[/?[A-Z_]+\]|</?(?:think|tool_call)>", template)
    end_token = TEMPLATES.get(name, ("", "<|end|>"))[1]
    tokenizer = make_chat_tokenizer(template, sorted({*markers, end_token}))
    tokenizer.bos_token = "<|system|>"
    tokenizer.eos_token = end_token
    return tokenizer


def render_response(chat_format, name, calls):
    """Return the text that the model would sample for `calls`, as the template renders them."""
    prompt = chat_format.render([QUESTION], TOOLS)
    fields = {"reasoning_content": "Hm."} if chat_format.probe.reasoning_key else {}
    message = build_call_message(calls, **fields)
    result = {"role": "tool", "content": "3"}
    text = chat_format.render([QUESTION, message, result], TOOLS)
    if text.startswith(prompt):
        response = text.removeprefix(prompt)
    else:  # The prompt opens reasoning, which the template omits from a past response.
        shared_prompt, _, _ = prompt.rpartition("<think>")
        response = "Hm.</think>" + text.removeprefix(shared_prompt)
    end_token = TEMPLATES[name][1]
    return response[: response.index(end_token)] + end_token


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_rendered_call_parses_back(name):
    tokenizer = load_tokenizer(name)
    chat_format = ChatFormat(tokenizer)
    assert chat_format.probe.tool_parsers == [TOOL_PARSERS[TEMPLATES[name][0]]]
    calls = [ToolCall("add", ARGUMENTS), ToolCall("add", {})]
    calls = calls[:1] if name in ("llama3_1", "llama3_2", "gptoss") else calls
    response = render_response(chat_format, name, calls)
    parsed = parse_text(tokenizer, response, chat_format)
    assert (parsed.tool_calls, parsed.call_errors, parsed.content) == (calls, [], "")
    assert parsed.reasoning == ("Hm." if "Hm." in response else "")


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_episode_with_a_valid_and_a_truncated_call_runs(name):
    tokenizer = load_tokenizer(name)
    end_token = TEMPLATES[name][1]
    response = render_response(ChatFormat(tokenizer), name, [ToolCall("add", {"a": 1, "b": 41})])
    truncated = response[: response.index("41")] + end_token
    messages = [QUESTION] if name == "gemma" else [{"role": "system", "content": "Be brief."}, QUESTION]
    responses = [response, truncated, response, f"Done.{end_token}"]
    episode = run_episode(tokenizer, responses, eos_ids=[tokenizer.eos_token_id], messages=messages)
    assert [result[:5] for result in get_results(episode)] == ["42", "Error", "42"]
    last_prompt = tokenizer.decode(episode.rows[-1].tokens)
    assert last_prompt.count("42") >= 2 and "could not be read" in last_prompt
    drops_reasoning = name in ("deepseek_r1_distill", "deepseekv3")
    assert len(episode.rows) == (2 if drops_reasoning else 1)


def test_a_later_system_message_that_smollm3_drops_is_rejected():
    messages = [QUESTION, {"role": "assistant", "content": "3"}, {"role": "system", "content": "s"}, QUESTION]
    with pytest.raises(UserError, match="role 'system'"):
        ChatFormat(load_tokenizer("smollm3")).encode([messages])
