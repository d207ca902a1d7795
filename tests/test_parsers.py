"""Random input for every parser that we wrote. `make soak` runs these for much longer, without a seed."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import cache
from unittest.mock import AsyncMock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import make_tokenizer

from rollout import Completion
from rollout.serving.api import Api, Vocabulary, refusals
from rollout.serving.protocol import ChatBody, TextBody
from sharding.errors import UserError
from trainer.config import Settings, compose, keys, load_settings
from trainer.config.compose import DEFAULTS
from trainer.config.keys import REF
from trainer.rewards.scorers import default_compute_score

many = settings(max_examples=max(300, settings().max_examples))
compose_once = cache(compose._compose)


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=12).map("".join)


KNOWN = [
    *DEFAULTS,
    *keys.SECOND_SPELLINGS,
    *keys.HINTS[::9],
    *keys.MISSING[0].switches,
    REF,
    "data",
    "reward",
]
PIECES = [
    *"[]{}:,'\"\\$.~@=()*-_ \n1é",
    "${",
    "null",
    "true",
    "nan",
    "1e999",
    "???",
    "data",
    "${reward}",
    "a:1",
]
JUNK = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
OVERRIDES = st.text(max_size=12) | st.builds(
    "{}{}{}={}".format,
    st.sampled_from(["", "", "+", "++", "~"]),
    st.sampled_from(KNOWN),
    st.sampled_from(["", "", "", ".x", ".0", "."]),
    JUNK | JUNK.map("[{}]".format) | st.sampled_from(KNOWN).map("${{{}}}".format) | st.integers().map(str),
)


@many
@given(st.lists(OVERRIDES, min_size=1, max_size=2))
def test_any_override_gives_settings_or_a_user_error(overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compose, "_compose", compose_once)
        try:
            assert isinstance(load_settings(overrides), Settings)
        except UserError as error:
            assert str(error).endswith((".", "?"))


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)
WORKINGS = texts(*"{}\\$-.,/07 \na", r"\boxed", r"\boxed{", "#### ", "Answer:", "<answer>", "</answer>")
ENDINGS = {
    "openai/gsm8k": "\n#### {}",
    "lighteval/MATH": r" \boxed{{{}}}",
    "math_dapo": "\nAnswer: {}",
    "numina_cn_k12": r" \boxed{{{}}}",
}


@many
@given(st.sampled_from(sorted(ENDINGS)), WORKINGS, st.integers(-(10**9), 10**9), st.integers(0, 1))
def test_only_the_last_answer_counts(source, workings, answer, error):
    result = default_compute_score(source, workings + ENDINGS[source].format(answer), str(answer + error))
    assert ((result["score"] if isinstance(result, dict) else result) > 0) == (error == 0)


class Parrot:
    """In the place of the engine."""

    max_len = 400

    @asynccontextmanager
    async def run(self, requests, streams):
        async def updates():
            for number, request in enumerate(requests):
                assert 0 < len(request.prompt_ids) <= self.max_len - request.params.max_tokens
                yield number, [Completion([], [], [], "", "length", 0)] * request.params.n

        yield updates()


API = Api(Parrot(), Vocabulary(make_tokenizer(), None), ["tiny"])


def loosely(**fields):
    """Mostly what belongs in each place, and sometimes anything."""
    return st.fixed_dictionaries({name: mostly(value) for name, value in fields.items()})


def mostly(usual):
    return st.integers(0, 11).flatmap(lambda n: VALUES if n == 11 else usual)


TOOL = loosely(function=loosely(name=st.just("f"), arguments=VALUES))
PART = loosely(
    type=st.sampled_from(["text", "text", "image_url"]),
    text=st.text(max_size=4),
    image_url=loosely(url=st.text(max_size=4)),
)
MESSAGE = loosely(
    role=st.sampled_from(["user", "assistant", "tool", "developer"]),
    content=st.text(max_size=4) | st.lists(PART, max_size=2),
    tool_calls=st.lists(TOOL, max_size=1),
)
CHAT_FIELDS = loosely(messages=st.lists(MESSAGE, min_size=1, max_size=3), tools=st.lists(TOOL, max_size=2))
TEXT_FIELDS = loosely(prompt=st.text(max_size=4) | st.lists(st.integers(-1, 300), max_size=3))
FIELDS = sorted(
    {*ChatBody.model_fields, *TextBody.model_fields, "logit_bias", "response_format"} - {"stream"}
)


@many
@given(
    st.tuples(st.just(API._chat), CHAT_FIELDS) | st.tuples(st.just(API._text), TEXT_FIELDS),
    st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2),
)
def test_any_request_gets_a_reply_or_a_4xx(route_and_fields, others):
    route, usual = route_and_fields
    request = AsyncMock(**{"read.return_value": json.dumps(usual | others).encode()})
    reply = asyncio.run(refusals(request, route))
    body = json.loads(reply.text)
    assert body["choices"] if reply.status == 200 else reply.status < 500 and body["error"]["message"]
