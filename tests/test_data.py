"""Prompts: their tokens, the keys that shape them, and the order in which they are drawn."""

import json

import pytest
from tiny import TEMPLATE, make_tokenizer
from tokenizers import processors

from rollout.chat import ChatFormat
from sharding.errors import UserError
from trainer.config import Config
from trainer.data import PromptStream, load_prompts

TOKENIZER = make_tokenizer()
FRAME = 3  # Tokens that the template puts around one user message.


def chat(text):
    return [{"role": "user", "content": text}]


def templated(messages, tokenizer=TOKENIZER, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def numbered(count, long=()):
    return [{"prompt": "x" * (30 if n in long else 5), "n": n} for n in range(count)]


def numbers(prompts):
    return [prompt.row["n"] for prompt in prompts]


def drain(stream):
    return [(stream.epoch, numbers(drawn)) for drawn in iter(stream.next_round, [])]


@pytest.fixture
def load(tmp_path):
    def load(rows, split="train", *, tokenizer=TOKENIZER, check_all=False, rollout=None, **data):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = Config(
            data={f"{split}_files": str(path), **data}, actor_rollout_ref={"rollout": rollout or {}}
        )
        return load_prompts(config, tokenizer, split, check_all=check_all)

    return load


@pytest.fixture
def small_budget(monkeypatch):
    """Only the longest row is tokenised at load, as if the file were huge."""
    monkeypatch.setattr("trainer.data.prompts.LOAD_BUDGET", 1)


def test_every_form_of_prompt_gets_the_templates_tokens(load):
    turns = [
        {"role": "system", "content": "é"},
        *chat("ab"),
        {"role": "assistant", "content": "c"},
        *chat("d"),
    ]
    parts = chat([{"type": "text", "text": "a"}, {"type": "text", "text": "b", "image": None}])
    given = [turns, parts, "ab", "<|user|>ab<|end|><|assistant|>"]
    prompts = load([{"prompt": content} for content in given]).all()
    assert [p.token_ids for p in prompts] == [templated(turns), *[templated(chat("ab"))] * 3]
    assert [p.content for p in prompts] == given


def test_special_tokens_are_added_once(load):
    tokenizer = make_tokenizer()
    start = tokenizer.convert_tokens_to_ids("<|system|>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|system|> $A", special_tokens=[("<|system|>", start)]
    )
    rows = [{"prompt": "xy"}, {"prompt": chat("xy")}, {"prompt": "<|system|>xy"}]
    plain, messages, ready = load(rows, tokenizer=tokenizer, template_plain_prompts=False).all()
    assert plain.token_ids == ready.token_ids == [start, *TOKENIZER.encode("xy")]
    assert messages.token_ids == templated(chat("xy"))


def test_a_tokenizer_without_a_template_takes_only_strings(load):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    assert load([{"prompt": "xy"}], tokenizer=tokenizer).all()[0].token_ids == tokenizer.encode("xy")
    with pytest.raises(UserError, match="line 2: .*no chat template.*custom_chat_template"):
        load([{"prompt": "xy"}, {"prompt": chat("xy")}], tokenizer=tokenizer)


def test_template_options_reach_the_template(load):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE + "{{ effort }}"
    (prompt,) = load(
        [{"prompt": "x"}], tokenizer=tokenizer, apply_chat_template_kwargs={"effort": "low"}
    ).all()
    assert (
        prompt.token_ids == templated(chat("x"), tokenizer, effort="low") != templated(chat("x"), tokenizer)
    )


def test_a_reply_can_be_continued():
    messages = [*chat("x"), {"role": "assistant", "content": "So"}]
    (ids,) = ChatFormat(TOKENIZER, options={"continue_final_message": True}).encode([messages])
    assert TOKENIZER.decode(ids) == "<|user|>x<|end|><|assistant|>So"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (
            "{% if messages[0].role != 'user' %}{{ raise_exception('Users first') }}{% endif %}" + TEMPLATE,
            "Users first",
        ),
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}:", "leaves out .*'human'"),
    ],
)
def test_a_template_that_refuses_or_skips_a_message_names_the_row(load, template, message):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        load([{"prompt": "longer"}, {"prompt": [{"role": "human", "content": "hi"}]}], tokenizer=tokenizer)


def test_source_and_ground_truth_come_from_their_columns(load):
    rows = [
        {"q": "x", "task": "a", "data_source": "z", "reward_model": {"ground_truth": 0}, "ground_truth": 9},
        {"q": "x", "reward_model": {"style": "rule"}, "ground_truth": [1]},
        {"q": "x", "task": None},
    ]
    prompts = load(rows, prompt_key="q", reward_fn_key="task")
    found = [(p.data_source, p.ground_truth) for p in prompts.all()]
    assert found == [("a", 0), ("default", [1]), ("default", None)]
    assert prompts.data_sources == {"a", "default"}
    assert not prompts.has_ground_truth
    assert load(rows[:2], prompt_key="q").has_ground_truth


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompts": "x", "answer": 1}, r"no column 'prompt'.*\['prompts', 'answer'\].*prompt_key=prompts"),
        (["x"], "Write an object"),
        ({"prompt": 7}, "the prompt is 7. Write a string"),
        ({"prompt": chat("x")[0]}, "or a list of messages"),
        ({"prompt": ["x"]}, "Write each message as"),
        ({"prompt": [{"from": "human", "value": "x"}]}, "'from'.*Write each message as"),
        ({"prompt": chat(None)}, "Write each message as"),
        ({"prompt": chat(["x"])}, "has the part 'x'"),
        ({"prompt": '[{"role": "user", "content": "x"'}, "looks like a list of messages"),
        ({"prompt": "\ud83d"}, "half of a character"),
        *[({"prompt": empty}, "the prompt is empty") for empty in (None, "", " \n", [], chat(""))],
        ({"prompt": "x", "reward_model": "4"}, "reward_model is '4'"),
        ({"prompt": chat([{"type": "image_url", "image_url": {}}])}, "image input.*only text"),
    ],
)
def test_a_malformed_row_is_named_even_beyond_the_budget(load, small_budget, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        load([{"prompt": "the longest row"}, row])


@pytest.mark.parametrize("kind", ["image", "video", "audio"])
def test_media_is_refused_by_its_column(load, kind):
    rows = [{"prompt": "x", f"{kind}s": []}, {"prompt": "x", f"{kind}s": None, "clips": ["a"]}]
    assert len(load(rows)) == 2
    with pytest.raises(UserError, match=f"line 2: the column 'clips' holds {kind}"):
        load(rows, **{f"{kind}_key": "clips"})
    with pytest.raises(UserError, match=f"the column '{kind}s' holds {kind}"):
        load([{"prompt": "x", f"{kind}s": ["a"]}])


@pytest.mark.parametrize(
    ("side", "limit", "kept"),
    [
        ("left", 5, "789<|end|><|assistant|>"),
        ("right", 5, "<|user|>0123"),
        ("middle", 5, "<|user|>09<|end|><|assistant|>"),
        ("middle", 1, "<|assistant|>"),
        ("error", 10 + FRAME, "<|user|>0123456789<|end|><|assistant|>"),
    ],
)
def test_truncation(load, side, limit, kept):
    (prompt,) = load([{"prompt": "0123456789"}], truncation=side, max_prompt_length=limit).all()
    assert TOKENIZER.decode(prompt.token_ids) == kept


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"max_prompt_length": 20}, "data.max_prompt_length"),
        ({"rollout": {"prompt_length": 20}}, "actor_rollout_ref.rollout.prompt_length"),
        ({"rollout": {"max_model_len": 21}}, "actor_rollout_ref.rollout.max_model_len"),
    ],
)
def test_an_overlong_row_is_found_at_load_with_the_key_that_limits_it(load, small_budget, keys, named):
    message = (
        f"line 8: the prompt has {30 + FRAME} tokens, over the limit of 20. Raise {named}, set data.filter"
    )
    with pytest.raises(UserError, match=message):
        load(numbered(10, long={7}), **keys)


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_filter_drops_and_counts_and_wins_over_truncation(load, split):
    keys = {"max_prompt_length": 5 + FRAME, "filter_overlong_prompts": True, "truncation": "left"}
    prompts = load(numbered(5, long={1, 3}), split, **keys)
    assert (len(prompts), prompts.dropped, numbers(prompts.all())) == (3, 2, [0, 2, 4])
    with pytest.raises(UserError, match="drops all 2 rows.*Raise data.max_prompt_length"):
        load(numbered(2, long={0, 1}), split, **keys)


def test_the_filter_counts_every_overlong_row_at_load(load, small_budget):
    rows = numbered(23, long={0, 5, 6, 21})
    keys = {"max_prompt_length": 20, "filter_overlong_prompts": True}
    lazy, eager = load(rows, **keys), load(rows, check_all=True, **keys)
    assert (lazy.dropped, eager.dropped, load(rows, "val", **keys).dropped) == (4, 4, 4)
    late, early = (drain(PromptStream(prompts, 4, 5, shuffle=True, seed=3)) for prompts in (lazy, eager))
    assert late == early and len(late) == 19 // 4 * 5
    assert (lazy.dropped, len(lazy)) == (4, 19)


@pytest.mark.parametrize("split", ["train", "val"])
def test_max_samples_picks_before_the_filter(load, split):
    def picked(count=6, long=(), **keys):
        return numbers(load(numbered(40, long), split, **{f"{split}_max_samples": count}, **keys).all())

    assert picked(shuffle=False) == [0, 1, 2, 3, 4, 5]
    assert picked(shuffle=False, long={2}, max_prompt_length=20, filter_overlong_prompts=True) == [
        0,
        1,
        3,
        4,
        5,
    ]
    assert picked(seed=1) == picked(seed=1) != picked(seed=2)
    assert len(set(picked())) == 6 and len(picked(99)) == 40


def test_validation_shuffle(load):
    assert numbers(load(numbered(20), "val").all()) == list(range(20))
    prompts = load(numbered(20), "val", validation_shuffle=True)
    assert numbers(prompts.all()) == numbers(prompts.all()) != list(range(20))
    assert sorted(numbers(prompts.all())) == list(range(20))


def test_no_validation_files_are_no_prompts():
    prompts = load_prompts(Config(), TOKENIZER, "val")
    assert (len(prompts), prompts.all()) == (0, [])


def test_an_epoch_drops_its_incomplete_round(load):
    stream = PromptStream(load(numbered(5)), 2, 2, shuffle=False, seed=0)
    assert drain(stream) == [(0, [0, 1]), (0, [2, 3]), (1, [0, 1]), (1, [2, 3])]
    assert (stream.next_round(), stream.epoch) == ([], 1)


def test_the_order_follows_seed_and_epoch_alone(load):
    def orders(seed):
        return [order for _, order in drain(PromptStream(load(numbered(20)), 20, 2, shuffle=True, seed=seed))]

    first, second = orders(1)
    assert [first, second] == orders(1)
    assert sorted(first) == sorted(second) == list(range(20))
    assert len({tuple(order) for order in (first, second, *orders(2))}) == 4


def test_too_few_rows_for_a_round_are_refused(load, small_budget):
    with pytest.raises(UserError, match="has 3 prompts, but 4 are drawn.*train_batch_size"):
        PromptStream(load(numbered(3)), 4, 1, shuffle=True, seed=0)
    prompts = load(numbered(5, long={0, 1}), max_prompt_length=20, filter_overlong_prompts=True)
    with pytest.raises(UserError, match=r"has 3 prompts \(2 more are overlong\)"):
        drain(PromptStream(prompts, 4, 1, shuffle=False, seed=0))


def test_checksums_follow_the_file_and_not_the_rows_chosen(load):
    rows = [{"prompt": "q", "reward_model": f"{{'ground_truth': {{{n}, {n + 8}}}}}"} for n in range(40)]
    plain = load(rows).checksums
    assert len(set(plain)) == 32
    assert load(rows, train_max_samples=5, seed=3).checksums == plain
    assert load(rows, train_max_samples=5, shuffle=False).checksums == load(rows[:5]).checksums
    rows[0]["reward_model"], rows[-1]["prompt"] = "{'ground_truth': {8, 0}}", "other"
    assert [a == b for a, b in zip(load(rows).checksums, plain, strict=True)] == [True] * 31 + [False]
