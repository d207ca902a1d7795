"""Text and stop strings, from one detokenizer for the engine and the server."""

from types import SimpleNamespace

import pytest
from callers import make_fixed_reply_model
from chat_templates import make_metaspace_tokenizer, parse_token_ids
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_tokenizer

from rollout import Engine, SamplingParams
from rollout.chat import ChatFormat
from rollout.text.detokenizer import IncrementalDetokenizer, TokenDecoder
from rollout.text.response_parser import ResponseOptions, ResponseStream

TOKENIZER = make_tokenizer()
METASPACE = make_metaspace_tokenizer()
PYTHON_TOKENIZER = SimpleNamespace(
    decode=TOKENIZER.decode, added_tokens_decoder=TOKENIZER.added_tokens_decoder
)


@given(
    tokenizer=st.sampled_from([TOKENIZER, PYTHON_TOKENIZER]),
    prompt_ids=st.sampled_from([[1], TOKENIZER.encode("日"), TOKENIZER.encode("a")]),
    token_ids=st.lists(st.integers(0, 267) | st.sampled_from([1, *TOKENIZER.encode("é日")]), max_size=20),
)
def test_incremental_text_equals_decoded_text(tokenizer, prompt_ids, token_ids):
    decoder = TokenDecoder(tokenizer)
    detokenizer = IncrementalDetokenizer(decoder, prompt_ids)
    detokenizer.extend(token_ids)
    detokenizer.flush()
    expected = TOKENIZER.decode(token_ids, skip_special_tokens=True)
    assert detokenizer.get_plain_text() == expected
    assert decoder.decode_continuation(prompt_ids, token_ids, skip_special_tokens=True) == expected


@pytest.mark.parametrize(
    ("text", "stop_strings", "token_count", "expected"),
    [
        ("xy日本z", ["本"], 8, "xy日"),
        ("x<|user|>y", ["<|user|>"], 2, "x"),
        ("wx<|user|>yz", ["xy"], 4, "w"),
        ("wx<|user|>yz", ["x<|user|>"], 3, "w"),
        ("xabz", ["b", "xa"], 2, ""),
    ],
)
def test_the_token_that_completes_a_stop_string_ends_the_text(text, stop_strings, token_count, expected):
    detokenizer = IncrementalDetokenizer(TokenDecoder(TOKENIZER), [1], stop_strings)
    token_ids = TOKENIZER.encode(text)
    detokenizer.extend(token_ids[: token_count - 1])
    assert detokenizer.stop_offset is None
    detokenizer.append(token_ids[token_count - 1])
    assert detokenizer.stop_offset is not None and detokenizer.get_plain_text() == expected


def test_a_stop_string_in_the_prompt_does_not_count():
    detokenizer = IncrementalDetokenizer(TokenDecoder(TOKENIZER), TOKENIZER.encode("x"), ["xy"])
    detokenizer.extend(TOKENIZER.encode("y"))
    assert (detokenizer.stop_offset, detokenizer.text) == (None, "y")


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [("▁Hi F0 9F 98 80 F0 9F", " Hi😀\ufffd\ufffd"), ("0A FF ▁Hi ▁Hi", "\n\ufffd Hi Hi")],
)
def test_byte_fallback_loses_no_character_to_an_invalid_one(tokens, expected):
    token_ids = METASPACE.convert_tokens_to_ids([t if "▁" in t else f"<0x{t}>" for t in tokens.split()])
    decoder = TokenDecoder(METASPACE)
    stream = ResponseStream(decoder, [1], ResponseOptions())
    parts = [*(stream.feed([token_id]) for token_id in token_ids), stream.finish([], "length")]
    assert "".join(part.content for part in parts) == expected
    assert decoder.decode_continuation([1], token_ids, skip_special_tokens=True) == expected


@pytest.mark.parametrize(("prefill", "expected"), [(None, "Hi Hi"), ("Say", " Hi Hi")])
def test_a_message_starts_without_the_metaspace_unless_it_is_continued(prefill, expected):
    token_ids = METASPACE.convert_tokens_to_ids(["▁Hi", "▁Hi"])
    for chunk_size in (None, 1):
        parsed = parse_token_ids(
            ChatFormat(METASPACE), [2], token_ids, ResponseOptions(prefill=prefill), chunk_size
        )
        assert parsed.content == expected


def test_the_engine_stops_at_a_metaspace_stop_string_in_the_first_token(tmp_path):
    model = make_fixed_reply_model(tmp_path, METASPACE, ["▁END", "▁Hi"])
    engine = Engine.from_pretrained(model, device="cpu", dtype="float32", num_blocks=8, max_model_len=64)
    prompts = ["x", "x<|assistant|>"]
    for [completion] in engine.generate(prompts, SamplingParams(stop=" END")):
        assert (len(completion.token_ids), completion.text, completion.finish_reason) == (1, "", "stop")
    assert [completion.text for [completion] in engine.generate(prompts)] == [" END Hi"] * 2
