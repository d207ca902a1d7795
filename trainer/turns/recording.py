"""The exact tokens of one episode. Text that the policy wrote is never encoded again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from rollout import Completion, Request
from rollout.chat import ChatFormat, Messages
from rollout.episodes import Submitter, complete
from rollout.media.files import BadMedia, Media
from rollout.media.insets import PromptIds
from rollout.media.parts import with_tags
from rollout.text.response_parser import ResponseOptions
from rollout.text.scanner import ParsedResponse
from rollout.text.tool_parser import Tool
from rollout.types import FinishReason
from trainer.records import UNGRADED, Episode, Grade, Trajectory
from trainer.turns.history import ResponseHistory, TokenizedChat


@dataclass(frozen=True)
class Stage:
    """What all episodes share."""

    engine: Submitter
    tokenizer: Any
    format: ChatFormat
    eos_ids: frozenset[int]
    sequence_limit: int
    skip_special_tokens: bool = True

    def decode_response(self, token_ids: Sequence[int]) -> str:
        """Return the text for the reward function: with any stop string, without a final end token."""
        token_ids = list(token_ids)
        if token_ids and token_ids[-1] in self.eos_ids and not self.skip_special_tokens:
            token_ids.pop()
        return self.tokenizer.decode(token_ids, skip_special_tokens=self.skip_special_tokens)


class Spent(Exception):
    """The episode has no tokens left for this reply."""


class Recording:
    """A reply extends the row that its prompt continues token for token. Otherwise it starts a row."""

    def __init__(self, stage: Stage, request: Request) -> None:
        """`request` gives the run's sampling settings, the episode's budget and its noise."""
        self.stage, self.params, self._stream = stage, request.params, request.stream
        self.rows: list[Trajectory] = []
        self.messages: Messages = []  # The latest chat, with its reply.
        self.last: Completion | None = None
        self.last_text = ""  # Of `last`, for the reward function.
        self.last_parsed = ParsedResponse()  # Of the latest reply to a chat.
        self.replies = self._charged = self._waiting = 0
        self._waited = False
        self._fault: Exception | None = None
        self._calls = count()
        self._history = ResponseHistory(stage.format, stage.eos_ids)

    def room(self, prompt_ids: Sequence[int]) -> int:
        """Tokens that the next reply may have."""
        return min(self.stage.sequence_limit - len(prompt_ids), self.params.max_tokens - self._charged)

    def begin(self, messages: Messages, tools: Sequence[Tool], prompt_ids: PromptIds) -> TokenizedChat:
        """Let the data's own ids stand for the first chat. They may be truncated, or templated already."""
        self._history.add_prefix(self.stage.format.render(messages, tools), prompt_ids)
        return self.encode(messages, [inset.media for inset in prompt_ids.insets], tools)

    def encode(
        self,
        messages: Messages,
        media: Sequence[Media],
        tools: Sequence[Tool],
        template_variables: Mapping[str, Any] | None = None,
        build_options: Callable[[str], ResponseOptions] | None = None,
    ) -> TokenizedChat:
        """`messages` have a mark for each of the `media`. `build_options` receives the rendered text."""
        stage = self.stage
        chat = self._history.restore_chat(messages)
        text = stage.format.render(chat.messages, tools, **template_variables or {})
        options = build_options(text) if build_options else ResponseOptions(tools=tools)
        prefix_length, prefix_ids = self._history.find_prefix(chat, text, media)
        new_text = text[prefix_length:] + options.forced_prefix
        new_ids = stage.tokenizer(new_text, add_special_tokens=False, verbose=False)["input_ids"]
        ids = stage.format.place(new_ids, media[len(prefix_ids.insets) :], prefix_ids)
        prompt = TokenizedChat(ids, ids.insets)
        prompt.messages = list(messages)
        prompt.text = text
        prompt.options = options
        return prompt

    async def sample(
        self, prompt_ids: PromptIds, max_tokens: int, stop: Sequence[str] = (), n: int = 1, **own: Any
    ) -> list[Completion]:
        """Charges the budget, which calls at once may have spent first. Nothing is recorded until `keep`."""
        most = min(max_tokens, self.room(prompt_ids), (self.params.max_tokens - self._charged) // n)
        if most < 1:
            raise Spent
        params = replace(self.params, max_tokens=most, stop=(*self.params.stop, *stop), n=n, **own)
        request = Request(prompt_ids, params, (*self._stream, next(self._calls)), prompt_ids.insets)
        self._waiting += 1
        try:
            replies = await complete(self.stage.engine, request)
        except BadMedia:
            raise
        except Exception as error:
            self._fault = error
            raise
        finally:
            self._waiting, self._waited = self._waiting - 1, True
        self._charged += sum(len(reply.token_ids) for reply in replies)
        if self._charged > self.params.max_tokens:
            raise Spent
        return replies

    def has_waited(self) -> bool:
        """Whether any time has gone to the model since this was last asked."""
        waited, self._waited = self._waited, False
        return waited or bool(self._waiting)

    def keep(self, prompt_ids: PromptIds, reply: Completion) -> None:
        continued = [at for at, row in enumerate(self.rows) if row.is_continued_by(prompt_ids)]
        if continued:
            at = max(continued, key=lambda at: len(self.rows[at]))
            self.rows[at] = self.rows[at].extended(prompt_ids, reply)
        else:
            self.rows.append(Trajectory.of(list(prompt_ids), reply, prompt_ids.insets))
        self.last, self.replies = reply, self.replies + 1
        self.last_text = self.stage.decode_response(reply.token_ids)
        if isinstance(prompt_ids, TokenizedChat):
            self.last_text = prompt_ids.options.forced_prefix + self.last_text
            self.last_parsed = self._history.add_response(prompt_ids, reply, self.last_text)
            self.messages = [*prompt_ids.messages, {"role": "assistant", "content": self.last_text}]

    def episode(
        self, text: str, finish_reason: FinishReason, facts: dict[str, Any], grade: Grade = UNGRADED
    ) -> Episode:
        """An error of the engine is the run's, whatever the user's code has made of it."""
        if self._fault:
            raise self._fault
        facts = {"num_turns": 2 * self.replies} | facts
        return Episode(
            self.rows, text, finish_reason, grade, with_tags(self.messages, self.stage.format.kind), facts
        )
