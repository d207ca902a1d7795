"""Runs a subclass of verl's AgentLoopBase. What is trained is what was sampled, whatever it returns."""

import asyncio
import math
from array import array
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from rollout.media.files import Media
from rollout.media.parts import Messages, require_kind, take_media, with_parts
from trainer.records import UNGRADED, Episode, Grade, Prompt, common_start, row_options
from trainer.turns.recording import Recording, Spent
from trainer.turns.verl_classes import TokenOutput
from trainer.turns.waiting import within


class CustomLoop:
    """It is the loop's `server_manager`."""

    def __init__(self, recording: Recording, config: Any, timeout: float) -> None:
        self._recording, self._config, self._timeout = recording, config, timeout
        self._format, self._over, self._spent = recording.stage.format, False, False

    async def run(self, kind: Any, options: dict[str, Any], prompt: Prompt) -> Episode:
        recording = self._recording
        tokenizer, params = recording.stage.tokenizer, recording.params
        reader, chat = self._format.media, prompt.messages
        processor = reader and reader.processor
        if reader and prompt.chat and prompt.insets:
            items = await asyncio.to_thread(
                list, (reader.sense.decode(inset.media) for inset in prompt.insets)
            )
            chat = with_parts(prompt.chat, reader.kind, items)
        if hasattr(kind, "init_class"):
            kind.init_class(config=self._config, tokenizer=tokenizer, processor=processor, **options)
        given = SimpleNamespace(config=self._config)
        data = {"dataset_cls": None, "data_config": SimpleNamespace(config=self._config.data)}
        loop = kind(
            trainer_config=given,
            server_manager=self,
            tokenizer=tokenizer,
            processor=processor,
            **data | options,
        )
        sampling = {
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_k": params.top_k,
            "logprobs": True,
        }
        lifted = {name: row_options(prompt.row, name) for name in ("tools_kwargs", "interaction_kwargs")}
        work = loop.run(sampling, **deepcopy({"raw_prompt": chat} | prompt.row | lifted))
        try:
            output = await within(self._timeout, work, recording.has_waited)
        finally:
            self._over = True

        self._mask(output)
        text = recording.stage.decode_response(output.response_ids)
        cut = self._spent or (recording.last and recording.last.finish_reason == "length")
        facts = output.extra_fields | ({"num_turns": output.num_turns} if output.num_turns else {})
        grade = UNGRADED if output.reward_score is None else Grade(output.reward_score)
        if output.reward_score is not None and not math.isfinite(output.reward_score):
            grade = Grade.failed("response", f"reward_score is {output.reward_score}, but must be finite.")
        return recording.episode(
            text, "length" if cut else "stop", facts | {"end_reason": "budget" if cut else "answer"}, grade
        )

    async def generate(
        self, request_id: Any = None, *, prompt_ids: list[int], sampling_params: dict[str, Any], **given: Any
    ) -> Any:
        """Once the budget is spent, replies are empty."""
        recording, stop, media = self._recording, sampling_params.get("stop") or (), list[Media]()
        for kind in ("image", "audio", "video"):
            if values := given.get(f"{kind}_data"):
                require_kind(kind, self._format.kind, "an agent loop gave")
                media = await self._open(values if isinstance(values, list) else [values])
        prompt_ids = self._format.place(list(prompt_ids), media)
        if self._over or (self._spent and recording.room(prompt_ids) < 1):
            raise RuntimeError("The episode has ended, or has spent its budget of tokens.")
        most = (
            sampling_params.get("max_tokens")
            or sampling_params.get("max_new_tokens")
            or recording.params.max_tokens
        )
        stops, ids = [stop] if isinstance(stop, str) else stop, sampling_params.get("stop_token_ids")
        try:
            [reply] = await recording.sample(prompt_ids, most, stops, stop_token_ids=ids)
        except Spent:
            self._spent = True
            return TokenOutput(token_ids=[], log_probs=[], stop_reason="length")
        if not self._over and reply.finish_reason != "abort":
            recording.keep(prompt_ids, reply)
        return TokenOutput(
            token_ids=reply.token_ids, log_probs=reply.log_probs, stop_reason=reply.finish_reason
        )

    async def encode(
        self, messages: Messages, tools: Any = None, items: Any = (), **options: Any
    ) -> list[int]:
        tags = self._format.media.tags if items and self._format.media else ()
        chat, values = take_media(messages, self._format.kind, items, tags)
        text = self._format.render(chat, tools or (), **options)
        ids = self._recording.stage.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return list(self._format.place(ids, await self._open(values)))

    async def _open(self, values: list[Any]) -> list[Media]:
        return await asyncio.to_thread(self._format.media.verify, values) if self._format.media else []

    def _mask(self, output: Any) -> None:
        """The loop may leave sampled tokens out of the loss, by its mask or by cutting its response."""
        tokens, kept = (
            output.prompt_ids + output.response_ids,
            [0] * len(output.prompt_ids) + output.response_mask,
        )
        rows = self._recording.rows
        for at, row in enumerate(rows):
            common, start = common_start(row.tokens, tokens), len(row.prompt_ids)
            if common >= start:  # Any other row is a call on the side, of which the output says nothing.
                own = kept[start:common] + [0] * len(row.response_ids)
                mask = array("b", (bool(a and b) for a, b in zip(row.response_mask, own, strict=False)))
                rows[at] = replace(row, response_mask=mask)
