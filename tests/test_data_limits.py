"""Rows that would fail in training are found at load, without tokenising all of the data."""

import json
import random

import pytest
from tiny import TEMPLATE, make_tokenizer
from tiny_media import as_file, make_sensing, picture

from rollout.chat import ChatFormat
from rollout.model import ModelSource
from rollout.text.registry import get_tool_parser
from sharding.errors import UserError
from trainer.config import Config
from trainer.data import PromptStream, load_prompts
from trainer.data.token_limits import MAX_BATCH_CHARACTERS

TOKENIZER = make_tokenizer()
TOKEN_LIMIT = 100
# The tokenizer merges "ab", so the first has more bytes and the second more tokens.
FITTING_TEXT = "abababab " * 14
OVERLONG_TEXT = "x" * 110
TOOL = {"type": "function", "function": {"name": "search", "description": "d" * 200, "parameters": {}}}


@pytest.fixture(autouse=True)
def sample_one_row(monkeypatch):
    monkeypatch.setattr("trainer.data.prompts.LOAD_BUDGET", 1)


@pytest.fixture
def load_rows(tmp_path):
    def load_rows(rows, *, tokenizer=TOKENIZER, offer=lambda *_: None, media=None, has_turns=False, **data):
        path = tmp_path / "rows.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        config = Config(
            data={"train_files": str(path), "max_prompt_length": TOKEN_LIMIT, **data},
            actor_rollout_ref={"rollout": {"multi_turn": {"enable": has_turns}}},
        )
        return load_prompts(config, tokenizer, "train", offer, media=media)

    return load_rows


@pytest.fixture
def tokenized_batches(monkeypatch):
    """The texts of each call of a tokenizer."""
    batches = []
    tokenize = type(TOKENIZER).__call__

    def record_call(tokenizer, texts, **options):
        batches.append([texts] if isinstance(texts, str) else texts)
        return tokenize(tokenizer, texts, **options)

    monkeypatch.setattr(type(TOKENIZER), "__call__", record_call)
    return batches


def make_message(content, role="user"):
    return {"role": role, "content": content}


def make_random_text(character_count):
    return "".join(random.Random(0).choices("abcd é\n", k=character_count))


@pytest.mark.parametrize(
    "prompt",
    [OVERLONG_TEXT, "語" * 36, [make_message("x")] * 40],
    ids=["dense text", "multibyte text", "template tokens"],
)
def test_overlong_row_with_few_bytes_is_rejected_at_load(load_rows, prompt):
    with pytest.raises(UserError, match=r"line 2: the prompt has \d+ tokens, over the limit of 100"):
        load_rows([{"prompt": FITTING_TEXT}, {"prompt": prompt}])


def test_row_count_at_load_predicts_the_number_of_batches(load_rows):
    rows = [{"prompt": FITTING_TEXT}, {"prompt": OVERLONG_TEXT}] * 8
    prompts = load_rows(rows, filter_overlong_prompts=True)
    assert len(prompts) == 8
    stream = PromptStream(prompts, 2, 1, shuffle=True, seed=0)
    assert len(list(iter(stream.next_round, []))) == 4


def test_rows_within_their_bound_are_not_tokenized_at_load(load_rows, tokenized_batches):
    assert len(load_rows([{"prompt": FITTING_TEXT}] * 50)) == 50
    assert sum(FITTING_TEXT in text for batch in tokenized_batches for text in batch) == 1


def test_template_that_repeats_messages_disables_the_bounds(load_rows):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE.replace("m.content", "m.content * 2")
    with pytest.raises(UserError, match="line 2: the prompt has 123 tokens"):
        load_rows([{"prompt": "ab" * 32}, {"prompt": "x" * 60}], tokenizer=tokenizer)


def test_sampled_row_above_its_bound_disables_the_bounds(load_rows):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE.replace("m.content", "m.content | replace('!', '!' * 20)")
    with pytest.raises(UserError, match="line 2: the prompt has 123 tokens"):
        load_rows([{"prompt": "xxxx!!!"}, {"prompt": "!" * 6}], tokenizer=tokenizer)


def test_roles_that_the_template_rejects_are_found_at_load(load_rows):
    tokenizer = make_tokenizer()
    guard = "{% if messages[0].role == 'assistant' %}{{ raise_exception('No user') }}{% endif %}"
    tokenizer.chat_template = guard + TEMPLATE
    with pytest.raises(UserError, match="line 2: .*No user"):
        load_rows(
            [{"prompt": FITTING_TEXT}, {"prompt": [make_message("x", "assistant")]}], tokenizer=tokenizer
        )


def test_tool_schemas_count_towards_the_bound(load_rows):
    rows = [{"prompt": FITTING_TEXT}, {"prompt": "x", "has_tools": True}]
    with pytest.raises(UserError, match="line 2: .*over the limit of 100"):
        load_rows(rows, has_turns=True, offer=lambda row, _: [TOOL] if "has_tools" in row else None)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"tools_kwargs": 5}, "tools_kwargs is 5"),
        ({"extra_info": {"tools_kwargs": {"search": "x"}}}, "tools_kwargs.search is 'x'"),
        ({"interaction_kwargs": "x"}, "interaction_kwargs is 'x'"),
        ({"agent_name": "unknown"}, "agent_name is unknown"),
    ],
)
def test_invalid_turn_options_are_rejected_at_load(load_rows, columns, message):
    def offer_tools(row, origin):
        if "agent_name" in row:
            raise UserError(f"{origin}: agent_name is unknown")
        return []

    rows = [{"prompt": FITTING_TEXT}, {"prompt": "x", **columns}]
    with pytest.raises(UserError, match=f"line 2: {message}"):
        load_rows(rows, has_turns=True, offer=offer_tools, max_prompt_length=4000)


def test_requested_tool_format_shapes_the_prompt_as_in_later_turns(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ tools | tojson }}" + TEMPLATE
    (tmp_path / "rows.jsonl").write_text('{"prompt": "x"}')
    config = Config(
        data={"train_files": str(tmp_path / "rows.jsonl"), "max_prompt_length": 4000},
        actor_rollout_ref={"rollout": {"multi_turn": {"enable": True, "format": "mistral"}}},
    )
    [prompt] = load_prompts(config, tokenizer, "train", lambda *_: [TOOL]).all()
    chat_format = ChatFormat(tokenizer, tool_parser=get_tool_parser("mistral"))
    assert [prompt.token_ids] == chat_format.encode(["x"], [[TOOL]])


def test_lone_surrogate_outside_the_content_is_rejected_at_load(load_rows):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE.replace("{{ m.content }}", "{{ m.name }}{{ m.content }}")
    rows = [{"prompt": FITTING_TEXT}, {"prompt": [make_message("x") | {"name": "\ud83d"}]}]
    with pytest.raises(UserError, match="line 2: .*half of a character"):
        load_rows(rows, tokenizer=tokenizer)


@pytest.mark.parametrize("message_count", [1, 100])
def test_10_mb_prompt_is_rejected_without_tokenizing_all_of_it(load_rows, tokenized_batches, message_count):
    prompt = [make_message("word " * (2_000_000 // message_count))] * message_count
    with pytest.raises(
        UserError, match="line 1: the prompt has more than 8,192 tokens, over the limit of 100"
    ):
        load_rows([{"prompt": prompt}])
    assert 0 < sum(len(text) for batch in tokenized_batches for text in batch) < 300_000


def test_10_mb_prompt_is_filtered_or_truncated(load_rows):
    rows = [{"prompt": "start" + "x" * 10_000_000 + "end"}, {"prompt": "x"}]
    assert len(load_rows(rows, filter_overlong_prompts=True)) == 1
    prompt = load_rows(rows, truncation="middle", max_prompt_length=14).all()[0]
    assert TOKENIZER.decode(prompt.token_ids) == "<|user|>startxxxend<|end|><|assistant|>"


@pytest.mark.parametrize("side", ["left", "right", "middle"])
def test_shortened_prompt_is_truncated_to_the_tokens_of_the_whole(load_rows, side):
    text = make_random_text(140_000)
    [token_ids] = ChatFormat(TOKENIZER).encode([text])
    expected = {
        "left": token_ids[-100:],
        "right": token_ids[:100],
        "middle": token_ids[:50] + token_ids[-50:],
    }
    assert load_rows([{"prompt": text}], truncation=side).all()[0].token_ids == expected[side]


def test_shortened_prompt_keeps_the_media_in_its_middle(load_rows, tmp_path):
    source = ModelSource.open(make_sensing(tmp_path / "model", "qwen2_vl"))
    (tmp_path / "a.png").write_bytes(as_file(picture(0)))
    row = {"prompt": "x" * 600_000 + "<image>" + "y" * 600_000, "images": str(tmp_path / "a.png")}
    [prompt] = load_rows([row], tokenizer=source.tokenizer, media=source.media, truncation="left").all()
    assert len(prompt.token_ids) == TOKEN_LIMIT
    assert [inset.start for inset in prompt.insets] == [1]


def test_long_prompts_are_tokenized_in_bounded_batches(load_rows, tokenized_batches):
    prompts = load_rows([{"prompt": "x " * 30_000}] * 12 + [{"prompt": "x"}], filter_overlong_prompts=True)
    assert prompts.dropped == 12
    assert max(sum(map(len, batch)) for batch in tokenized_batches) <= MAX_BATCH_CHARACTERS
